"""The kinds of lane, and where each array's values lie among an upload's words."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from enum import IntEnum

from flower_ppfl.core.ciphers.words import WORD_BITS

# A value in two words is `low + high * 2**73`. The rest of the low word takes a cohort's carries.
HIGH_SHIFT = 73


class Lane(IntEnum):
    """The room that one value takes. The numbers are stored in plans.

    ``FROM_ZERO`` is ``DOUBLE`` and two more words: the weight of the nodes that kept the starting
    value, and that of those that replaced it.
    """

    FROZEN = 0
    QUARTER = 1
    THIRD = 2
    HALF = 3
    WORD = 4
    DOUBLE = 5
    FROM_ZERO = 6


VALUES_PER_WORD = {Lane.QUARTER: 4, Lane.THIRD: 3, Lane.HALF: 2, Lane.WORD: 1}
WORDS_PER_VALUE = {Lane.DOUBLE: 2, Lane.FROM_ZERO: 4}
LANE_BITS = {lane: WORD_BITS // count for lane, count in VALUES_PER_WORD.items()} | dict.fromkeys(
    WORDS_PER_VALUE, WORD_BITS + HIGH_SHIFT
)

Part = tuple[int, slice, slice]


class Section:
    """The run of words that holds all arrays with one kind of lane, as one row of values.

    Where values share a word, the row is cut into equal parts, and each fills one lane of every
    word. Where a value takes several words, they are next to each other.
    """

    def __init__(self, lane: Lane, first_word: int, sizes: dict[int, int]) -> None:
        self.lane = lane
        self._arrays = list(sizes)
        self._starts = [0, *itertools.accumulate(sizes.values())]
        words = -(-self._starts[-1] * WORDS_PER_VALUE.get(lane, 1) // VALUES_PER_WORD.get(lane, 1))
        self.words = range(first_word, first_word + words)

    def overlap(self, first_word: int, count: int) -> tuple[int, slice]:
        """Return how far into the section a window of words meets it, and which of them do."""
        start = max(self.words.start, first_word)
        stop = max(min(self.words.stop, first_word + count), start)
        return start - self.words.start, slice(start - first_word, stop - first_word)

    def parts(self, first: int, count: int) -> Iterator[Part]:
        """Yield each array in a window of values, with its stretch and that stretch's place."""
        for index in range(bisect.bisect_right(self._starts, first) - 1, len(self._arrays)):
            offset = self._starts[index]
            start, stop = max(offset, first), min(self._starts[index + 1], first + count)
            if start >= stop:
                return
            yield (
                self._arrays[index],
                slice(start - offset, stop - offset),
                slice(start - first, stop - first),
            )


def arrange(lanes: Sequence[Lane], sizes: Sequence[int]) -> list[Section]:
    """Lay out arrays of these sizes. The widest come first, so no chunk cuts a value in two."""
    members: dict[Lane, dict[int, int]] = {lane: {} for lane in reversed(Lane)}
    for index, (lane, size) in enumerate(zip(lanes, sizes, strict=True)):
        if size:
            members[lane][index] = size
    sections: list[Section] = []
    for lane, arrays in members.items():
        if arrays and lane is not Lane.FROZEN:
            sections.append(Section(lane, sections[-1].words.stop if sections else 0, arrays))
    return sections
