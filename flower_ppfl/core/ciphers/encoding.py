"""Turning a node's reply into words, as its plan says. Nothing is ever clipped."""

import itertools
import math
from fractions import Fraction

import numpy as np

from flower_ppfl.core.ciphers.changes import (
    differences,
    flatten,
    magnitude,
    measure,
    starting_values,
)
from flower_ppfl.core.ciphers.dither import Dither, dither_for
from flower_ppfl.core.ciphers.lanes import (
    HIGH_SHIFT,
    VALUES_PER_WORD,
    WORDS_PER_VALUE,
    Lane,
    Part,
    Section,
)
from flower_ppfl.core.ciphers.layout import Arrays
from flower_ppfl.core.ciphers.plan import MAX_CHANGE, Plan
from flower_ppfl.core.ciphers.sizing import require_weight
from flower_ppfl.core.ciphers.words import WORD_BITS, Floats, Limbs, add_lane, from_integers
from flower_ppfl.errors import DataError

# Changes of integers from this size on go through Python's integers, as floats would round them.
LARGE_INTEGER = 2.0**32


class DoesNotFit(Exception):
    """A node's values are beyond its plan, so the cohort must send again.

    Attributes
    ----------
    from_zero : tuple of str
        The arrays in which the node replaced a non-finite or huge starting value.
    wider : bool
        Whether another array needs a wider lane.
    """

    def __init__(self, from_zero: tuple[str, ...] = (), wider: bool = True) -> None:
        super().__init__("The values do not fit the plan.")
        self.from_zero = from_zero
        self.wider = wider


class Encoder:
    """Reads a node's weighted changes as words. Making one checks that they fit.

    ``returned`` is the reply as the app made it, if ``arrays`` were widened from that. Its dtypes
    set the dither, so each reading of a word is a fresh draw. A total is not dithered.
    """

    def __init__(
        self,
        plan: Plan,
        start: Arrays,
        arrays: Arrays,
        weight: float,
        returned: Arrays | None = None,
    ) -> None:
        require_weight(weight)
        specs = plan.layout.arrays
        if len(arrays) != len(specs) or not all(
            spec.name in arrays and spec.describes(arrays[spec.name]) for spec in specs
        ):
            raise ValueError("The plan is for another layout.")
        self._plan = plan
        self._values = [flatten(arrays[spec.name]) for spec in specs]
        self._starts = [starting_values(spec, start) for spec in specs]
        dtypes = [(returned or arrays)[spec.name].dtype for spec in specs]
        self._dithers = [None if plan.summing else dither_for(dtype) for dtype in dtypes]
        self._widened = [
            d != arrays[spec.name].dtype for d, spec in zip(dtypes, specs, strict=True)
        ]
        self._factors = [float(weight) * array.scale for array in plan.arrays]
        share = float(weight) / plan.most_total_weight
        self._weight_word = float(math.ceil(share * 2.0 ** (WORD_BITS - 2)))
        with np.errstate(all="ignore"):
            self._changes = list(map(measure, self._values, self._starts))
        self._require_fit()

    def _require_fit(self) -> None:
        from_zero, wider = [], False
        for index, spec in enumerate(self._plan.layout.arrays):
            array, change = self._plan.arrays[index], self._changes[index]
            if not math.isfinite(change.largest):
                raise DataError(
                    f"Array {spec.name!r} holds NaN or infinity that the starting model lacks. "
                    "Training has probably diverged: check the data and lower the learning rate."
                )
            if change.largest > MAX_CHANGE:
                raise DataError(
                    f"Array {spec.name!r} is more than {MAX_CHANGE:.1e} from the starting model. "
                    "Lower the learning rate if training has diverged, or rescale the array."
                )
            if change.replaces and array.lane is not Lane.FROM_ZERO:
                from_zero.append(spec.name)
            elif change.largest > array.limit or not self._dither_fits(index):
                wider = True
        if from_zero or wider:
            raise DoesNotFit(tuple(from_zero), wider)

    def _dither_fits(self, index: int) -> bool:
        """Tell whether every draw would fit, so that the answer never depends on one."""
        array, dither = self._plan.arrays[index], self._dithers[index]
        largest = self._changes[index].largest
        # Two words have room beyond their limit for the dither of any change that they take.
        if dither is None or not largest or array.lane in WORDS_PER_VALUE:
            return True
        # A value that left a point of its own grid moves by at most half of its change.
        if not self._widened[index] and 1.5 * largest <= array.limit:
            return True
        new, old = self._values[index], self._starts[index]
        size = magnitude(new[(new != old) & np.isfinite(new)])
        return largest + dither.reach(size) <= array.limit

    def read(self, first_word: int, out: Limbs) -> None:
        """Fill ``out`` with the words from a multiple of 4 on, and zeros past the last."""
        out.fill(0)
        for section in self._plan.sections:
            offset, window = section.overlap(first_word, out.shape[1])
            if window.start < window.stop:
                read = self._read_shared if section.lane in VALUES_PER_WORD else self._read_double
                read(section, offset, out[:, window])

    def _read_shared(self, section: Section, offset: int, out: Limbs) -> None:
        lanes, values = VALUES_PER_WORD[section.lane], np.empty(out.shape[1])
        for lane in range(lanes):
            filled, low_bits = 0, None
            first = lane * len(section.words) + offset
            # Neighbours with one dither are rounded together, as small arrays are slow one by one.
            for _, alike in itertools.groupby(section.parts(first, values.size), self._dither_of):
                parts = list(alike)
                for index, stretch, place in parts:
                    self._weigh(index, stretch, values[place])
                place = slice(filled, place.stop)
                if (bits := self._round(parts, values[place])) is not None:
                    low_bits = np.zeros(values.size) if low_bits is None else low_bits
                    low_bits[place] = bits
                filled = place.stop
            values[filled:] = 0
            if low_bits is not None and lanes > 1:
                values += low_bits
            elif low_bits is not None:
                add_lane(out, low_bits, lane, lanes)
            add_lane(out, values, lane, lanes)

    def _dither_of(self, part: Part) -> Dither | None:
        return self._dithers[part[0]]

    def _round(self, parts: list[Part], steps: Floats) -> Floats | None:
        """Round in place parts that have one dither, and return any low bits to be added."""
        dither, factors = self._dither_of(parts[0]), [abs(self._factors[i]) for i, _, _ in parts]
        largest = max(self._changes[i].largest * abs(self._factors[i]) for i, _, _ in parts)
        if dither is None or not largest:
            np.rint(steps, out=steps)
            return None
        values = [self._values[index][stretch] for index, stretch, _ in parts]
        if len(parts) == 1:
            return dither.round(steps, values[0], factors[0], largest)
        each_factor = np.repeat(factors, [part.size for part in values])
        return dither.round(steps, np.concatenate(values), each_factor, largest)

    def _weigh(self, index: int, stretch: slice, out: Floats) -> None:
        new, old = self._values[index][stretch], self._starts[index][stretch]
        change = self._changes[index]
        if not change.largest:
            out.fill(0)
            return
        if change.is_plain:
            out[:] = new
            out -= old
        else:
            out[:] = differences(new, old)[0]
        out *= self._factors[index]

    def _read_double(self, section: Section, offset: int, out: Limbs) -> None:
        width = WORDS_PER_VALUE[section.lane]
        words = np.zeros((out.shape[1] // width, width))
        low_bits = np.zeros_like(words)
        large: dict[int, int] = {}
        for index, stretch, place in section.parts(offset // width, len(words)):
            new, old = self._values[index][stretch], self._starts[index][stretch]
            factor = self._factors[index]
            changes, replaced = differences(new, old)
            steps = changes * factor
            if (bits := self._round([(index, stretch, place)], steps)) is not None:
                low_bits[place, 0] = bits
            words[place, 0] = steps
            if section.lane is Lane.FROM_ZERO:
                words[place, 2] = np.where(replaced, 0.0, self._weight_word)
                words[place, 3] = np.where(replaced, self._weight_word, 0.0)
            if new.dtype.kind != "f":
                for at in np.flatnonzero(np.abs(changes) >= LARGE_INTEGER).tolist():
                    change = int(new[at]) - int(old[at])
                    large[(place.start + at) * width] = round(change * Fraction(factor))
        words[:, 1] = np.rint(words[:, 0] * 2.0**-HIGH_SHIFT)
        words[:, 0] = np.rint(words[:, 0] - words[:, 1] * 2.0**HIGH_SHIFT)
        add_lane(out, words.ravel(), 0, 1)
        add_lane(out, low_bits.ravel(), 0, 1)
        for at, value in large.items():
            high = (value + 2 ** (HIGH_SHIFT - 1)) >> HIGH_SHIFT
            out[:, at : at + 2] = from_integers([value - (high << HIGH_SHIFT), high])
