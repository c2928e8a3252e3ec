"""Compose Poisson-sampled Gaussian releases through their privacy loss distributions.

The discretisation is that of Doroshenko et al. 2022, "Connect the Dots", which errs only towards
a larger epsilon. Opacus's accountant would do, but it needs PyTorch and seconds per calibration,
and a deployed node calibrates in a new process for each message.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, xlog1py, xlogy

from flower_ppfl.errors import ConfigError
from flower_ppfl.noise.gaussian import Gaussian

Floats = NDArray[np.float64]

_REACH = 12  # Standard deviations; the mass beyond them, 2e-33, vanishes in the rounding allowance.
_POINTS_PER_DEVIATION = 20
_MAX_POINTS = 2**16
_CELLS = 2**14


class _Cells(NamedTuple):
    """One step's outputs in narrow ranges, in the order of their privacy loss."""

    edges: Floats
    """The loss at the ends of the ranges."""
    own: Floats
    """The chance of each range under one data set."""
    other: Floats
    """Its chance under the neighbour."""


class _Losses(NamedTuple):
    """One release's privacy loss, as masses on multiples of the spacing, and its repeats."""

    points: NDArray[np.int64]
    masses: Floats
    repeats: int


def composed_epsilon(releases: Sequence[Gaussian], delta: float) -> float:
    """Return the epsilon of the releases, for the worse order of the two neighbours."""
    steps = sum(release.count for release in releases)
    rounding = 1e-15 * (steps + 100)
    if delta < 2 * rounding:
        raise ConfigError(
            f"A delta of {delta:g} is too small to account for over {steps:,} steps. "
            f"Raise it above {2 * rounding:.1e}, or take fewer steps."
        )
    removing = [_cells(r.multiplier, r.sample_rate, r.removed, r.added) for r in releases]
    adding = [_Cells(-edges[::-1], other[::-1], own[::-1]) for edges, own, other in removing]
    counts = [release.count for release in releases]
    return max(_one_way(side, counts, delta - rounding) for side in (removing, adding))


def _one_way(releases: Sequence[_Cells], counts: Sequence[int], delta: float) -> float:
    variance = sum(n * _variance(cells) for cells, n in zip(releases, counts, strict=True))
    spacing = max(
        math.sqrt(variance / sum(counts)) / _POINTS_PER_DEVIATION,
        *(float(np.ptp(cells.edges)) / _MAX_POINTS for cells in releases),
    )
    parts = [_discretise(cells, spacing, n) for cells, n in zip(releases, counts, strict=True)]
    return _epsilon(parts, spacing, math.sqrt(variance + sum(counts) * spacing**2 / 4), delta)


def _variance(cells: _Cells) -> float:
    """The variance of one step's loss. It sets the grid, so only tightness depends on it."""
    losses = (cells.edges[1:] + cells.edges[:-1]) / 2
    return float((cells.own * (losses - (cells.own * losses).sum()) ** 2).sum())


def _cells(multiplier: float, rate: float, removed: int, added: int) -> _Cells:
    """The worst case: each sampled record pulls by the clip norm, and its stand-in the other way.

    See Schuchardt et al. 2024, "Unified Mechanism-Specific Amplification by Subsampling".
    """
    outputs = np.linspace(-added / multiplier - _REACH, removed / multiplier + _REACH, _CELLS + 1)
    own, own_density = _mixture(outputs, removed, rate, 1 / multiplier)
    other, other_density = _mixture(outputs, added, rate, -1 / multiplier)
    return _Cells(own_density - other_density, own, other)


def _mixture(outputs: Floats, records: int, rate: float, shift: float) -> tuple[Floats, Floats]:
    """Return the masses between the outputs, and the log density over that of the noise alone."""
    masses, density = np.zeros(len(outputs) - 1), np.full(len(outputs), -np.inf)
    for drawn in range(records + 1):
        log_chance = (
            math.log(math.comb(records, drawn))
            + xlogy(drawn, rate)
            + xlog1py(records - drawn, -rate)
        )
        mean = drawn * shift
        masses += math.exp(log_chance) * _between(outputs - mean)
        density = np.logaddexp(density, log_chance + mean * outputs - mean**2 / 2)
    return masses, density


def _discretise(cells: _Cells, spacing: float, repeats: int) -> _Losses:
    low = np.floor(cells.edges[:-1] / spacing).astype(np.int64)
    high = np.maximum(np.ceil(cells.edges[1:] / spacing).astype(np.int64), low + 1)
    # Split each cell between the points around it so that it keeps its mass under both data sets.
    with np.errstate(divide="ignore"):
        at_low = np.exp(np.log(cells.other) + low * spacing)
    upper = np.clip((cells.own - at_low) / -np.expm1((low - high) * spacing), 0, cells.own)
    first = low.min()
    masses = np.bincount(np.append(low, high) - first, np.append(cells.own - upper, upper))
    return _Losses(first + np.arange(len(masses)), masses.astype(np.float64), repeats)


def _between(edges: Floats) -> Floats:
    """The standard normal mass between neighbouring edges, accurate in both tails."""
    masses: Floats = np.where(edges[:-1] > 0, -np.diff(ndtr(-edges)), np.diff(ndtr(edges)))
    return np.maximum(masses, 0)


def _epsilon(parts: Sequence[_Losses], spacing: float, deviation: float, delta: float) -> float:
    tail = delta * 1e-6
    orders = np.geomspace(0.01, 30, 10) * spacing / deviation
    first = math.floor(max(_chernoff(parts, -order, tail) for order in orders))
    last = math.ceil(min(_chernoff(parts, order, tail) for order in orders))
    size = 1 << (last - first).bit_length()
    spectrum = np.ones(size // 2 + 1, dtype=np.complex128)
    for points, masses, repeats in parts:
        spectrum *= np.fft.rfft(np.bincount(points % size, masses, size)) ** repeats
    # From the largest loss down. The two tails outside the window wrap round, so delta pays.
    points = np.arange(last, first - 1, -1)
    masses = np.maximum(np.fft.irfft(spectrum, size)[points % size], 1e-300)
    excess = np.cumsum(masses) - (delta - 2 * tail)
    log_other = np.logaddexp.accumulate(np.log(masses) - points * spacing)
    return float(np.max(np.log(excess[excess > 0]) - log_other[excess > 0], initial=0))


def _chernoff(parts: Sequence[_Losses], order: float, tail: float) -> float:
    """A point that the total loss passes, on the side of the order's sign, with chance ``tail``."""
    log_moment = 0.0
    for points, masses, repeats in parts:
        exponents = order * points + np.log(np.maximum(masses, 1e-300))
        peak = exponents.max()
        log_moment += repeats * (peak + math.log(np.exp(exponents - peak).sum()))
    return (log_moment - math.log(tail)) / order
