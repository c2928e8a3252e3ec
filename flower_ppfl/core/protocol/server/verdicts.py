"""Deciding which rounds entered the model, and when a run has stopped getting anywhere."""

from collections import Counter
from collections.abc import Mapping, Sequence

from flower_ppfl.core.protocol.messages import Reason
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.server.collection import Collection
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.revealing import KeyHolders
from flower_ppfl.core.protocol.server.standing import Failure
from flower_ppfl.core.protocol.server.training import Contributor, Snapshot, Verdict
from flower_ppfl.core.protocol.server.unblinding import WITNESSES
from flower_ppfl.errors import TrainingError
from flower_ppfl.logs import logger

_FAILURES_IN_A_ROW = 3


class Verdicts:
    def __init__(self, holders: KeyHolders) -> None:
        self._holders, self._directory = holders, holders.enrolment.directory
        self._training, self._store = holders.models.training, holders.models.store
        self._link = self._directory.link
        self._failed: Verdict | None = None
        self._rejected: GlobalModel | None = None
        self._in_a_row: list[set[bytes]] = []
        """For each round that failed since the last good one, its cohort if that spoiled it."""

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

    def judge(self, collection: Collection) -> bool:
        """Wait for a phase, whose nodes also check its model. Return False if that is rejected."""
        collection.wait()
        training, rejections = self._training, collection.rejections
        if training.candidate and training.candidate.model == collection.model:
            self._count(len(collection.accepted), rejections, quorum=WITNESSES)
        if collection.model == self._rejected:
            collection.problem = "its model was rejected"
            return False
        if not training.candidate:
            self._blame(collection.phase, rejections)
        elif rejections:
            collection.problem = "the nodes gave no clear verdict on the global model"
        return True

    def verify(self) -> None:
        """Have the candidate judged now, by its own cohort if that is there."""
        if candidate := self._training.candidate:
            cohort = [self._directory.find(member.identity) for member in candidate.cohort]
            self.hand_over([peer for peer in cohort if peer], end=False)

    def hand_over(self, peers: Sequence[Peer], *, end: bool) -> set[Peer]:
        """Have nodes check and keep the newest model. Return those that did."""
        training, model = self._training, self._training.newest.model
        saved, rejections = self._holders.save(model, peers, end=end)
        if training.candidate:
            self._count(len(saved), rejections, quorum=1)
        if model == training.good.model:
            self._blame("save", rejections)
        if training.candidate or (model == training.good.model and not saved):
            raise TrainingError("The nodes could not verify and save the model. See their logs.")
        return saved

    def settle(self, good: Snapshot, verdict: Verdict | None = None) -> None:
        self._training.good, self._training.candidate = Snapshot(good.round, good.model), None
        if verdict:
            self._training.verdicts.append(verdict)
            self._in_a_row = []
        self._store.save(self._training)

    def spoiled(
        self, run_id: int, server_round: int, cohort: Sequence[Contributor], reason: Reason
    ) -> None:
        if reason is Reason.TOO_FAR:
            problem = f"{reason.value}, so a node poisoned it, or max_change is too small"
        else:
            problem = (
                f"{reason.value}, so a node or a blinder spoiled the sum, or the server altered it"
            )
        self.fail(Verdict(run_id, server_round, problem=problem), spoiled_by=cohort)

    def fail(self, verdict: Verdict, *, spoiled_by: Sequence[Contributor] = ()) -> None:
        self._failed = verdict
        self._training.verdicts.append(verdict)
        self._store.save(self._training)
        logger.error(
            "Round %d failed, because %s. The last good model stays.",
            verdict.round,
            verdict.problem,
        )
        self._in_a_row.append({member.identity for member in spoiled_by})
        if len(self._in_a_row) >= _FAILURES_IN_A_ROW:
            common = sorted(map(str, map(self._directory.find, set.intersection(*self._in_a_row))))
            suspects = f" These nodes were in all of them: {', '.join(common)}." if common else ""
            raise TrainingError(
                f"{_FAILURES_IN_A_ROW} rounds in a row failed, the last because {verdict.problem}."
                + suspects
            )

    def _count(self, accepted: int, rejections: Mapping[Peer, Failure], *, quorum: int) -> None:
        """Honest nodes all agree, so a majority decides. Without one, the candidate stays."""
        candidate = self._training.candidate
        assert candidate is not None
        assert candidate.model.aggregate is not None
        if accepted == len(rejections) or max(accepted, len(rejections)) < quorum:
            return
        run_id = candidate.model.aggregate.origin.run_id
        if accepted > len(rejections):
            self.settle(candidate, Verdict(run_id, candidate.round, candidate.cohort))
        else:
            self._training.candidate, self._rejected = None, candidate.model
            [(cause, _)] = Counter(why.cause for why in rejections.values()).most_common(1)
            assert isinstance(cause, Reason)
            self.spoiled(run_id, candidate.round, candidate.cohort, cause)

    def _blame(self, step: str, rejections: Mapping[Peer, Failure]) -> None:
        """Rejecting a good model is the node's own failure."""
        for peer, failure in rejections.items():
            self._link.note_failure(peer, step, failure)
