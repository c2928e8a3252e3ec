"""How an array differs from the training's starting model, which is what nodes encode."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.layout import Arrays, ArraySpec
from flower_ppfl.core.ciphers.words import Floats

# Subtracting a starting value above this can cost a small new value its precision in float64.
_HUGE = 2.0**24
# Such a value counts as replaced if it changes by more than this. A smaller change is exact.
REPLACING_CHANGE = 2.0**23
_CHUNK = 2**16

Values = NDArray[Any]


class Change(NamedTuple):
    """How an array has changed.

    Attributes
    ----------
    largest : float
        The size of the largest change. It is infinite if a new value is not finite.
    replaces : bool
        Whether a non-finite or huge starting value was replaced.
    is_plain : bool
        Whether subtracting floats is enough to find every change.
    """

    largest: float
    replaces: bool
    is_plain: bool


def flatten(array: NDArray[Any]) -> Values:
    """Return an array's values in a row, with a complex one as two floats."""
    values = np.asarray(array).ravel()
    return values.view(values.real.dtype) if values.dtype.kind == "c" else values


def values_like(spec: ArraySpec, arrays: Arrays) -> Values | None:
    """Return the values of the array of this name, in this dtype, if it has a form to compare."""
    array, dtype = arrays.get(spec.name), np.dtype(spec.dtype)
    if array is None or array.shape != spec.shape:
        return None
    if array.dtype != dtype:
        if (array.dtype.kind == "c") != (dtype.kind == "c"):
            return None
        # Machines disagree on what integer a float out of range becomes.
        if array.dtype.kind == "f" and dtype.kind != "f":
            array = np.nan_to_num(array.astype(np.float64)).clip(-(2.0**62), 2.0**62)
            array = np.asarray(np.rint(array), np.int64)
        with np.errstate(all="ignore"):
            array = array.astype(dtype)
    return flatten(array)


def starting_values(spec: ArraySpec, start: Arrays) -> Values:
    """Return what an array's changes are counted from: the starting model's values, or zeros."""
    values = values_like(spec, start)
    if values is None:
        zero = flatten(np.zeros(1, spec.dtype))
        return np.ndarray(spec.size * zero.size, zero.dtype, zero, strides=(0,))
    return values


def has_extremes(values: Values) -> bool:
    """Tell whether any value is a non-finite or huge float."""
    return values.dtype.kind == "f" and not magnitude(values) <= _HUGE


def magnitude(values: Values) -> float:
    """Return the largest absolute value, or NaN if there is one."""
    if not values.size:
        return 0.0
    return max(float(np.maximum.reduce(values)), -float(np.minimum.reduce(values)))


def differences(values: Values, start: Values) -> tuple[Floats, NDArray[np.bool_]]:
    """Return each value's change, and which values replace an extreme one and count from zero."""
    with np.errstate(all="ignore"):
        changes = np.subtract(values, start, dtype=np.float64)
        if values.dtype.kind != "f":
            if values.dtype.itemsize == 8:
                # Floats lose the low bits of large integers. Integers wrap for large changes.
                wrapped = (values - start).astype(np.int64)
                np.copyto(changes, wrapped, where=np.abs(changes) < 2.0**62)
            return changes, np.zeros(values.size, np.bool_)
        changes[(values == start) | (np.isnan(values) & np.isnan(start))] = 0
        replaced = ~(np.abs(start, dtype=np.float64) <= _HUGE) & ~(
            np.abs(changes) <= REPLACING_CHANGE
        )
        changes[replaced] = values[replaced]
    return changes, replaced


def measure(values: Values, start: Values) -> Change:
    """Compare an array with its starting values. Call it with NumPy's warnings turned off."""
    largest, replaces, is_plain = 0.0, False, True
    quick = np.float32 if values.itemsize <= 4 else np.float64
    for at in range(0, values.size, _CHUNK):
        new, old = values[at : at + _CHUNK], start[at : at + _CHUNK]
        size = math.inf
        # Narrow integers are exact as float32.
        if new.dtype.kind == "f" or new.itemsize <= 2:
            changes = np.subtract(new, old, dtype=quick)
            size = float(np.maximum.reduce(np.abs(changes, out=changes)))
        if not size < REPLACING_CHANGE / 2:
            changes, replaced = differences(new, old)
            size, is_plain = magnitude(changes), False
            replaces |= bool(replaced.any())
        if not size <= largest:
            largest = math.inf if math.isnan(size) else size
    return Change(largest, replaces, is_plain)
