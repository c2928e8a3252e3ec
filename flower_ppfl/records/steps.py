"""The steps that turn a device's readings into its part of each record."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import Field, model_validator

from flower_ppfl.errors import DataError
from flower_ppfl.records.features import BANDS, FEATURES, Feature, window_features
from flower_ppfl.records.names import repeated
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.settings import ConfigTable, Count, Number, Positive
from flower_ppfl.records.times import SECOND

MAX_WINDOW = 2**20
_CHUNK_ROWS = 8192
_CHUNK_VALUES = 2**19
# A pause is this many times as long as the usual step between readings, and this many seconds.
_PAUSE_STEPS, _PAUSE_SECONDS = 10, 2
# The usual step is the median of so many before it.
_RECENT_STEPS = 15


class Grid(ConfigTable):
    """Make one row for every so many ``seconds``, with each signal's first reading in them.

    No reading enters two rows, and a row that has every signal never changes as its log grows.
    """

    step: Literal["grid"]
    seconds: Annotated[Number, Field(ge=1e-6, le=366 * 86_400)]


class DropMissing(ConfigTable):
    """Leave out rows, or after ``window`` whole windows, that lack a reading."""

    step: Literal["drop-missing"] = "drop-missing"


class FillMissing(ConfigTable):
    """Put a constant where a reading is missing. A neighbour's value would tie records together."""

    step: Literal["fill-missing"]
    value: Number


class Hold(ConfigTable):
    """Repeat the last reading where one is missing; after ``window``, within that window alone."""

    step: Literal["hold"]


class Clip(ConfigTable):
    """Limit spikes. Dropping them instead would show which readings were large."""

    step: Literal["clip"]
    low: Number
    high: Number

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self


class Window(ConfigTable):
    """Make a record of every ``size`` rows, ``hop`` rows apart, and none across a pause."""

    step: Literal["window"]
    size: Annotated[Count, Field(ge=2, le=MAX_WINDOW)]
    hop: Count | None = None
    max_gap: Positive | None = None


class RemoveMean(ConfigTable):
    """Subtract each window's mean."""

    step: Literal["remove-mean"]


class Features(ConfigTable):
    """Replace each window by its features."""

    step: Literal["features"]
    names: Annotated[tuple[Feature, ...], Field(min_length=1)] = FEATURES
    bands: Annotated[Count, Field(le=MAX_WINDOW)] = BANDS

    @property
    def parts(self) -> list[str]:
        """The names of a signal's values."""
        bands = [f"band{number + 1}" for number in range(self.bands)]
        return [part for name in self.names for part in (bands if name == "bands" else [name])]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "bands" in self.model_fields_set and "bands" not in self.names:
            raise ValueError('bands has no effect unless names has "bands"')
        return self


Filling = FillMissing | Hold
Step = Annotated[
    Grid | DropMissing | FillMissing | Hold | Clip | Window | RemoveMean | Features,
    Field(discriminator="step"),
]


def output_names(signals: Sequence[str], steps: Sequence[Step]) -> tuple[str, ...]:
    """Name the values that the steps leave. Raises ValueError if their order cannot work."""
    parts: Sequence[object] = ()
    if any(isinstance(step, Grid) for step in steps[1:]):
        raise ValueError("grid must be the first step")
    for step in steps:
        if isinstance(step, Window):
            if parts:
                raise ValueError("there can be only one window step")
            parts = range(step.size)
        elif isinstance(step, Hold) and parts and not isinstance(parts, range):
            raise ValueError("put hold before features")
        elif isinstance(step, RemoveMean | Features) and not isinstance(parts, range):
            raise ValueError(f"{step.step} needs windows: put it after window and before features")
        elif isinstance(step, Features):
            if twice := repeated(step.names):
                raise ValueError(f"the feature {twice} is named twice")
            if "bands" in step.names and step.bands > len(parts) // 2:
                raise ValueError(f"this window has {len(parts) // 2} bands at most. Lower bands")
            parts = step.parts
    return tuple(f"{signal}.{part}" for signal in signals for part in parts) or tuple(signals)


def describe_steps(steps: Sequence[Step], sample_rate: float | None) -> str:
    """Say what the steps do to a value. Which rows become records is left out."""
    described = []
    for step in steps:
        if isinstance(step, Window):
            described.append(
                f"window {step.size}{f' at {sample_rate!r} Hz' if sample_rate else ''}"
            )
        elif isinstance(step, Features):
            names = (f"{step.bands} bands" if name == "bands" else name for name in step.names)
            described.append(" ".join([step.step, *names]))
        elif not isinstance(step, DropMissing | Hold):
            described.append(" ".join(str(value) for _, value in step))
    return ", ".join(described) or "none"


def holds_across_records(steps: Sequence[Step]) -> bool:
    """Tell whether one reading can be copied into several records."""
    return isinstance(next((s for s in steps if isinstance(s, Hold | Window)), None), Hold)


def dropping_missing(steps: Sequence[Step]) -> list[Step]:
    """Add ``drop-missing``. Dropping whole windows keeps the others in step with other devices'."""
    before = (n + 1 for n, step in enumerate(steps) if isinstance(step, Grid | Window | Filling))
    place = max(before, default=0)
    return [*steps[:place], DropMissing(), *steps[place:]]


class Pipeline:
    """Runs the steps over one stream of readings, keeping what an unfinished window needs."""

    def __init__(
        self, signals: Sequence[str], steps: Sequence[Step], sample_rate: float | None
    ) -> None:
        self._signals, self._steps, self._sample_rate = signals, steps, sample_rate
        self._outputs = output_names(signals, steps)
        self._window = next((step for step in steps if isinstance(step, Window)), None)
        self._waiting: Readings | None = None
        self._to_skip = 0
        #: How many windows were cut since the last pause.
        self._run_length = 0
        #: The steps of the clock before the rows that wait.
        self._recent = np.zeros(0, np.int64)
        #: The grid's newest row, and whether it has every signal and so was given.
        self._ungridded: Readings | None = None
        self._step_done = False
        self._held = np.full(len(signals), np.nan)
        self.dropped = 0

    def run(self, readings: Readings) -> Iterator[Readings]:
        """Yield finished rows, in chunks of bounded size, with no value missing."""
        rate = self._sample_rate or readings.sample_rate
        if readings.sample_rate not in (None, rate):
            raise DataError(
                f"the readings are at {readings.sample_rate:g} Hz and the device at {rate:g} Hz. "
                "Correct sample_rate in the factory config."
            )
        readings = readings.select(self._signals).replaced(sample_rate=rate)
        per_row = len(self._signals) * (self._window.size / self._hop if self._window else 1)
        count = max(1, min(_CHUNK_ROWS * self._hop, int(_CHUNK_VALUES / per_row)))
        for start in range(0, len(readings), count):
            rows = readings[start : start + count]
            for number, step in enumerate(self._steps):
                later = self._steps[number:]
                if not any(isinstance(s, Grid | DropMissing | Filling) for s in later):
                    _require_values(rows)
                rows = self._apply(step, rows)
            rows = rows.replaced(signals=self._outputs)
            _require_values(rows)
            if len(rows):
                yield rows

    @property
    def _hop(self) -> int:
        return (self._window.hop or self._window.size) if self._window else 1

    def _apply(self, step: Step, rows: Readings) -> Readings:
        values = rows.values
        match step:
            case Grid():
                return self._on_grid(step, rows)
            case DropMissing():
                whole = np.flatnonzero(np.isfinite(values).all(axis=1))
                self.dropped += len(rows) - len(whole)
                return rows[whole]
            case Window():
                return self._cut(step, rows)
            case FillMissing():
                return rows.replaced(values=np.where(np.isfinite(values), values, step.value))
            case Hold() if rows.ends is None:
                held = _held(np.vstack([self._held, values]).T, backwards=False).T
                self._held = held[-1].copy()
                return rows.replaced(values=held[1:])
            case Clip():
                return rows.replaced(values=np.clip(values, step.low, step.high))
        if not len(rows):
            return rows
        windows = values.reshape(len(rows), len(self._signals), -1)
        if isinstance(step, Hold):
            windows = _held(windows, backwards=True)
        elif isinstance(step, RemoveMean):
            windows = windows - windows.mean(axis=-1, keepdims=True)
        elif rows.sample_rate is None and "spectral_centroid" in step.names:
            raise DataError("spectral_centroid needs a sample_rate. Set it in the factory config.")
        else:
            windows = window_features(windows, rows.sample_rate or 1, step.names, step.bands)
        return rows.replaced(values=windows.reshape(len(rows), -1))

    def _on_grid(self, grid: Grid, rows: Readings) -> Readings:
        if rows.times is None:
            raise DataError("the grid step needs times. Name their column with --time-column.")
        if self._ungridded is not None:
            rows = self._ungridded + rows
        length = round(grid.seconds * SECOND)
        times = _in_order(rows, "a grid needs") // length * length
        starts = np.flatnonzero(np.diff(times, prepend=times[0] - 1))
        # For each step and signal, the row that has its first reading. One past the end has none.
        numbers = np.arange(len(rows))
        firsts = np.where(np.isfinite(rows.values), numbers[:, None], len(rows))
        firsts = np.minimum.reduceat(firsts, starts)
        values = np.take_along_axis(
            np.vstack([rows.values, np.full(rows.values.shape[1], np.nan)]), firsts, axis=0
        )
        # Rows after the one that completes a step are not used, so they give no label or doubt.
        used = numbers <= np.repeat(firsts.max(axis=1), np.diff(starts, append=len(rows)))
        labelled = np.where(used & rows.labels.astype(bool), numbers, len(rows))
        gridded = rows[starts].replaced(
            values=values,
            times=times[starts].view("datetime64[us]"),
            labels=np.append(rows.labels, np.array([None]))[np.minimum.reduceat(labelled, starts)],
            doubt=np.maximum.reduceat(rows.doubt * used, starts),
        )
        given, self._step_done = self._step_done, bool(np.isfinite(values[-1]).all())
        self._ungridded = gridded[-1:]
        due = gridded[int(given) : None if self._step_done else -1]
        return due.replaced(sample_rate=1 / grid.seconds)

    def _cut(self, window: Window, rows: Readings) -> Readings:
        """Cut by count and clock alone, so that where a window starts shows no value or label."""
        if self._waiting is not None:
            rows = self._waiting + rows
        keys = _in_order(rows, "windows need")
        starts: list[int] = []
        numbers: list[int] = []
        start = self._to_skip
        for pause in [*self._pauses(window, rows), None]:
            end = len(rows) if pause is None else pause
            found = range(start, end - window.size + 1, self._hop)
            starts.extend(found)
            numbers.extend(range(self._run_length, self._run_length + len(found)))
            start = start + len(found) * self._hop if pause is None else pause
            self._run_length = self._run_length + len(found) if pause is None else 0
        # The last row always waits, so that a pause just after it is seen.
        kept = min(start, max(len(rows) - 1, 0))
        self._waiting, self._to_skip = rows[kept:], start - kept
        passed = np.diff(keys[: kept + 1])
        self._recent = np.append(self._recent, passed[passed > 0])[-_RECENT_STEPS:]
        first = np.array(starts, dtype=np.intp)
        values = rows.values[first[:, None] + np.arange(window.size)].transpose(0, 2, 1)
        return rows[first].replaced(
            values=values.reshape(len(first), len(self._signals) * window.size),
            labels=rows.labels[first + window.size // 2],
            doubt=rows.doubt[first[:, None] + np.arange(window.size)].max(axis=1),
            ends=keys[first + min(window.size, self._hop) - 1],
            middles=keys[first + window.size // 2],
            counted=(np.array(numbers) * self._hop % window.size < self._hop).astype(np.int8),
        )

    def _pauses(self, window: Window, rows: Readings) -> list[int]:
        """Return the rows before which the clock jumped."""
        if rows.times is None:
            return []
        steps = np.diff(rows.keys()[1])
        if window.max_gap or rows.sample_rate:
            gap = window.max_gap or max(_PAUSE_SECONDS, _PAUSE_STEPS / (rows.sample_rate or 1))
            return [int(row) + 1 for row in np.flatnonzero(steps > gap * SECOND)]
        # A coarse clock stands still between some readings, which says nothing of the usual step.
        moves = np.flatnonzero(steps)
        known = np.append(self._recent, steps[moves])
        shortest = known.min(initial=np.iinfo(np.int32).max * SECOND)
        least = max(_PAUSE_SECONDS * SECOND, _PAUSE_STEPS * shortest)
        if not (long := np.flatnonzero(steps[moves] > least)).size:
            return []
        # The first steps have none before them, and are held against those that follow.
        size = min(_RECENT_STEPS, len(known))
        before = sliding_window_view(known, size)[np.maximum(0, long + len(self._recent) - size)]
        usual = np.sort(before)[:, (size - 1) // 2]
        return [int(row) + 1 for row in moves[long[steps[moves[long]] > _PAUSE_STEPS * usual]]]


def _in_order(rows: Readings, needs: str) -> NDArray[np.int64]:
    """Return the rows' times, or else their positions."""
    keys = rows.positions if rows.times is None else rows.times.view(np.int64)
    if (backwards := np.flatnonzero(np.diff(keys) < 0)).size:
        raise DataError(
            f"{rows.place(backwards[0] + 1)}: {needs} readings in order, and this one is earlier "
            "than the last. Sort them with --duplicates first; if the clocks went back, give "
            "--timezone."
        )
    return keys


def _held(values: NDArray[np.float64], *, backwards: bool) -> NDArray[np.float64]:
    """Fill gaps along the last axis. Going ``backwards`` too, the first reading fills the start."""
    present = np.isfinite(values)
    start = present.argmax(axis=-1, keepdims=True) if backwards else 0
    latest = np.maximum.accumulate(np.where(present, np.arange(values.shape[-1]), start), axis=-1)
    return np.take_along_axis(values, latest, axis=-1)


def _require_values(rows: Readings) -> None:
    if (gaps := np.argwhere(~np.isfinite(rows.values))).size:
        row, column = gaps[0]
        signal = rows.signals[column * len(rows.signals) // rows.values.shape[1]]
        raise DataError(
            f"{rows.place(row)}: {signal!r} is missing, flagged as bad or not finite. Correct it, "
            "leave such rows out with --drop-missing, or add a hold or fill-missing step to the "
            "factory config. Tags that are logged at different moments need a grid step."
        )
