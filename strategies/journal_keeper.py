"""Keeping a run's journal up to date."""

import time

from flower_ppfl.core import storage
from flower_ppfl.core.protocol.messages import Phase, Terms
from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.core.protocol.server.rounds import Tally
from flower_ppfl.core.state.journal import Journal, RoundEntry, Step


class JournalKeeper:
    def __init__(self, terms: Terms, who_reads_what: list[str]) -> None:
        self._journal = Journal(
            run_id=terms.run_id,
            training_id="",
            started=time.time(),
            reveal=terms.reveal.value,
            min_cohort=terms.min_cohort,
            cipher=terms.cipher,
            key_bits=terms.key_bits,
            parameters=terms.parameters,
            who_reads_what=who_reads_what,
            rounds=[RoundEntry(0)],
        )

    def begin_round(self, number: int) -> None:
        self._journal.rounds.append(RoundEntry(number))

    def note_step(self, name: str, seconds: float, sent: int, received: int) -> None:
        self._journal.rounds[-1].steps.append(Step(str(name), seconds, sent, received))

    def note_tally(self, phase: Phase, tally: Tally) -> None:
        self.note_metrics(phase.value, tally.metrics)
        if phase is Phase.TRAIN:
            entry = self._journal.rounds[-1]
            entry.selected = [peer.identity.hex() for peer in [*tally.uploads, *tally.dropped]]
            entry.cohort = {
                peer.identity.hex(): upload.ticket.share.weight
                for peer, upload in tally.uploads.items()
            }
            entry.dropped = {p.identity.hex(): why.cause.value for p, why in tally.dropped.items()}
            entry.blinders = [peer.identity.hex() for peer in tally.blinders]

    def note_metrics(self, source: str, metrics: Metrics) -> None:
        if metrics:
            self._journal.rounds[-1].metrics[source] = dict(metrics)

    def note_failure(self, number: int, problem: str) -> None:
        for entry in self._journal.rounds:
            if entry.number == number:
                entry.failure, entry.cohort = problem, {}

    def save(self, training_id: str, status: str = "running") -> None:
        self._journal.training_id, self._journal.status = training_id, status
        self._journal.save(storage.server_folder())
