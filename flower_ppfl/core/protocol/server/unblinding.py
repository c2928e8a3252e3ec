"""The second trip of a round: the blinders' answers, for one phase or two at once."""

from collections.abc import Collection as Among
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flower_ppfl.core.ciphers.plan import Plan
from flower_ppfl.core.protocol import blinding, metrics
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import AggregateHeader
from flower_ppfl.core.protocol.models import GlobalModel, body_digest
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.collection import Collection, PhaseFailed
from flower_ppfl.core.protocol.server.directory import Directory
from flower_ppfl.core.protocol.server.enrolment import FEWEST_TRIES
from flower_ppfl.core.protocol.server.intake import Sum
from flower_ppfl.core.protocol.server.link import Dispatch, Received
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.errors import MalformedError, VerificationError

WITNESSES = 2
"""How many key holders must agree on what they reveal."""


class Spoiled(PhaseFailed):
    """The sum is not that of well-formed uploads, or has moved the model too far."""

    def __init__(self, reason: m.Reason = m.Reason.CHECK_FAILED) -> None:
        super().__init__(reason.value)
        self.reason = reason


def insist(
    directory: Directory,
    step: str,
    dispatches: Mapping[Peer, Dispatch],
    optional: Among[Peer] = (),
    work_seconds: float = 0,
) -> dict[Peer, Received[Any] | Failure]:
    """Repeat each order unchanged, through lost messages and restarts, until patience runs out."""
    link, patience = directory.link, directory.patience
    answers: dict[Peer, Received[Any] | Failure] = dict.fromkeys(dispatches, Failure(Fault.OFFLINE))
    waiting = list(dispatches)
    # Short waits first, so that a message which a restart swallowed costs little.
    deadline, timeout, tries = link.transport.now() + patience, patience / 4, 0
    while True:
        answers |= link.ask(
            step, {peer: dispatches[peer] for peer in waiting if peer.ready}, timeout + work_seconds
        )
        waiting = [
            peer for peer in waiting if peer not in optional and _may_yet_answer(answers[peer])
        ]
        tries += 1
        if not waiting or (link.transport.now() > deadline and tries >= FEWEST_TRIES):
            break
        timeout = min(patience, timeout * 1.5)
        link.transport.sleep(1)
        directory.refresh(awaited=waiting)
    for peer, answer in answers.items():
        if isinstance(answer, Failure):
            link.note_failure(peer, step, answer, vital=peer not in optional)
    return answers


def _may_yet_answer(answer: Received[Any] | Failure) -> bool:
    if isinstance(answer, Received) or answer.cause is Fault.OTHER_IDENTITY:
        return False
    return isinstance(answer.cause, Fault) or answer.cause is m.Reason.INTERNAL


@dataclass(repr=False)
class Unblinding:
    """One phase's question, and what is made of the answers."""

    collection: Collection
    openings: tuple[m.Opening, ...]
    decrypt: bool = False
    """Whether key holders decrypt the blinded sum in the same trip, for the server to read."""
    _answers: dict[Peer, tuple[m.Answer, bytes] | Failure] = field(default_factory=dict)
    _refusals: dict[Peer, Failure] = field(default_factory=dict)
    _decrypted: dict[Peer, tuple[m.Decrypted, bytes] | Failure] = field(default_factory=dict)

    def __post_init__(self) -> None:
        c = self.collection
        tickets = tuple(upload.ticket for upload in c.uploads.values())
        self.question = m.Question(c.attempt, tickets, self.openings)
        self._cohort = tuple(ticket.member for ticket in tickets)
        self._sum: Sum | None = None if c.phase is m.Phase.EVALUATE else c.take_sum()
        self._ciphertexts = (
            self._sum.running.blinded_ciphertexts() if self._sum and self.decrypt else b""
        )

    @property
    def step(self) -> str:
        return "unblind metrics" if self.collection.phase is m.Phase.EVALUATE else "unblind"

    def decryptors(self) -> list[Peer]:
        """The key holders that are yet to be asked, first those that are asked anyway."""
        peers = dict.fromkeys([*self.collection.blinders, *self.collection.uploads])
        return [
            p for p in peers if self.decrypt and p.ready and p.has_key and p not in self._decrypted
        ]

    def decrypt_order(self) -> tuple[m.Decrypt, m.Bodies]:
        return m.Decrypt(self._header(self._ciphertexts)), {m.Body.CIPHERTEXTS: self._ciphertexts}

    def note_answer(
        self, peer: Peer, answer: m.Answer | m.Refusal | Failure, factors: bytes
    ) -> None:
        if isinstance(answer, m.Refusal):
            answer = Failure(answer.reason, culprits=answer.culprits)
            self._refusals[peer] = answer
        elif not isinstance(answer, Failure):
            peer.standing.succeeded(self.step)
        self._answers[peer] = answer if isinstance(answer, Failure) else (answer, factors)

    def note_decrypted(self, peer: Peer, answer: Received[m.Unblinded] | Failure) -> None:
        if isinstance(answer, Failure):
            self._decrypted[peer] = answer
        elif isinstance(result := answer.result.decrypted, m.Decrypted):
            self._decrypted[peer] = result, answer.bodies.get(m.Body.PLAINTEXTS, b"")
        else:
            self._decrypted[peer] = Failure(result.reason if result else Fault.GARBLED)

    def unblind(self) -> tuple[GlobalModel, bytes] | None:
        """Set the collection's totals, and return its aggregate if it has arrays."""
        c, masks, factors = self.collection, [], []
        self._note_refusals()
        for blinder, answer in self._answers.items():
            if isinstance(answer, Failure):
                raise PhaseFailed(f"the blinder {blinder} gave no answer: {answer}")
            try:
                masks.append(self._masks(answer[0]))
                factors.append(self._residues(answer[1]))
            except MalformedError as error:
                failure = Failure(Fault.GARBLED, str(error))
                c.enrolment.link.note_failure(blinder, self.step, failure, vital=True)
                raise PhaseFailed(f"the blinder {blinder} gave no answer: {failure}") from None
        summing = c.phase is m.Phase.SUM
        c.totals = metrics.unblind(list(c.uploads.values()), self.openings, masks, summing=summing)
        if self._sum is None:
            return None
        cipher = self._sum.cipher
        self._factors = blinding.add_vectors(factors, cipher.blinded_count, cipher.public_key.n)
        body = self._sum.running.unblind(self._factors)
        return GlobalModel.of(self._header(body)), body

    def decode(self, body: bytes, start: Arrays) -> Arrays:
        """Return the checked mean, from the plaintexts on which two key holders agree."""
        assert self._sum is not None
        cipher, encoding, (decrypted, data) = self._sum.cipher, self._sum.encoding, self._agreed()
        try:
            blinded, n = self._residues(data), cipher.public_key.n
            return cipher.decode(
                [
                    (value - factor) % n
                    for value, factor in zip(blinded, self._factors, strict=True)
                ],
                Plan.from_bytes(encoding.layout, decrypted.plan),
                start,
                body,
                [member.weight for member in self._cohort],
                context=self.question.attempt.id,
                check_key=decrypted.check_key,
                check_mask=int.from_bytes(decrypted.check_mask),
            )
        except (MalformedError, VerificationError):
            raise Spoiled from None

    def _agreed(self) -> tuple[m.Decrypted, bytes]:
        directory = self.collection.enrolment.directory
        for _ in range(FEWEST_TRIES):
            answers = list(self._decrypted.values())
            for answer in answers:
                if answers.count(answer) >= WITNESSES and not isinstance(answer, Failure):
                    return answer
            if answers.count(Failure(m.Reason.CHECK_FAILED)) >= WITNESSES:
                raise Spoiled
            # Those whose answer was lost are asked again, and one more besides.
            lost = [p for p, answer in self._decrypted.items() if isinstance(answer, Failure)]
            directory.refresh()
            ask([self], [*lost, *self.decryptors()[:1]], questions=False)
        raise PhaseFailed("no two key holders decrypted its sum alike")

    def _header(self, body: bytes) -> AggregateHeader:
        assert self._sum is not None
        return AggregateHeader(
            self.question.attempt.origin, self._cohort, self._sum.encoding, body_digest(body)
        )

    def _masks(self, answer: m.Answer) -> bytes:
        """Try one blinder's masks by themselves, so that a malformed answer has a name."""
        upload = next(iter(self.collection.uploads.values()))
        metrics.unblind([upload], self.openings, [answer.metric_masks], summing=True)
        return answer.metric_masks

    def _residues(self, data: bytes) -> list[int]:
        if self._sum is None:
            return []
        cipher = self._sum.cipher
        return blinding.unpack_residues(data, cipher.blinded_count, cipher.public_key.n)

    def _note_refusals(self) -> None:
        """Bar the nodes whose MACs were bad, and have any other blinder that refused replaced.

        One training node's word bars nobody, as it may lie, and another can take its place.
        """
        c, enrolment = self.collection, self.collection.enrolment
        accused = {
            blinder: [peer for peer in c.uploads if peer.identity in refusal.culprits]
            for blinder, refusal in self._refusals.items()
        }
        for blinder, peers in accused.items():
            for peer in peers:
                peer.standing.accusers.add(blinder.identity)
        for blinder, refusal in self._refusals.items():
            trusted = enrolment.requires(blinder)
            forgers = [p for p in accused[blinder] if trusted or len(p.standing.accusers) > 1]
            for peer in forgers:
                enrolment.link.note_failure(
                    peer, c.phase, Failure(Fault.BAD_MAC, f"says {blinder}")
                )
            if not forgers:
                # After a loss of secrets, a greeting is all that it needs.
                vital = refusal.cause is not m.Reason.NO_SECRETS
                enrolment.link.note_failure(blinder, self.step, refusal, vital=vital)


def ask(
    phases: Sequence[Unblinding], decryptors: Sequence[Peer], *, questions: bool = True
) -> None:
    """Put each phase's question to its blinders, and have the first phase's sum decrypted."""
    directory = phases[0].collection.enrolment.directory
    assert directory.link.public_key is not None
    asked: dict[Peer, list[Unblinding]] = {peer: [] for peer in decryptors}
    for phase in phases if questions else ():
        for blinder in phase.collection.blinders:
            asked.setdefault(blinder, []).append(phase)
    dispatches = {}
    for peer, its_phases in asked.items():
        decrypt, bodies = phases[0].decrypt_order() if peer in decryptors else (None, {})
        order = m.Unblind(
            directory.link.public_key.to_bytes(), tuple(p.question for p in its_phases), decrypt
        )
        dispatches[peer] = Dispatch(order, bodies)
    optional = [peer for peer in asked if not asked[peer]]
    # Decrypting takes no longer than encrypting did, which for a large model is minutes.
    work_seconds = (phases[0].collection.quickest or 0) if decryptors else 0
    for peer, answer in insist(
        directory, phases[0].step, dispatches, optional, work_seconds
    ).items():
        if isinstance(answer, Received) and len(answer.result.answers) != len(asked[peer]):
            answer = Failure(Fault.GARBLED)
            directory.link.note_failure(peer, phases[0].step, answer, vital=True)
        for index, phase in enumerate(asked[peer]):
            if isinstance(answer, Failure):
                phase.note_answer(peer, answer, b"")
            else:
                phase.note_answer(
                    peer, answer.result.answers[index], answer.bodies.get(m.Body.FACTORS, b"")
                )
        if peer in decryptors:
            phases[0].note_decrypted(peer, answer)
