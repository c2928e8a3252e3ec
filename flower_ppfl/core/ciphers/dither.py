"""Moving each changed float16 or float32 value at random within its own rounding cell.

Such values lie on their dtype's grid. In a sum that is finer than that grid, the public weights
would tell the terms apart. So a node sends, with equal chances, any of its lane's integers that
decodes to the value. Neighbouring cells then leave no gap that would give a weight away, and a
mean of equal values stays in their cell.
"""

import functools
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.changes import Values, magnitude
from flower_ppfl.core.ciphers.streams import Stream
from flower_ppfl.core.ciphers.words import Floats

# The share of a cell that is left at its edges, so that no rounding or tie leads out of it.
_EDGE = 2.0**-20
# Float64's rounding in encoding and decoding, as a share of the change.
_ROUNDING = 2.0**-50
# The most integers that a draw of 16 or 32 bits chooses among. 8 spare bits even out the chances.
_FEW, _MANY = 2.0**8, 2.0**24
_EXPONENT = np.uint32(0x7F800000)
_JUST_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


class Dither:
    """The random moves of the values of one dtype."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        limits = np.finfo(dtype)
        self._half_eps, self._tiny = float(limits.eps) / 2, float(limits.tiny)
        self._is_half = limits.bits == 16

    def reach(self, size: float) -> float:
        """Return how far a value of at most this size can move."""
        return max(size, self._tiny) * self._half_eps

    def round(
        self, steps: Floats, values: Values, factor: float | Floats, largest: float
    ) -> Floats | None:
        """Round ``steps``, the changes of ``values`` times ``factor``, at random and in place.

        ``factor`` has no sign, and may differ for each value. ``largest`` bounds the steps. Where a
        cell has very many integers, a float cannot name each one. The low bits are then returned,
        as integers to add to the words separately.
        """
        with np.errstate(invalid="ignore"):
            values = values.astype(np.float32, copy=False)
        if not (size := magnitude(values)) < np.inf:
            values = np.where(np.isfinite(values), values, 0)
            size = magnitude(values)
        widest = 2 * self.reach(size) * float(np.max(factor))
        if widest < 1:
            np.rint(steps, out=steps)
            return None
        stream, kind = Stream(os.urandom(32)), np.float32 if widest <= _FEW else np.float64
        radius = np.multiply(
            self._binades(values, steps), factor * (self._half_eps * (1 - _EDGE)), dtype=kind
        )
        low_bits = None
        if widest > _MANY:
            # They stay within the cell's edge, and span many of the gaps between 32-bit draws.
            count = np.minimum(radius * _EDGE, 2.0**53)
            low_bits = _uniform(stream, count.size, 32 if widest * _EDGE <= _MANY else 53, kind)
            low_bits -= 0.5
            low_bits *= count
            np.rint(low_bits, out=low_bits)
        # One bound for all values saves time, but only a small one leaves no gap.
        rounding = largest * _ROUNDING
        if rounding < 1 / _FEW:
            radius -= rounding
        else:
            radius -= np.minimum(np.abs(steps) * _ROUNDING, radius)
        nearest = np.rint(steps)
        rest = np.subtract(steps, nearest, out=steps).astype(kind, copy=False)
        # The cell's integers, counted from the nearest, which serves if the cell holds none.
        below, count = radius - rest, np.add(radius, rest, out=radius)
        for side in (below, count):
            np.trunc(side, out=side)  # It is above -1, so this leaves none negative.
        count += below
        count += 1
        count *= _uniform(stream, count.size, 16 if widest <= _FEW else 32, kind)
        np.floor(count, out=count)
        count -= below
        np.add(nearest, count, out=steps)
        return low_bits

    def _binades(self, values: Values, steps: Floats) -> NDArray[np.float32]:
        """Return the power of two that sets each value's cell, or 0 if the value is unchanged."""
        # A power of two counts as the value below it, as its cell is narrower on that side.
        powers: NDArray[np.float32] = values * _JUST_BELOW_ONE
        bits = powers.view(np.uint32)
        bits &= _EXPONENT
        # Float32's subnormal cells are narrower than any step.
        if self._is_half:
            np.maximum(powers, self._tiny, out=powers)
        powers *= steps != 0
        return powers


@functools.cache
def dither_for(dtype: np.dtype[Any]) -> Dither | None:
    """Return the dither of float16, float32 or complex64, and None for any other dtype."""
    return Dither(dtype) if dtype.kind in "fc" and np.finfo(dtype).bits <= 32 else None


def _uniform(stream: Stream, count: int, bits: int, kind: type[np.floating[Any]]) -> NDArray[Any]:
    """Draw multiples of ``2**-bits`` from 0 to below 1."""
    width = 8 if bits > 32 else bits // 8
    draws = np.frombuffer(stream.read(count * width), f"u{width}")
    uniform = (draws >> (64 - bits) if bits > 32 else draws).astype(kind)
    uniform *= 2.0**-bits
    return uniform
