"""A strategy of Flower's older API, behind the `Inner` interface."""

from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Parameters,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server import ClientManager, History
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion
from flwr.server.strategy import Strategy

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.outcome import Arrays, Metrics
from flower_ppfl.core.protocol.server.rounds import Tally, Task
from flower_ppfl.errors import TrainingError
from flower_ppfl.flower_records import LEGACY_EVALUATE, LEGACY_FIT, LEGACY_METRIC
from flower_ppfl.logs import logger
from flower_ppfl.strategies.compatibility import Needs
from flower_ppfl.strategies.inner import Nodes, altered_model

_OK = Status(Code.OK, "")
_STEPS = {
    Phase.TRAIN: ("configure_fit", LEGACY_FIT, "fitins.config"),
    Phase.EVALUATE: ("configure_evaluate", LEGACY_EVALUATE, "evaluateins.config"),
}


@dataclass
class LegacyStrategy:
    strategy: Strategy
    needs: Needs
    clients: ClientManager
    history: History
    weight_key: str = "num_examples"

    def __post_init__(self) -> None:
        self._proxies: dict[int, ClientProxy] = {}

    def configure(
        self, phase: Phase, server_round: int, model: ArrayRecord, nodes: Nodes
    ) -> dict[int, Task]:
        method, model_record, config_record = _STEPS[phase]
        parameters = _parameters(model)
        clients = _TrainersOnly(self.clients, nodes)
        tasks = {}
        for proxy, ins in getattr(self.strategy, method)(server_round, parameters, clients):
            if ins.parameters != parameters or proxy.node_id in tasks:
                raise altered_model(self.strategy, method)
            content = RecordDict({config_record: ConfigRecord(ins.config)})
            carrier = Message(content, proxy.node_id, phase.value, group_id=str(server_round))
            tasks[proxy.node_id] = Task(carrier, model_record)
            self._proxies[proxy.node_id] = proxy
        return tasks

    def aggregate_train(self, server_round: int, tally: Tally, mean: Arrays) -> Arrays | None:
        shared = ndarrays_to_parameters(list(mean.values()))
        results = [
            (proxy, FitRes(_OK, Parameters(list(shared.tensors), shared.tensor_type), n, metrics))
            for proxy, n, metrics in self._members(tally)
        ]
        parameters, metrics = self.strategy.aggregate_fit(server_round, results, _failures(tally))
        if parameters is None:
            return None
        self.history.add_metrics_distributed_fit(server_round, metrics)
        return {str(i): array for i, array in enumerate(parameters_to_ndarrays(parameters))}

    def aggregate_evaluate(self, server_round: int, tally: Tally) -> None:
        if not isinstance(mean_loss := tally.metrics.get("loss"), float):
            return
        results = [
            (proxy, EvaluateRes(_OK, mean_loss, count, metrics))
            for proxy, count, metrics in self._members(tally)
        ]
        loss, metrics = self.strategy.aggregate_evaluate(server_round, results, _failures(tally))
        if loss is not None:
            logger.info("Federated evaluation, blinded: loss %s, metrics %s", loss, metrics)
            self.history.add_loss_distributed(server_round, loss)
            self.history.add_metrics_distributed(server_round, metrics)

    def evaluate_centrally(self, server_round: int, model: ArrayRecord) -> Metrics:
        if (result := self.strategy.evaluate(server_round, _parameters(model))) is None:
            return {}
        loss, metrics = result
        logger.info("Global evaluation: loss %s, metrics %s", loss, metrics)
        self.history.add_loss_centralized(server_round, loss)
        self.history.add_metrics_centralized(server_round, metrics)
        numeric = {name: float(v) for name, v in metrics.items() if not isinstance(v, str | bytes)}
        return {"loss": float(loss), **numeric}

    def _members(self, tally: Tally) -> list[tuple[ClientProxy, int, dict[str, Any]]]:
        """Each member seems to have sent the means, so any weighted mean over them is right."""
        means = {
            name.removeprefix(LEGACY_METRIC): value
            for name, value in tally.metrics.items()
            if name.startswith(LEGACY_METRIC)
        }
        # A node that restarted during the round has a new id, and a new proxy.
        self._proxies |= {proxy.node_id: proxy for proxy in self.clients.all().values()}
        return [
            (self._proxies[node_id], round(weight), dict(means))
            for node_id, weight in tally.weights.items()
        ]


def _parameters(model: ArrayRecord) -> Parameters:
    arrays = list(model.values())
    return Parameters([array.data for array in arrays], arrays[0].stype)


def _failures(tally: Tally) -> list[Any]:
    return [TrainingError(failure.cause.value) for failure in tally.dropped.values()]


@dataclass
class _Among(Criterion):
    node_ids: set[int]
    also: Criterion | None

    def select(self, client: ClientProxy) -> bool:
        return client.node_id in self.node_ids and (self.also is None or self.also.select(client))


class _TrainersOnly:
    """A ClientManager that shows the wrapped strategy only the nodes that can train."""

    def __init__(self, clients: ClientManager, nodes: Nodes) -> None:
        self._clients, self._nodes = clients, nodes

    def all(self) -> dict[str, ClientProxy]:
        node_ids = set(self._nodes(0))
        return {cid: c for cid, c in self._clients.all().items() if c.node_id in node_ids}

    def num_available(self) -> int:
        return len(self.all())

    def wait_for(self, num_clients: int, timeout: int = 0) -> bool:
        return bool(self._nodes(num_clients))

    def sample(
        self,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
    ) -> list[ClientProxy]:
        node_ids = self._nodes(min_num_clients or num_clients)
        among = _Among(set(node_ids), criterion)
        return self._clients.sample(min(num_clients, len(node_ids)), 1, among)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._clients, name)
