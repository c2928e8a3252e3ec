"""One phase, up to its unblinding: send the work, add the uploads, and send again if need be."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from flower_ppfl.core.ciphers.sizing import MAX_NODES, Width, weights_fit
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.metrics import Total
from flower_ppfl.core.protocol.server import agreement, groups, verdicts
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.delivery import deliveries, note_answer
from flower_ppfl.core.protocol.server.intake import Intake
from flower_ppfl.core.protocol.server.lanes import Lanes
from flower_ppfl.core.protocol.server.link import Dispatch, Trip
from flower_ppfl.core.protocol.server.liveness import Liveness
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.phases import (
    Dominated,
    Job,
    PhaseFailed,
    Spoiled,
    Tally,
    TooFew,
)
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.core.protocol.server.votes import REJECTIONS, Votes, has_opened
from flower_ppfl.errors import MalformedError, TrainingError
from flower_ppfl.logs import logger

# How many times our patience the steps after the uploads may take, retries and all.
_PATIENCE_UNTIL_DEADLINE = 16
# A node that has failed for one of these may well do the work if it is asked again.
_PASSING = (Fault.OFFLINE, Fault.GARBLED, m.Reason.NO_KEY, m.Reason.NO_SECRETS, m.Reason.TOO_LATE)


class UploadCollector:
    """Gathers one phase's uploads, over as many attempts as it takes to have a cohort.

    Call `begin`, `wait` and `complete`, in that order.
    """

    def __init__(self, server: Server, job: Job, phase: m.Phase, width: Width) -> None:
        self._server, self._job, self.phase = server, job, phase
        self._snapshot = server.training.newest
        self.model = self._snapshot.model
        self.lanes = Lanes(width, server.training.start.layout)
        self.attempts: list[m.Attempt] = []
        self.intake: Intake
        """The replies to the last attempt."""
        self.quickest: float | None = None
        """The seconds that the first reply took."""
        self._tasks = {
            peer: task
            for node_id, task in job.tasks.items()
            if (peer := server.directory.at(node_id)) and peer.greeting
        }
        self._dropped: dict[Peer, Failure] = {}
        self._votes = Votes()
        self._trip: Trip | None = None
        self._liveness: Liveness
        self._grants: dict[Peer, tuple[m.Signed, ...]] = {}
        self._recalled: set[Peer] = set()
        self._lost_a_blinder = False

    @property
    def attempt(self) -> m.Attempt:
        return self.attempts[-1]

    @property
    def blinders(self) -> list[Peer]:
        return self._liveness.blinders

    @property
    def uploads(self) -> dict[Peer, m.Upload]:
        return self.intake.uploads

    @property
    def all_abstained(self) -> bool:
        return not (self.intake.present or self._dropped)

    @property
    def readdressed(self) -> Job:
        """The job under the nodes' present ids, which a restart may have changed."""
        return replace(self._job, tasks={peer.node_id: task for peer, task in self._tasks.items()})

    def begin(self, *, behind: bool) -> None:
        """Send the work. Work that is queued ``behind`` another phase's has twice the time."""
        peers = [peer for peer in self._tasks if not peer.hello.marked]
        if len({task.config for task in self._tasks.values()}) > 1:
            agreement.require_mixed_config([*peers, *self._server.enrolment.blinders])
        self._send(peers, self._job.timeout * (1 + behind))

    def wait(self) -> None:
        """Add the uploads as they come, and count the nodes' verdicts on the model."""
        server, timeout = self._server, self._job.timeout
        end, trip, self._trip = server.transport.now() + timeout, self._trip, None
        if trip is None:
            return
        failures = self._gather(trip, timeout)
        lacking = [peer for peer, why in failures.items() if why.cause is m.Reason.NO_MODEL]
        failures = {peer: why for peer, why in failures.items() if peer not in lacking}
        if lacking and not server.training.was_rejected(self.model):
            timeout = max(end - server.transport.now(), server.directory.patience)
            failures |= self._gather(self._dispatch(lacking, timeout), timeout)
        self._drop(failures)
        if self.phase is m.Phase.TRAIN:
            for peer, weight in self.intake.weights.items():
                peer.note_weight(weight)
        verdicts.count(server, self.model, self._votes)
        doubted = self._votes.rejections or server.training.was_rejected(self.model)
        if self.phase is not m.Phase.EVALUATE and not (doubted or self._spare):
            self._recall()

    def complete(self) -> None:
        """Have the updates sent again until they can be unblinded, or raise `PhaseFailed`.

        Sending again is safe only because no blinder has been asked yet.
        """
        try:
            self._mend_until_whole()
        except Dominated as failure:
            # If all nodes together are dominated, no later round can do better.
            if self.phase is m.Phase.TRAIN and not (self._dropped or self._unasked):
                number = self._job.round
                raise TrainingError(f"Round {number} cannot be unblinded: {failure}.") from None
            raise
        except TrainingError as failure:
            if self.phase is m.Phase.EVALUATE:  # A run goes on without an evaluation.
                raise PhaseFailed(str(failure).rstrip(".")) from None
            raise
        finally:
            if self.model == self._server.training.good.model:
                verdicts.blame(self._server, self.phase, self._votes)
            for peer in self.uploads:
                peer.standing.succeeded(self.phase)
        agreement.require_same_metrics(self.uploads, summing=self.phase is m.Phase.SUM)
        if objection := self._job.objection(self._weights):
            raise PhaseFailed(objection)

    def tally(
        self, totals: Mapping[str, Total] | None = None, problem: PhaseFailed | None = None
    ) -> Tally:
        left_out = (
            self._commonest_failures() if problem and not isinstance(problem, Spoiled) else {}
        )
        return Tally(
            *(self._job, self.phase, self._snapshot, list(self._tasks), self.blinders),
            *(self.uploads, self._dropped),
            totals=totals or {},
            problem=_explained(problem, left_out) if problem else "",
            out_of_budget=any(why.cause is m.Reason.SPENT for why in left_out.values()),
        )

    @property
    def _weights(self) -> list[float]:
        return [upload.ticket.member.weight for upload in self.uploads.values()]

    def _commonest_failures(self) -> dict[Peer, Failure]:
        """Return the nodes that were left out for the commonest reason."""
        failed = self._dropped or self._server.enrolment.left_out
        causes = [cause for cause, _ in Counter(w.cause for w in failed.values()).most_common(1)]
        return {peer: why for peer, why in failed.items() if why.cause in causes}

    # One attempt.

    def _send(self, peers: Sequence[Peer], timeout: float) -> None:
        server, trainers = self._server, set(self._server.enrolment.trainers)
        if absent := [peer for peer in peers if peer not in trainers]:
            reasons = server.enrolment.left_out
            self._dropped |= {peer: reasons.get(peer, Failure(Fault.OFFLINE)) for peer in absent}
        peers = [peer for peer in peers if peer in trainers]
        attempt, earlier = self._next_attempt(peers), self.intake.weights if self.attempts else {}
        self.attempts.append(attempt)
        assert server.link.public_key is not None
        self.intake = Intake(attempt, server.link.public_key, self.lanes, earlier)
        # The grants are copied, as the enrolment may change while a queued evaluation is out.
        self._grants = {
            peer: tuple(peer.holdings.secret_grants[blinder] for blinder in attempt.blinders)
            for peer in peers
        }
        self._trip = self._dispatch(peers, timeout)
        self._liveness = Liveness(server, attempt, self._grants)

    def _next_attempt(self, peers: Sequence[Peer]) -> m.Attempt:
        link = self._server.link
        allowance = (m.MAX_ATTEMPTS + 2) * self._job.timeout
        allowance += _PATIENCE_UNTIL_DEADLINE * self._server.directory.patience
        allowance += max(0, *(peer.clock_offset for peer in self._server.enrolment.blinders))
        expected = [1.0 if self.phase is m.Phase.SUM else peer.weight for peer in peers]
        assert link.key_id is not None
        return m.Attempt(
            terms=link.terms,
            key_id=link.key_id,
            round=self._job.round,
            phase=self.phase,
            number=len(self.attempts),
            model=self.model.id,
            generation=self.model.generation + 1,
            blinders=self._server.enrolment.blinder_ids,
            sizing=self.lanes.sizing(expected),
            deadline=_unix_time(link.transport.now() + allowance),
        )

    def _dispatch(self, peers: Sequence[Peer], timeout: float) -> Trip:
        job, end, dispatches = self._job, self._server.transport.now() + timeout, {}
        for peer, delivery, bodies in deliveries(self._server, self.model, peers, for_work=True):
            peer.note_work()
            self._server.training.note_member(peer.identity)
            work = m.Work(
                self.attempt,
                delivery,
                self._grants[peer],
                self._tasks[peer].record_name,
                job.weight_key,
                self.lanes.layout,
                _unix_time(end + peer.clock_offset),
                job.attachment,
            )
            dispatches[peer] = Dispatch(work, bodies, self._tasks[peer].carrier)
        return self._server.link.send(self.phase, dispatches)

    def _gather(self, trip: Trip, timeout: float) -> dict[Peer, Failure]:
        failures = {}
        for peer, answer in self._server.link.receive(trip, timeout):
            note_answer(peer, answer)
            self._votes.note(peer, answer)
            if isinstance(answer, Failure):
                failures[peer] = answer
            else:
                self.quickest = self.quickest or self._server.transport.now() - trip.started
                try:
                    self.intake.add(peer, answer)
                except MalformedError as error:
                    failures[peer] = Failure(Fault.GARBLED, str(error))
            if has_opened(answer):
                self._liveness.heard_from(peer)
            del answer  # An upload is large, and the next may be long in coming.
        return failures

    def _drop(self, failures: Mapping[Peer, Failure]) -> None:
        for peer, failure in failures.items():
            self.uploads.pop(peer, None)
            self._dropped[peer] = failure
            if failure.cause not in REJECTIONS:
                self._server.link.note_failure(peer, self.phase, failure)

    # Why there may be another attempt.

    def _recall(self) -> None:
        """Rather than fail for too few updates, wait for the nodes that are only restarting."""
        missing = self._needed - len(self.intake.present)
        absent = [peer for peer, why in self._dropped.items() if why.cause in _PASSING]
        absent = [peer for peer in absent if peer not in self._recalled]
        if not 0 < missing <= len(absent):
            return
        self._recalled.update(absent)
        if self._server.directory.wait_until(
            lambda: sum(p.ready for p in absent) >= missing, absent
        ):
            self._mend_blinders()
            with suppress(PhaseFailed):
                self._send_again("too few had been there", [p for p in absent if p.ready])

    def _mend_until_whole(self) -> None:
        # The nodes that are added double each time, so that a few attempts reach many.
        wanted, dominated = self._server.terms.min_cohort, False
        while True:
            try:
                if not (reason := self._mend()):
                    break
                self._send_again(reason)
            except (TooFew, Dominated) as failure:
                if len(self.attempts) == m.MAX_ATTEMPTS or not (added := self._add_nodes(wanted)):
                    raise
                wanted, dominated = 2 * wanted, dominated or isinstance(failure, Dominated)
                self._send_again(f"their cohort needs {len(added)} more nodes", added)
        if self._job.sampling and self._job.sampling.in_groups:
            groups.merge_dominated(
                self._server.training.groups,
                {
                    peer.identity: upload.ticket.member.weight
                    for peer, upload in self.uploads.items()
                },
                agreement.dominance_test(self.uploads, self.blinders, self.attempt),
                only_whole=not dominated,
            )

    @property
    def _unasked(self) -> list[Peer]:
        return [peer for peer in self._server.enrolment.trainers if peer not in self._tasks]

    @property
    def _spare(self) -> list[Peer]:
        """The nodes that could be added, which takes a task that is the same for all."""
        alike = len({task.config for task in self._tasks.values()}) == 1
        return self._unasked if self._job.sampling and alike else []

    def _add_nodes(self, count: int) -> list[Peer]:
        if not (sampling := self._job.sampling) or not self._spare:
            return []
        spare = {p.identity: p for p in sorted(self._spare, key=lambda peer: peer.node_id)}
        fixed = self._server.training.groups if sampling.in_groups else None
        room = MAX_NODES - len(self.intake.present)
        added = [spare[node] for node in groups.draw_more(fixed, list(spare), count, room)]
        self._tasks |= dict.fromkeys(added, next(iter(self._tasks.values())))
        sampling.on_added(added)
        return added

    def _mend(self) -> str | None:
        """Return why another attempt is needed, if one is."""
        training = self._server.training
        if training.was_rejected(self.model):
            raise PhaseFailed("its model was rejected")
        if training.candidate and self._votes.rejections:
            raise PhaseFailed("the nodes gave no clear verdict on the global model")
        self._require_enough()
        # All three steps run, so that one more attempt mends whatever is wrong.
        reasons = [self._mend_lanes(), self._mend_cohort(), self._mend_blinders()]
        return next(filter(None, reasons), None)

    def _send_again(self, reason: str, added: Sequence[Peer] = ()) -> None:
        if len(self.attempts) == m.MAX_ATTEMPTS:
            raise PhaseFailed(f"{reason}, in {m.MAX_ATTEMPTS} attempts")
        if self._liveness.keeps_one_of_each(self.attempts):
            self._server.enrolment.prepare(self._server.terms.min_cohort, keep=self._liveness.live)
        if any(
            set(self._server.enrolment.blinder_ids).isdisjoint(a.blinders) for a in self.attempts
        ):
            raise PhaseFailed("all its blinders, or their secrets, were lost")
        logger.info("The nodes send their updates again, as %s.", reason)
        for peer in added:
            self._dropped.pop(peer, None)
        self._send([*self.intake.present, *added], self._job.timeout)
        self.wait()

    @property
    def _needed(self) -> int:
        return len(self._job.tasks) if self.phase is m.Phase.SUM else self._server.terms.min_cohort

    def _require_enough(self) -> None:
        if (present := len(self.intake.present)) >= self._needed:
            return
        if self.phase is m.Phase.SUM:
            raise PhaseFailed(f"only {present} of {self._needed} nodes contributed")
        raise TooFew(f"only {present} nodes contributed, and min_cohort is {self._needed}")

    def _mend_lanes(self) -> str | None:
        intake = self.intake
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
        if not weights_fit(self.attempt.sizing, self._weights):
            return "their weights were not the expected ones"
        return None

    def _mend_cohort(self) -> str | None:
        if self.intake.overflows:
            return None
        before = len(self.uploads)
        self._drop(agreement.other_config(self.uploads, self.blinders))
        self._require_enough()
        while objectors := agreement.lacking_noise(
            self.uploads, self._server.terms.min_cohort
        ) or agreement.too_strict(self.uploads, self.blinders, self.attempt):
            self._drop(objectors)
            self._require_enough()
        # An upload cannot be taken out of the sum.
        if len(self.uploads) < before and self.phase is not m.Phase.EVALUATE:
            return "a member had to be left out"
        return None

    def _mend_blinders(self) -> str | None:
        # Where some nodes vanish, so may a blinder that has just answered.
        vanished = any(why.cause in (Fault.SILENT, Fault.OFFLINE) for why in self._dropped.values())
        if self._liveness.check(doubt_all=vanished or self._lost_a_blinder):
            return None
        self._lost_a_blinder = True
        return "a blinder was lost"


def _explained(problem: PhaseFailed, left_out: Mapping[Peer, Failure]) -> str:
    if not left_out:
        return str(problem)
    (peer, why), *others = left_out.items()
    more = f" and {len(others)} more" if others else ""
    return f"{problem}. Left out, {peer}{more}: {why}"


def _unix_time(seconds: float) -> int:
    return int(min(max(seconds, 0), 2**62)) + 1
