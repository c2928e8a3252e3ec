"""Reference records: labelled records that everyone may see, and the scale that they give."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

RADIUS = 2.0
"""Of the ball that device noise clips a whole record to, in a `Scaling`'s units."""
# A value that the references' classes tell apart perfectly would otherwise drown all others.
_LEAST_SHARE_WITHIN = 0.01
_LEAST_UNIT = 1e-9


@dataclass(frozen=True)
class Scaling:
    """Maps records so that a usual one has length 1, and values that tell classes apart weigh more.

    It takes values that are already scaled from their bounds to [-1, 1], if they have any.
    """

    centre: NDArray[np.float64]
    units: NDArray[np.float64]

    @classmethod
    def of(cls, values: NDArray[np.float64], labels: NDArray[Any]) -> Self:
        """Measure reference records. With none, a usual value is taken to be half its bound."""
        inputs = values.shape[1]
        if not len(values):
            return cls(np.zeros(inputs), np.full(inputs, math.sqrt(inputs) / 2))
        centre, overall = values.mean(axis=0), values.std(axis=0)
        deviations = values.copy()
        for label in np.unique(labels):
            deviations[labels == label] -= values[labels == label].mean(axis=0)
        within = np.maximum(deviations.std(axis=0), _LEAST_SHARE_WITHIN * overall)
        units = np.where(overall > _LEAST_UNIT, np.sqrt(within * overall), 1.0)
        length = float(np.median(np.linalg.norm((values - centre) / units, axis=1)))
        return cls(centre, units * (length if length > _LEAST_UNIT else 1.0))

    def __call__(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray((values - self.centre) / self.units)


@dataclass(frozen=True)
class Balls:
    """Where one device clips its part of a record: about the mean of the label's references."""

    centres: dict[Any, NDArray[np.float64]]
    units: NDArray[np.float64]
    radius: float

    def offsets(self, values: NDArray[np.float64], labels: list[Any]) -> NDArray[np.float64]:
        """Return each record's place in its ball. No two places are over two radii apart."""
        offsets = (values - self._centres(labels)) / self.units
        lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
        return np.asarray(offsets / np.maximum(1, lengths / self.radius))

    def estimates(
        self, offsets: NDArray[np.float64], labels: list[Any], sigma: float
    ) -> NDArray[np.float64]:
        """Turn noised offsets into values, nearer their centres the more they are noise."""
        variance = self.radius**2 / len(self.units)
        return self._centres(labels) + variance / (variance + sigma**2) * offsets * self.units

    def _centres(self, labels: list[Any]) -> NDArray[np.float64]:
        return np.array([self.centres[label] for label in labels]).reshape(-1, len(self.units))
