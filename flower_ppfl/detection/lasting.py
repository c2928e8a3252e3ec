"""Tell a change of state that lasts from a flicker, by a cumulative sum for each rival state."""

from collections.abc import Sequence
from typing import Generic, TypeVar

PERSIST = 10
_Place = TypeVar("_Place")


class Lasting(Generic[_Place]):
    """A state that gives way once another has been seen ``persist`` times more often than it.

    Leaving any state but ``resting`` takes twice as long, so that one fault is one alarm.
    """

    def __init__(self, resting: int, persist: int = PERSIST) -> None:
        self.state = self._resting = resting
        self._persist = persist
        #: Each rival state's lead, and where that lead began.
        self._rivals: dict[int, tuple[int, _Place]] = {}

    @property
    def at_rest(self) -> bool:
        return self.state == self._resting and not self._rivals

    def see(self, state: int, place: _Place) -> None:
        if state != self.state:
            lead, began = self._rivals.get(state, (0, place))
            self._rivals[state] = lead + 1, began
        elif self._rivals:
            self._rivals = {s: (lead - 1, at) for s, (lead, at) in self._rivals.items() if lead > 1}

    def due(self) -> int | None:
        """Return the state that has lasted long enough to take over, if one has."""
        needed = self._persist * (1 if self.state == self._resting else 2)
        for state, (lead, _) in self._rivals.items():
            if lead >= needed:
                return state
        return None

    def change(self, state: int) -> _Place:
        """Let the state that is due take over, and return where it began."""
        _, began = self._rivals[state]
        self.state, self._rivals = state, {}
        return began

    def forget(self) -> None:
        """Drop all that speaks for other states."""
        self._rivals = {}


def lasting_changes(states: Sequence[int]) -> list[int]:
    """Return the index at which each lasting stretch of a series begins."""
    starts, current = [0], Lasting[int](states[0])
    for index, state in enumerate(states):
        current.see(state, index)
        if current.due() is not None:
            starts.append(current.change(state))
    return starts
