"""Turning the words of a cohort's sum into the arrays of its mean, or of its total."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from flower_ppfl.core.ciphers.buffers import empty_arrays
from flower_ppfl.core.ciphers.changes import Values, flatten, starting_values
from flower_ppfl.core.ciphers.encoding import LARGE_INTEGER
from flower_ppfl.core.ciphers.lanes import (
    HIGH_SHIFT,
    VALUES_PER_WORD,
    WORDS_PER_VALUE,
    Lane,
    Section,
)
from flower_ppfl.core.ciphers.layout import Arrays
from flower_ppfl.core.ciphers.plan import Plan
from flower_ppfl.core.ciphers.words import Floats, Limbs, split_lanes, to_floats, to_integers

_TOTAL_DTYPES = {"b": "int64", "i": "int64", "u": "uint64"}


class Decoder:
    """Fills ``arrays``, and notes in ``overflowed`` those with a result beyond their dtype."""

    def __init__(self, plan: Plan, start: Arrays, weights: Sequence[float]) -> None:
        self._plan = plan
        self._exact_weight = 1 if plan.summing else sum(Fraction(float(w)) for w in weights)
        self._weight = float(self._exact_weight)
        self._starts = [starting_values(spec, start) for spec in plan.layout.arrays]
        self.overflowed: set[str] = set()
        forms = {}
        for spec in plan.layout.arrays:
            total = _TOTAL_DTYPES.get(np.dtype(spec.dtype).kind) if plan.summing else None
            forms[spec.name] = spec.shape, np.dtype(total or spec.dtype)
        self.arrays = empty_arrays(forms)
        self._results = [flatten(array) for array in self.arrays.values()]
        for array, result, values in zip(plan.arrays, self._results, self._starts, strict=True):
            if array.lane is Lane.FROZEN:
                result[:] = values

    def write(self, first_word: int, limbs: Limbs) -> None:
        """Decode the words from a multiple of 4 on."""
        with np.errstate(all="ignore"):
            for section in self._plan.sections:
                offset, window = section.overlap(first_word, limbs.shape[1])
                if window.start < window.stop:
                    shared = section.lane in VALUES_PER_WORD
                    write = self._write_shared if shared else self._write_double
                    write(section, offset, limbs[:, window])

    def _write_shared(self, section: Section, offset: int, limbs: Limbs) -> None:
        for lane, sums, unit in split_lanes(limbs, VALUES_PER_WORD[section.lane]):
            first = lane * len(section.words) + offset
            for index, stretch, place in section.parts(first, sums.size):
                changes = sums[place]
                changes /= self._weight * self._plan.arrays[index].scale * unit
                self._store(index, stretch, changes)

    def _write_double(self, section: Section, offset: int, limbs: Limbs) -> None:
        width = WORDS_PER_VALUE[section.lane]
        words = to_floats(limbs).reshape(-1, width)
        sums = words[:, 1] * 2.0**HIGH_SHIFT + words[:, 0]
        for index, stretch, place in section.parts(offset // width, len(words)):
            scale = self._plan.arrays[index].scale
            changes = sums[place] / (self._weight * scale)
            result, start = self._results[index][stretch], self._starts[index][stretch]
            if result.dtype.kind == "f":
                self._store(index, stretch, changes.copy())
                if section.lane is Lane.FROM_ZERO:
                    kept, replaced = words[place, 2:].T
                    rest = np.where(kept > 0, start * (kept / (kept + replaced)), 0)
                    np.copyto(result, changes + rest, "unsafe", where=replaced > 0)
                continue
            large = np.flatnonzero(np.abs(changes) >= LARGE_INTEGER)
            changes[large] = 0
            self._store(index, stretch, changes)
            for at in large.tolist():
                word = (place.start + at) * width
                low, high = to_integers(limbs[:, word : word + 2])
                change = (low + (high << HIGH_SHIFT)) / (self._exact_weight * Fraction(scale))
                value = round(int(start[at]) + change)
                if self._within_dtype(index, value, value):
                    result[at] = value

    def _store(self, index: int, stretch: slice, changes: Floats) -> None:
        """Add the changes, which are overwritten, to the starting values."""
        result, start = self._results[index][stretch], self._starts[index][stretch]
        if result.dtype.kind != "f":
            self._store_integers(index, result, start, changes)
            return
        changes += start
        result[:] = changes
        if not (finite := np.isfinite(result)).all():
            kept = ~np.isfinite(start)
            # Arithmetic can change the bits of a NaN.
            np.copyto(result, start, where=kept)
            if not (finite | kept).all():
                self.overflowed.add(self._plan.layout.arrays[index].name)

    def _store_integers(self, index: int, result: Values, start: Values, changes: Floats) -> None:
        # Counting from an even number makes ties go to the even result.
        whole = start.astype(np.int64)
        odd = whole & 1
        steps = np.rint(changes + odd) - odd
        near = steps + start
        if self._within_dtype(index, float(near.min()), float(near.max())):
            result[:] = whole + steps.astype(np.int64)

    def _within_dtype(self, index: int, least: float, most: float) -> bool:
        dtype = self._results[index].dtype
        lowest, highest = 0, 1
        if dtype.kind != "b":
            lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        # As a float, the largest 64-bit integer rounds up, and so do the results next to it.
        within = lowest <= least and most <= type(most)(highest)
        if not within:
            self.overflowed.add(self._plan.layout.arrays[index].name)
        return within
