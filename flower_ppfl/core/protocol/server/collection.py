"""One phase, up to its unblinding: send the work, add the uploads, and send again if need be."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.sizing import Width, weights_fit
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.metrics import Total
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server import agreement
from flower_ppfl.core.protocol.server.delivery import (
    AFTER_OPENING,
    REJECTIONS,
    Models,
    note_undelivered,
)
from flower_ppfl.core.protocol.server.enrolment import Enrolment
from flower_ppfl.core.protocol.server.intake import Intake, Sum
from flower_ppfl.core.protocol.server.lanes import Lanes
from flower_ppfl.core.protocol.server.link import Dispatch, Received, Trip
from flower_ppfl.core.protocol.server.liveness import Liveness
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.core.protocol.server.training import Contributor
from flower_ppfl.errors import MalformedError, PpflError, TrainingError
from flower_ppfl.logs import logger

# How many times our patience the steps after the uploads may take, retries and all.
_PATIENCE_UNTIL_DEADLINE = 16
_NO_ARRAYS = Layout(())
# A node that has failed for one of these may well do the work if it is asked again.
_PASSING = (Fault.OFFLINE, Fault.GARBLED, m.Reason.NO_KEY, m.Reason.NO_SECRETS, m.Reason.TOO_LATE)


class PhaseFailed(PpflError):
    """Its text completes the sentence "The round failed, because"."""


@dataclass(frozen=True)
class Task:
    """What the app's server wants of one node."""

    carrier: object
    record_name: str
    config: bytes = b""
    """Equal for nodes that are told the same."""
    config_apart_from_round: bytes = b""


@dataclass(frozen=True)
class Job:
    round: int
    tasks: Mapping[int, Task]
    """By node id."""
    weight_key: str
    timeout: float
    attachment: bytes = b""


@dataclass(eq=False, repr=False)
class Collection:
    job: Job
    phase: m.Phase
    model: GlobalModel
    enrolment: Enrolment
    models: Models
    first_width: Width = Width.PLANNED

    dropped: dict[Peer, Failure] = field(default_factory=dict)
    accepted: set[Peer] = field(default_factory=set)
    """The nodes that found the model good."""
    quickest: float | None = None
    """The seconds that the first reply took."""

    # What came of it.
    done: bool = False
    problem: str = ""
    totals: Mapping[str, Total] = field(default_factory=dict)
    layout: Layout = _NO_ARRAYS
    mean: Arrays | None = None

    def __post_init__(self) -> None:
        self._link, self._directory = self.enrolment.link, self.enrolment.directory
        self.tasks = {
            peer: task
            for n, task in self.job.tasks.items()
            if (peer := self._directory.at(n)) and peer.greeting
        }
        self.attempts: list[m.Attempt] = []
        self.lanes = Lanes(self.first_width, self.models.training.start.layout)
        self._trip: Trip | None = None
        self._intake: Intake
        self._liveness: Liveness
        self._grants: dict[Peer, tuple[m.Signed, ...]] = {}
        self._recalled: set[Peer] = set()
        self._lost_a_blinder = False

    @property
    def attempt(self) -> m.Attempt:
        return self.attempts[-1]

    @property
    def readdressed(self) -> Job:
        """The job under the nodes' present ids, which a restart may have changed."""
        return replace(self.job, tasks={peer.node_id: task for peer, task in self.tasks.items()})

    @property
    def blinders(self) -> list[Peer]:
        return self._liveness.blinders

    @property
    def uploads(self) -> dict[Peer, m.Upload]:
        return self._intake.uploads

    @property
    def weights(self) -> dict[Peer, float]:
        return {peer: upload.ticket.member.weight for peer, upload in self.uploads.items()}

    @property
    def contributors(self) -> tuple[Contributor, ...]:
        return tuple(
            Contributor(
                p.node_id, p.identity, p.hello.attachment, u.ticket.member.weight, u.attachment
            )
            for p, u in self.uploads.items()
        )

    @property
    def rejections(self) -> dict[Peer, Failure]:
        """The nodes that found the model bad. Whether that is their fault is not known yet."""
        return {peer: why for peer, why in self.dropped.items() if why.cause in REJECTIONS}

    @property
    def explanation(self) -> str:
        """The problem, and the commonest reason for which nodes were left out."""
        if not (failed := self.dropped or self.enrolment.left_out):
            return self.problem
        [(cause, count)] = Counter(why.cause for why in failed.values()).most_common(1)
        peer, why = next((peer, why) for peer, why in failed.items() if why.cause is cause)
        others = f" and {count - 1} more" if count > 1 else ""
        return f"{self.problem}. Left out, {peer}{others}: {why}"

    def take_sum(self) -> Sum:
        total = self._intake.take_sum()
        self.layout = total.encoding.layout
        return total

    def send(self, peers: Sequence[Peer], *, behind: bool = False) -> None:
        """Begin an attempt. Work that is ``behind`` another phase's has twice the time."""
        enrolment, trainers = self.enrolment, set(self.enrolment.trainers)
        if absent := [peer for peer in peers if peer not in trainers]:
            reasons = enrolment.left_out
            self.dropped |= {peer: reasons.get(peer, Failure(Fault.OFFLINE)) for peer in absent}
        peers = [peer for peer in peers if peer in trainers]
        attempt, earlier = self._next_attempt(peers), self._intake.weights if self.attempts else {}
        self.attempts.append(attempt)
        assert self._link.public_key is not None
        self._intake = Intake(attempt, self._link.public_key, self.lanes, earlier)
        # The enrolment may change while a deferred phase is out.
        self._grants = {
            peer: tuple(peer.holdings.secret_grants[blinder] for blinder in attempt.blinders)
            for peer in peers
        }
        self._trip = self._dispatch(peers, self.job.timeout * (1 + behind))
        self._liveness = Liveness(enrolment, attempt, self._grants)

    def wait(self, *, retry: bool = True) -> None:
        """Add the uploads as they come. With ``retry``, ask again where that may help."""
        transport = self._link.transport
        end, trip, self._trip = transport.now() + self.job.timeout, self._trip, None
        if trip is None:
            return
        failures = self._gather(trip, self.job.timeout)
        lacking = [peer for peer, why in failures.items() if why.cause is m.Reason.NO_MODEL]
        for peer in lacking:
            del failures[peer]
        if lacking and retry:
            timeout = max(end - transport.now(), self._directory.patience)
            failures |= self._gather(self._dispatch(lacking, timeout), timeout)
        self._drop(failures)
        if self.phase is m.Phase.TRAIN:
            for peer, weight in self._intake.weights.items():
                peer.weight = weight
        if retry and self.phase is not m.Phase.EVALUATE and not self.rejections:
            self._recall()

    def complete(self) -> None:
        """Have the updates sent again until they can be unblinded, or else set `problem`.

        That is safe only because no blinder has been asked yet.
        """
        all_abstained = not (self._intake.present or self.dropped)
        if self.problem or (all_abstained and self.phase is m.Phase.EVALUATE):
            return
        try:
            while reason := self._mend():
                self._send_again(reason)
        except PhaseFailed as failure:
            self.problem = str(failure)
        except agreement.Dominated as failure:
            self.problem = str(failure)
            # Going on without most of the data would give a wrong model. With more nodes, though,
            # the next round may do.
            if self.phase is m.Phase.TRAIN and not self.dropped:
                raise TrainingError(
                    f"Round {self.job.round} cannot be unblinded: {failure}."
                ) from None
        except TrainingError as failure:
            if self.phase is not m.Phase.EVALUATE:
                raise
            self.problem = str(failure).rstrip(".")
        for peer in self.uploads:
            peer.standing.succeeded(self.phase)

    def _next_attempt(self, peers: Sequence[Peer]) -> m.Attempt:
        link = self._link
        allowance = (m.MAX_ATTEMPTS + 2) * self.job.timeout
        allowance += _PATIENCE_UNTIL_DEADLINE * self._directory.patience
        allowance += max(0, *(peer.clock_offset for peer in self.enrolment.blinders))
        expected = [1.0 if self.phase is m.Phase.SUM else peer.weight for peer in peers]
        assert link.key_id is not None
        return m.Attempt(
            terms=link.terms,
            key_id=link.key_id,
            round=self.job.round,
            phase=self.phase,
            number=len(self.attempts),
            model=self.model.id,
            generation=self.model.generation + 1,
            blinders=self.enrolment.blinder_ids,
            sizing=self.lanes.sizing(expected),
            deadline=_unix_time(link.transport.now() + allowance),
        )

    def _dispatch(self, peers: Sequence[Peer], timeout: float) -> Trip:
        job, end, dispatches = self.job, self._link.transport.now() + timeout, {}
        for peer, delivery, bodies in self.models.deliveries(self.model, peers, for_work=True):
            work = m.Work(
                self.attempt,
                delivery,
                self._grants[peer],
                self.tasks[peer].record_name,
                job.weight_key,
                self.lanes.layout,
                _unix_time(end + peer.clock_offset),
                job.attachment,
            )
            dispatches[peer] = Dispatch(work, bodies, self.tasks[peer].carrier)
        return self._link.send(self.phase, dispatches)

    def _gather(self, trip: Trip, timeout: float) -> dict[Peer, Failure]:
        failures = {}
        for peer, answer in self._link.receive(trip, timeout):
            if isinstance(answer, Failure):
                failures[peer] = answer
                note_undelivered(peer, answer)
            else:
                self.quickest = self.quickest or self._link.transport.now() - trip.started
                try:
                    self._intake.add(peer, answer)
                except MalformedError as error:
                    failures[peer] = Failure(Fault.GARBLED, str(error))
            if isinstance(answer, Received) or answer.cause in AFTER_OPENING:
                self.accepted.add(peer)
                self._liveness.heard_from(peer)
            del answer
        return failures

    def _drop(self, failures: Mapping[Peer, Failure]) -> None:
        for peer, failure in failures.items():
            self.uploads.pop(peer, None)
            self.dropped[peer] = failure
            if failure.cause not in REJECTIONS:
                self._link.note_failure(peer, self.phase, failure)

    def _recall(self) -> None:
        """Rather than fail for too few updates, wait for the nodes that are only restarting."""
        missing = self._needed - len(self._intake.present)
        absent = [peer for peer, why in self.dropped.items() if why.cause in _PASSING]
        absent = [peer for peer in absent if peer not in self._recalled]
        if not 0 < missing <= len(absent):
            return
        self._recalled.update(absent)
        if self._directory.wait_until(lambda: sum(p.ready for p in absent) >= missing, absent):
            self._mend_blinders()
            with suppress(PhaseFailed):
                self._send_again("too few had been there", [p for p in absent if p.ready])

    def _mend(self) -> str | None:
        """Return why another attempt is needed, if one is."""
        self._require_enough()
        # All three run, so that one more attempt mends whatever is wrong.
        reasons = [self._mend_lanes(), self._mend_cohort(), self._mend_blinders()]
        return next(filter(None, reasons), None)

    def _send_again(self, reason: str, recalled: Sequence[Peer] = ()) -> None:
        if len(self.attempts) == m.MAX_ATTEMPTS:
            raise PhaseFailed(f"{reason}, in {m.MAX_ATTEMPTS} attempts")
        if self._liveness.keeps_one_of_each(self.attempts):
            self.enrolment.prepare(self._link.terms.min_cohort, keep=self._liveness.live)
        if any(set(self.enrolment.blinder_ids).isdisjoint(a.blinders) for a in self.attempts):
            raise PhaseFailed("all its blinders, or their secrets, were lost")
        logger.info("The nodes send their updates again, as %s.", reason)
        for peer in recalled:
            del self.dropped[peer]
        self.send([*self._intake.present, *recalled])
        self.wait()

    @property
    def _needed(self) -> int:
        return len(self.job.tasks) if self.phase is m.Phase.SUM else self._link.terms.min_cohort

    def _require_enough(self) -> None:
        if (present := len(self._intake.present)) >= self._needed:
            return
        if self.phase is m.Phase.SUM:
            raise PhaseFailed(f"only {present} of {self._needed} nodes contributed")
        raise PhaseFailed(f"only {present} nodes contributed, and min_cohort is {self._needed}")

    def _mend_lanes(self) -> str | None:
        intake = self._intake
        if intake.overflows:
            self.lanes.make_room(intake.overflows.values())
            return "some values did not fit their lanes"
        if self.phase is m.Phase.EVALUATE:
            return None
        self._drop(agreement.other_inputs_or_arrays(intake.encodings))
        if dissenters := agreement.minority(intake.encodings, lambda encoding: encoding.id):
            if reason := self.lanes.reconcile(intake.encodings.values()):
                return reason
            self._drop(dict.fromkeys(dissenters, Failure(Fault.OTHER_ARRAYS)))
        if not weights_fit(self.attempt.sizing, list(self.weights.values())):
            return "their weights were not the expected ones"
        return None

    def _mend_cohort(self) -> str | None:
        if self._intake.overflows:
            return None
        before = len(self.uploads)
        self._drop(agreement.other_config(self.uploads, self.blinders))
        self._require_enough()
        while objectors := agreement.too_strict(self.uploads, self.blinders):
            self._drop(objectors)
            self._require_enough()
        # An upload cannot be taken out of the sum.
        if len(self.uploads) < before and self.phase is not m.Phase.EVALUATE:
            return "a member had to be left out"
        return None

    def _mend_blinders(self) -> str | None:
        # Where some nodes vanish, so may a blinder that has just answered.
        vanished = any(why.cause in (Fault.SILENT, Fault.OFFLINE) for why in self.dropped.values())
        if self._liveness.check(doubt_all=vanished or self._lost_a_blinder):
            return None
        self._lost_a_blinder = True
        return "a blinder was lost"


def _unix_time(seconds: float) -> int:
    return int(min(max(seconds, 0), 2**62)) + 1
