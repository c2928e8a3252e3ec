"""One trip to the nodes: orders go out as requests, and only authentic results come back."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, Protocol, TypeVar

from flower_ppfl.core.ciphers.keys import PublicKey
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import blinding, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.identity import verified
from flower_ppfl.core.protocol.models import GlobalModel, body_digest
from flower_ppfl.errors import MalformedError, VerificationError
from flower_ppfl.logs import logger

R = TypeVar("R", m.Hello, m.Enrolled, m.Upload, m.Answer, m.Saved, m.Closed, m.Disclosed)


class Lapse(Enum):
    """Why there is no result, where the node did not say."""

    SILENT = "it did not answer in time"
    OFFLINE = "it is offline"
    APP_ERROR = "its ClientApp failed outside BlindedPaillierMod, or does not have the mod"
    UNPROTECTED = "it answered in the clear, so its ClientApp does not have BlindedPaillierMod"
    GARBLED = "its reply was malformed"
    OTHER_IDENTITY = "it has a new identity, so it has lost its folder"


@dataclass(frozen=True)
class Failure:
    cause: m.Reason | Lapse
    detail: str = ""
    culprits: tuple[bytes, ...] = ()

    def __str__(self) -> str:
        return f"{self.cause.value} ({self.detail})" if self.detail else self.cause.value


@dataclass(eq=False)
class Peer:
    """What the server knows of a node. It outlasts the node id, which a restart may change."""

    node_id: int
    hello: m.Hello | None = field(default=None, repr=False)
    online: bool = True
    faults: int = 0
    barred: str = ""
    """Why it is left out for the rest of the run, if it is."""
    holds_key: bool = False
    epoch: bytes | None = None
    model_id: bytes = b""
    """The last global model that it accepted."""
    key_grant: m.Signed | None = None
    secret_grants: dict[m.Blinder, m.Signed] = field(default_factory=dict, repr=False)
    receipts: list[bytes] = field(default_factory=list, repr=False)

    @property
    def introduction(self) -> m.Hello:
        assert self.hello is not None
        return self.hello

    @property
    def identity(self) -> bytes:
        return self.introduction.card.signer

    @property
    def has_key(self) -> bool:
        return self.holds_key or self.key_grant is not None

    def __str__(self) -> str:
        return f"node {self.node_id}" + (f" ({self.identity.hex()[:8]})" if self.hello else "")

    def body_of(self, model: GlobalModel) -> bytes:
        """Return what to send of a model. A node keeps the aggregate that it last decrypted."""
        return b"" if model.encrypted and self.model_id == model.id else model.body

    def bar(self, why: str) -> None:
        if not self.barred:
            logger.warning("Leaving out %s from now on: %s.", self, why)
            self.barred = why

    def mark_lost(self) -> None:
        """Have it greeted anew before it is used again."""
        if self.online:
            self.online = False
            self.faults += 1


@dataclass(frozen=True)
class Errand:
    order: m.Order
    body: bytes = field(default=b"", repr=False)
    carrier: object = None
    """The app's own message, if the order goes inside one."""


@dataclass(frozen=True)
class Response(Generic[R]):
    result: R
    body: bytes = field(repr=False)


class Courier(Protocol):
    """The transport and its clock."""

    def node_ids(self) -> set[int]: ...

    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...

    def exchange(
        self, packets: Mapping[int, tuple[m.Packet, object]], timeout: float, rolling: bool
    ) -> Iterator[tuple[int, m.Packet | Failure]]:
        """Yield one answer for each node. A rolling timeout starts afresh at each answer."""


@dataclass
class Link:
    courier: Courier
    terms: m.Terms
    public_key: PublicKey | None
    on_step: Callable[[str, float, int, int], None]
    """Told each trip's name, seconds, bytes sent and bytes received."""

    @property
    def key_id(self) -> bytes | None:
        return blinding.key_id(self.public_key) if self.public_key else None

    def ask(
        self,
        step: str,
        errands: Mapping[Peer, Errand],
        expected: type[R],
        timeout: float,
        *,
        rolling: bool = False,
    ) -> Iterator[tuple[Peer, Response[R] | Failure]]:
        """Yield each node's answer as it arrives, so that the caller can let it go."""
        if not errands:
            return
        peers = {peer.node_id: peer for peer in errands}
        packets = {
            peer.node_id: (self._request(peer, errand), errand.carrier)
            for peer, errand in errands.items()
        }
        started, received = self.courier.now(), 0
        for node_id, answer in self.courier.exchange(packets, timeout, rolling):
            peer = peers[node_id]
            if isinstance(answer, m.Packet):
                received += answer.size
                outcome = _read(peer, packets[node_id][0], answer, expected)
            else:
                outcome = answer
            if isinstance(outcome, Response):
                del peer.receipts[: m.MAX_RECEIPTS]
            elif outcome.cause in (Lapse.OFFLINE, Lapse.OTHER_IDENTITY, m.Reason.NO_KEY):
                peer.mark_lost()
            yield peer, outcome
        sent = sum(packet.size for packet, _ in packets.values())
        self.on_step(step, self.courier.now() - started, sent, received)

    def _request(self, peer: Peer, errand: Errand) -> m.Packet:
        receipts = tuple(peer.receipts[: m.MAX_RECEIPTS])
        # A greeting may reach a node that has lost the keys which the grant was sealed to.
        grant = None if isinstance(errand.order, m.Greet) else peer.key_grant
        request = m.Request(self.terms, os.urandom(16), self.key_id, grant, receipts, errand.order)
        frame = wire.encode(request)
        return m.Packet(wire.encode(m.Envelope(frame, digest("request", frame))), errand.body)


def _read(
    peer: Peer, request: m.Packet, answer: m.Packet, expected: type[R]
) -> Response[R] | Failure:
    try:
        signed = wire.decode(m.Signed, answer.head)
        reply = verified(m.Reply, signed)
        if reply.request != digest("envelope", request.head):
            raise MalformedError("it answers another request, or a damaged one")
        if peer.hello and signed.signer != peer.identity:
            return Failure(Lapse.OTHER_IDENTITY)
        result = reply.result
        if isinstance(result, m.Refusal):
            return Failure(result.reason, culprits=result.culprits)
        if not isinstance(result, expected) or reply.body != body_digest(answer.body):
            raise MalformedError("it is of the wrong kind, or its body is damaged")
        if isinstance(result, m.Hello):
            verified(m.Card, result.card)
            if result.card.signer != signed.signer:
                raise MalformedError("it shows another node's card")
    except (MalformedError, VerificationError) as error:
        return Failure(Lapse.GARBLED, str(error))
    return Response(result, answer.body)
