"""Reading the model headers of releases 0.1 (version 1) and 0.2 (version 2).

They held the whole attempt, as that version's wire had it. These classes must never change.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.headers import (
    AggregateHeader,
    Digest,
    Encoding,
    Members,
    Name,
    NodeKey,
    Nonce,
    Origin,
    PlainHeader,
)

_Tag = Annotated[bytes, wire.Size(1, exact=True)]


@dataclass(frozen=True)
class _Blinder:
    identity: NodeKey
    secret_id: Digest


@dataclass(frozen=True)
class _Position:
    key_id: Nonce
    round: int
    phase: _Tag
    number: int
    model: Digest
    generation: int
    blinders: tuple[_Blinder, ...]


@dataclass(frozen=True)
class _Attempt1:
    session: Nonce
    run_id: int
    reveal: _Tag
    min_cohort: int
    cipher: Name
    key_bits: int
    parameters: int
    layout: Digest
    position: _Position
    deadline: int


@dataclass(frozen=True)
class _Sum1:
    attempt: _Attempt1
    cohort: Members


@dataclass(frozen=True)
class _Header1:
    layout: Layout
    sum: _Sum1 | None
    body: Digest


@dataclass(frozen=True)
class _Attempt2:
    session: Nonce
    run_id: int
    summing: bool
    reveal: _Tag
    min_cohort: int
    cipher: Name
    key_bits: int
    start: Digest
    max_change: float | None
    position: _Position
    width: _Tag
    least_mean_weight: float
    most_total_weight: float
    from_zero: tuple[str, ...]
    deadline: int


@dataclass(frozen=True)
class _Sum2:
    attempt: _Attempt2
    cohort: Members
    encoding: Encoding
    body: Digest


class _Plain(PlainHeader):
    version: ClassVar[int] = 2
    """Version 1 hashed a body alike."""


@dataclass(frozen=True)
class _Header2:
    content: _Plain | _Sum2


class _OldOrigin(Origin):
    @property
    def id(self) -> bytes:
        """The hash of the attempt's own frame was its id."""
        return self.details


class _Aggregate1(AggregateHeader):
    version: ClassVar[int] = 1


class _Aggregate2(AggregateHeader):
    version: ClassVar[int] = 2


def read_header(frame: bytes) -> PlainHeader | AggregateHeader | None:
    """Return None unless the frame is of one of these versions."""
    if wire.has_version(frame, 1):
        old = wire.decode(_Header1, frame, 1)
        if old.sum is None:
            return _Plain(0, old.layout, (), old.body)
        encoding = Encoding(old.layout, 0, b"", ())  # The layout alone gave the plan.
        return _Aggregate1(_origin(old.sum.attempt, 1, None), old.sum.cohort, encoding, old.body)
    if wire.has_version(frame, 2):
        if isinstance(header := wire.decode(_Header2, frame, 2).content, PlainHeader):
            return header
        origin = _origin(header.attempt, 2, header.attempt.max_change)
        return _Aggregate2(origin, header.cohort, header.encoding, header.body)
    return None


def empty_frame() -> bytes:
    """Nodes know a training of release 0.1, which had no starting model, by this frame's id."""
    return wire.encode(_Header2(_Plain(0, Layout(()), (), digest("body", b""))), 2)


def _origin(attempt: _Attempt1 | _Attempt2, version: int, max_change: float | None) -> Origin:
    position = attempt.position
    return _OldOrigin(
        terms=bytes(32),
        details=digest("attempt", wire.encode(attempt, version)),
        run_id=attempt.run_id,
        round=position.round,
        generation=position.generation,
        previous=position.model,
        blinders=len(position.blinders),
        min_cohort=attempt.min_cohort,
        cipher=attempt.cipher,
        max_change=max_change,
    )
