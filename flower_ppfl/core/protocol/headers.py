"""The header of a global model: all that a key holder needs to check and open the model's body.

Checkpoints store headers, and ids are hashes of them. So this format has a version of its own, and
holds none of the classes in `messages`, which may change with each release. To change it, keep a
reader for this version in `old_headers`.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, ClassVar

from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.wire import Size

VERSION = 3
MAX_INPUTS = 16
MAX_INPUT_BYTES = 2**20
MAX_NAME_BYTES = 256

Nonce = Annotated[bytes, Size(16, exact=True)]
Digest = Annotated[bytes, Size(32, exact=True)]
NodeKey = Annotated[bytes, Size(32, exact=True)]
Name = Annotated[str, Size(MAX_NAME_BYTES)]
Blob = Annotated[bytes, Size(wire.MAX_FRAME_BYTES)]


@dataclass(frozen=True)
class Member:
    """The public side of one upload."""

    identity: NodeKey
    nonce: Nonce
    weight: float


@dataclass(frozen=True)
class Input:
    """One part of what the model's inputs mean. Equal values are sealed to equal bytes."""

    name: Name
    sealed: Annotated[bytes, Size(MAX_INPUT_BYTES)] = field(repr=False)


Members = Annotated[tuple[Member, ...], Size(MAX_NODES)]
Inputs = Annotated[tuple[Input, ...], Size(MAX_INPUTS)]


@dataclass(frozen=True)
class Encoding:
    """Uploads add up only if this is the same for all."""

    layout: Layout
    words: int
    sealed_plan: Blob = field(repr=False)
    inputs: Inputs

    @cached_property
    def id(self) -> bytes:
        return self.id_under(VERSION)

    def frame(self, version: int = wire.VERSION) -> bytes:
        return wire.with_version(self._frame, version)

    def id_under(self, version: int) -> bytes:
        return digest("encoding", self.frame(version))

    @cached_property
    def _frame(self) -> bytes:
        """Made once, as a layout can have thousands of arrays."""
        return wire.encode(self)


@dataclass(frozen=True)
class Origin:
    """What nodes must know of the attempt that made an aggregate.

    Its hash is the attempt's id. The check on the sum is keyed by that, so the server can change
    none of these fields.
    """

    terms: Digest
    details: Digest
    """Of the attempt's own frame."""
    run_id: int
    round: int
    generation: int
    previous: Digest
    """The global model that the cohort trained on."""
    blinders: int
    min_cohort: int
    cipher: Name
    max_change: float | None

    @cached_property
    def id(self) -> bytes:
        return digest("attempt", wire.encode(self, VERSION))


@dataclass(frozen=True)
class PlainHeader:
    version: ClassVar[int] = VERSION

    round: int
    layout: Layout
    inputs: Inputs
    body: Digest


@dataclass(frozen=True)
class AggregateHeader:
    version: ClassVar[int] = VERSION
    """Members and encodings enter the check on the sum as frames of this version."""

    origin: Origin
    cohort: Members
    encoding: Encoding
    body: Digest


@dataclass(frozen=True)
class ModelHeader:
    content: PlainHeader | AggregateHeader
