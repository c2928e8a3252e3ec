"""Deciding which rounds enter the model, and when a run has stopped getting anywhere."""

from collections import Counter
from collections.abc import Sequence

from flower_ppfl.core.protocol.messages import Reason
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.server import key_holders
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.phases import Spoiled
from flower_ppfl.core.protocol.server.rounds import Contributor, Round
from flower_ppfl.core.protocol.server.training import Snapshot
from flower_ppfl.core.protocol.server.votes import WITNESSES, Votes
from flower_ppfl.errors import TrainingError
from flower_ppfl.logs import logger

_FAILURES_IN_A_ROW = 3


def count(server: Server, model: GlobalModel, votes: Votes, quorum: int = WITNESSES) -> None:
    """Decide the pending round, if this is its model. Without a majority it stays pending."""
    pending, good = server.training.pending, votes.majority(quorum)
    if pending is None or pending.model != model or good is None:
        return
    if good:
        server.training.accept()
    else:
        [(cause, _)] = Counter(why.cause for why in votes.rejections.values()).most_common(1)
        assert isinstance(cause, Reason)
        reject(server, pending, str(Spoiled(cause)))


def blame(server: Server, step: str, votes: Votes) -> None:
    """A node that rejects a good model has failed, like any other that does not do its step."""
    for peer, failure in votes.rejections.items():
        server.link.note_failure(peer, step, failure)


def reject(
    server: Server, failed: Round, problem: str, cohort: tuple[Contributor, ...] = ()
) -> None:
    """Leave a round out of the model, and stop the run if too many in a row have failed."""
    training = server.training
    training.reject(failed, problem, cohort)
    logger.error("Round %d failed, because %s. The last good model stays.", failed.number, problem)
    in_a_row = [r for r in training.rejected.values() if r.number > training.good.round]
    if len(in_a_row) >= _FAILURES_IN_A_ROW:
        common = set.intersection(*({member.identity for member in r.cohort} for r in in_a_row))
        names = ", ".join(sorted(str(server.directory.find(identity)) for identity in common))
        raise TrainingError(
            f"{_FAILURES_IN_A_ROW} rounds in a row failed, the last because {problem}."
            + (f" These nodes were in all of them: {names}." if names else "")
        )


def verify(server: Server) -> None:
    """Have the candidate judged now, by its own cohort if that is there."""
    if pending := server.training.pending:
        cohort = [server.directory.find(member.identity) for member in pending.cohort]
        hand_over(server, server.training.newest, [peer for peer in cohort if peer], end=False)


def hand_over(
    server: Server,
    snapshot: Snapshot,
    peers: Sequence[Peer],
    *,
    end: bool,
    disclosure: key_holders.Disclosure | None = None,
) -> set[Peer]:
    """Have nodes check and keep a model. Return those that did."""
    training, model = server.training, snapshot.model
    votes = key_holders.save(server, snapshot, peers, end=end, disclosure=disclosure)
    count(server, model, votes, quorum=1)
    if is_good := not (training.candidate or training.was_rejected(model)):
        blame(server, "save", votes)
    if training.candidate or (is_good and not votes.accepted):
        raise TrainingError("The nodes could not verify and save the model. See their logs.")
    return votes.accepted
