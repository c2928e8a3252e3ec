"""An app like Flower's LLM fine-tuning: it federates adapters and counts its traffic."""

import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.strategies import BlindedPaillierStrategy

ROUNDS = 3


class Metered(FedAvg):
    traffic = 0

    def configure_train(self, server_round, arrays, config, grid):
        return self._count(super().configure_train(server_round, arrays, config, grid))

    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, self._count(replies))

    def _count(self, messages):
        records = [r for message in messages for r in message.content.array_records.values()]
        self.traffic += sum(record.count_bytes() for record in records)
        return messages


def make_client(mods):
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        node, config = context.node_config["partition-id"], message.content["config"]
        x = np.random.default_rng(node).normal(size=(20 * (node + 1), 8)).astype(np.float32)
        down, up = message.content["arrays"].to_numpy_ndarrays()
        rate = config["rate"] / config["server-round"]
        for _ in range(5):
            error = (x @ down @ up - x[:, ::-1]) / len(x)
            down, up = down - rate * x.T @ error @ up.T, up - rate * (x @ down).T @ error
        metrics = MetricRecord({"train_loss": float((error**2).sum()), "num-examples": len(x)})
        return Message(
            RecordDict({"arrays": ArrayRecord([down, up]), "metrics": metrics}), reply_to=message
        )

    return app


def serve(grid, wrap):
    saved = {}

    def save_last(server_round, arrays):
        if server_round == ROUNDS:
            saved["adapters"] = np.concatenate(arrays.to_numpy_ndarrays(), None).tolist()
        return MetricRecord()

    down = np.random.default_rng(0).normal(0, 0.3, (8, 2)).astype(np.float32)
    strategy = wrap(Metered(fraction_evaluate=0, min_available_nodes=3, min_train_nodes=3))
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord([down, np.zeros((2, 8), np.float32)]),
        train_config=ConfigRecord({"rate": 0.2}),
        num_rounds=ROUNDS,
        evaluate_fn=save_last,
    )
    losses = [metrics["train_loss"] for metrics in result.train_metrics_clientapp.values()]
    return saved | {"losses": losses, "traffic": strategy.traffic}


client, server = make_client([BlindedPaillierMod()]), ServerApp()


@server.main()
def main(grid, context):
    outcome = serve(grid, lambda strategy: BlindedPaillierStrategy(strategy, reveal="final"))
    Path(context.run_config["output"]).write_text(json.dumps(outcome))
