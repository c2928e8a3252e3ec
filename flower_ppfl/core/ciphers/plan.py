"""The plan of an attempt: each array's lane, scale and limit. Every node derives the same one.

A node sends ``round(change * weight * scale)`` for each value, if no change is beyond the limit.
The dither counts as a part of the change.
The sizing bounds the cohort's weights, and so:

- no sum is beyond ``limit * most_total_weight * scale``, which the scale keeps within the lane;
- no mean is off by more than ``1 / (2 * least_mean_weight * scale)``.

An array gets the narrowest lane in which that error is within its tolerance. Only IEEE arithmetic
is used, with no logarithms or sums of floats, so that all machines agree.
"""

import functools
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from flower_ppfl.core.ciphers.changes import (
    REPLACING_CHANGE,
    Change,
    Values,
    has_extremes,
    magnitude,
    measure,
    starting_values,
    values_like,
)
from flower_ppfl.core.ciphers.dither import dither_for
from flower_ppfl.core.ciphers.lanes import LANE_BITS, Lane, Section, arrange
from flower_ppfl.core.ciphers.layout import Arrays, Layout
from flower_ppfl.core.ciphers.sizing import Sizing, Width
from flower_ppfl.core.ciphers.words import MAX_WORDS
from flower_ppfl.errors import DataError, MalformedError

MAX_CHANGE = 2.0**74

# The promise is 1e-7. The rest is left for float64's own rounding.
_TOLERANCE = 9.5e-8
_RELATIVE_TOLERANCE = 2.0**-14
_FINEST_TOLERANCE = 2.0**-51
# A coarser step could round away a share of the noise. Nodes that add it have a weight of 1.
_NOISE_STEP = 2.0**-23
# A lane is never filled further, which leaves room for the rounding of 1,024 nodes.
_FILL = 1 - 2.0**-10

# A limit is one of these multiples of what the array needs, or for a whole word one of these
# numbers. They are few and far apart, so that the server cannot measure a node by its sizing.
_HEADROOMS = (128, 16, 3, 1)
_WORD_LIMITS = (2.0**28, 2.0**20, 2.0**10, 2.0**6, 2.0**3)
_SMALL_ARRAY = 4096
_SHARED_LANES = [(lane, 2.0 ** LANE_BITS[lane]) for lane in (Lane.QUARTER, Lane.THIRD, Lane.HALF)]

_VERSION = 1
_HEADER = struct.Struct("<B?dd")
_ENTRY = struct.Struct("<Bdd")


class ArrayPlan(NamedTuple):
    """How one array is encoded.

    The scale is negative. A sum of zero then decodes as -0.0, which is the one number that can be
    added to any starting value without changing its bits.
    """

    lane: Lane
    scale: float
    limit: float


_FROZEN = ArrayPlan(Lane.FROZEN, -1.0, 0.0)


@dataclass(frozen=True, repr=False)
class Plan:
    """How a cohort encodes its replies. It tells of the global model, so it travels sealed."""

    layout: Layout
    arrays: tuple[ArrayPlan, ...]
    least_mean_weight: float
    most_total_weight: float
    summing: bool = False

    @functools.cached_property
    def sections(self) -> list[Section]:
        sizes = [spec.value_count for spec in self.layout.arrays]
        return arrange([array.lane for array in self.arrays], sizes)

    @property
    def words(self) -> int:
        return self.sections[-1].words.stop if self.sections else 0

    def to_bytes(self) -> bytes:
        """Return the plan in a length that depends on the layout alone."""
        header = _HEADER.pack(
            _VERSION, self.summing, self.least_mean_weight, self.most_total_weight
        )
        return header + b"".join(_ENTRY.pack(*array) for array in self.arrays)

    @classmethod
    def from_bytes(cls, layout: Layout, data: bytes) -> Self:
        try:
            _, summing, least, most = _HEADER.unpack_from(data)
            entries = _ENTRY.iter_unpack(data[_HEADER.size :])
            arrays = tuple(ArrayPlan(Lane(lane), scale, limit) for lane, scale, limit in entries)
            plan = cls(layout, arrays, least, most, summing)
            if (
                0 < least <= most < math.inf
                and plan.words <= MAX_WORDS
                and all(2.0**-400 < abs(array.scale) < 2.0**400 for array in arrays)
                and all(0 <= array.limit <= MAX_CHANGE for array in arrays)
                and plan.to_bytes() == data
            ):
                return plan
        except (struct.error, ValueError):
            pass
        raise MalformedError(
            "These bytes are not a plan for this model. They are damaged, or from another release "
            "of flower-ppfl."
        )

    @classmethod
    def of_release_1(cls, layout: Layout) -> Self:
        """Return the one encoding that release 1 had. Its aggregates count from an empty start."""
        return cls(layout, (ArrayPlan(Lane.WORD, 2.0**23, 1e7),) * len(layout.arrays), 1.0, 1e10)


def make_plan(
    sizing: Sizing,
    layout: Layout,
    start: Arrays,
    last: Arrays | None,
    *,
    largest_step: float | None = None,
    summing: bool = False,
) -> Plan:
    """Plan the encoding of a reply with this layout.

    Parameters
    ----------
    start : mapping
        The training's starting model.
    last : mapping or None
        The global model that the node was sent, or None if that is the starting model.
    largest_step : float, optional
        How far a reply's values can be from those that were sent. Such a reply always fits.
    summing : bool
        Decode the sum of the replies, whose weights are all 1, instead of their mean.
    """
    starts = [starting_values(spec, start) for spec in layout.arrays]
    sent = starts if last is None else [values_like(spec, last) for spec in layout.arrays]
    with np.errstate(all="ignore"):
        changes = [
            None if last is None or values is None else measure(values, origin)
            for values, origin in zip(sent, starts, strict=True)
        ]
    small, from_zero = _small_arrays(layout, starts, changes), set(sizing.from_zero)
    arrays = []
    for index, spec in enumerate(layout.arrays):
        origin, change = starts[index], changes[index]
        tolerance = _tolerance(change) if origin.dtype.kind == "f" else _FINEST_TOLERANCE
        if largest_step is None:
            need = _expected_change(change)
        else:
            known = last is not None or values_like(spec, start) is not None
            need = _bounded_change(change, sent[index] if known else None, largest_step)
            tolerance = min(tolerance, _NOISE_STEP / 2 / max(sizing.least_mean_weight, 1))
        may_replace = index in small or (largest_step is not None and need > REPLACING_CHANGE)
        if origin.dtype.kind == "f" and (
            spec.name in from_zero
            or (change is not None and change.replaces)
            or (may_replace and has_extremes(origin))
        ):
            arrays.append(_in_lane(sizing, Lane.FROM_ZERO, MAX_CHANGE))
        else:
            # A total of float64 values deserves their precision, even if they are tiny.
            is_fine = summing and origin.dtype == np.float64
            width = Width.DOUBLE if is_fine else sizing.width
            narrowest = _narrowest(width, origin, change is not None, index in small)
            arrays.append(_plan_array(sizing, narrowest, need, tolerance))
    plan = Plan(layout, tuple(arrays), sizing.least_mean_weight, sizing.most_total_weight, summing)
    if plan.words > MAX_WORDS:
        raise DataError("The model is too large to encrypt. Federate a part of it.")
    if largest_step is not None and any(
        array.lane is not Lane.FROZEN and -array.scale * _NOISE_STEP < 1 for array in arrays
    ):
        raise DataError("The server's sizing would round the noise away, so it was refused.")
    return plan


def _narrowest(width: Width, start: Values, has_history: bool, is_small: bool) -> Lane:
    """Return the narrowest lane that an array may take."""
    is_predictable = has_history and start.dtype.kind == "f"
    if width is Width.DOUBLE or (is_small and not is_predictable):
        return Lane.DOUBLE
    if width is Width.WORD or is_small or not has_history:
        return Lane.WORD
    return Lane.FROZEN


def _small_arrays(layout: Layout, starts: list[Values], changes: list[Change | None]) -> set[int]:
    """Pick the arrays that get room to spare, as many as add little to an upload.

    Counters, biases and running statistics are the likeliest to jump, and cost least to widen.
    """
    total = sum(values.size for values in starts)
    budget = max(512, min(total // 32, 6144), total // 160)
    means, variances = layout.running_statistics()
    urgency = dict.fromkeys(means, 1) | dict.fromkeys(variances, 2)
    candidates = sorted(
        (
            change is not None and not change.largest,
            -urgency.get(layout.arrays[index].name, 0),
            values.size,
            index,
        )
        for index, (values, change) in enumerate(zip(starts, changes, strict=True))
        if values.size <= _SMALL_ARRAY
    )
    chosen = set()
    for *_, size, index in candidates:
        words = size if starts[index].dtype.kind == "f" else 2 * size
        if words <= budget:
            budget -= words
            chosen.add(index)
    return chosen


def _tolerance(change: Change | None) -> float:
    relative = 0.0 if change is None else change.largest * _RELATIVE_TOLERANCE * _FILL
    return min(max(relative, _FINEST_TOLERANCE), _TOLERANCE)


def _expected_change(change: Change | None) -> float:
    """Guess how far a node may go. Early on, its own step can be many times the mean's."""
    return 0.0 if change is None else max(3 * change.largest, min(16 * change.largest, 1.0))


def _bounded_change(change: Change | None, sent: Values | None, step: float) -> float:
    if sent is None:
        return math.inf
    # Rounding to the dtype can lengthen a step, at worst to twice its size.
    rounding, size = 1.0, math.inf
    if sent.dtype.kind == "f":
        limits, size = np.finfo(sent.dtype), magnitude(sent)
        rounding = min(step, float(limits.eps) * (size + step + float(limits.tiny)))
    largest = (0.0 if change is None else change.largest) + step + rounding
    if dither := dither_for(sent.dtype):
        largest += min(largest / 2, dither.reach(size + step + rounding))
    return largest / _FILL


def _plan_array(sizing: Sizing, narrowest: Lane, need: float, tolerance: float) -> ArrayPlan:
    """Take the narrowest lane that holds ``need``, with the largest limit that it allows."""
    if narrowest is Lane.FROZEN:
        if not need:
            return _FROZEN
        # However little an array moved, its step need be no finer than the finest tolerance.
        need = max(need, _FINEST_TOLERANCE)
        reach = tolerance * _FILL * sizing.least_mean_weight / sizing.most_total_weight
        for lane, steps in _SHARED_LANES:
            for headroom in _HEADROOMS:
                if need * headroom <= reach * steps:
                    return _in_lane(sizing, lane, need * headroom)
    if narrowest is not Lane.DOUBLE:
        limits = (*_WORD_LIMITS, *(need * headroom for headroom in _HEADROOMS if need > 1))
        for limit in sorted(limits, reverse=True):
            if need <= limit <= MAX_CHANGE:
                array = _in_lane(sizing, Lane.WORD, limit)
                if 2 * sizing.least_mean_weight * -array.scale * tolerance >= 1:
                    return array
    return _in_lane(sizing, Lane.DOUBLE, MAX_CHANGE)


def _in_lane(sizing: Sizing, lane: Lane, limit: float) -> ArrayPlan:
    scale = _FILL * 2.0 ** (LANE_BITS[lane] - 1) / (limit * sizing.most_total_weight)
    if LANE_BITS[lane] >= LANE_BITS[Lane.WORD]:
        # A power of two costs up to a bit, and keeps integers and their ties exact.
        scale = math.ldexp(0.5, math.frexp(scale)[1])
    return ArrayPlan(lane, -scale, limit)
