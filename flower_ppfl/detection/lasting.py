"""Tell a change of state that lasts from a flicker, by a cumulative sum for each rival state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PERSIST = 10


class Transition(NamedTuple):
    """One state has given way to another."""

    row: int
    """The row that settled it."""
    before: int
    after: int
    since: int
    """The key of the row at which the new state's lead began."""


class Lasting:
    """A state that gives way once another has been seen ``persist`` times more often than it.

    Leaving any state but ``resting`` takes twice as long, so that one fault is one alarm.
    """

    def __init__(self, persist: int = PERSIST, resting: int = 0) -> None:
        self.state = self._resting = resting
        self._persist = persist
        #: Each rival state's lead, and where that lead began.
        self._rivals: dict[int, tuple[int, int]] = {}

    @property
    def at_rest(self) -> bool:
        """Whether rows in the resting state would change nothing."""
        return self.state == self._resting and not self._rivals

    def follow(
        self, seen: NDArray[Any], keys: NDArray[np.int64]
    ) -> tuple[list[Transition], NDArray[np.int64]]:
        """Take the state that each row shows. Return the changes, and the state after each row."""
        changes: list[Transition] = []
        held = np.full(len(seen), self.state)
        if not len(seen) or (not self._rivals and (seen == self.state).all()):
            return changes, held
        starts = np.flatnonzero(np.append(True, seen[1:] != seen[:-1]))
        lengths = np.diff(starts, append=len(seen))
        runs = (column.tolist() for column in (starts, lengths, seen[starts], keys[starts]))
        for start, length, state, key in zip(*runs, strict=True):
            if state == self.state:
                rivals = self._rivals.items()
                self._rivals = {s: (lead - length, at) for s, (lead, at) in rivals if lead > length}
                continue
            lead, began = self._rivals.get(state, (0, key))
            lacking = self._persist * (1 if self.state == self._resting else 2) - lead
            if length < lacking:
                self._rivals[state] = lead + length, began
            else:
                changes.append(Transition(start + lacking - 1, self.state, int(state), began))
                self.state, self._rivals = int(state), {}
        for change, later in zip(changes, [*changes[1:], None], strict=False):
            held[change.row : later and later.row] = change.after
        return changes, held


def lasting_changes(states: Sequence[int]) -> list[int]:
    """Return the index at which each lasting stretch of a series begins."""
    changes, _ = Lasting(resting=states[0]).follow(np.array(states), np.arange(len(states)))
    return [0, *(change.since for change in changes)]
