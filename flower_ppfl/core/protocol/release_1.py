"""Model headers of protocol version 1, which the checkpoints of release 0.1 hold."""

from dataclasses import dataclass
from typing import Annotated

from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire

VERSION = 1


@dataclass(frozen=True)
class Terms:
    session: m.Nonce
    run_id: int
    reveal: m.Reveal
    min_cohort: int
    cipher: m.Name
    key_bits: int
    parameters: int
    layout: m.Digest


@dataclass(frozen=True)
class Attempt:
    terms: Terms
    key_id: m.KeyId
    round: int
    phase: m.Phase
    number: int
    model: m.Digest
    generation: int
    blinders: Annotated[tuple[m.Blinder, ...], wire.Size(m.MAX_BLINDERS)]
    deadline: int

    @property
    def id(self) -> bytes:
        return digest("attempt", wire.encode(self, VERSION))


@dataclass(frozen=True)
class Origin:
    attempt: Attempt
    cohort: Annotated[tuple[m.Member, ...], wire.Size(MAX_NODES)]


@dataclass(frozen=True)
class ModelHeader:
    layout: Layout
    origin: Origin | None
    body: m.Digest


@dataclass(frozen=True)
class AggregateHeader:
    """As today's, with a layout in place of an encoding: there was one plan for all."""

    attempt: Attempt
    cohort: tuple[m.Member, ...]
    layout: Layout
    body: bytes


def read_header(frame: bytes) -> m.PlainHeader | AggregateHeader:
    old = wire.decode(ModelHeader, frame, VERSION)
    if old.origin is None:
        return m.PlainHeader(0, old.layout, (), old.body)
    return AggregateHeader(old.origin.attempt, old.origin.cohort, old.layout, old.body)
