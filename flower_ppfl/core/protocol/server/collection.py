"""One phase, up to its unblinding: send the work, add the uploads, and send again if need be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from flower_ppfl.core.ciphers.cipher import Cipher, RunningSum, choose_cipher, make_cipher
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing, weights_fit
from flower_ppfl.core.protocol import blinding, metrics, outline, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.metrics import Total
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server import agreement
from flower_ppfl.core.protocol.server.delivery import AFTER_OPENING, Models, note_undelivered
from flower_ppfl.core.protocol.server.enrolment import Enrolment
from flower_ppfl.core.protocol.server.link import Dispatch, Received, Trip
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.errors import MalformedError, PpflError
from flower_ppfl.logs import logger

# How many times our patience the steps after the uploads may take, retries and all.
_PATIENCE_UNTIL_DEADLINE = 16
_NO_ARRAYS = Layout(())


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


@dataclass(repr=False)
class Sum:
    """The running sum of the uploads that have one encoding."""

    encoding: m.Encoding
    cipher: Cipher
    running: RunningSum


@dataclass(eq=False, repr=False)
class Collection:
    job: Job
    phase: m.Phase
    model: GlobalModel
    enrolment: Enrolment
    models: Models
    width: Width = Width.PLANNED

    blinders: list[Peer] = field(default_factory=list)
    uploads: dict[Peer, m.Upload] = field(default_factory=dict)
    dropped: dict[Peer, Failure] = field(default_factory=dict)
    accepted: set[Peer] = field(default_factory=set)
    """The nodes that found the model good."""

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
        self._overflows: dict[Peer, m.Overflow] = {}
        self._sums: dict[bytes, Sum] = {}
        self._from_zero: set[str] = set()
        self._layout: Layout | None = None
        self._trip: Trip | None = None
        self._probe: Trip | None = None

    @property
    def attempt(self) -> m.Attempt:
        return self.attempts[-1]

    @property
    def weights(self) -> dict[Peer, float]:
        return {peer: upload.ticket.member.weight for peer, upload in self.uploads.items()}

    @property
    def in_search(self) -> bool:
        """Whether suspects were left out. Such cohorts differ by single nodes."""
        return any(why.cause is Fault.SUSPECT for why in self.dropped.values())

    def take_sum(self) -> Sum:
        """Hand over the cohort's sum, which is as large as the model."""
        sums, self._sums = self._sums, {}
        total = sums[next(iter(self.uploads.values())).encoding or b""]
        self.layout = total.encoding.layout
        return total

    def send(self, peers: Sequence[Peer], *, behind: bool = False) -> None:
        """Begin an attempt. Work that is ``behind`` another phase's has twice the time."""
        link, trainers = self._link, set(self.enrolment.trainers)
        self.dropped |= {peer: Failure(Fault.OFFLINE) for peer in peers if peer not in trainers}
        peers = [peer for peer in peers if peer in trainers]
        self.blinders = list(self.enrolment.blinders)
        self.uploads, self._overflows, self._sums = {}, {}, {}
        timeouts = (m.MAX_ATTEMPTS + 2) * self.job.timeout
        allowance = timeouts + _PATIENCE_UNTIL_DEADLINE * self._directory.patience
        allowance += max(0, *(peer.clock_offset for peer in self.blinders))
        expected = [1.0 if self.phase is m.Phase.SUM else peer.weight for peer in peers]
        assert link.key_id is not None
        self.attempts.append(
            m.Attempt(
                terms=link.terms,
                key_id=link.key_id,
                round=self.job.round,
                phase=self.phase,
                number=len(self.attempts),
                model=self.model.id,
                generation=self.model.generation + 1,
                blinders=self.enrolment.blinder_ids,
                sizing=choose_sizing(
                    self.width, expected or [None], tuple(sorted(self._from_zero))
                ),
                deadline=_unix_time(link.transport.now() + allowance),
            )
        )
        self._trip = self._dispatch(peers, self.job.timeout * (1 + behind))
        self._probe = self._directory.send_probe(set(self.blinders) - set(peers))

    def wait(self, *, resend_model: bool = True) -> None:
        """Add the uploads as they come."""
        transport = self._link.transport
        end, trip, self._trip = transport.now() + self.job.timeout, self._trip, None
        if trip is None:
            return
        failures = self._gather(trip, self.job.timeout)
        if lacking := [p for p, why in failures.items() if why.cause is m.Reason.NO_MODEL]:
            failures = {peer: why for peer, why in failures.items() if peer not in lacking}
            if resend_model:
                timeout = max(end - transport.now(), self._directory.patience)
                failures |= self._gather(self._dispatch(lacking, timeout), timeout)
        self._drop(failures)

    def complete(self) -> None:
        """Have the updates sent again until they can be unblinded, or raise `PhaseFailed`.

        That is safe only because no blinder has been asked yet.
        """
        while self.uploads or self.dropped or self._overflows or self.phase is not m.Phase.EVALUATE:
            self._require_enough()
            # All three run, so that one more attempt mends whatever is wrong.
            reasons = [self._mend_lanes(), self._mend_cohort(), self._mend_blinders()]
            self._require_enough()
            if not any(reasons):
                break
            if len(self.attempts) == m.MAX_ATTEMPTS:
                raise PhaseFailed(f"{next(filter(None, reasons))}, in {m.MAX_ATTEMPTS} attempts")
            self.enrolment.prepare(self._link.terms.min_cohort, keep=self._live_blinders())
            if any(set(self.enrolment.blinder_ids).isdisjoint(a.blinders) for a in self.attempts):
                raise PhaseFailed("all its blinders, or their secrets, were lost")
            logger.info("The nodes send their updates again, as %s.", next(filter(None, reasons)))
            self.send([*self.uploads, *self._overflows])
            self.wait()
        for peer in self.uploads:
            peer.standing.succeeded(self.phase)

    def _dispatch(self, peers: Sequence[Peer], timeout: float) -> Trip:
        attempt, job, end = self.attempt, self.job, self._link.transport.now() + timeout
        dispatches = {}
        for peer, delivery, bodies in self.models.deliveries(self.model, peers, for_work=True):
            work = m.Work(
                attempt,
                delivery,
                tuple(peer.holdings.secret_grants[blinder] for blinder in attempt.blinders),
                self.tasks[peer].record_name,
                job.weight_key,
                self._layout,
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
                try:
                    self._add(peer, answer)
                except MalformedError as error:
                    failures[peer] = Failure(Fault.GARBLED, str(error))
            if isinstance(answer, Received) or answer.cause in AFTER_OPENING:
                self.accepted.add(peer)
            del answer
        return failures

    def _add(self, peer: Peer, received: Received[m.WorkResult]) -> None:
        """Add an upload to the sum, after every check that could turn it away."""
        result = received.result
        if isinstance(result, m.Abstention):
            return
        weight = result.weight if isinstance(result, m.Overflow) else result.ticket.member.weight
        if not blinding.is_valid_weight(weight) or (self.phase is m.Phase.SUM and weight != 1):
            raise MalformedError("its weight is out of range")
        if self.phase is m.Phase.TRAIN:
            peer.weight = weight
        if isinstance(result, m.Overflow):
            new = set(result.from_zero) - self._from_zero
            can_widen = self.width is not Width.DOUBLE
            if self.phase is m.Phase.EVALUATE or not (can_widen if result.wider else new):
                raise MalformedError("it asks for lanes that it has")
            self._overflows[peer] = result
            return
        if result.ticket.member.identity != peer.identity:
            raise MalformedError("it is in another node's name")
        if len(result.ticket.macs) != len(self.attempt.blinders):
            raise MalformedError("it lacks a MAC")
        metrics.parse(result)
        for record in result.records:
            outline.public_values(record)
        stated = result.ticket.conditions.encoding, result.ticket.conditions.factors
        if self.phase is m.Phase.EVALUATE:
            if stated != (bytes(32), 0):
                raise MalformedError("its ticket is for arrays")
        else:
            body = received.bodies.get(m.Body.UPLOAD, b"")
            total = self._sum_for(result.encoding or b"", len(body))
            if stated != (total.encoding.id, total.cipher.blinded_count):
                raise MalformedError("its ticket is for another encoding")
            total.running.add(body)
        self.uploads[peer] = result

    def _sum_for(self, frame: bytes, size: int) -> Sum:
        if frame not in self._sums:
            encoding, key = wire.decode(m.Encoding, frame), self._link.public_key
            assert key is not None
            name = choose_cipher(self._link.terms.cipher, encoding.layout.size)
            if (cipher := make_cipher(name, encoding.words, key)).size != size:
                raise MalformedError("its upload does not have the size that it states")
            self._sums[frame] = Sum(encoding, cipher, cipher.start_sum())
        return self._sums[frame]

    def _drop(self, failures: Mapping[Peer, Failure]) -> None:
        for peer, failure in failures.items():
            self.uploads.pop(peer, None)
            self.dropped[peer] = failure
            self._link.note_failure(peer, self.phase, failure)

    def _require_enough(self) -> None:
        present, min_cohort = len(self.uploads) + len(self._overflows), self._link.terms.min_cohort
        if self.phase is m.Phase.SUM and present < len(self.job.tasks):
            raise PhaseFailed(f"only {present} of {len(self.job.tasks)} nodes contributed")
        if present < min_cohort:
            raise PhaseFailed(f"only {present} nodes contributed, and min_cohort is {min_cohort}")

    def _mend_lanes(self) -> str | None:
        if self._overflows:
            known = {spec.name for spec in self.models.training.start.layout.arrays}
            self._from_zero |= {n for o in self._overflows.values() for n in o.from_zero} & known
            if any(overflow.wider for overflow in self._overflows.values()):
                self._widen()
            return "some values did not fit their lanes"
        if self.phase is m.Phase.EVALUATE:
            return None
        encodings = {
            p: self._sums[upload.encoding or b""].encoding for p, upload in self.uploads.items()
        }
        self._drop(agreement.other_inputs_or_arrays(encodings))
        encodings = {peer: encodings[peer] for peer in self.uploads}
        if dissenters := agreement.minority(encodings, lambda encoding: encoding.id):
            layouts = list(dict.fromkeys(encoding.layout for encoding in encodings.values()))
            if len(layouts) > 1 and not self._layout:
                self._layout = agreement.common_layout(layouts)
                return "their dtypes differed"
            if self.width is Width.PLANNED:
                self._widen()
                return "they planned their lanes differently"
            self._drop(dict.fromkeys(dissenters, Failure(Fault.OTHER_ARRAYS)))
        if not weights_fit(self.attempt.sizing, list(self.weights.values())):
            return "their weights were not the expected ones"
        return None

    def _widen(self) -> None:
        # In one jump: gradual steps would measure the node that does not fit.
        self.width = Width.WORD if self.width is Width.PLANNED else Width.DOUBLE

    def _mend_cohort(self) -> str | None:
        if self._overflows:
            return None
        self._require_enough()
        before = len(self.uploads)
        self._drop(agreement.other_config(self.uploads, self.blinders))
        while objectors := agreement.too_strict(self.uploads, self.blinders):
            self._drop(objectors)
            self._require_enough()
        # An upload cannot be taken out of the sum.
        if len(self.uploads) < before and self.phase is not m.Phase.EVALUATE:
            return "a member had to be left out"
        return None

    def _mend_blinders(self) -> str | None:
        """Find out whether every blinder can answer, while they can still be replaced."""
        directory, probe, self._probe = self._directory, self._probe, None
        failures = directory.receive_probe(probe, directory.patience) if probe else {}
        doubtful = [p for p in self.blinders if p in self.dropped and p not in self.accepted]
        failures |= directory.receive_probe(directory.send_probe(doubtful), directory.patience)
        for peer, failure in failures.items():
            self._link.note_failure(
                peer, "greet", failure, vital=failure.cause is not Fault.OFFLINE
            )
        directory.look()
        if not all(peer.ready for peer in self.blinders):
            directory.refresh()  # It may have restarted under a new id.
        if len(self._live_blinders()) < len(self.blinders):
            # This replaces those that can be replaced, and waits for the others.
            self.enrolment.prepare(self._link.terms.min_cohort, keep=self._live_blinders())
        return None if len(self._live_blinders()) == len(self.blinders) else "a blinder was lost"

    def _live_blinders(self) -> list[Peer]:
        now, attempt = self._link.transport.now(), self.attempt
        return [
            peer
            for peer, blinder in zip(self.blinders, attempt.blinders, strict=True)
            if peer.ready
            and peer.holdings.secret_id == blinder.secret_id
            and now + peer.clock_offset < attempt.deadline
        ]


def _unix_time(seconds: float) -> int:
    return int(min(max(seconds, 0), 2**62)) + 1
