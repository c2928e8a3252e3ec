"""A training as the server holds it: one key and its line of models."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol, Self

from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol.messages import Reveal
from flower_ppfl.core.protocol.models import GlobalModel, empty_model, unpack_arrays
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.groups import Groups
from flower_ppfl.core.protocol.server.rounds import Contributor, Round


@dataclass(frozen=True)
class Snapshot:
    """The global model after a round."""

    round: int
    model: GlobalModel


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
    key: Key | None = None
    groups: Groups = field(default_factory=list)
    evaluated: bytes = b""
    """The last model whose evaluation was put to the blinders."""
    decided: list[Round] = field(default_factory=list)
    """Verdicts that nobody has acted on yet. They are stored, so that a crash loses none."""
    rejected: dict[int, Round] = field(default_factory=dict, init=False)
    """This session's failed rounds, by number."""
    revealed: Arrays | None = field(default=None, init=False, repr=False)
    """The values of the last aggregate, once the key is closed over it."""

    @classmethod
    def begin(cls, initial: Arrays, store: "TrainingStore") -> Self:
        start, body = GlobalModel.plain(initial) if initial else (empty_model(), b"")
        store.put(start, body)
        return cls(store, start, Snapshot(0, start))

    @property
    def candidate(self) -> Snapshot | None:
        """The hidden aggregate that nodes have yet to check."""
        pending = self.pending
        if pending and pending.model and pending.mean is None:
            return Snapshot(pending.number, pending.model)
        return None

    @property
    def mean(self) -> Arrays | None:
        """The mean that the server has read, and that the strategy has yet to make a model of."""
        return self.pending.mean if self.pending else None

    @property
    def newest(self) -> Snapshot:
        return self.candidate or self.good

    @property
    def models(self) -> list[GlobalModel]:
        """Those whose bodies must be kept."""
        return [self.start, self.good.model, self.newest.model]

    @property
    def last_failure(self) -> Round | None:
        """The last round that was played, if it failed."""
        last = next(reversed(self.rejected.values()), None)
        number = self.pending.number if self.pending else self.good.round
        return last if last and last.number > number else None

    def was_rejected(self, model: GlobalModel) -> bool:
        return any(failed.model == model for failed in self.rejected.values())

    def read(self) -> Arrays | None:
        """Return the newest model's values, if the server has them."""
        model = self.newest.model
        if model.aggregate:
            return self.revealed
        return unpack_arrays(model.layout, self.store.body(model))

    def propose(self, unblinded: Round) -> None:
        """Make a round the pending one. Its mean is not stored before the strategy accepts it."""
        self.pending = unblinded
        if self.candidate:
            self.save()

    def accept(self, arrays: Arrays | None = None) -> None:
        """Let the pending round enter the model. ``arrays`` stand in for a mean that was read."""
        accepted, self.pending = self.pending, None
        assert accepted is not None
        assert accepted.model is not None
        model = accepted.model
        if accepted.mean is not None:
            model = self._plain(accepted.mean if arrays is None else arrays, accepted.number, model)
        accepted.accept()
        self.good = Snapshot(accepted.number, model)
        self.rejected.pop(accepted.number, None)
        self.decided.append(accepted)
        self.save()

    def reject(self, failed: Round, problem: str, cohort: tuple[Contributor, ...] = ()) -> None:
        failed.reject(problem, cohort)
        if failed is self.pending:
            self.pending = None
        self.rejected[failed.number] = failed
        self.decided.append(failed)
        self.save()

    def replace_good(self, arrays: Arrays) -> None:
        """Put a plain model in the good one's place, under the same round."""
        good = self.good
        self.good = Snapshot(good.round, self._plain(arrays, good.round, good.model))
        self.save()

    def save(self) -> None:
        self.store.save(self)

    def _plain(self, arrays: Arrays, number: int, source: GlobalModel) -> GlobalModel:
        model, body = GlobalModel.plain(arrays, number, source.inputs)
        self.store.put(model, body)
        return model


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
