"""Secure noise and secure sampling, fast enough for whole models."""

import math
import secrets

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.streams import Stream

_CHUNK = 2**15
_TAIL_BITS = 12


def grid_spacing(sigma: float) -> float:
    """Return the power of two that ``sigma`` is 16 to 32 times."""
    return math.ldexp(1, math.frexp(sigma)[1] - 5)


def add_gaussian(values: NDArray[np.float64], sigma: float) -> NDArray[np.float64]:
    """Add Gaussian noise to each value, and round the sum to a grid.

    The low bits of a floating-point sum betray its terms (Mironov 2012). The grid is some 2^45
    times coarser than the sampler's error, so every input can reach every grid point, with the
    probability that real-valued noise gives it. Rounding adds at most 0.04% to the variance.
    """
    stream, spacing = _fresh_stream(), grid_spacing(sigma)
    noised = values.flatten()
    for start in range(0, noised.size, _CHUNK):
        chunk = noised[start : start + _CHUNK]
        chunk[:] = np.rint((chunk + sigma * _normal(stream, chunk.size)) / spacing) * spacing
    # Adding zero clears the sign of -0.0, which would tell the two halves of that cell apart.
    return noised.reshape(values.shape) + 0.0


def poisson_sample(size: int, rate: float) -> NDArray[np.intp]:
    """Pick each index below ``size`` on its own, with probability ``rate``."""
    return np.flatnonzero(_words(_fresh_stream(), size) < int(rate * 2**64))


def _fresh_stream() -> Stream:
    return Stream(secrets.token_bytes(32))


def _words(stream: Stream, count: int) -> NDArray[np.uint64]:
    return np.frombuffer(stream.read(8 * count), dtype="<u8")


def _normal(stream: Stream, count: int) -> NDArray[np.float64]:
    """Box and Muller's transform."""
    pairs = (count + 1) // 2
    radius = np.sqrt(2 * _exponential(stream, pairs))
    angle = _words(stream, pairs).view("<i8") * (math.pi / 2**63)
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]


def _exponential(stream: Stream, count: int) -> NDArray[np.float64]:
    words = _words(stream, count)
    draws: NDArray[np.float64] = -np.log(np.maximum(words, 1) * 2.0**-64)
    # A small word has few digits, which would thin out the tail and then end it. The
    # distribution has no memory, so those draws start afresh from where the tail begins.
    tail = np.flatnonzero(words < 2 ** (64 - _TAIL_BITS))
    if tail.size:
        draws[tail] = _TAIL_BITS * math.log(2) + _exponential(stream, tail.size)
    return draws
