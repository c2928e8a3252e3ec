"""How much noise a budget needs, and how much budget some noise has spent."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from functools import lru_cache

import gmpy2

from flower_ppfl.noise.gaussian import Gaussian

# Calibrated noise is this much larger, to cover float64 rounding in clipping and composition.
_MARGIN = 1 + 1e-9
# Below this multiplier a sampled release's losses overflow float64, and sampling earns no credit.
_LEAST_SAMPLED_MULTIPLIER = 0.06
# Nor does it for more records than this at once, which would take long to work out.
_LARGEST_GROUP = 128


@lru_cache
def gaussian_multiplier(epsilon: float, delta: float) -> float:
    """Return the least multiplier that makes one release (epsilon, delta)-private."""
    return _MARGIN * _least(lambda multiplier: _delta(epsilon, 1 / multiplier) <= delta, 1e-12)


@lru_cache
def sampled_multiplier(
    epsilon: float,
    delta: float,
    steps: int,
    sample_rate: float,
    besides: tuple[Gaussian, ...],
    added: int = 0,
) -> float:
    """Return the least multiplier that fits sampled steps, and other releases, in a budget.

    ``added`` is 1 if a neighbour has another record in the place of the one that it lacks.
    """

    def fits(multiplier: float) -> bool:
        sampled = Gaussian(multiplier, steps, sample_rate, added=added)
        return epsilon_spent([sampled, *besides], delta) <= epsilon

    return _MARGIN * _least(fits, 5e-4)


def epsilon_spent(releases: Iterable[Gaussian], delta: float) -> float:
    """Return the epsilon of all the releases together."""
    counts: Counter[Gaussian] = Counter()
    for release in releases:
        counts[replace(release, count=1)] += release.count
    merged = sorted((release.times(n) for release, n in (+counts).items()), key=astuple)
    if not merged:
        return 0.0
    if any(release.sample_rate < 1 for release in merged) and all(
        release.multiplier >= _LEAST_SAMPLED_MULTIPLIER and release.removed <= _LARGEST_GROUP
        for release in merged
    ):
        from flower_ppfl.noise.loss_distribution import composed_epsilon  # It loads SciPy.

        return composed_epsilon(merged, delta)
    # Gaussian releases compose into exactly one Gaussian release (Dong, Roth and Su 2022).
    shift = math.sqrt(sum(r.count * ((r.removed + r.added) / r.multiplier) ** 2 for r in merged))
    if _delta(0, shift) <= delta:
        return 0.0
    return _least(lambda epsilon: _delta(epsilon, shift) <= delta, 1e-12)


def _delta(epsilon: float, shift: float) -> float:
    """The exact curve between N(0, 1) and N(shift, 1) (Balle and Wang 2018, theorem 8)."""
    # The two terms nearly cancel, and the second one's factors overflow and underflow float64.
    with gmpy2.context(precision=128):
        centre, half, root = gmpy2.mpfr(epsilon) / shift, shift / 2, gmpy2.sqrt(2)
        near, far = gmpy2.erfc((centre - half) / root), gmpy2.erfc((centre + half) / root)
        return float((near - (gmpy2.exp(epsilon) * far if far else 0)) / 2)


def _least(suffices: Callable[[float], bool], tolerance: float) -> float:
    """Bisect for the least positive number that suffices. The answer always does suffice."""
    low = high = 1.0
    while not suffices(high):
        low, high = high, high * 2
    while low == high or suffices(low):
        low, high = low / 2, low
    while high - low > tolerance * high:
        middle = (low + high) / 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
