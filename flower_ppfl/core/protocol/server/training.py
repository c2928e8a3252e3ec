"""A training as the server holds it: one key and its line of models."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol, Self

from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol.messages import Reveal
from flower_ppfl.core.protocol.models import GlobalModel, empty_model
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.groups import Groups


@dataclass(frozen=True)
class Contributor:
    """A member of a cohort, with the attachments of its greeting and its upload."""

    node_id: int
    identity: bytes
    greeting: bytes
    weight: float
    attachment: bytes


@dataclass(frozen=True)
class Snapshot:
    round: int
    model: GlobalModel
    cohort: tuple[Contributor, ...] = ()


@dataclass(frozen=True)
class Verdict:
    """How a round ended. It has a cohort if it entered the model, and a problem if not."""

    run_id: int
    round: int
    cohort: tuple[Contributor, ...] = ()
    problem: str = ""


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


@dataclass
class Training:
    """The server cannot check a sum, so it keeps the ``good`` model until nodes have."""

    start: GlobalModel
    good: Snapshot
    candidate: Snapshot | None = None
    key: Key | None = None
    groups: Groups = field(default_factory=list)
    evaluated: bytes = b""
    """The last model whose evaluation was put to the blinders."""
    verdicts: list[Verdict] = field(default_factory=list)
    """Those that nobody has acted on yet. They are stored, so that a crash loses none."""

    @classmethod
    def begin(cls, initial: Arrays, store: "TrainingStore") -> Self:
        start, body = GlobalModel.plain(initial) if initial else (empty_model(), b"")
        store.put(start, body)
        return cls(start, Snapshot(0, start))

    @property
    def newest(self) -> Snapshot:
        return self.candidate or self.good

    @property
    def models(self) -> list[GlobalModel]:
        return [self.start, self.good.model, self.newest.model]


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
