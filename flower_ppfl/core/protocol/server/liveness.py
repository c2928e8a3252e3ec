"""Finding out whether an attempt's blinders can answer, while they can still be replaced.

A blinder that is missed only after the others were asked costs the round. A probe just before the
question costs a trip, so it is made only where there is a reason to doubt.
"""

from collections.abc import Collection, Sequence

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.link import Trip
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Fault

# After so long, a trip adds little to the round, and a blinder's last word proves little.
_STALE_SECONDS = 60


class Liveness:
    """What the server has heard from the blinders of one attempt."""

    def __init__(self, server: Server, attempt: m.Attempt, workers: Collection[Peer]) -> None:
        """Probe the blinders that have no work, while the others train."""
        self._enrolment, self._directory = server.enrolment, server.directory
        self._transport, self._attempt = server.transport, attempt
        self.blinders = list(server.enrolment.blinders)
        idle = [peer for peer in self.blinders if peer not in workers]
        self._probe = self._directory.send_probe(idle)
        self._heard = dict.fromkeys(idle, self._probe.started)

    @property
    def live(self) -> dict[Peer, m.BlinderId]:
        """Those that can answer, as far as we know."""
        now, attempt = self._transport.now(), self._attempt
        return {
            peer: blinder
            for peer, blinder in zip(self.blinders, attempt.blinders, strict=True)
            if peer.ready
            and peer.holdings.secret_id == blinder.secret_id
            and now + peer.clock_offset < attempt.deadline
        }

    def heard_from(self, peer: Peer) -> None:
        if peer in self.blinders:
            self._heard[peer] = self._transport.now()

    def check(self, *, doubt_all: bool) -> bool:
        """Tell whether all can answer. If not, the enrolment has a set of blinders that can."""
        directory = self._directory
        self._receive(self._probe)
        self._probe = directory.send_probe([])
        directory.look()
        recently = self._transport.now() - _STALE_SECONDS
        doubtful = [p for p in self.blinders if doubt_all or self._heard.get(p, 0) < recently]
        self._receive(directory.send_probe(doubtful))
        if not all(peer.ready for peer in self.blinders):
            directory.refresh()  # A missing blinder may have restarted under a new id.
        if len(self.live) < len(self.blinders):
            # This replaces those that can be replaced, and waits for the others.
            self._enrolment.prepare(self._attempt.terms.min_cohort, keep=self.live)
        return len(self.live) == len(self.blinders)

    def keeps_one_of_each(self, attempts: Sequence[m.Attempt]) -> bool:
        """Wait for a live blinder of each attempt, without which no node sends again."""
        return self._directory.wait_until(
            lambda: not any(set(self.live.values()).isdisjoint(a.blinders) for a in attempts),
            self.blinders,
        )

    def _receive(self, probe: Trip) -> None:
        seconds = self._directory.reply_seconds()
        for peer, failure in self._directory.receive_probe(probe, seconds).items():
            vital = failure.cause is not Fault.OFFLINE
            self._directory.link.note_failure(peer, "greet", failure, vital=vital)
