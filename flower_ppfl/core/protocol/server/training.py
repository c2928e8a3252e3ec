"""A training as the server holds it: one key and its line of models."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Protocol, Self

from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol.headers import Input
from flower_ppfl.core.protocol.messages import Reveal
from flower_ppfl.core.protocol.models import GlobalModel, empty_model, unpack_arrays
from flower_ppfl.core.protocol.outcome import Arrays, Metrics
from flower_ppfl.core.protocol.server.groups import Groups
from flower_ppfl.core.protocol.server.rounds import Contributor, Round
from flower_ppfl.errors import ConfigError


@dataclass(eq=False)
class Snapshot:
    """The global model after a round, and what a run needs to go on from it."""

    round: int
    model: GlobalModel
    state: GlobalModel | None = None
    """The strategy's state, if it has any. It is stored as a plain model is."""
    finished: bool = True
    """Whether ``state`` is from after the round's evaluation, and not from before it."""
    evaluation: Metrics = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluated:
    """The last model whose evaluation was put to the blinders, who allow it only this cohort."""

    model_id: bytes = b""
    cohort: frozenset[bytes] = frozenset()
    times: int = 0


@dataclass(frozen=True)
class Criterion:
    """Which federated evaluation is best."""

    metric: str
    lowest: bool

    def prefers(self, new: Snapshot, best: Snapshot | None) -> bool:
        """NaN is never best, and a tie keeps the earlier round."""
        value = new.evaluation.get(self.metric)
        if not isinstance(value, int | float):
            numbers = [name for name, v in new.evaluation.items() if not isinstance(v, list)]
            raise ConfigError(
                f"The evaluation of round {new.round} has no number {self.metric!r}, which "
                f"keep_best needs. Report it from every node, or choose one of {numbers}."
            )
        before = best.evaluation.get(self.metric) if best else None
        if not isinstance(before, int | float) or math.isnan(before):
            return not math.isnan(value)
        return value < before if self.lowest else value > before


class Stage(Enum):
    OPEN = "open"
    FINISHED = "finished"
    """Its last run ended well. It can still be resumed by its id."""
    CLOSED = "closed"
    """Its last model was revealed, and the nodes train no more under its key."""


@dataclass
class Key:
    """The life of a training's key."""

    public: PublicKey
    made_for: Reveal | None
    """Unknown if release 0.1 made it."""
    stage: Stage = Stage.OPEN

    @property
    def id(self) -> str:
        """It names the training, and the key's folder on each node."""
        return blinding.key_id(self.public).hex()


@dataclass(eq=False)
class Training:
    """The one holder of the global model.

    The server cannot check a sum, so it keeps the ``good`` model until nodes have checked the next.
    """

    store: "TrainingStore"
    start: GlobalModel
    good: Snapshot
    pending: Round | None = None
    """The round that is unblinded and has no verdict yet."""
    candidate: Snapshot | None = None
    """The pending round's hidden aggregate, which nodes have yet to check."""
    best: Snapshot | None = None
    final_id: bytes = b""
    """The model that the last run ended on, until another round is played."""
    key: Key | None = None
    groups: Groups = field(default_factory=list)
    members: set[bytes] | None = field(default_factory=set)
    """The nodes that were sent work in any run. None if a release before 0.3 did not say."""
    evaluated: Evaluated = field(default_factory=Evaluated)
    decided: list[Round] = field(default_factory=list)
    """Verdicts that nobody has acted on yet. They are stored, so that a crash loses none."""
    rejected: dict[int, Round] = field(default_factory=dict, init=False)
    """This session's failed rounds, by number."""
    revealed: Arrays | None = field(default=None, init=False, repr=False)
    """The values of the final aggregate, once nodes have disclosed them."""
    under_evaluation: Snapshot | None = field(default=None, init=False)
    """It may yet be best, so its body is kept even if the strategy replaces it."""
    capture: Callable[[], Arrays] = field(default=dict, init=False)
    """Returns the strategy's state, which is stored in the same write as the model."""
    _uncommitted: bool = field(default=False, init=False)

    @classmethod
    def begin(cls, initial: Arrays, store: "TrainingStore") -> Self:
        start, body = GlobalModel.plain(initial) if initial else (empty_model(), b"")
        store.put(start, body)
        return cls(store, start, Snapshot(0, start))

    @property
    def stored_candidate(self) -> Snapshot | None:
        """A round is stored only once the strategy has aggregated it, and so has its state."""
        return None if self._uncommitted else self.candidate

    @property
    def mean(self) -> Arrays | None:
        """The mean that the server has read, and that the strategy has yet to make a model of."""
        return self.pending.mean if self.pending else None

    @property
    def newest(self) -> Snapshot:
        return self.candidate or self.good

    @property
    def final(self) -> Snapshot:
        """The model that the run ends on."""
        return self.best if self.best and self.best.model.id == self.final_id else self.newest

    @property
    def models(self) -> list[GlobalModel]:
        """Those whose bodies must be kept."""
        kept = [s for s in (self.good, self.candidate, self.best, self.under_evaluation) if s]
        states = [s.state for s in (self.good, self.candidate) if s and s.state]
        return [self.start, *(snapshot.model for snapshot in kept), *states]

    @property
    def last_failure(self) -> Round | None:
        """The last round that was played, if it failed."""
        last = next(reversed(self.rejected.values()), None)
        number = self.pending.number if self.pending else self.good.round
        return last if last and last.number > number else None

    def was_rejected(self, model: GlobalModel) -> bool:
        return any(failed.model == model for failed in self.rejected.values())

    def read(self, snapshot: Snapshot | None = None) -> Arrays | None:
        """Return the values of a model, by default the newest, if the server has them."""
        snapshot = snapshot or self.newest
        if snapshot.model.aggregate:
            return self.revealed if snapshot is self.final else None
        return self._values(snapshot.model)

    def read_state(self) -> Arrays:
        return self._values(state) if (state := self.newest.state) else {}

    def propose(self, unblinded: Round) -> None:
        """Make a round the pending one. Nothing is stored before `commit`."""
        assert unblinded.model is not None
        self.pending, self.final_id, self._uncommitted = unblinded, b"", True
        if unblinded.mean is None:
            self.candidate = Snapshot(unblinded.number, unblinded.model, finished=False)

    def commit(self, arrays: Arrays | None = None) -> None:
        """Store the pending round, now that the strategy has aggregated it.

        A mean that the server has read enters the model with that, or else ``arrays`` do.
        """
        if not (self._uncommitted and (pending := self.pending)):
            return
        assert pending.model is not None
        state, self._uncommitted = self._captured(), False
        if self.candidate:
            self.candidate.state = state
            self.save()
        else:
            values = pending.mean if arrays is None else arrays
            model = self._plain(values or {}, pending.number, pending.model.inputs)
            self.candidate = Snapshot(pending.number, model, state, finished=False)
            self.accept()

    def finish_round(self) -> None:
        """Store the strategy's state as the newest round's evaluation has left it."""
        if not (newest := self.newest).finished:
            newest.state, newest.finished = self._captured(), True
            self.save()

    def accept(self) -> None:
        """Let the pending round enter the model."""
        accepted, good = self.pending, self.candidate
        assert accepted is not None
        assert good is not None
        accepted.accept()
        self.good, self.pending, self.candidate = good, None, None
        self.rejected.pop(accepted.number, None)
        self.decided.append(accepted)
        self.save()

    def reject(self, failed: Round, problem: str, cohort: tuple[Contributor, ...] = ()) -> None:
        failed.reject(problem, cohort)
        if failed is self.pending:
            self.pending = self.candidate = None
        self.rejected[failed.number] = failed
        self.decided.append(failed)
        self.save()

    def replace_good(self, arrays: Arrays, *, same_values: bool = False) -> None:
        """Put a plain model in the good one's place, under the same round."""
        good = self.good
        model = self._plain(arrays, good.round, good.model.inputs)
        self.good = replace(good, model=model, evaluation=good.evaluation if same_values else {})
        self.save()

    def end_on(self, final: Snapshot) -> None:
        """Store the choice, so that a run which resumes the end makes the same."""
        self.final_id = final.model.id
        self.save()

    def note_member(self, identity: bytes) -> None:
        if self.members is not None:
            self.members.add(identity)

    def note_evaluation(
        self, snapshot: Snapshot, metrics: Metrics, best_by: Criterion | None
    ) -> None:
        snapshot.evaluation = metrics
        if best_by and best_by.prefers(snapshot, self.best):
            self.best = snapshot

    def save(self) -> None:
        self.store.save(self)

    def _captured(self) -> GlobalModel | None:
        return self._plain(state, 0, ()) if (state := self.capture()) else None

    def _plain(self, arrays: Arrays, number: int, inputs: tuple[Input, ...]) -> GlobalModel:
        model, body = GlobalModel.plain(arrays, number, inputs)
        self.store.put(model, body)
        return model

    def _values(self, model: GlobalModel) -> Arrays:
        return unpack_arrays(model.layout, self.store.body(model))


class TrainingStore(Protocol):
    """Holds the models' bodies, so that they need not stay in memory."""

    def put(self, model: GlobalModel, body: bytes) -> None: ...

    def body(self, model: GlobalModel) -> bytes: ...

    def save(self, training: Training) -> None:
        """Make the training durable, and drop the bodies that it no longer names."""


class MemoryStore:
    """For a sum, which leaves nothing behind."""

    def __init__(self) -> None:
        self._bodies: dict[bytes, bytes] = {}

    def put(self, model: GlobalModel, body: bytes) -> None:
        self._bodies[model.id] = body

    def body(self, model: GlobalModel) -> bytes:
        return self._bodies[model.id]

    def save(self, training: Training) -> None:
        self._bodies = {model.id: self._bodies[model.id] for model in training.models}
