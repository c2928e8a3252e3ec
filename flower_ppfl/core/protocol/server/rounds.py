"""One phase of a round: send the model, add the uploads, and have the sum unblinded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from flower_ppfl.core.ciphers.cipher import Cipher, make_cipher
from flower_ppfl.core.ciphers.keys import PublicKey
from flower_ppfl.core.protocol import blinding, metrics
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.core.protocol.server.blinders import NoAnswer, insist
from flower_ppfl.core.protocol.server.directory import Directory
from flower_ppfl.core.protocol.server.enrolment import Enrolment
from flower_ppfl.core.protocol.server.lineage import Lineage
from flower_ppfl.core.protocol.server.link import Errand, Failure, Lapse, Link, Peer, Response
from flower_ppfl.errors import MalformedError, PpflError
from flower_ppfl.logs import logger

_MAX_ATTEMPTS = 4
# How many times our patience the steps after the uploads may take, retries and all.
_PATIENCE_UNTIL_DEADLINE = 8


@dataclass(frozen=True)
class Task:
    """What the wrapped strategy wants of one node."""

    carrier: object
    record_name: str


@dataclass
class Tally:
    """How a phase went."""

    blinders: list[Peer] = field(default_factory=list)
    uploads: dict[Peer, m.Upload] = field(default_factory=dict)
    dropped: dict[Peer, Failure] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    aggregate: GlobalModel | None = None

    @property
    def weights(self) -> dict[int, float]:
        return {peer.node_id: upload.ticket.share.weight for peer, upload in self.uploads.items()}


class RoundFailed(PpflError):
    def __init__(self, problem: str, tally: Tally) -> None:
        super().__init__(problem)
        self.tally = tally


@dataclass(frozen=True)
class Plan:
    round: int
    phase: m.Phase
    tasks: Mapping[Peer, Task]
    weight_key: str
    offer: Callable[[Sequence[Peer]], bytes]
    objection: Callable[[Tally], str | None]
    """Says why the wrapped strategy cannot use a cohort, before anything is unblinded."""


@dataclass
class Collector:
    link: Link
    directory: Directory
    enrolment: Enrolment
    lineage: Lineage
    timeout: float
    patience: float

    def collect(self, plan: Plan) -> Tally:
        """Play one phase, or raise `RoundFailed`.

        It is repeated only while no blinder has been asked: a second sum over the same model
        would differ from the first by little more than the updates that only one of them has.
        """
        for number in range(_MAX_ATTEMPTS):
            if number:
                self.enrolment.prepare(self.link.terms.min_cohort)
            trial = _Trial(self, plan, number)
            trial.gather()
            if trial.model_passed() and trial.blinders_remain():
                return trial.unblind()
        raise RoundFailed(f"blinders kept failing, in {_MAX_ATTEMPTS} attempts", trial.tally)


class _Trial:
    """One attempt."""

    def __init__(self, collector: Collector, plan: Plan, number: int) -> None:
        self._c, self._plan = collector, plan
        link, self._model = collector.link, collector.lineage.newest.model
        assert link.public_key is not None
        self._key: PublicKey = link.public_key
        self._cipher: Cipher = make_cipher(link.terms.cipher, self._model.header.layout, self._key)
        self._sum = self._cipher.start_sum() if plan.phase is m.Phase.TRAIN else None
        allowance = collector.timeout + _PATIENCE_UNTIL_DEADLINE * collector.patience
        self._attempt = m.Attempt(
            terms=link.terms,
            key_id=blinding.key_id(self._key),
            round=plan.round,
            phase=plan.phase,
            number=number,
            model=self._model.id,
            generation=self._model.generation + 1,
            blinders=collector.enrolment.blinder_ids,
            deadline=int(link.courier.now() + allowance) + 1,
        )
        self.tally = Tally(blinders=list(collector.enrolment.blinders))

    def gather(self) -> None:
        ready = set(self._c.enrolment.trainers)
        selected = [peer for peer in self._plan.tasks if peer in ready]
        dropped = self.tally.dropped
        dropped.update({p: Failure(Lapse.OFFLINE) for p in self._plan.tasks if p not in ready})
        offer = self._plan.offer(selected)
        courier = self._c.link.courier
        end = courier.now() + self._c.timeout
        self._send(selected, offer, self._c.timeout)
        if forgetful := [p for p, failure in dropped.items() if failure.cause is m.Reason.NO_MODEL]:
            for peer in forgetful:
                peer.model_id = b""
                del dropped[peer]
            self._send(forgetful, offer, max(end - courier.now(), self._c.patience))
        for peer, failure in dropped.items():
            logger.warning("Without %s: %s.", peer, failure)

    def _send(self, peers: Sequence[Peer], offer: bytes, timeout: float) -> None:
        errands = {peer: self._errand(peer, offer) for peer in peers}
        for peer, answer in self._c.link.ask(self._plan.phase, errands, m.Upload, timeout):
            failure = self._fold(peer, answer) if isinstance(answer, Response) else answer
            if failure:
                self.tally.dropped[peer] = failure

    def _errand(self, peer: Peer, offer: bytes) -> Errand:
        task = self._plan.tasks[peer]
        grants = tuple(peer.secret_grants[blinder] for blinder in self._attempt.blinders)
        work = m.Work(
            self._attempt, self._model.frame, grants, task.record_name, self._plan.weight_key, offer
        )
        return Errand(work, peer.body_of(self._model), task.carrier)

    def _fold(self, peer: Peer, response: Response[m.Upload]) -> Failure | None:
        """Add an upload to the sum, after every check that could turn it away."""
        upload, ticket = response.result, response.result.ticket
        try:
            if ticket.share.identity != peer.identity:
                raise MalformedError("it is in another node's name")
            if not blinding.is_valid_weight(ticket.share.weight):
                raise MalformedError("its weight is out of range")
            if len(ticket.macs) != len(self._attempt.blinders):
                raise MalformedError("it lacks a MAC")
            metrics.parse(upload.metrics, upload.blinded_metrics)
            if self._sum:
                self._sum.add(response.body)
        except MalformedError as error:
            return Failure(Lapse.GARBLED, str(error))
        self.tally.uploads[peer] = upload
        peer.model_id = self._model.id
        return None

    def model_passed(self) -> bool:
        causes = [failure.cause for failure in self.tally.dropped.values()]
        return self._c.lineage.judge(len(self.tally.uploads), causes.count(m.Reason.CHECK_FAILED))

    def blinders_remain(self) -> bool:
        """Find out whether every blinder can answer, while it is still safe to start over."""
        directory, blinders = self._c.directory, self.tally.blinders
        visible = self._c.link.courier.node_ids()
        if any(not peer.online or peer.node_id not in visible for peer in blinders):
            directory.refresh()
        doubtful = [
            peer
            for peer, failure in self.tally.dropped.items()
            if peer in blinders and failure.cause in (*Lapse, m.Reason.LOST_SECRETS)
        ]
        for peer in set(doubtful) - directory.probe(doubtful, self._c.patience):
            directory.set_aside(peer)
        gone = [
            peer
            for peer, blinder in zip(blinders, self._attempt.blinders, strict=True)
            if not peer.online or peer.epoch != blinder.epoch
        ]
        for peer in gone:
            logger.warning("The blinder, %s, or its secrets are gone. Repeating the step.", peer)
        return not gone

    def unblind(self) -> Tally:
        tally = self.tally
        if not self._sum:
            # A node with nothing to release must not take every metric out of the mean.
            tally.uploads = {p: upload for p, upload in tally.uploads.items() if upload.metrics}
            if not tally.uploads and not tally.dropped:
                return tally
        uploads = list(tally.uploads.values())
        cohort = tuple(upload.ticket.share for upload in uploads)
        min_cohort = self._c.link.terms.min_cohort
        if problem := blinding.cohort_problem(cohort, min_cohort) or self._plan.objection(tally):
            raise RoundFailed(problem, tally)
        shapes = metrics.common(uploads)
        if uneven := {s.name for upload in uploads for s in upload.metrics if s not in shapes}:
            logger.warning("Leaving out metrics that differ between nodes: %r", sorted(uneven))
        answers = self._ask_blinders(tuple(upload.ticket for upload in uploads), shapes)
        try:
            masks = [answer.result.metric_masks for answer in answers]
            tally.metrics = metrics.unblind(uploads, shapes, masks)
            if self._sum:
                count, n = self._cipher.blinded_count, self._key.n
                factors = [blinding.unpack_residues(answer.body, count, n) for answer in answers]
                body = self._sum.unblind(blinding.add_vectors(factors, count, n))
                origin = m.Origin(self._attempt, cohort)
                tally.aggregate = GlobalModel.of(self._model.header.layout, origin, body)
        except MalformedError as error:
            raise RoundFailed(f"a blinder's answer is malformed: {error}", tally) from None
        return tally

    def _ask_blinders(
        self, tickets: tuple[m.Ticket, ...], shapes: tuple[m.Metric, ...]
    ) -> list[Response[m.Answer]]:
        c = self._c
        errand = Errand(m.Question(self._attempt, self._key.to_bytes(), tickets, shapes))
        errands = dict.fromkeys(self.tally.blinders, errand)
        step = "unblind" if self._sum else "unblind metrics"
        try:
            return list(insist(c.link, c.directory, c.patience, step, errands, m.Answer).values())
        except NoAnswer as error:
            if error.failure.cause is m.Reason.LOST_SECRETS:
                error.blinder.epoch = None
            for peer in self.tally.uploads:
                if peer.identity in error.failure.culprits:
                    peer.bar("its MAC was bad")
            raise RoundFailed(str(error), self.tally) from None
