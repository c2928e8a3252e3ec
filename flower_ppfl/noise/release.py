"""What one device does to its readings. The random draws are OpenDP's exact ones."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flower_ppfl.errors import DataError
from flower_ppfl.noise.references import Balls

# Readings become whole multiples of 2^-60 of their range, and the noise is a discrete Gaussian
# on that grid. Calibration's margin covers what rounding a block's mean adds to its sensitivity.
_GRID_BITS = 60
# Beyond this the chance to keep a label would round to 1.
_MAX_LABEL_EPSILON = 20.0


@dataclass(frozen=True)
class Released:
    """Noised records."""

    values: NDArray[np.float64]
    """One row per block, in the signals' own units. Noise can take them past their bounds."""
    labels: list[Any] | None
    members: NDArray[np.intp]
    """For each row, the input rows behind it. Any others filled no block, and were not used."""


@dataclass(frozen=True)
class RandomisedResponse:
    """Report the true label e^epsilon times as often as each other one."""

    classes: Sequence[Hashable]
    epsilon: float

    def __call__(self, labels: Sequence[Hashable]) -> list[Any]:
        index = {label: position for position, label in enumerate(self.classes)}
        odds = math.exp(min(self.epsilon, _MAX_LABEL_EPSILON))
        keep = math.nextafter(odds / (odds + len(index) - 1), 0)
        respond = _opendp().m.make_randomized_response(list(index.values()), keep)
        return [self.classes[respond(index[label])] for label in labels]


@dataclass(frozen=True)
class Device:
    """One device's mechanism, already paid for. `DeviceNoise.open` makes it."""

    bounds: NDArray[np.float64]
    unit_sigma: float
    block: int
    labels: RandomisedResponse | Literal["public", "dropped", "refused"]
    balls: Balls | None = None
    """If set, they bound a record's effect, and ``unit_sigma`` is in their units."""

    def check_labels(self, labels: Sequence[Hashable] | None, records: int) -> None:
        """Refuse labels that `release` could not protect."""
        if self.balls and (labels is None or set(labels) - self.balls.centres.keys()):
            raise DataError(
                "A record's label is missing, or no reference record has it. Correct it, or add "
                "reference records of its class."
            )
        if labels is None:
            return
        if len(labels) != records:
            raise DataError("There must be exactly one label for each record.")
        if self.labels == "refused":
            raise DataError(
                "These records have labels, which are private unless declared public. List the "
                "classes for randomised response, or declare public_labels."
            )
        if isinstance(self.labels, RandomisedResponse) and set(labels) - set(self.labels.classes):
            raise DataError(
                "A record's label is missing, or is not among the declared classes "
                f"({', '.join(map(str, self.labels.classes))}). Correct it, or add it to them."
            )

    def release(self, values: ArrayLike, labels: Sequence[Hashable] | None = None) -> Released:
        """Clip records, average each whole block of one label, and add noise."""
        readings = as_readings(values, len(self.bounds))
        self.check_labels(labels, len(readings))
        members = _blocks(labels if self.labels == "public" else None, len(readings), self.block)
        reported = None
        if labels is not None and self.labels != "dropped":
            reported = [labels[row] for row in members[:, 0]]
            if isinstance(self.labels, RandomisedResponse):
                reported = self.labels(reported)
        low, high = self.bounds.T
        scaled = (np.clip(readings, low, high) - low) / (high - low)
        if self.balls:
            offsets = self.balls.offsets(2 * scaled - 1, list(labels or ()))
            noised = _add_discrete_gaussian(offsets[members].mean(axis=1), self.unit_sigma)
            noised = (self.balls.estimates(noised, reported or [], self.unit_sigma) + 1) / 2
        else:
            noised = _add_discrete_gaussian(scaled[members].mean(axis=1), self.unit_sigma)
        return Released(low + noised * (high - low), reported, members)


def as_readings(values: ArrayLike, signals: int) -> NDArray[np.float64]:
    """Return records as a table of finite numbers. No error quotes a reading."""
    try:
        readings = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise DataError("Readings must be numbers, with as many in each record.") from None
    if readings.ndim == 0 or readings.size != len(readings) * signals:
        raise DataError(
            f"The bounds describe {signals} signals, but the records have shape {readings.shape}. "
            "Give one row for each record, and one (low, high) for each of its values."
        )
    if not np.isfinite(readings).all():
        raise DataError("A reading is NaN or infinite. Fill it in or drop its record first.")
    return readings.reshape(len(readings), signals)


def as_labels(labels: ArrayLike | None) -> list[Any] | None:
    """Return an array of labels as Python's own numbers or text."""
    if labels is None:
        return None
    listed = np.asarray(labels).tolist()
    if not isinstance(listed, list) or not all(isinstance(x, int | float | str) for x in listed):
        raise DataError("Labels must be a flat array of numbers or of text, one for each record.")
    return listed


def _blocks(labels: Sequence[Hashable] | None, size: int, block: int) -> NDArray[np.intp]:
    if labels is None or block == 1:
        return np.arange(size - size % block).reshape(-1, block)
    filling: dict[Hashable, list[int]] = {}
    whole = []
    for row, label in enumerate(labels):
        filling.setdefault(label, []).append(row)
        if len(filling[label]) == block:
            whole.append(filling.pop(label))
    return np.array(sorted(whole), dtype=np.intp).reshape(-1, block)


def _add_discrete_gaussian(values: NDArray[np.float64], sigma: float) -> NDArray[np.float64]:
    if not values.size:
        return values
    dp = _opendp()
    domain = dp.vector_domain(dp.atom_domain(T=float, nan=False), size=values.size)
    add_noise = dp.m.make_gaussian(domain, dp.l2_distance(T=float), sigma, k=-_GRID_BITS)
    return np.array(add_noise(values.ravel())).reshape(values.shape)


def _opendp() -> Any:
    import opendp.prelude as dp

    dp.enable_features("contrib")
    return dp
