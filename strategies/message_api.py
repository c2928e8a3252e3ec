"""The adapter for a strategy of Flower's Message API, which has a loop of its own."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.server.phases import Task
from flower_ppfl.errors import ConfigError, TrainingError
from flower_ppfl.flower_records import records_of
from flower_ppfl.logs import logger
from flower_ppfl.strategies import hidden
from flower_ppfl.strategies.adapter import Adapter, Method
from flower_ppfl.strategies.cohort import Cohort
from flower_ppfl.strategies.compatibility import FRACTIONS, MINIMUMS, has_flowers_own
from flower_ppfl.strategies.global_model import altered_model
from flower_ppfl.strategies.interception import Views, intercepted
from flower_ppfl.strategies.message_replies import (
    NAMES,
    aggregate_metrics,
    content_of,
    weight_of,
)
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


class MessageAdapter(Adapter[Message]):
    """Serves the loop of a strategy from ``flwr.serverapp.strategy``.

    The strategy's own ``start`` runs on `grid`, whose ``send_and_receive`` plays one phase.
    """

    names = NAMES

    def __init__(self, run: Run, grid: Grid, weight_key: str) -> None:
        super().__init__(run, flowers_loop=has_flowers_own(run.needs.layers[:1], "start"))
        self._weight_key = weight_key
        self.grid = PhaseGrid(grid, lambda: run.sampler.nodes(self._phase), self._play)
        self._phase = Phase.TRAIN
        self.configured = 0
        """The last round that the strategy's loop asked to configure."""
        self._withheld = False
        """Whether the loop gets no replies for the evaluation that it asked for."""
        self._awaited: dict[int, Awaited] = {}

    @property
    def catching_up(self) -> bool:
        """Whether the loop of a resumed run is still in the finished rounds."""
        run = self._run
        first = run.first_round if self._phase is Phase.TRAIN else run.first_evaluation
        return self.configured < first and run.first_round > 1

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Also stand between the loop and the strategy's outermost methods."""
        around: Views = {
            "configure_train": lambda own: partial(self._around_configure, Phase.TRAIN, own),
            "configure_evaluate": lambda own: partial(self._around_configure, Phase.EVALUATE, own),
            "aggregate_train": lambda own: partial(self._around_aggregate_train, own),
            "aggregate_evaluate": lambda own: partial(self._around_aggregate_evaluate, own),
        }
        with super().installed(), intercepted(self._needs.layers[0], {}, around):
            yield

    # What the strategy's loop calls.

    def _play(
        self, phase: Phase, messages: Sequence[Message], timeout: float | None
    ) -> list[Message]:
        self._phase = phase
        if self.catching_up:
            raise cannot_resume(self._needs.layers[0])
        tasks = self._tasks(phase, messages)
        if phase is Phase.TRAIN:
            self._withheld = False
            return self._replies(messages, *self._train(self.configured, tasks, timeout))
        cohort = self._evaluate(self.configured, tasks, timeout)
        self._withheld = cohort is None
        if self._withheld and self._run.evaluation_is_deferred:
            self._awaited[self.configured] = Awaited()
        return self._replies(messages, cohort, ArrayRecord()) if cohort else []

    def _around_configure(
        self, phase: Phase, method: Callable[..., Any], server_round: int, *args: Any, **kwargs: Any
    ) -> Any:
        self._phase = phase
        self._cohorts.pop(phase, None)
        if phase is Phase.TRAIN:
            self.configured = server_round
            self._forget_training()
        self._withheld = self.catching_up or (phase is Phase.EVALUATE and self._run.failing)
        config = args[1] if len(args) > 1 else kwargs.get("config")
        self._run.state.note_config(phase, config, is_used=not self._withheld)
        if self._withheld:
            return []
        if phase is Phase.TRAIN:
            self._run.finish_round()
        try:
            return method(server_round, *args, **kwargs)
        except TrainingError as error:
            if phase is Phase.TRAIN:
                raise
            self._run.skip_evaluation(error)
            self._withheld = True
            return []

    def _around_aggregate_train(
        self, method: Callable[..., _Aggregated], *args: Any, **kwargs: Any
    ) -> _Aggregated:
        if self.catching_up:
            return None, None
        arrays, metrics = method(*args, **kwargs)
        return self._conclude(arrays), metrics

    def _around_aggregate_evaluate(
        self,
        method: Callable[..., Any],
        server_round: int,
        replies: Iterable[Message],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        replies = list(replies)
        if self._withheld and not replies:  # The user's method may fail on no replies.
            return self._awaited.get(server_round)
        metrics = method(server_round, replies, *args, **kwargs)
        if (cohort := self._cohorts.get(Phase.EVALUATE)) and cohort.members:
            self._run.note_evaluation(cohort, metrics if isinstance(metrics, Mapping) else {})
        return metrics

    # What the base class leaves to each API.

    def _sample(self, phase: Phase, flowers: Method, *arguments: Any) -> list[Message]:
        *others, grid = arguments
        core, fraction, minimum = self._needs.core, FRACTIONS[phase], MINIMUMS[phase][0]
        if grid is not self.grid or not getattr(core, fraction):
            return list(flowers(*arguments))
        sampler = self._run.sampler
        if not sampler.draws_groups(phase):
            messages = list(flowers(*arguments))
            return messages[
                : len(sampler.redraw(phase, [m.metadata.dst_node_id for m in messages]))
            ]
        nodes = sampler.nodes(phase)
        wanted = max(int(len(nodes) * getattr(core, fraction)), getattr(core, minimum))
        drawn = sampler.redraw(phase, nodes[:wanted])
        shown = PhaseGrid(grid, lambda: sorted({*nodes, *drawn}), self._play)
        # Flower logs how many nodes it samples, so it is made to sample as many as were drawn.
        with self._overriding({fraction: sys.float_info.min, minimum: len(drawn)}):
            messages = list(flowers(*others, shown))
        if any(m.content is not messages[0].content for m in messages):  # A subclass wrote them.
            return messages
        return [
            Message(message.content, node_id, message.metadata.message_type)
            for message, node_id in zip(messages, drawn, strict=True)
        ]

    def _report_evaluation(self, cohort: Cohort) -> None:
        number, replies = cohort.server_round, self._replies([], cohort, ArrayRecord())
        if (metrics := self._needs.layers[0].aggregate_evaluate(number, replies)) is not None:
            logger.info(
                "\t└──> Aggregated MetricRecord of round %d's evaluation: %s", number, metrics
            )
            self._awaited.pop(number).fill(metrics)

    def _aggregate_metrics(
        self, function: Method, cohort: Cohort, members: Sequence[Message]
    ) -> Any:
        return aggregate_metrics(function, cohort, [m.content for m in members], self._weight_key)

    def _is_error(self, reply: Message) -> bool:
        return reply.has_error()

    def _node_and_weight(self, reply: Message) -> tuple[int, Any]:
        return reply.metadata.src_node_id, weight_of(reply.content, self._weight_key)

    def _arrays_in(self, reply: Message) -> ArrayRecord | None:
        return next(iter(records_of(reply.content, ArrayRecord).values()), None)

    def _bare_update(self, reply: Message, arrays: ArrayRecord) -> Message:
        bare = self._bare(reply)
        # Flower refuses several records, and must not get to average only the first.
        for name in records_of(reply.content, ArrayRecord):
            bare.content[f"arrays:{name}"] = arrays
        return bare

    def _bare_evaluations(self, cohort: Cohort, members: Sequence[Message]) -> list[Message]:
        return [self._bare(reply) for reply in members]

    def _bare(self, reply: Message) -> Message:
        bare, weight = copy.copy(reply), weight_of(reply.content, self._weight_key)
        bare.content = RecordDict({"metrics": MetricRecord({self._weight_key: weight})})
        return bare

    def _to_record(self, model: ArrayRecord | None) -> ArrayRecord | None:
        return model

    _from_record = _to_record

    # Between messages and the session.

    def _tasks(self, phase: Phase, messages: Sequence[Message]) -> dict[int, Task]:
        tasks: dict[int, Task] = {}
        models: list[Any] = []
        key = getattr(self._needs.core, "arrayrecord_key", "arrays")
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
        self, messages: Sequence[Message], cohort: Cohort, arrays: ArrayRecord
    ) -> list[Message]:
        requests = {message.metadata.dst_node_id: message for message in messages}
        aggregation = self._aggregation if cohort.phase is Phase.TRAIN else None
        others = aggregation.other_records if aggregation else {}

        def request(node_id: int) -> Message:
            return requests.get(node_id) or Message(RecordDict(), node_id, cohort.phase.value)

        replies = [
            Message(content_of(outlines, arrays, others), reply_to=request(peer.node_id))
            for peer, outlines in zip(cohort.members, cohort.outlines(self._reading), strict=True)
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
        raise ConfigError(
            f"A message has the ArrayRecords {names}, and only one can be the global model. Send "
            f"that once, under the name {usual!r}."
        )
    return names[0] if names else ""
