"""What Flower's two APIs have in common, between a `Run` and the wrapped strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from flwr.app import ArrayRecord

from flower_ppfl.core.protocol.messages import Phase, Reveal
from flower_ppfl.core.protocol.server.phases import Task
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_internals import is_flowers
from flower_ppfl.flower_records import OTHER_RECORD
from flower_ppfl.strategies.aggregation import Aggregation
from flower_ppfl.strategies.cohort import Cohort
from flower_ppfl.strategies.compatibility import FRACTIONS, MINIMUMS, has_flowers_own
from flower_ppfl.strategies.hidden_metrics import Reading
from flower_ppfl.strategies.interception import intercepted
from flower_ppfl.strategies.metrics_function import is_self_contained
from flower_ppfl.strategies.run import Run

Reply = TypeVar("Reply")
Method = Callable[..., Any]

_NORM_BIT = "norm_bit"
_MINIMUMS = (*MINIMUMS[Phase.TRAIN], *MINIMUMS[Phase.EVALUATE])


@dataclass(frozen=True)
class Names:
    """What one of Flower's APIs calls a strategy's members for a phase."""

    configure: str
    aggregate: str
    metrics_function: str


class Adapter(ABC, Generic[Reply]):
    """Lets a strategy that was written for plain replies run on a cohort's totals.

    The strategy gets a reply for each member, in which the hidden values are stand-ins. Where it
    calls Flower's own sampling or aggregation, a hook of this class comes first. The hook hands
    Flower replies without stand-ins, and hands the true aggregate back. A subclass says what
    replies and models look like on its API.
    """

    names: ClassVar[Mapping[Phase, Names]]

    def __init__(self, run: Run, *, flowers_loop: bool = True) -> None:
        self._run, self._needs = run, run.needs
        self._flowers_evaluation = flowers_loop and has_flowers_own(
            run.needs.layers, self.names[Phase.EVALUATE].aggregate
        )
        self._reading = Reading.MEAN if run.options.needs_only_mean else Reading.ERROR
        self._cohorts: dict[Phase, Cohort] = {}
        """Those whose replies the strategy has."""
        self._aggregation: Aggregation | None = None
        self._overrides: dict[str, Any] = {}
        """What some of the strategy's attributes read as while a method of Flower's runs."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Put the hooks in place."""
        needs, train, evaluate = self._needs, self.names[Phase.TRAIN], self.names[Phase.EVALUATE]
        hooks: dict[str, Method] = {
            train.configure: partial(self._sample, Phase.TRAIN),
            train.aggregate: self._aggregate_updates,
            evaluate.configure: partial(self._sample, Phase.EVALUATE),
            evaluate.aggregate: self._aggregate_evaluations,
        }
        attributes = [train.metrics_function, evaluate.metrics_function, *FRACTIONS.values()]
        views = {name: partial(self._read, name) for name in [*attributes, *_MINIMUMS]}
        with ExitStack() as stack:
            stack.enter_context(intercepted(needs.core, hooks if needs.averages else {}, views))
            if needs.noising:
                hooks = {train.aggregate: self._add_noise}
                stack.enter_context(intercepted(needs.noising, hooks, {}))
            yield

    def finish(self) -> None:
        """Give the strategy the evaluation that is still out, and end the run."""
        self._run.flush()
        self._report_late_evaluations()
        self._run.finish()

    def _read(self, name: str, own: Any) -> Any:
        """Return what one of the strategy's attributes reads as during the run."""
        return self._overrides.get(name, self._needs.raised(own) if name in _MINIMUMS else own)

    @contextmanager
    def _overriding(self, attributes: Mapping[str, Any]) -> Iterator[None]:
        self._overrides = dict(attributes)
        try:
            yield
        finally:
            self._overrides = {}

    # A round.

    def _train(
        self, server_round: int, tasks: Mapping[int, Task], timeout: float | None = None
    ) -> tuple[Cohort, ArrayRecord]:
        """Play the training, and return its cohort and the arrays for each member's reply."""
        self._forget_training()
        cohort = self._run.train(server_round, tasks, timeout)
        self._report_late_evaluations()
        if not cohort.members:
            return cohort, ArrayRecord()
        if remedy := self._why_unusable(cohort):
            self._run.models.aggregated(None)  # Or a resumed run would start from this aggregate.
            raise ConfigError(remedy)
        self._cohorts[Phase.TRAIN], self._aggregation = cohort, Aggregation(self._run)
        return cohort, self._aggregation.in_reply

    def _why_unusable(self, cohort: Cohort) -> str:
        """Say what must change for the strategy to use this training's replies, if anything."""
        options, pending = self._run.options, self._run.training.pending
        assert pending is not None
        assert pending.model is not None
        several = any(spec.name.startswith(OTHER_RECORD) for spec in pending.model.layout.arrays)
        if several and not (options.needs_only_mean and options.reveal == Reveal.EVERY_ROUND):
            return (
                "The replies have several ArrayRecords, which the strategy must average itself. "
                'Pass needs_only_mean=True and reveal="every-round", and every reply holds the '
                "weighted mean of each. To keep the model hidden, put all arrays in one "
                "ArrayRecord, and use FedAvg."
            )
        records = [r for peer in cohort.members for r in cohort.tally.uploads[peer].records]
        # Under needs_only_mean, Flower would take the bits' mean for each node's bit.
        if self._needs.adapts_clipping and any(_NORM_BIT in r.hidden for r in records):
            return (
                f"Adaptive clipping reads each node's {_NORM_BIT!r}, which says whether its update "
                f"was clipped. If the server may, use BlindedPaillierMod(public=[{_NORM_BIT!r}])."
            )
        return ""

    def _conclude(self, model: ArrayRecord | None) -> ArrayRecord | None:
        """Take the model that the strategy made of the training, and return the round's."""
        if self._aggregation:
            model = self._aggregation.conclude(model)
        self._forget_training()
        return model

    def _forget_training(self) -> None:
        """Free the round's mean, which is as large as the model."""
        self._cohorts.pop(Phase.TRAIN, None)
        self._aggregation = None

    def _evaluate(
        self, server_round: int, tasks: Mapping[int, Task], timeout: float | None = None
    ) -> Cohort | None:
        """Play the evaluation. Return None if there is none, or if it is reported late."""
        # A late evaluation saves two trips, but none of the user's code must be able to notice.
        function = self._metrics_function(Phase.EVALUATE)
        unnoticed = not function or is_flowers(function) or is_self_contained(function)
        defer = self._flowers_evaluation and unnoticed
        cohort = self._run.evaluate(server_round, tasks, timeout, defer=defer)
        self._report_late_evaluations()
        if cohort:
            self._cohorts[Phase.EVALUATE] = cohort
        return cohort

    def _report_late_evaluations(self) -> None:
        late = self._run.late_evaluations
        while late:
            self._cohorts[Phase.EVALUATE] = cohort = late.pop(0)
            self._report_evaluation(cohort)

    # The hooks before Flower's own methods. Only the older API passes failures apart.

    def _aggregate_updates(
        self, flowers: Method, server_round: int, replies: Iterable[Reply], *failures: Any
    ) -> Any:
        if not (aggregation := self._aggregation):
            return flowers(server_round, replies, *failures)
        with self._members_among(Phase.TRAIN, replies) as (members, errors):
            arrays = aggregation.for_flower([self._arrays_in(reply) for reply in members])
            bare = [self._bare_update(*pair) for pair in zip(members, arrays, strict=True)]
            model, metrics = flowers(server_round, bare + errors, *failures)
        return self._from_record(aggregation.from_flower(self._to_record(model))), metrics

    def _add_noise(self, flowers: Method, *arguments: Any) -> Any:
        model, metrics = flowers(*arguments)
        if self._aggregation:
            model = self._from_record(self._aggregation.with_model_dtypes(self._to_record(model)))
        return model, metrics

    def _aggregate_evaluations(
        self, flowers: Method, server_round: int, replies: Iterable[Reply], *failures: Any
    ) -> Any:
        cohort = self._cohorts.get(Phase.EVALUATE)
        if not (cohort and cohort.members):
            return flowers(server_round, replies, *failures)
        with self._members_among(Phase.EVALUATE, replies) as (members, errors):
            bare = self._bare_evaluations(cohort, members)
            return flowers(server_round, bare + errors, *failures)

    @contextmanager
    def _members_among(
        self, phase: Phase, replies: Iterable[Reply]
    ) -> Iterator[tuple[list[Reply], list[Reply]]]:
        """Yield the members' replies and the errors.

        Meanwhile Flower's call of the metrics function goes to the members' replies, and not to the
        bare ones that Flower has.
        """
        cohort, replies = self._cohorts[phase], list(replies)
        members = [reply for reply in replies if not self._is_error(reply)]
        cohort.require_whole([self._node_and_weight(reply) for reply in members])
        function = self._metrics_function(phase)

        def on_members(*bare: Any) -> Any:
            self._overrides.clear()  # The user's function may read its own strategy.
            return self._aggregate_metrics(function, cohort, members)

        with self._overriding({self.names[phase].metrics_function: on_members} if function else {}):
            yield members, [reply for reply in replies if self._is_error(reply)]

    def _metrics_function(self, phase: Phase) -> Any:
        return getattr(self._needs.core, self.names[phase].metrics_function, None)

    # What differs between the APIs.

    @abstractmethod
    def _sample(self, phase: Phase, flowers: Method, *arguments: Any) -> Any:
        """Have Flower configure a phase, for the nodes that the run draws."""

    @abstractmethod
    def _report_evaluation(self, cohort: Cohort) -> None:
        """Have the strategy aggregate an evaluation, and put the result in the history."""

    @abstractmethod
    def _aggregate_metrics(self, function: Method, cohort: Cohort, members: Sequence[Reply]) -> Any:
        """Return what the metrics function would for the members' true values."""

    @abstractmethod
    def _is_error(self, reply: Reply) -> bool: ...

    @abstractmethod
    def _node_and_weight(self, reply: Reply) -> tuple[int, Any]: ...

    @abstractmethod
    def _arrays_in(self, reply: Reply) -> ArrayRecord | None: ...

    @abstractmethod
    def _bare_update(self, reply: Reply, arrays: ArrayRecord) -> Reply:
        """Return a reply with only its weight and these arrays."""

    @abstractmethod
    def _bare_evaluations(self, cohort: Cohort, members: Sequence[Reply]) -> list[Reply]:
        """Return the replies with nothing hidden in them."""

    @abstractmethod
    def _to_record(self, model: Any) -> ArrayRecord | None: ...

    @abstractmethod
    def _from_record(self, model: ArrayRecord | None) -> Any: ...
