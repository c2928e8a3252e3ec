from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.core import storage
from flower_ppfl.noise import Ledger
from flower_ppfl.strategies import BlindedPaillierStrategy


class Watching(FedAvg):
    """FedAvg that keeps the metrics of each training, and their names for each evaluation."""

    def __init__(self, **options):
        super().__init__(train_metrics_aggr_fn=self._keep_train, **options)
        self.train, self.evaluate = [], []

    def _keep_train(self, contents, _):
        self.train += [dict(content["metrics"]) for content in contents]

    def aggregate_evaluate(self, server_round, replies):
        self.evaluate += [list(r.content["metrics"]) for r in replies if r.has_content()]
        return super().aggregate_evaluate(server_round, replies)


def federate(grid, model, rounds, inner=None, **options):
    reveal = "every-round" if "evaluate_fn" in options else "final"
    strategy = BlindedPaillierStrategy(inner or FedAvg(), reveal=reveal, key_bits=2048)
    arrays = model if isinstance(model, ArrayRecord) else ArrayRecord(model.state_dict())
    with grid:
        return strategy.start(grid, arrays, num_rounds=rounds, **options)


def node_folder(partition):
    return storage.node_folder({"partition-id": partition})


def statements(nodes=3):
    return [s for node in range(nodes) for s in Ledger(node_folder(node)).statements()]
