"""The seam with a strategy of Flower's Message API.

The strategy's own ``start`` runs on a Grid of ours, whose ``send_and_receive`` plays one phase.
Flower's sampling and aggregation are met from below, so that subclasses run as they are.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.server.collection import Task
from flower_ppfl.errors import ConfigError, TrainingError
from flower_ppfl.flower_internals import is_flowers
from flower_ppfl.flower_records import records_of
from flower_ppfl.logs import logger
from flower_ppfl.strategies import hidden
from flower_ppfl.strategies.aggregation import Aggregation
from flower_ppfl.strategies.cohort import Cohort
from flower_ppfl.strategies.compatibility import MINIMUMS, has_flowers_own
from flower_ppfl.strategies.global_model import altered_model
from flower_ppfl.strategies.interception import Hooks, Views, intercepted
from flower_ppfl.strategies.message_replies import (
    FUNCTIONS,
    aggregate_metrics,
    content_of,
    weight_of,
)
from flower_ppfl.strategies.metrics_function import is_self_contained
from flower_ppfl.strategies.phase_grid import PhaseGrid
from flower_ppfl.strategies.run import Run
from flower_ppfl.strategies.tasks import task_of

_Aggregated = tuple[ArrayRecord | None, MetricRecord | None]


class Awaited(MetricRecord):
    """Holds a deferred evaluation's place in the result, which Flower's loop logs at its end."""

    def fill(self, metrics: MetricRecord) -> None:
        self.update(metrics)
        self.__class__ = MetricRecord  # type: ignore[assignment]

    def __repr__(self) -> str:
        return "follows in the next round"


class Seam:
    def __init__(self, run: Run, grid: Grid, weight_key: str) -> None:
        self._run, self._weight_key, needs = run, weight_key, run.needs
        self.grid = PhaseGrid(grid, self._nodes, self._play)
        self._flowers_evaluation = has_flowers_own(needs.layers[:1], "start") and has_flowers_own(
            needs.layers, "aggregate_evaluate"
        )
        self._served: dict[str, Any] = {}
        self._phase = Phase.TRAIN
        self.configured = 0
        """The last round that the strategy's loop asked to configure."""
        self._cohorts: dict[Phase, Cohort | None] = dict.fromkeys(FUNCTIONS)
        self._aggregation: Aggregation | None = None
        self._withheld = False
        """Whether we kept the last evaluation from taking place."""
        self._awaited: dict[int, Awaited] = {}

    @property
    def catching_up(self) -> bool:
        """Whether the loop of a resumed run is still in the finished rounds."""
        return self.configured < self._run.first_round and self._run.first_round > 1

    @property
    def _defers(self) -> bool:
        function = getattr(self._run.needs.core, FUNCTIONS[Phase.EVALUATE], None)
        return self._flowers_evaluation and (is_flowers(function) or is_self_contained(function))

    @contextmanager
    def installed(self) -> Iterator[None]:
        hooks: Hooks = {
            "configure_train": partial(self._sample, Phase.TRAIN),
            "configure_evaluate": partial(self._sample, Phase.EVALUATE),
            "aggregate_train": self._serve_train,
            "aggregate_evaluate": self._serve_evaluate,
        }
        needs, names = self._run.needs, [*MINIMUMS[Phase.TRAIN], *MINIMUMS[Phase.EVALUATE]]
        views: Views = dict.fromkeys(names, needs.raised) | {
            name: partial(self._served.get, name) for name in FUNCTIONS.values()
        }
        with ExitStack() as stack:
            stack.enter_context(intercepted(needs.core, hooks if needs.averages else {}, views))
            if needs.noising:
                stack.enter_context(
                    intercepted(needs.noising, {"aggregate_train": self._serve_noise}, {})
                )
            around: Views = {
                "configure_train": lambda own: partial(self._configure, Phase.TRAIN, own),
                "configure_evaluate": lambda own: partial(self._configure, Phase.EVALUATE, own),
                "aggregate_train": lambda own: partial(self._aggregate_train, own),
                "aggregate_evaluate": lambda own: partial(self._aggregate_evaluate, own),
            }
            stack.enter_context(intercepted(needs.layers[0], {}, around))
            yield

    # What the strategy's loop calls.

    def _nodes(self) -> list[int]:
        return self._run.nodes(self._phase)

    def _play(
        self, phase: Phase, messages: Sequence[Message], timeout: float | None
    ) -> list[Message]:
        run = self._run
        if self.catching_up:
            raise cannot_resume(run.needs.layers[0])
        tasks = self._tasks(phase, messages)
        if phase is Phase.TRAIN:
            self._cohorts[phase] = self._aggregation = None  # They hold the last mean.
            cohort: Cohort | None = run.train(self.configured, tasks, timeout)
        else:
            cohort = run.evaluate(self.configured, tasks, timeout, defer=self._defers)
        self.take_late_evaluations()
        self._withheld = phase is Phase.EVALUATE and cohort is None
        if self._withheld and run.evaluation_is_deferred:
            self._awaited[self.configured] = Awaited()
        return self._replies(phase, cohort, messages)

    def take_late_evaluations(self) -> None:
        late = self._run.late_evaluations
        while late:
            cohort = late.pop(0)
            number, replies = cohort.server_round, self._replies(Phase.EVALUATE, cohort, [])
            metrics = self._run.needs.layers[0].aggregate_evaluate(number, replies)
            if metrics is not None:
                logger.info(
                    "\t└──> Aggregated MetricRecord of round %d's evaluation: %s", number, metrics
                )
                self._awaited.pop(number).fill(metrics)

    def _configure(
        self, phase: Phase, method: Callable[..., Any], server_round: int, *args: Any, **kwargs: Any
    ) -> Any:
        self._phase, self._cohorts[phase] = phase, None
        if phase is Phase.TRAIN:
            self.configured = server_round
        self._withheld = self.catching_up or (phase is Phase.EVALUATE and self._run.session.failing)
        if self._withheld:
            return []
        try:
            return method(server_round, *args, **kwargs)
        except TrainingError as error:
            if phase is Phase.TRAIN:
                raise
            self._run.skip_evaluation(error)
            self._withheld = True
            return []

    def _aggregate_train(
        self, method: Callable[..., _Aggregated], *args: Any, **kwargs: Any
    ) -> _Aggregated:
        if self.catching_up:
            return None, None
        arrays, metrics = method(*args, **kwargs)
        if aggregation := self._aggregation:
            arrays = aggregation.conclude(arrays)
            self._cohorts[Phase.TRAIN] = self._aggregation = None
        return arrays, metrics

    def _aggregate_evaluate(
        self,
        method: Callable[..., Any],
        server_round: int,
        replies: Iterable[Message],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        replies = list(replies)
        if self._withheld and not replies:  # Code that has always had replies may not cope.
            return self._awaited.get(server_round)
        return method(server_round, replies, *args, **kwargs)

    # What stands before Flower's own methods.

    def _sample(
        self,
        phase: Phase,
        method: Callable[..., Any],
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
    ) -> list[Message]:
        messages = list(method(server_round, arrays, config, grid))
        if grid is not self.grid or not messages:
            return messages
        first, sampled = messages[0], [message.metadata.dst_node_id for message in messages]
        if any(m.content is not first.content for m in messages):  # A subclass wrote them.
            return messages
        return [
            Message(first.content, node_id, first.metadata.message_type)
            for node_id in self._run.redraw(phase, sampled)
        ]

    def _serve_train(
        self, method: Callable[..., _Aggregated], server_round: int, replies: Iterable[Message]
    ) -> _Aggregated:
        replies, aggregation = list(replies), self._aggregation
        if not aggregation:
            return method(server_round, replies)
        with self._metrics_served(Phase.TRAIN, replies) as members:
            given = [next(iter(records_of(m.content, ArrayRecord).values()), None) for m in members]
            inner = [
                self._bare(m, arrays)
                for m, arrays in zip(members, aggregation.for_flower(given), strict=True)
            ]
            arrays, metrics = method(server_round, inner + [m for m in replies if m.has_error()])
        return aggregation.from_flower(arrays), metrics

    def _serve_noise(
        self, method: Callable[..., _Aggregated], server_round: int, replies: Iterable[Message]
    ) -> _Aggregated:
        arrays, metrics = method(server_round, replies)
        return self._aggregation.with_model_dtypes(arrays) if self._aggregation else arrays, metrics

    def _serve_evaluate(
        self, method: Callable[..., Any], server_round: int, replies: Iterable[Message]
    ) -> Any:
        replies, cohort = list(replies), self._cohorts[Phase.EVALUATE]
        if not (cohort and cohort.members):
            return method(server_round, replies)
        with self._metrics_served(Phase.EVALUATE, replies) as members:
            return method(
                server_round,
                [self._bare(m, None) for m in members] + [m for m in replies if m.has_error()],
            )

    @contextmanager
    def _metrics_served(self, phase: Phase, replies: list[Message]) -> Iterator[list[Message]]:
        """Yield the members' replies, while Flower gets true results from its metrics function."""
        cohort, core = self._cohorts[phase], self._run.needs.core
        assert cohort is not None
        members = [reply for reply in replies if not reply.has_error()]
        cohort.require_whole(
            [(m.metadata.src_node_id, weight_of(m.content, self._weight_key)) for m in members]
        )
        contents, function = [reply.content for reply in members], getattr(core, FUNCTIONS[phase])
        self._served[FUNCTIONS[phase]] = lambda _, key: aggregate_metrics(
            function, cohort, contents, key
        )
        try:
            yield members
        finally:
            self._served.clear()

    def _bare(self, reply: Message, arrays: ArrayRecord | None) -> Message:
        """Return a reply with nothing hidden in it, for Flower's own code."""
        bare, weight = copy.copy(reply), weight_of(reply.content, self._weight_key)
        bare.content = RecordDict({"metrics": MetricRecord({self._weight_key: weight})})
        if arrays is not None:
            bare.content["arrays"] = arrays
        return bare

    # Between messages and the session.

    def _tasks(self, phase: Phase, messages: Sequence[Message]) -> dict[int, Task]:
        tasks: dict[int, Task] = {}
        models: list[Any] = []
        key = getattr(self._run.needs.core, "arrayrecord_key", "arrays")
        for message in messages:
            records = dict(message.content)
            name = _model_name(records_of(message.content, ArrayRecord), key)
            model: Any = records.pop(name) if name else ArrayRecord()
            if not models or not _same_model(model, models[0]):
                models.append(model)
            carrier = copy.copy(message)
            carrier.content = RecordDict(records)
            tasks[message.metadata.dst_node_id] = task_of(carrier, name)
        if len(models) > 1 or len(tasks) < len(messages):
            raise altered_model()
        self._run.models.sent(models[0], phase)
        return tasks

    def _replies(
        self, phase: Phase, cohort: Cohort | None, messages: Sequence[Message]
    ) -> list[Message]:
        self._cohorts[phase] = cohort
        if cohort is None:
            return []
        run, arrays = self._run, ArrayRecord()
        if phase is Phase.TRAIN and cohort.members:
            self._aggregation = Aggregation(run, cohort)
            arrays = self._aggregation.in_reply

        requests = {message.metadata.dst_node_id: message for message in messages}

        def request(node_id: int) -> Message:
            return requests.get(node_id) or Message(RecordDict(), node_id, phase.value)

        reading = hidden.Reading.MEAN if run.options.needs_only_mean else hidden.Reading.ERROR
        replies = [
            Message(content_of(outlines, arrays), reply_to=request(peer.node_id))
            for peer, outlines in zip(cohort.members, cohort.outlines(reading), strict=True)
        ]
        return replies + [
            Message(Error(0, why), reply_to=request(peer.node_id))
            for peer, why in cohort.failures.items()
        ]


def cannot_resume(strategy: object) -> ConfigError:
    return ConfigError(
        f"The loop in {type(strategy).__name__}.start cannot be resumed. It must call "
        "configure_train for each round, and go on through the finished rounds, in which there are "
        "no messages and no results. Change it so, or drop resume."
    )


def _same_model(first: ArrayRecord, second: ArrayRecord) -> bool:
    sources = hidden.source_of(first), hidden.source_of(second)
    return first is second or (sources[0] is sources[1] and first == second)


def _model_name(records: Mapping[str, ArrayRecord], usual: str) -> str:
    names = [name for name, record in records.items() if hidden.source_of(record)]
    names = names or ([usual] if usual in records else list(records))
    if len(names) > 1:
        raise altered_model()
    return names[0] if names else ""
