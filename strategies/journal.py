"""Keeping a run's journal up to date."""

import time

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.cipher import choose_cipher
from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.phases import Tally
from flower_ppfl.core.state.journal import Journal, JournalFile, RoundEntry


class JournalWriter:
    """Holds only the rounds that may still change: the newest, and one that awaits its verdict."""

    def __init__(self, server: Server, who_reads_what: list[str]) -> None:
        self._server, self._who_reads_what, self._started = server, who_reads_what, time.time()
        self._entries = {0: RoundEntry(0)}
        self._current = self._entries[0]
        self._file: JournalFile | None = None

    def begin_round(self, number: int) -> None:
        self._take_steps()
        self._current = self._entries.setdefault(number, RoundEntry(number))

    def note_cohort(self, tally: Tally) -> None:
        entry = self._current
        entry.selected = [peer.identity.hex() for peer in tally.selected]
        entry.cohort = {peer.identity.hex(): weight for peer, weight in tally.weights.items()}
        entry.dropped = {p.identity.hex(): why.cause.value for p, why in tally.dropped.items()}
        entry.blinders = [peer.identity.hex() for peer in tally.blinders]

    def note_metrics(self, number: int, source: Phase | str, metrics: Metrics) -> None:
        if metrics and (entry := self._entries.get(number)):
            entry.metrics[str(source)] = dict(metrics)

    def note_failure(self, number: int, problem: str) -> None:
        # A resumed run may reject the last run's candidate.
        entry = self._entries.setdefault(number, RoundEntry(number))
        entry.failure, entry.cohort, entry.metrics = problem, {}, {}

    def write(self, status: str = "running") -> None:
        self._take_steps()
        terms, training = self._server.terms, self._server.training
        if training.key is None:
            return
        current = self._current
        if status == "failed" and current.number > training.newest.round and not current.failure:
            self.note_failure(current.number, "the run ended before it was done")
        if self._file is None:
            parameters = training.newest.model.layout.size
            journal = Journal(
                run_id=terms.run_id,
                training_id=training.key.id,
                started=self._started,
                reveal=terms.reveal.value,
                min_cohort=terms.min_cohort,
                cipher=choose_cipher(terms.cipher, parameters),
                key_bits=terms.key_bits,
                parameters=parameters,
                who_reads_what=self._who_reads_what,
            )
            self._file = JournalFile(storage.server_folder(), journal)
        self._file.append(self._entries.values(), status)
        open_rounds = (self._current.number, training.newest.round)
        self._entries = {n: entry for n, entry in self._entries.items() if n in open_rounds}

    def _take_steps(self) -> None:
        steps = self._server.link.steps
        self._current.steps += steps
        steps.clear()
