"""When a node may upload the same update again.

Two sums of one set of updates would differ by exactly the missing ones. A blinder answers once for
each phase, so they cannot both be had while every two attempts have a blinder in common.
"""

from dataclasses import dataclass, replace
from typing import Annotated

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.headers import Digest
from flower_ppfl.core.protocol.node.host import NodeStorage
from flower_ppfl.core.protocol.node.policy import Refused


@dataclass(frozen=True)
class _Blinders:
    members: Annotated[tuple[m.BlinderId, ...], wire.Size(m.MAX_BLINDERS)]


@dataclass(frozen=True)
class Sent:
    """The attempts under which a node's newest update of one phase has left it."""

    terms: Digest
    key_id: m.KeyId
    round: int
    model: Digest
    config: Digest
    attempts: Annotated[tuple[_Blinders, ...], wire.Size(m.MAX_ATTEMPTS)] = ()


def last_sent(store: NodeStorage, phase: m.Phase) -> Sent | None:
    with store.session_table() as table:
        frame = table.get(f"sent/{phase}")
    return wire.decode(Sent, frame) if frame else None


def is_repeat(store: NodeStorage, attempt: m.Attempt) -> bool:
    """Tell whether the node has already worked for this round. It never does so twice."""
    sent = last_sent(store, attempt.phase)
    return sent is not None and attempt.round <= sent.round


def admit(store: NodeStorage, attempt: m.Attempt, config: bytes, *, shares_noise: bool) -> None:
    """Put the attempt on disk, or refuse it."""
    entry = f"sent/{attempt.phase}"
    new = Sent(attempt.terms.id, attempt.key_id, attempt.round, attempt.model, config)
    with store.session_table() as table:
        sent = wire.decode(Sent, frame) if (frame := table.get(entry)) else new
        sent = new if attempt.round > sent.round else sent
        if replace(sent, attempts=()) != new or len(sent.attempts) == m.MAX_ATTEMPTS:
            raise Refused(m.Reason.NO_RESEND)
        for earlier in sent.attempts:
            kept = [blinder in attempt.blinders for blinder in earlier.members]
            # Shared noise protects a node only inside one sum, so it trusts no single blinder.
            if not (all(kept) if shares_noise else any(kept)):
                raise Refused(m.Reason.NO_RESEND)
        attempts = (*sent.attempts, _Blinders(attempt.blinders))
        table[entry] = wire.encode(replace(sent, attempts=attempts))
