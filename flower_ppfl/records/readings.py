"""Rows of readings, as they pass from a reader through the steps to the store."""

import copy
from collections.abc import Sequence
from datetime import datetime, tzinfo
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import checked_name, folded, repeated
from flower_ppfl.records.times import EARLIEST, LATEST, format_time, microseconds

MAX_SIGNALS = 4096
_PER_ROW = (
    "values",
    "times",
    "labels",
    "positions",
    "lines",
    "ends",
    "middles",
    "counted",
    "doubt",
)
#: A row's line has ended; it has not; it has not, and its last cell is shorter than others above.
WHOLE, UNENDED, SHORT = range(3)
_NUMBERS = TypeAdapter(Any, config={"ser_json_inf_nan": "constants"}).serializer


class Readings:
    """A table of readings, one row for each moment. Index it like an array to pick rows.

    Parameters
    ----------
    signals
        The name of each column.
    values
        An array of shape (rows, signals). NaN marks a missing reading.
    times
        Each row's time, as ``datetime`` or ``datetime64``; UTC unless it says otherwise.
    labels
        One label for all rows, or one for each row.
    source
        Without times, a row is known by this name and its position.
    sample_rate
        Rows per second, if known.
    first
        The position of the first row in its source.
    machine
        Which of several machines they are from. ``""`` is the unnamed one.
    """

    def __init__(
        self,
        signals: Sequence[str],
        values: ArrayLike,
        times: Any = None,
        labels: str | Sequence[object] | NDArray[Any] | None = None,
        source: str = "",
        sample_rate: float | None = None,
        first: int = 0,
        machine: str = "",
    ) -> None:
        self.signals = _signal_names(signals)
        self.values = _table(values, len(self.signals))
        self.times = None if times is None else _times(times)
        self.labels = _labels(labels, len(self))
        #: The label describes the whole source, whose name may therefore give it away.
        self.labelled_whole = isinstance(labels, str)
        self.source = checked_name(source, "source") if source else ""
        self.machine = checked_name(machine, "machine name") if machine else ""
        if sample_rate is not None and not 0 < sample_rate < np.inf:
            raise DataError(f"The sample rate must be above 0 and finite, not {sample_rate}.")
        self.sample_rate = sample_rate
        self.positions = np.arange(first, first + len(self), dtype=np.int64)
        #: Where each row stood in a text file.
        self.lines: NDArray[np.int64] | None = None
        #: For windows, the key of the last reading before the next window is due.
        self.ends: NDArray[np.int64] | None = None
        #: For windows, the key of the middle reading.
        self.middles: NDArray[np.int64] | None = None
        #: For windows, 1 for one in each window's length, however far they overlap.
        self.counted: NDArray[np.int8] | None = None
        #: The zone in which a file's clock times were read, unless they had offsets or were counts.
        self.zone: tzinfo | None = None
        #: Some times came with an offset from UTC, so their source works in a local time.
        self.offsets = times is not None and _has_offsets(times)
        #: If release 0.2 read these rows' times otherwise: by how much later, at least and at most.
        self.misread: tuple[int, int] | None = None
        #: The device that a file's device column names for these rows.
        self.device: str | None = None
        #: For each row, whether it may be half written: `WHOLE`, `UNENDED` or `SHORT`.
        self.doubt = np.zeros(len(self), dtype=np.int8)
        #: The label is the last cell of a line, so a half-written line has whole readings.
        self.label_last = False
        for name, column in (("times", self.times), ("labels", self.labels)):
            if column is not None and column.shape != (len(self),):
                raise DataError(f"{len(self)} rows came with {column.size} {name}. Give one a row.")

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"<Readings: {len(self)} rows of {', '.join(self.signals)}>"

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        picked = copy.copy(self)
        for name in _PER_ROW:
            if (column := getattr(self, name)) is not None:
                setattr(picked, name, column[rows])
        return picked

    def __add__(self, later: Self) -> Self:
        return self.joined([later])

    def joined(self, later: Sequence[Self]) -> Self:
        """Return these rows followed by later ones of the same source."""
        whole = copy.copy(self)
        for name in _PER_ROW:
            if getattr(self, name) is not None:
                setattr(whole, name, np.concatenate([getattr(p, name) for p in (self, *later)]))
        return whole

    def replaced(self, **fields: Any) -> Self:
        """Return the same rows with other values or names, which are taken as valid."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def select(self, signals: Sequence[str]) -> Self:
        """Return only these signals, in this order and spelling."""
        columns = {folded(name): column for column, name in enumerate(self.signals)}
        for name in signals:
            if folded(name) not in columns:
                raise DataError(
                    f"The signal {name!r} is not among {', '.join(self.signals)}. "
                    "Name the device that measured these, or correct the factory config."
                )
        order = [columns[folded(name)] for name in signals]
        return self.replaced(signals=tuple(signals), values=self.values[:, order])

    def keys(self) -> tuple[str, NDArray[np.int64]]:
        """Return what tells each row from all others of its device. It never depends on values."""
        if self.times is not None:
            return "", self.times.view(np.int64)
        if not self.source:
            raise DataError("Readings without times need a source, so that a repeat is recognised.")
        return self.source, self.positions

    def zone_name(self, otherwise: tzinfo | None) -> str:
        """Name the zone that the source's clock shows."""
        return "offsets from UTC" if self.offsets else str(self.zone or otherwise or "UTC")

    def place(self, row: int) -> str:
        """Say where a row came from, for a message."""
        if self.lines is not None:
            return f"line {self.lines[row]}"
        if self.times is not None:
            return f"the reading of {format_time(int(self.times.view(np.int64)[row]))}"
        return f"position {self.positions[row]}"


def written(numbers: Sequence[float]) -> str:
    """Join floats by commas. They read back to the same bits, as with the far slower `repr`."""
    return _NUMBERS.to_json(numbers)[1:-1].decode()


def _has_offsets(times: Any) -> bool:
    given = np.asarray(times)
    return given.dtype.kind == "O" and any(
        isinstance(moment, datetime) and moment.utcoffset() for moment in given.flat
    )


def _signal_names(signals: Sequence[str]) -> tuple[str, ...]:
    if not 1 <= len(signals) <= MAX_SIGNALS:
        raise DataError(f"Readings need 1 to {MAX_SIGNALS} signals, not {len(signals)}.")
    names = tuple(checked_name(name, "signal name") for name in signals)
    if twice := repeated(names):
        raise DataError(f"Two signals are called {twice!r}. Rename one.")
    return names


def _table(values: ArrayLike, width: int) -> NDArray[np.float64]:
    try:
        table = np.asarray(values).astype(np.float64, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise DataError("Readings must be real numbers, with NaN where one is missing.") from None
    if table.ndim != 2 or table.shape[1] != width:
        raise DataError(f"The readings have shape {table.shape}. Give them shape (rows, {width}).")
    return table


def _times(times: Any) -> NDArray[np.datetime64]:
    given = np.asarray(times)
    if given.dtype.kind != "M":
        given = np.array([microseconds(moment) for moment in given.flat], dtype=np.int64)
    stamps = given.astype("datetime64[us]")
    counts = stamps.view(np.int64)
    if ((counts < EARLIEST) | (counts >= LATEST)).any():
        raise DataError("A time is missing, or outside the years 1900 to 2999. Correct it.")
    return stamps


def _labels(labels: Any, rows: int) -> NDArray[np.object_]:
    if labels is None or isinstance(labels, str):
        return np.full(rows, checked_name(labels, "label") if labels else None, dtype=object)
    names = {x: None if x in (None, "") else checked_name(x, "label") for x in set(labels)}
    return np.array([names[label] for label in labels], dtype=object)
