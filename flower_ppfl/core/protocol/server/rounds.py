"""The state of a round of training."""

from dataclasses import dataclass, field
from enum import Enum, auto

from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.outcome import Arrays


@dataclass(frozen=True)
class Contributor:
    """A member of a cohort, with the attachments of its greeting and its upload."""

    node_id: int
    identity: bytes
    greeting: bytes
    weight: float
    attachment: bytes


class RoundState(Enum):
    COLLECTING = auto()
    UNBLINDED = auto()
    """A hidden aggregate awaits the nodes' check, and a mean that was read awaits the strategy."""
    ACCEPTED = auto()
    """It entered the model."""
    REJECTED = auto()


_NEXT = {
    RoundState.COLLECTING: (RoundState.UNBLINDED, RoundState.REJECTED),
    RoundState.UNBLINDED: (RoundState.ACCEPTED, RoundState.REJECTED),
}


@dataclass(eq=False)
class Round:
    """One round of training, from its orders to its verdict. Only its methods change it."""

    run_id: int
    number: int
    state: RoundState = RoundState.COLLECTING
    cohort: tuple[Contributor, ...] = ()
    """Empty unless the blinders answered."""
    model: GlobalModel | None = None
    """The aggregate."""
    mean: Arrays | None = field(default=None, repr=False)
    """The aggregate's values, if the server has read them, until the verdict."""
    problem: str = ""
    """It completes the sentence "The round failed, because"."""

    def unblind(
        self, cohort: tuple[Contributor, ...], model: GlobalModel, mean: Arrays | None
    ) -> None:
        self._move(RoundState.UNBLINDED)
        self.cohort, self.model, self.mean = cohort, model, mean

    def accept(self) -> None:
        self._move(RoundState.ACCEPTED)
        self.mean = None

    def reject(self, problem: str, cohort: tuple[Contributor, ...] = ()) -> None:
        self._move(RoundState.REJECTED)
        self.problem, self.cohort, self.mean = problem, cohort or self.cohort, None

    def _move(self, state: RoundState) -> None:
        assert state in _NEXT.get(self.state, ()), f"{self.state} cannot become {state}"
        self.state = state
