"""Deciding which rounds entered the model, and when a run has stopped getting anywhere."""

from collections import Counter
from collections.abc import Sequence

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.server.directory import Directory
from flower_ppfl.core.protocol.server.spoilers import Search
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.core.protocol.server.training import (
    Contributor,
    Snapshot,
    Training,
    TrainingStore,
    Verdict,
)
from flower_ppfl.errors import TrainingError
from flower_ppfl.logs import logger

_FAILURES_IN_A_ROW = 3


class Verdicts:
    def __init__(self, training: Training, store: TrainingStore, directory: Directory) -> None:
        self._training, self._store, self._directory = training, store, directory
        self.search = Search(directory.link.terms.min_cohort)
        self._failed: Verdict | None = None
        self._failures_in_a_row = 0

    @property
    def last_failure(self) -> Verdict | None:
        """The last round's verdict, if that round failed."""
        failed = self._failed
        return failed if failed and failed.round > self._training.newest.round else None

    def require_success(self) -> None:
        if failed := self.last_failure:
            raise TrainingError(
                f"The last round, {failed.round}, failed, because {failed.problem}."
            )

    def count(self, accepted: int, rejections: Sequence[Failure]) -> bool:
        """Count the nodes' verdicts on the candidate. Return False if we went back a model.

        Honest nodes all agree, so the majority decides, and one liar cannot.
        """
        candidate = self._training.candidate
        if candidate is None or not (accepted or rejections):
            return True
        assert candidate.model.aggregate is not None
        run_id = candidate.model.aggregate.attempt.terms.run_id
        if passed := accepted >= len(rejections):
            self.search.passed([member.identity for member in candidate.cohort])
            self.settle(candidate, Verdict(run_id, candidate.round, candidate.cohort))
        else:
            self._training.candidate = None
            [(cause, _)] = Counter(why.cause for why in rejections).most_common(1)
            self.spoiled(run_id, candidate.round, candidate.cohort, cause.value)
        return passed

    def settle(self, good: Snapshot, verdict: Verdict | None = None) -> None:
        self._training.good, self._training.candidate = Snapshot(good.round, good.model), None
        if verdict:
            self._training.verdicts.append(verdict)
            self._failures_in_a_row = 0
        self._store.save(self._training)

    def spoiled(
        self, run_id: int, server_round: int, cohort: Sequence[Contributor], problem: str
    ) -> None:
        spoiler, progress = self.search.failed([member.identity for member in cohort])
        if spoiler and (peer := self._directory.find(spoiler)):
            self._directory.link.note_failure(peer, Phase.TRAIN, Failure(Fault.SPOILER))
        problem += ", so a node or a blinder spoiled the sum, or the server altered it"
        self.fail(Verdict(run_id, server_round, problem=problem), progress=progress)

    def fail(self, verdict: Verdict, *, progress: bool = False) -> None:
        self._failed = verdict
        self._training.verdicts.append(verdict)
        self._store.save(self._training)
        logger.error(
            "Round %d failed, because %s. The last good model stays.",
            verdict.round,
            verdict.problem,
        )
        self._failures_in_a_row = 0 if progress else self._failures_in_a_row + 1
        if self._failures_in_a_row >= _FAILURES_IN_A_ROW:
            raise TrainingError(
                f"{_FAILURES_IN_A_ROW} rounds in a row failed, the last because {verdict.problem}."
            )
