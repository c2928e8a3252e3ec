"""A strategy of Flower's Message API, behind the `Inner` interface."""

import copy
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.outcome import Arrays, Metrics
from flower_ppfl.core.protocol.server.rounds import Tally, Task
from flower_ppfl.errors import TrainingError
from flower_ppfl.flower_records import to_arrays, to_record
from flower_ppfl.logs import logger
from flower_ppfl.strategies.compatibility import Needs
from flower_ppfl.strategies.inner import Nodes, altered_model

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]

# More calls than this within one sampling mean that the strategy is waiting for nodes.
_POLLS = 10


@dataclass
class MessageApiStrategy:
    strategy: Strategy
    needs: Needs
    grid: Grid
    patience: float
    configs: dict[Phase, ConfigRecord]
    evaluate_fn: EvaluateFn | None
    result: Result = field(default_factory=Result)
    weight_key: str = field(init=False)

    def __post_init__(self) -> None:
        self.weight_key = getattr(self.needs.core, "weighted_by_key", "num-examples")

    def configure(
        self, phase: Phase, server_round: int, model: ArrayRecord, nodes: Nodes
    ) -> dict[int, Task]:
        method = f"configure_{phase}"
        grid = _TrainersOnly(self.grid, nodes, self.patience)
        tasks = {}
        for message in getattr(self.strategy, method)(
            server_round, model, self.configs[phase], grid
        ):
            records = dict(message.content)
            names = [name for name, record in records.items() if record is model or record == model]
            if len(names) != 1 or message.metadata.dst_node_id in tasks:
                raise altered_model(self.strategy, method)
            del records[names[0]]
            carrier = copy.copy(message)
            carrier.content = RecordDict(records)
            tasks[message.metadata.dst_node_id] = Task(carrier, names[0])
        return tasks

    def aggregate_train(self, server_round: int, tally: Tally, mean: Arrays) -> Arrays | None:
        replies = self._replies(Phase.TRAIN, tally, to_record(mean))
        arrays, metrics = self.strategy.aggregate_train(server_round, replies)
        _report(self.result.train_metrics_clientapp, server_round, metrics)
        return None if arrays is None else to_arrays(arrays)

    def aggregate_evaluate(self, server_round: int, tally: Tally) -> None:
        replies = self._replies(Phase.EVALUATE, tally, None)
        metrics = self.strategy.aggregate_evaluate(server_round, replies)
        _report(self.result.evaluate_metrics_clientapp, server_round, metrics)

    def evaluate_centrally(self, server_round: int, model: ArrayRecord) -> Metrics:
        metrics = self.evaluate_fn(server_round, model) if self.evaluate_fn else None
        _report(self.result.evaluate_metrics_serverapp, server_round, metrics, "Global evaluation")
        return cast(Metrics, dict(metrics or {}))

    def _replies(self, phase: Phase, tally: Tally, mean: ArrayRecord | None) -> list[Message]:
        """Each member seems to have sent the means, so any weighted mean over them is right."""

        def request(node_id: int) -> Message:
            return Message(RecordDict(), node_id, phase.value)

        replies = []
        for node_id, weight in tally.weights.items():
            metrics: dict[str, Any] = copy.deepcopy(dict(tally.metrics))
            metrics[self.weight_key] = int(weight) if weight.is_integer() else weight
            content = RecordDict({"metrics": MetricRecord(metrics)})
            if mean is not None:
                name = getattr(self.needs.core, "arrayrecord_key", "arrays")
                content[name] = ArrayRecord(dict(mean))
            replies.append(Message(content, reply_to=request(node_id)))
        return replies + [
            Message(Error(0, failure.cause.value), reply_to=request(peer.node_id))
            for peer, failure in tally.dropped.items()
        ]


def _report(
    history: dict[int, MetricRecord],
    server_round: int,
    metrics: MetricRecord | None,
    title: str = "Aggregated MetricRecord",
) -> None:
    if metrics is not None:
        history[server_round] = metrics
        logger.info("\t└──> %s: %s", title, metrics)


class _TrainersOnly:
    """A Grid that shows the wrapped strategy only the nodes that can train."""

    def __init__(self, grid: Grid, nodes: Nodes, patience: float) -> None:
        self._grid, self._nodes, self._patience = grid, nodes, patience
        self._polls: list[float] = []

    def get_node_ids(self) -> list[int]:
        node_ids = self._nodes(0)
        self._polls.append(time.time())
        if len(self._polls) > _POLLS and self._polls[-1] - self._polls[_POLLS] > self._patience:
            raise TrainingError(
                f"The wrapped strategy keeps waiting for more than the {len(node_ids)} training "
                "nodes that there are. Add nodes, or have it sample fewer."
            )
        return node_ids

    def get_nodes(self) -> Iterable[Any]:
        node_ids = set(self.get_node_ids())
        return [node for node in self._grid.get_nodes() if node.node_id in node_ids]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)
