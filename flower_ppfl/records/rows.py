"""Finished rows of one device, each with the identity and the time that it is stored under."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import DataError
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.times import EARLIEST, LATEST, SECOND

_PER_ROW = ("sources", "keys", "lasts", "times", "values", "labels", "doubt")
#: The keys of the first and the last reading in a row.
Extent = tuple[int, int]


@dataclass(frozen=True, repr=False)
class Rows:
    """Unlike `Readings`, these may come from several sources, as the members of a block can."""

    signals: tuple[str, ...]
    windows: bool
    sources: NDArray[np.object_]
    keys: NDArray[np.int64]
    lasts: NDArray[np.int64]
    times: NDArray[np.int64]
    values: NDArray[np.float64]
    labels: NDArray[np.object_]
    doubt: NDArray[np.int8]

    @classmethod
    def of(cls, readings: Readings, start: int) -> Self:
        """``start`` dates readings that have no time."""
        source, keys = readings.keys()
        return cls(
            tuple(readings.signals),
            readings.ends is not None,
            np.full(len(keys), source, dtype=object),
            keys,
            keys if readings.ends is None else readings.ends,
            _dates(readings, start) if source else keys,
            readings.values,
            readings.labels,
            readings.doubt,
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: NDArray[Any]) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in _PER_ROW})

    def __add__(self, later: Self) -> Self:
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(later, name)]) for name in _PER_ROW
        }
        return replace(self, windows=self.windows or later.windows, **joined)

    def extents(self) -> list[Extent]:
        return list(zip(self.keys.tolist(), self.lasts.tolist(), strict=True))

    def texts(self) -> list[str]:
        """Return each row's values as the store keeps them."""
        names = (json.dumps(name, ensure_ascii=False).replace("%", "%%") for name in self.signals)
        # A finite float's repr is JSON, and reads back to the same bits.
        template = "{" + ",".join(f"{name}:%r" for name in names) + "}"
        return [template % tuple(values) for values in self.values.tolist()]

    def near(self, others: Self) -> Self:
        """Return those of these rows that lie in the source and the range of the others."""
        within = (self.lasts >= others.keys.min()) & (self.keys <= others.lasts.max())
        return self[within & (self.sources == others.sources[0])]

    def sharing(self, taken: set[Extent], previous: Extent | None = None) -> NDArray[np.bool_]:
        """Tell which of these rows of one source may share a reading with the ``taken`` ones.

        On a coarse clock a window ends at the time at which the next begins. They share nothing,
        so the stream's own windows, these and the ``previous`` one, match only themselves.
        """
        own = self.extents()
        shared = np.array([extent in taken for extent in own], dtype=bool)
        if others := sorted(taken - {*own, previous}):
            firsts, lasts = np.array(others, dtype=np.int64).T
            begun = firsts.searchsorted(self.lasts, side="right")
            shared |= (begun > 0) & (np.maximum.accumulate(lasts)[begun - 1] >= self.keys)
        return shared


def _dates(readings: Readings, start: int) -> NDArray[np.int64]:
    rate = readings.sample_rate
    elapsed = np.rint(readings.positions * (SECOND / rate if rate else 0))
    if not EARLIEST <= start + elapsed.min() <= start + elapsed.max() < LATEST:
        raise DataError("Times fall outside 1900 to 2999. Check --start and the sample rate.")
    times: NDArray[np.int64] = start + elapsed.astype(np.int64)
    return times
