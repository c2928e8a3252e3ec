"""What is usual for one machine, learnt from its own healthy records. It never leaves the node."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from flower_ppfl.detection.alarms import Score
from flower_ppfl.errors import DataError

#: A record is judged by the mean of so many, ending with itself.
MEAN_OF = 10
# A baseline must be as long as so many running means that share no reading.
_LEAST_MEANS = 10
_LIMIT_IN_QUARTILES = 3
_COUNTER_RISES = 10
_MOST_DISTANT = 1e6  # Beyond this, squares could overflow.
_SIGNALS_SHOWN = 3
# A signal is shown if it adds this share of what the first adds to the score.
_SHARE_SHOWN = 0.1


class Baseline:
    """The mean of each signal on a healthy machine, and how far it usually strays.

    Sensors drift, so the yardstick is not the scatter from one record to the next. It is the
    difference between running means that lie half the baseline apart.

    Parameters
    ----------
    names : sequence of str
        The name of each column.
    values : array of shape (records, columns)
        Healthy records, in order of time.
    overlap : int
        How many later records share a reading with each.
    """

    def __init__(self, names: Sequence[str], values: NDArray[np.float64], overlap: int = 0) -> None:
        if len(values) < (least := _LEAST_MEANS * (MEAN_OF + overlap)):
            raise DataError(
                f"a baseline needs {least:,} whole records, and this one has {len(values):,}. "
                "Give a longer stretch of healthy running."
            )
        steps = np.diff(values, axis=0)
        constant = (steps != 0).sum(axis=0) == 0
        counting = (steps >= 0).all(axis=0) & ((steps > 0).sum(axis=0) >= _COUNTER_RISES)
        #: These have no usual change, or never come back to a usual value, and are left out.
        self.constant = list(compress(names, constant))
        self.counters = list(compress(names, counting))
        self._columns = np.flatnonzero(~constant & ~counting)
        if not self._columns.size:
            raise DataError(
                "every signal of the baseline is constant or only rises. Give readings from "
                "while the machine runs."
            )
        self.names = list(compress(names, ~constant & ~counting))
        values = values[:, self._columns]
        with np.errstate(all="ignore"):
            self._mean, means, half = values.mean(axis=0), _running_means(values), len(values) // 2
            changes, strays = means[half:] - means[:-half], means - self._mean
            # A cycle that divides the half, or the running mean, leaves no change to go by.
            self._scale = np.max([_rms(changes), _rms(strays), values.std(axis=0) / MEAN_OF], 0)
        if not (usable := np.isfinite(self._scale) & (self._scale > 0)).all():
            raise DataError(
                f"the baseline's {self.names[usable.argmin()]!r} is too large or too small to "
                "compute with. If a number stands for no reading, name it with --missing."
            )
        quartiles = (np.quantile(scores(own / self._scale), 0.75) for own in (changes, strays))
        #: A record with a higher score is unusual.
        self.limit = _LIMIT_IN_QUARTILES * float(max(1, *quartiles))

    def start(self) -> NDArray[np.float64]:
        """Return what `distances` takes for the records before a machine's first: the mean."""
        return np.zeros((MEAN_OF - 1, len(self._columns)))

    def distances(
        self, values: NDArray[np.float64], earlier: NDArray[np.float64]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each running mean's distance in usual changes, and the next ``earlier``."""
        with np.errstate(over="ignore"):
            scaled = (values[:, self._columns] - self._mean) / self._scale
        series = np.vstack([earlier, scaled.clip(-_MOST_DISTANT, _MOST_DISTANT)])
        return _running_means(series), series[len(values) :].copy()

    def explain(self, distances: NDArray[np.float64]) -> Score:
        """Return one record's score, with the signals that add most to it."""
        squares = distances**2
        first = np.argsort(-squares, kind="stable")[:_SIGNALS_SHOWN]
        shown = first[squares[first] >= _SHARE_SHOWN * squares.max()]
        moved = {self.names[column]: float(distances[column]) for column in shown}
        return Score(float(squares.sum()), self.limit, moved)


def scores(distances: NDArray[np.float64]) -> NDArray[np.float64]:
    found: NDArray[np.float64] = (distances**2).sum(axis=1)
    return found


def _running_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    # A cumulative sum would carry the rounding error of one huge reading for ever.
    shifted = sliding_window_view(values, len(values) - MEAN_OF + 1, axis=0)
    means: NDArray[np.float64] = sum(shifted[1:], shifted[0]).T / MEAN_OF
    return means


def _rms(values: NDArray[np.float64]) -> NDArray[np.float64]:
    found: NDArray[np.float64] = np.sqrt((values**2).mean(axis=0))
    return found
