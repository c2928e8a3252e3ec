"""Made-up values for a cohort's members that have the true totals."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.protocol.messages import Metric
from flower_ppfl.core.protocol.metrics import Form, Total

Members = Sequence[Sequence[Metric]]
Columns = dict[str, NDArray[Any]]
"""For each metric, a row of values for each member."""

# How far beyond its mean, plus one, a metric's values reach in each split of any sign.
_SPREADS = (1, 3, 1000)
_USUAL_THRESHOLDS = (0, 0.5, 1, 100)
_MOST_THRESHOLDS = 24


@dataclass(frozen=True)
class Split:
    columns: Columns
    reach: float = 0
    """Roughly how many times its mean a value may be. Wider splits cancel more digits."""


class Splits:
    def __init__(
        self, weights: Sequence[float], members: Members, totals: Mapping[str, Total]
    ) -> None:
        self._count, self._totals = len(weights), totals
        self._shares = np.array(weights, float) / math.fsum(weights)
        self._generator = np.random.default_rng(0)  # No secret depends on it.
        # It has every metric that a test may combine, and the others least to make up for.
        self._probed = min(range(self._count), key=lambda i: (-len(members[i]), weights[i]))
        self._widths: dict[str, int] = {}
        for metric in itertools.chain(*members):
            self._widths[metric.name] = max(self._widths.get(metric.name, 1), metric.length or 1)

    def arbitrary(self) -> Columns:
        """Return positive whole numbers, whatever the totals."""
        return {name: self._arbitrary(name).round() + 100 for name in self._widths}

    def even(self) -> Columns:
        """Return the mean for every member, and NaN where that is not finite."""
        columns = {name: self._column(name, 0 * self._noise(name)) for name in self._widths}
        for name in self._totals:
            if (unknown := np.isnan(self._total(name).astype(float))).any():
                columns[name][:, unknown] = math.nan
        return columns

    def uneven(self) -> Iterator[Split]:
        def moved(size: Any) -> Columns:
            sizes = {name: size(abs(self._mean(name))) for name in self._widths}
            return {n: self._column(n, self._noise(n) * sizes[n]) for n in self._widths}

        # These keep every sign, and the first stays within 0 to 1 where the mean does.
        yield Split(moved(lambda mean: np.minimum(mean, abs(1 - mean)) / 2))
        for _ in range(2):
            yield Split(moved(lambda mean: mean / 2))
        for node in {0, self._count - 1, int(self._shares.argmin())}:
            yield Split({name: self._all_on(node, name) for name in self._widths})
        for spread in _SPREADS:
            yield Split(moved(lambda mean, spread=spread: (mean + 1) * spread), spread)

        for kind in (math.inf, -math.inf, math.nan):
            yield from self._not_finite(kind)

    def at_thresholds(self, mentioned: Sequence[float]) -> Iterator[Split]:
        """Yield splits with a member on, between and beyond these numbers.

        Random values never equal a threshold, and seldom fall in a narrow band.
        """
        numbers = sorted({*_USUAL_THRESHOLDS, *mentioned[:_MOST_THRESHOLDS]})
        beyond = 2 * max(map(abs, numbers))
        between = [(low + high) / 2 for low, high in itertools.pairwise(numbers)]
        node = self._probed
        for value in [*numbers, *between, beyond, -beyond]:
            columns = {name: self._pinned(node, name, value) for name in self._widths}
            yield Split(columns, abs(value))

    def _not_finite(self, kind: float) -> Iterator[Split]:
        """Use this wherever no finite total rules it out."""
        columns = self.even()
        for name, column in columns.items():
            column[:, np.isnan(column[0].astype(float)) | (name not in self._totals)] = kind
        if not all(np.isfinite(column.astype(float)).all() for column in columns.values()):
            yield Split(columns)

    def _arbitrary(self, name: str) -> NDArray[Any]:
        values = np.abs(self._noise(name)) * 10.0 ** int(self._generator.integers(0, 4))
        return np.asarray(values)

    def _noise(self, name: str) -> NDArray[Any]:
        return self._generator.uniform(-1, 1, (self._count, self._widths[name]))

    def _is_sum(self, name: str) -> bool:
        return name in self._totals and self._totals[name].form is Form.SUM

    def _parts(self, name: str) -> NDArray[Any]:
        return np.full(self._count, 1 / self._count) if self._is_sum(name) else self._shares

    def _total(self, name: str) -> NDArray[Any]:
        value = self._totals[name].value if name in self._totals else 1
        return np.array(value or 0, object).reshape(-1)

    def _mean(self, name: str) -> NDArray[Any]:
        total = np.nan_to_num(self._total(name).astype(float), nan=1)
        return np.asarray(total / (self._count if self._is_sum(name) else 1))

    def _all_on(self, node: int, name: str) -> NDArray[Any]:
        values = np.zeros((self._count, self._widths[name]))
        values[node] = self._mean(name) / self._parts(name)[node]
        return self._settled(name, values, node)

    def _pinned(self, node: int, name: str, value: float) -> NDArray[Any]:
        if name not in self._totals:
            return np.full((self._count, self._widths[name]), float(value))
        part, values = self._parts(name)[node], np.empty((self._count, self._widths[name]))
        values[:] = (self._mean(name) - part * value) / (1 - part)
        values[node] = value
        return self._settled(name, values, node - 1)

    def _column(self, name: str, moves: NDArray[Any]) -> NDArray[Any]:
        values = self._mean(name) + moves - self._parts(name) @ moves
        return self._settled(name, values, int(abs(values).sum(axis=1).argmax()))

    def _settled(self, name: str, values: NDArray[Any], node: int) -> NDArray[Any]:
        """Give the values the exact total. ``node`` takes up the difference."""
        if name not in self._totals:
            return self._arbitrary(name)
        total = self._total(name)
        unknown = np.isnan(total.astype(float))
        if self._is_sum(name):
            values = np.vectorize(round, [object])(values)
            values[node] += np.where(unknown, 0, total) - values.sum(axis=0)
        if unknown.any():  # Some values were not finite. Any may have been, in any way.
            kind = (math.nan, math.inf, -math.inf)[self._generator.integers(3)]
            values[self._generator.integers(self._count), unknown] = kind
        return values
