"""When the word of several nodes settles something that the server cannot check itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from flower_ppfl.core.protocol.messages import Reason
from flower_ppfl.core.protocol.server.link import Received
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.phases import Spoiled
from flower_ppfl.core.protocol.server.standing import Failure

T = TypeVar("T")

WITNESSES = 2
"""How many key holders must agree, so that one liar decides nothing."""
REJECTIONS = (Reason.CHECK_FAILED, Reason.TOO_FAR)
# A node gives these reasons only after it has checked and kept the model.
_AFTER_OPENING = (
    Reason.APP_FAILED,
    Reason.BAD_OUTPUT,
    Reason.DIVERGED,
    Reason.BUDGET,
    Reason.SPENT,
    Reason.INPUTS,
)


@dataclass
class Votes:
    """What nodes said of one model that they were sent."""

    accepted: set[Peer] = field(default_factory=set)
    rejections: dict[Peer, Failure] = field(default_factory=dict)

    def note(self, peer: Peer, answer: Received[Any] | Failure) -> None:
        if has_opened(answer):
            self.accepted.add(peer)
        elif isinstance(answer, Failure) and answer.cause in REJECTIONS:
            self.rejections[peer] = answer

    def majority(self, quorum: int) -> bool | None:
        """Return whether the model is good, or None if the votes do not say."""
        ayes, noes = len(self.accepted), len(self.rejections)
        return None if ayes == noes or max(ayes, noes) < quorum else ayes > noes


def has_opened(answer: Received[Any] | Failure) -> bool:
    """Tell whether the node that gave this answer has checked and kept the model."""
    return isinstance(answer, Received) or answer.cause in _AFTER_OPENING


def agreed(answers: Iterable[T | Failure]) -> T | None:
    """Return what enough key holders say of a sum, or raise `Spoiled` if they reject it."""
    said = list(answers)
    for answer in said:
        if said.count(answer) >= WITNESSES and not isinstance(answer, Failure):
            return answer
    if said.count(Failure(Reason.CHECK_FAILED)) >= WITNESSES:
        raise Spoiled
    return None
