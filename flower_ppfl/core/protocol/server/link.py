"""Trips to the nodes: orders go out as requests, and only authentic results come back."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import blinding, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.identity import verified
from flower_ppfl.core.protocol.models import bodies_digest
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Failure, Fault, State
from flower_ppfl.errors import MalformedError, VerificationError
from flower_ppfl.logs import logger

R = TypeVar("R", covariant=True)

_RESULTS: dict[type, Any] = {
    m.Greet: m.Hello,
    m.Enrol: m.Enrolled,
    m.Work: m.WorkResult,
    m.Unblind: m.Unblinded,
    m.Save: m.Done,
    m.End: m.Done | m.Disclosed,
    m.Close: m.Closed,
    m.Disclose: m.Disclosed,
}
_BRIEF = (m.Greet, m.Enrol, m.Unblind, m.Close)


class Transport(Protocol):
    """The network and its clock."""

    @property
    def simulated(self) -> bool:
        """Whether all nodes run in Flower's simulation, and so start together and run alike."""

    def node_ids(self) -> list[int]: ...

    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...

    def send(self, packets: Mapping[int, tuple[m.Packet, object]]) -> dict[str, int]:
        """Send each packet, inside its carrier if it has one. Return each message id's node."""

    def receive(
        self, pending: Mapping[str, int], deadline: Callable[[], float]
    ) -> Iterator[tuple[int, m.Packet | Failure]]:
        """Yield one reply for each message. The deadline may move with each reply."""


@dataclass(frozen=True, repr=False)
class Dispatch:
    """An order, and what travels with it."""

    order: m.Order
    bodies: m.Bodies = field(default_factory=dict)
    carrier: object = None
    """The app's own message, if the order goes inside one."""


@dataclass(frozen=True, repr=False)
class Received(Generic[R]):
    """An authentic result, of the kind that was asked for."""

    result: R
    bodies: m.Bodies


@dataclass(frozen=True)
class Step:
    """What one trip cost. Bytes are summed over the nodes."""

    name: str
    seconds: float
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True)
class _Asked:
    peer: Peer
    request: bytes
    expected: Any
    attachments: tuple[bytes, ...]
    granted: bool


@dataclass
class Trip:
    """Requests that have been sent."""

    step: str
    started: float
    asked: dict[int, _Asked]
    pending: dict[str, int]
    bytes_sent: int
    brief: bool
    """Whether its orders take a node little time, once the node gets to them."""
    grace: float | None = None
    """With this, the wait ends so long after the last reply, whatever the timeout."""


@dataclass
class Link:
    """Sends orders under one session's terms, and checks what comes back."""

    transport: Transport
    terms: m.Terms
    public_key: PublicKey | None
    round: int = 0
    """The one being played. Back-offs are counted in rounds."""
    steps: list[Step] = field(default_factory=list)
    slowest: float = 0
    """The longest wait that ended in the answer to a brief order."""

    @property
    def key_id(self) -> bytes | None:
        return blinding.key_id(self.public_key) if self.public_key else None

    def ask(
        self, step: str, dispatches: Mapping[Peer, Dispatch], timeout: float
    ) -> dict[Peer, Received[Any] | Failure]:
        return dict(self.receive(self.send(step, dispatches), timeout))

    def send(self, step: str, dispatches: Mapping[Peer, Dispatch]) -> Trip:
        asked, packets, key_id, started = {}, {}, self.key_id, self.transport.now()
        for peer, dispatch in dispatches.items():
            attachments = tuple(peer.holdings.attachments[: m.MAX_ATTACHMENTS])
            # A greeting may reach a node that has lost the key which the grant was sealed to.
            grant = None if isinstance(dispatch.order, m.Greet) else peer.holdings.key_grant
            request = m.Request(
                self.terms, os.urandom(16), key_id, grant, attachments, dispatch.order
            )
            frame = wire.encode(request)
            head = wire.encode(m.Envelope(frame, digest("request", frame)))
            packets[peer.node_id] = m.Packet(head, dispatch.bodies), dispatch.carrier
            expected = _RESULTS[type(dispatch.order)]
            asked[peer.node_id] = _Asked(
                peer, digest("envelope", head), expected, attachments, bool(grant)
            )
        pending = self.transport.send(packets) if packets else {}
        size = sum(packet.size for packet, _ in packets.values())
        brief = all(isinstance(dispatch.order, _BRIEF) for dispatch in dispatches.values())
        return Trip(step, started, asked, pending, size, brief)

    def receive(
        self, trip: Trip, timeout: float, *, rolling: bool = False
    ) -> Iterator[tuple[Peer, Received[Any] | Failure]]:
        """Yield each node's answer as it arrives, so that the caller can let it go.

        A ``rolling`` timeout starts afresh at each reply.
        """
        if not trip.asked:
            return
        started = last = self.transport.now()
        received, trip.grace = 0, timeout if rolling else trip.grace

        def deadline() -> float:
            return started + timeout if trip.grace is None else last + trip.grace

        for node_id in trip.asked.keys() - trip.pending.values():
            yield trip.asked[node_id].peer, Failure(Fault.OFFLINE)
        for node_id, reply in self.transport.receive(trip.pending, deadline):
            asked = trip.asked[node_id]
            received += reply.size if isinstance(reply, m.Packet) else 0
            answer = _read(asked, reply) if isinstance(reply, m.Packet) else reply
            asked.peer.standing.note_silence(answer == Failure(Fault.SILENT))
            if trip.brief and isinstance(answer, Received):
                self.slowest = max(self.slowest, self.transport.now() - last)
            last = self.transport.now()
            if isinstance(answer, Received):
                asked.peer.holdings.note_received(asked.attachments)
                if asked.granted:
                    asked.peer.holdings.note_key()
            yield asked.peer, answer
            del answer, reply  # An upload is large, and the next may be long in coming.
        self.steps.append(
            Step(trip.step, self.transport.now() - started, trip.bytes_sent, received)
        )

    def note_failure(self, peer: Peer, step: str, failure: Failure, *, vital: bool = False) -> None:
        """Apply a failure to the node's standing, and say what follows."""
        standing = peer.standing
        if standing.failed(step, failure, self.round, vital=vital):
            how_long = {State.BARRED: "for the rest of the run", State.BACKED_OFF: "for now"}
            logger.warning(
                "Leaving out %s %s: %s.",
                peer,
                how_long.get(standing.state, f"at '{step}'"),
                failure,
            )


def _read(asked: _Asked, packet: m.Packet) -> Received[Any] | Failure:
    try:
        signed = wire.decode(m.Signed, packet.head)
        reply = verified(m.Reply, signed)
        if reply.request != asked.request:
            raise MalformedError("it answers another request, or a damaged one")
        result = reply.result
        if asked.peer.greeting and signed.signer != asked.peer.identity:
            # A node that cannot read its folder has no identity to sign with.
            unreadable = result == m.Refusal(m.Reason.STORAGE)
            return Failure(m.Reason.STORAGE if unreadable else Fault.OTHER_IDENTITY)
        if isinstance(result, m.Refusal):
            return Failure(result.reason, culprits=result.culprits, signer=signed.signer)
        if not isinstance(result, asked.expected) or reply.bodies != bodies_digest(packet.bodies):
            raise MalformedError("it is of the wrong kind, or its body is damaged")
        if isinstance(result, m.Hello):
            verified(m.Card, result.card)
            if result.card.signer != signed.signer:
                raise MalformedError("it shows another node's card")
    except wire.VersionError as error:
        return Failure(Fault.VERSION, str(error))
    except (MalformedError, VerificationError) as error:
        return Failure(Fault.GARBLED, str(error))
    return Received(result, packet.bodies)
