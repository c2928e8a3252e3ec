"""Checking the replies to one attempt, and adding up their uploads as they come."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flower_ppfl.core.ciphers.cipher import Cipher, RunningSum, choose_cipher, make_cipher
from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.protocol import blinding, metrics, outline, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import Encoding
from flower_ppfl.core.protocol.server.lanes import Lanes
from flower_ppfl.core.protocol.server.link import Received
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.errors import MalformedError


@dataclass(repr=False)
class CohortSum:
    """The running sum of the uploads that have one encoding."""

    encoding: Encoding
    cipher: Cipher
    running: RunningSum


@dataclass(repr=False)
class Intake:
    """The replies to one attempt."""

    attempt: m.Attempt
    key: PublicKey
    lanes: Lanes
    earlier_weights: Mapping[Peer, float]
    """What the nodes stated in the attempt before."""

    uploads: dict[Peer, m.Upload] = field(default_factory=dict)
    overflows: dict[Peer, m.Overflow] = field(default_factory=dict)
    weights: dict[Peer, float] = field(default_factory=dict)
    _sums: dict[bytes, CohortSum] = field(default_factory=dict)

    @property
    def present(self) -> list[Peer]:
        """The nodes that have an update for this phase."""
        return [*self.uploads, *self.overflows]

    @property
    def encodings(self) -> dict[Peer, Encoding]:
        return {p: self._sums[u.encoding or b""].encoding for p, u in self.uploads.items()}

    def take_sum(self) -> CohortSum:
        """Hand over the cohort's sum, which is as large as the model."""
        sums, self._sums = self._sums, {}
        return sums[next(iter(self.uploads.values())).encoding or b""]

    def add(self, peer: Peer, received: Received[m.WorkResult]) -> None:
        """Take a reply, or raise `MalformedError` and leave the sum as it was."""
        result, phase = received.result, self.attempt.phase
        if isinstance(result, m.Abstention):
            return
        weight = result.weight if isinstance(result, m.Overflow) else result.ticket.member.weight
        if not blinding.is_valid_weight(weight) or (phase is m.Phase.SUM and weight != 1):
            raise MalformedError("its weight is out of range")
        # This check and the next keep one node from using up every attempt.
        if self.earlier_weights.get(peer, weight) != weight:
            raise MalformedError("it changed its weight between attempts")
        if isinstance(result, m.Overflow):
            if phase is m.Phase.EVALUATE or not self.lanes.can_make_room(result):
                raise MalformedError("it asks for lanes that it has")
            self.overflows[peer] = result
        else:
            self._add_upload(peer, result, received.bodies.get(m.Body.UPLOAD, b""))
        self.weights[peer] = weight

    def _add_upload(self, peer: Peer, upload: m.Upload, body: bytes) -> None:
        if upload.ticket.member.identity != peer.identity:
            raise MalformedError("it is in another node's name")
        if len(upload.ticket.macs) != len(self.attempt.blinders):
            raise MalformedError("it lacks a MAC")
        metrics.parse(upload)
        for record in upload.records:
            outline.public_values(record)
        stated = upload.ticket.conditions.encoding, upload.ticket.conditions.factors
        if self.attempt.phase is m.Phase.EVALUATE:
            if stated != (bytes(32), 0):
                raise MalformedError("its ticket is for arrays")
        else:
            total = self._sum_for(upload.encoding or b"", len(body))
            if stated != (total.encoding.id, total.cipher.blinded_count):
                raise MalformedError("its ticket is for another encoding")
            total.running.add(body)
        self.uploads[peer] = upload
        peer.note_upload(upload)

    def _sum_for(self, frame: bytes, size: int) -> CohortSum:
        if frame not in self._sums:
            encoding = wire.decode(Encoding, frame)
            name = choose_cipher(self.attempt.terms.cipher, encoding.layout.size)
            if (cipher := make_cipher(name, encoding.words, self.key)).size != size:
                raise MalformedError("its upload does not have the size that it states")
            self._sums[frame] = CohortSum(encoding, cipher, cipher.start_sum())
        return self._sums[frame]
