"""The second trip of a round: the blinders' answers, for one phase or two at once."""

from collections.abc import Mapping, Sequence

from flower_ppfl.core.ciphers.plan import Plan
from flower_ppfl.core.protocol import blinding, metrics
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import AggregateHeader
from flower_ppfl.core.protocol.models import GlobalModel, body_digest, unpack_arrays
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.collector import UploadCollector
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.link import Dispatch, Received
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.phases import PhaseFailed, Spoiled
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.core.protocol.server.votes import WITNESSES, agreed
from flower_ppfl.errors import MalformedError, VerificationError


class Unblinding:
    """One phase's question for the blinders, and what is made of their answers.

    After `ask`, call `totals`, and for a phase with arrays then `aggregate` and perhaps `decode`.
    """

    def __init__(self, server: Server, collector: UploadCollector) -> None:
        self._server, self.collector, uploads = server, collector, collector.uploads.values()
        has_arrays, key = collector.phase is not m.Phase.EVALUATE, server.training.key
        assert key is not None
        self.step = "unblind" if has_arrays else "unblind metrics"
        self.question = m.Question(
            collector.attempt,
            tuple(upload.ticket for upload in uploads),
            tuple(m.Opening(metric.name, metric.length) for metric in metrics.common(uploads)),
        )
        self.decrypts = has_arrays and not server.hidden and key.made_for is m.Reveal.EVERY_ROUND
        """Whether key holders decrypt the blinded sum in the same trip, for the server to read."""
        self._sum = collector.intake.take_sum() if has_arrays else None
        self._ciphertexts = (
            self._sum.running.blinded_ciphertexts() if self._sum and self.decrypts else b""
        )
        self._answers: dict[Peer, tuple[m.Answer, bytes] | Failure] = {}
        self._refusals: dict[Peer, Failure] = {}
        self._decrypted: dict[Peer, tuple[m.Decrypted, bytes] | Failure] = {}
        self._factors: list[int] = []

    @property
    def asked(self) -> bool:
        return bool(self._answers)

    def decryptors(self) -> list[Peer]:
        """The key holders that are yet to be asked to decrypt, first those that blind."""
        peers = dict.fromkeys([*self.collector.blinders, *self.collector.uploads])
        return [
            p for p in peers if self.decrypts and p.ready and p.has_key and p not in self._decrypted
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

    def totals(self) -> Mapping[str, metrics.Total]:
        """Return the metrics' totals, or raise `PhaseFailed` unless every blinder has answered."""
        masks, factors = [], []
        self._note_refusals()
        for blinder, answer in self._answers.items():
            if isinstance(answer, Failure):
                raise PhaseFailed(f"the blinder {blinder} gave no answer: {answer}")
            try:
                masks.append(self._masks(answer[0]))
                factors.append(self._residues(answer[1]))
            except MalformedError as error:
                failure = Failure(Fault.GARBLED, str(error))
                self._server.link.note_failure(blinder, self.step, failure, vital=True)
                raise PhaseFailed(f"the blinder {blinder} gave no answer: {failure}") from None
        if self._sum:
            cipher = self._sum.cipher
            self._factors = blinding.add_vectors(factors, cipher.blinded_count, cipher.public_key.n)
        uploads, summing = list(self.collector.uploads.values()), self._server.terms.summing
        return metrics.unblind(uploads, self.question.openings, masks, summing=summing)

    def aggregate(self) -> tuple[GlobalModel, bytes]:
        """Return the sum without its blinding, still encrypted."""
        assert self._sum is not None
        body = self._sum.running.unblind(self._factors)
        return GlobalModel.of(self._header(body)), body

    def decode(self, body: bytes) -> Arrays:
        """Return the checked mean, from the plaintexts on which two key holders agree."""
        assert self._sum is not None
        cipher, encoding, (decrypted, data) = self._sum.cipher, self._sum.encoding, self._agreed()
        training, n = self._server.training, cipher.public_key.n
        try:
            blinded = zip(self._residues(data), self._factors, strict=True)
            return cipher.decode(
                [(value - factor) % n for value, factor in blinded],
                Plan.from_bytes(encoding.layout, decrypted.plan),
                unpack_arrays(training.start.layout, training.store.body(training.start)),
                body,
                [ticket.member.weight for ticket in self.question.tickets],
                context=self.question.attempt.id,
                check_key=decrypted.check_key,
                check_mask=int.from_bytes(decrypted.check_mask),
            )
        except (MalformedError, VerificationError):
            raise Spoiled from None

    def _agreed(self) -> tuple[m.Decrypted, bytes]:
        for number in self._server.directory.tries(patient=False):
            if number > 1:  # Holders whose answer was lost are asked again, and one more besides.
                lost = [p for p, answer in self._decrypted.items() if isinstance(answer, Failure)]
                _send(self._server, self, {}, [*lost, *self.decryptors()[:1]])
            if answer := agreed(self._decrypted.values()):
                return answer
        raise PhaseFailed("no two key holders decrypted its sum alike")

    def _header(self, body: bytes) -> AggregateHeader:
        assert self._sum is not None
        origin, cohort = self.question.attempt.origin, (t.member for t in self.question.tickets)
        return AggregateHeader(origin, tuple(cohort), self._sum.encoding, body_digest(body))

    def _masks(self, answer: m.Answer) -> bytes:
        """Try one blinder's masks by themselves, so that a malformed answer has a name."""
        upload = next(iter(self.collector.uploads.values()))
        metrics.unblind([upload], self.question.openings, [answer.metric_masks], summing=True)
        return answer.metric_masks

    def _residues(self, data: bytes) -> list[int]:
        if self._sum is None:
            return []
        cipher = self._sum.cipher
        return blinding.unpack_residues(data, cipher.blinded_count, cipher.public_key.n)

    def _note_refusals(self) -> None:
        """Bar the nodes whose MACs were bad, and have any other blinder that refused replaced.

        One training node's word bars nobody, as that blinder may lie, and can be replaced.
        """
        c, enrolment = self.collector, self._server.enrolment
        accused = {
            blinder: [peer for peer in c.uploads if peer.identity in refusal.culprits]
            for blinder, refusal in self._refusals.items()
        }
        for blinder, peers in accused.items():
            for peer in peers:
                peer.standing.accused_by(blinder.identity)
        for blinder, refusal in self._refusals.items():
            trusted = enrolment.requires(blinder)
            forgers = [p for p in accused[blinder] if trusted or len(p.standing.accusers) > 1]
            for peer in forgers:
                self._server.link.note_failure(
                    peer, c.phase, Failure(Fault.BAD_MAC, f"says {blinder}")
                )
            if not forgers:
                # After a loss of secrets, a greeting is all that the blinder needs.
                vital = refusal.cause is not m.Reason.NO_SECRETS
                self._server.link.note_failure(blinder, self.step, refusal, vital=vital)


def ask(server: Server, phases: Sequence[Unblinding]) -> None:
    """Put each phase's question to its blinders, and have the first phase's sum decrypted."""
    server.training.save()  # What has been asked must outlast a crash.
    questions: dict[Peer, list[Unblinding]] = {}
    for phase in phases:
        for blinder in phase.collector.blinders:
            questions.setdefault(blinder, []).append(phase)
    _send(server, phases[0], questions, phases[0].decryptors()[:WITNESSES])


def _send(
    server: Server,
    first: Unblinding,
    questions: Mapping[Peer, Sequence[Unblinding]],
    decryptors: Sequence[Peer],
) -> None:
    assert server.link.public_key is not None
    public_key, dispatches = server.link.public_key.to_bytes(), {}
    for peer in dict.fromkeys([*decryptors, *questions]):
        decrypt, bodies = first.decrypt_order() if peer in decryptors else (None, {})
        asked = tuple(phase.question for phase in questions.get(peer, ()))
        dispatches[peer] = Dispatch(m.Unblind(public_key, asked, decrypt), bodies)
    optional = [peer for peer in decryptors if peer not in questions]
    # Decrypting takes no longer than encrypting did, which for a large model is minutes.
    work_seconds = (first.collector.quickest or 0) if decryptors else 0
    answers = server.directory.insist(first.step, dispatches, optional, work_seconds)
    for peer, answer in answers.items():
        phases = questions.get(peer, ())
        if isinstance(answer, Received) and len(answer.result.answers) != len(phases):
            answer = Failure(Fault.GARBLED)
            server.link.note_failure(peer, first.step, answer, vital=True)
        for index, phase in enumerate(phases):
            if isinstance(answer, Failure):
                phase.note_answer(peer, answer, b"")
            else:
                factors = answer.bodies.get(m.Body.FACTORS, b"")
                phase.note_answer(peer, answer.result.answers[index], factors)
        if peer in decryptors:
            first.note_decrypted(peer, answer)
