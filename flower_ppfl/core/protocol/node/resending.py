"""When a node may upload the same update again.

Two sums of one set of updates would differ by exactly the missing ones. A blinder answers once for
each phase, so they cannot both be had while every two attempts have an honest blinder in common,
with the same secret.
"""

from dataclasses import dataclass, replace
from typing import Annotated

from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.headers import Digest
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.context import Node
from flower_ppfl.core.protocol.node.host import NodeStorage
from flower_ppfl.core.protocol.node.policy import Refused


@dataclass(frozen=True)
class _Blinders:
    members: Annotated[tuple[m.BlinderId, ...], wire.Size(m.MAX_BLINDERS)]


@dataclass(frozen=True)
class Sent:
    """What a node's newest update of one phase answers, and the attempts under which it left."""

    terms: Digest
    exchange: Digest
    """Names the node's exchange key, which the end of a session erases along with this record."""
    key_id: m.KeyId
    round: int
    model: Digest
    config: Digest
    attempts: Annotated[tuple[_Blinders, ...], wire.Size(m.MAX_ATTEMPTS)] = ()

    @property
    def id(self) -> bytes:
        return digest("sent", wire.encode(replace(self, attempts=())))


def describe(node: Node, attempt: m.Attempt, config: bytes) -> Sent:
    """Return the record for an update under this attempt. Call it before the update is touched."""
    with node.store.session_table() as table:
        exchange = grants.exchange_id(table)
    return Sent(attempt.terms.id, exchange, attempt.key_id, attempt.round, attempt.model, config)


def last_sent(store: NodeStorage, phase: m.Phase) -> Sent | None:
    with store.session_table() as table:
        frame = table.get(f"sent/{phase}")
    return wire.decode(Sent, frame) if frame else None


def is_repeat(store: NodeStorage, attempt: m.Attempt) -> bool:
    """Tell whether the node has already worked for this round. It never does so twice."""
    sent = last_sent(store, attempt.phase)
    return sent is not None and attempt.round <= sent.round


def admit(node: Node, attempt: m.Attempt, new: Sent, *, shares_noise: bool) -> None:
    """Put the attempt on disk, or refuse it."""
    entry = f"sent/{attempt.phase}"
    with node.store.session_table() as table:
        if grants.exchange_id(table) != new.exchange:  # Another process has ended the session.
            raise Refused(m.Reason.NO_SECRETS)
        sent = wire.decode(Sent, frame) if (frame := table.get(entry)) else new
        sent = new if attempt.round > sent.round else sent
        if sent.id != new.id or len(sent.attempts) == m.MAX_ATTEMPTS:
            raise Refused(m.Reason.NO_RESEND)
        for earlier in sent.attempts:
            lost = [blinder for blinder in earlier.members if blinder not in attempt.blinders]
            # The operator trusts its pinned blinders alone, and shared noise trusts no single one.
            needed = [b for b in lost if shares_noise or b.identity in node.policy.blinders]
            if needed or len(lost) == len(earlier.members):
                raise Refused(m.Reason.NO_RESEND)
        attempts = (*sent.attempts, _Blinders(attempt.blinders))
        table[entry] = wire.encode(replace(sent, attempts=attempts))
