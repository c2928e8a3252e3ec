"""Words, the signed 84-bit integers that both ciphers add, and how lanes share one.

NumPy has no such type, so words are held as ``Limbs``: three rows of whole float64 numbers, worth
1, 2**20 and 2**52, none above 2**35 in size. Every step here is exact: it scales by a power of two,
or takes a number's leading bits off it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

WORD_BITS = 84
LIMB_SHIFTS = (0, 20, 52)
MAX_WORDS = 2**32
_LIMB_BITS = 35

Floats = NDArray[np.float64]
Limbs = NDArray[np.float64]


def add_lane(limbs: Limbs, values: Floats, lane: int, lanes: int) -> None:
    """Add whole ``values`` to one of the words' ``lanes`` equal lanes. They are overwritten."""
    bits = WORD_BITS // lanes
    limb = sum(shift <= lane * bits for shift in LIMB_SHIFTS) - 1
    if shift := lane * bits - LIMB_SHIFTS[limb]:
        values *= 2.0**shift
    while (lane + 1) * bits - 1 - LIMB_SHIFTS[limb] > _LIMB_BITS:
        unit = 2.0 ** (LIMB_SHIFTS[limb + 1] - LIMB_SHIFTS[limb])
        carry = np.rint(values * (1 / unit))
        values -= carry * unit
        limbs[limb] += values
        values, limb = carry, limb + 1
    limbs[limb] += values


def split_lanes(limbs: Limbs, lanes: int) -> Iterator[tuple[int, Floats, float]]:
    """Yield each lane's number, its values times its place in the word, and that place.

    A lane is found by rounding off those below it, which must not be full to their last step.
    A zero always comes out as +0.0.
    """
    upper = limbs[2] * 2.0 ** LIMB_SHIFTS[2]
    lower = limbs[1] * 2.0 ** LIMB_SHIFTS[1]
    lower += limbs[0]
    values = np.empty_like(lower)
    for lane in range(lanes - 1, 0, -1):
        place = 2.0 ** (lane * WORD_BITS // lanes)
        # Beside this number, float64 has no bits left for anything below the place.
        rounder = 1.5 * 2.0**52 * place
        np.add(upper, lower, out=values)
        values += rounder
        values -= rounder
        upper -= values
        yield lane, values, place
    yield 0, np.add(upper, lower, out=values), 1.0


def to_floats(limbs: Limbs) -> Floats:
    """Return the nearest float64 to each word."""
    return next(split_lanes(limbs, 1))[1]


def to_integers(limbs: Limbs) -> list[int]:
    rows = limbs.astype(np.int64).tolist()
    return [low + (middle << 20) + (high << 52) for low, middle, high in zip(*rows, strict=True)]


def from_integers(words: Sequence[int]) -> Limbs:
    low = [word & 0xFFFFF for word in words]
    middle = [word >> 20 & 0xFFFFFFFF for word in words]
    return np.array([low, middle, [word >> 52 for word in words]], np.float64)
