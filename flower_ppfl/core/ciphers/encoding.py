"""The fixed-point encoding: a node sends ``round(value * weight * 2**23)``.

Encoded values and their sums are signed integers of 84 bits. NumPy has no such type, so they are
held as ``Limbs``: three rows of whole float64 numbers, worth 1, 2**20 and 2**52, none above 2**32
in size. Both ciphers and the check on the sum work on that form.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.layout import DTYPES, ArraySpec, Layout
from flower_ppfl.errors import DataError

MAX_VALUE = 10**7
MAX_TOTAL_WEIGHT = 10**10
MAX_NODES = 1024

SUM_BITS = 84
LIMB_SHIFTS = (0, 20, 52)
# Rounding to this scale moves a mean by at most 6e-8, as no weight is below 1.
_SCALE = 2.0**23
_TOLERANCE = 1e-7
_NAMES_LISTED = 10

Limbs = NDArray[np.float64]
Arrays = Mapping[str, NDArray[Any]]


def require_encodable(layout: Layout, arrays: Arrays) -> None:
    """Raise DataError unless the arrays fit the layout and the encoding's range."""
    require_layout(layout, arrays)
    for spec in layout.arrays:
        _require_values(spec, np.asarray(arrays[spec.name]))


def require_layout(layout: Layout, arrays: Arrays) -> None:
    """Raise DataError unless names, shapes and dtypes fit the layout. No value is looked at."""
    shapes = {spec.name: spec.shape for spec in layout.arrays}
    differences = {
        "missing": [repr(name) for name in shapes if name not in arrays],
        "not in the global model": [repr(name) for name in arrays if name not in shapes],
        "of another shape": [
            f"{name!r} is {np.shape(array)}, not {shapes[name]}"
            for name, array in arrays.items()
            if name in shapes and np.shape(array) != shapes[name]
        ],
    }
    if any(differences.values()):
        listed = "; ".join(f"{how}: {_some(names)}" for how, names in differences.items() if names)
        raise DataError(
            f"The trained arrays differ from the global model's ({listed}). Build the same model "
            "on the server and on every node."
        )
    for spec in layout.arrays:
        dtype = np.asarray(arrays[spec.name]).dtype
        if dtype.name not in DTYPES or (dtype.kind == "f" and not _is_float(spec)):
            raise DataError(
                f"Array {spec.name!r} is {dtype.name}, but the global model's is {spec.dtype}. "
                "Return it in the global model's dtype."
            )


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")


def _require_values(spec: ArraySpec, array: NDArray[Any]) -> None:
    if not array.size:
        return
    least, most = float(array.min()), float(array.max())
    if not (math.isfinite(least) and math.isfinite(most)):
        raise DataError(
            f"Array {spec.name!r} holds NaN or infinity. Training has probably diverged: check "
            "the data and lower the learning rate."
        )
    lowest, highest = _value_range(spec)
    if least < lowest or most > highest:
        raise DataError(
            f"Array {spec.name!r} holds a value outside {lowest:,} to {highest:,}, the limits for "
            f"{spec.dtype}. Rescale the array or the data, or leave the array out of the model."
        )


def _is_float(spec: ArraySpec) -> bool:
    return spec.dtype.startswith("float")


def _value_range(spec: ArraySpec) -> tuple[int, int]:
    if spec.dtype == "bool":
        return 0, 1
    limits = np.finfo(spec.dtype) if _is_float(spec) else np.iinfo(spec.dtype)
    return max(int(limits.min), -MAX_VALUE), min(int(limits.max), MAX_VALUE)


def weights_fit(weights: Sequence[float]) -> bool:
    """Tell whether a cohort with these weights can be summed exactly."""
    return (
        1 <= len(weights) <= MAX_NODES
        and all(1 <= weight <= MAX_TOTAL_WEIGHT for weight in weights)
        and math.fsum(weights) <= MAX_TOTAL_WEIGHT
    )


class _Vector:
    """A model's arrays, addressed as one vector without being copied into one."""

    def __init__(self, layout: Layout, arrays: Arrays) -> None:
        self._specs = layout.arrays
        self._flat = [np.asarray(arrays[spec.name]).reshape(-1) for spec in layout.arrays]
        self._starts = [0, *itertools.accumulate(flat.size for flat in self._flat)]

    def parts(self, start: int, count: int) -> Iterator[tuple[ArraySpec, NDArray[Any], slice]]:
        """Yield each stretch of an array within the window, and its place in the window."""
        for index in range(bisect.bisect_right(self._starts, start) - 1, len(self._flat)):
            offset = self._starts[index] - start
            if offset >= count:
                return
            part = self._flat[index][max(-offset, 0) : count - offset]
            if part.size:
                yield self._specs[index], part, slice(max(offset, 0), max(offset, 0) + part.size)


class Encoder:
    """Reads a node's weighted model as limbs."""

    def __init__(self, layout: Layout, arrays: Arrays, weight: float) -> None:
        if not weights_fit([weight]):
            raise DataError(
                f"A node's weight must be from 1 to {MAX_TOTAL_WEIGHT:,}. Report the number of "
                "examples that it trained on."
            )
        require_encodable(layout, arrays)
        self._vector = _Vector(layout, arrays)
        self._scale = float(weight) * _SCALE

    def read(self, start: int, out: Limbs) -> None:
        """Fill ``out`` with the values from ``start`` on, and zeros past the model's end."""
        low, middle, high = out
        filled = 0
        for _, part, place in self._vector.parts(start, low.size):
            low[place] = part
            filled = place.stop
        low[filled:] = 0
        low *= self._scale
        np.rint(low, out=low)
        # Each step is exact: it scales by a power of two, or takes a number's leading bits off it.
        np.rint(np.multiply(low, 2.0**-20, out=middle), out=middle)
        low -= np.multiply(middle, 2.0**20, out=high)
        np.rint(np.multiply(middle, 2.0**-32, out=high), out=high)
        middle -= high * 2.0**32


class Decoder:
    """Turns the limbs of a cohort's sum into the arrays of its mean."""

    def __init__(self, layout: Layout, weights: Sequence[float]) -> None:
        self.arrays = {spec.name: np.empty(spec.shape, spec.dtype) for spec in layout.arrays}
        # Only a node that skipped its own checks can push a mean out of range.
        self.in_range = True
        self._vector = _Vector(layout, self.arrays)
        self._ranges = {spec.dtype: _value_range(spec) for spec in layout.arrays}
        self._divisor = math.fsum(weights) * _SCALE

    def write(self, start: int, limbs: Limbs) -> None:
        low, middle, high = limbs
        means = high * 2.0**32
        means += middle
        means *= 2.0**20
        means += low
        means /= self._divisor
        for spec, part, place in self._vector.parts(start, means.size):
            values = means[place]
            lowest, highest = self._ranges[spec.dtype]
            if values.min() < lowest - _TOLERANCE or values.max() > highest + _TOLERANCE:
                self.in_range = False
            with np.errstate(all="ignore"):
                part[:] = values if _is_float(spec) else np.rint(values)


def to_integers(limbs: Limbs) -> list[int]:
    rows = limbs.astype(np.int64).tolist()
    return [low + (middle << 20) + (high << 52) for low, middle, high in zip(*rows, strict=True)]


def from_integers(values: Sequence[int], out: Limbs) -> None:
    out[0] = [value & 0xFFFFF for value in values]
    out[1] = [value >> 20 & 0xFFFFFFFF for value in values]
    out[2] = [value >> 52 for value in values]
