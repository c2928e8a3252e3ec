"""The steps that turn a device's readings into its part of each record."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from flower_ppfl.errors import DataError
from flower_ppfl.records.features import FEATURES, Feature, window_features
from flower_ppfl.records.names import repeated
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.settings import Count, Number, Positive, Settings
from flower_ppfl.records.times import SECOND

MAX_WINDOW = 2**20
_CHUNK_ROWS = 8192
_CHUNK_VALUES = 2**19


class DropMissing(Settings):
    """Leave out rows, or after ``window`` whole windows, that lack a reading."""

    step: Literal["drop-missing"] = "drop-missing"


class FillMissing(Settings):
    """Put a constant where a reading is missing. A neighbour's value would tie records together."""

    step: Literal["fill-missing"]
    value: Number


class Hold(Settings):
    """Repeat the last reading where one is missing; after ``window``, within that window alone."""

    step: Literal["hold"]


class Clip(Settings):
    """Limit spikes. Dropping them instead would show which readings were large."""

    step: Literal["clip"]
    low: Number
    high: Number

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self


class Window(Settings):
    """Make a record of every ``size`` rows, ``hop`` rows apart, and none across a pause."""

    step: Literal["window"]
    size: Annotated[Count, Field(ge=2, le=MAX_WINDOW)]
    hop: Count | None = None
    max_gap: Positive | None = None


class RemoveMean(Settings):
    """Subtract each window's mean."""

    step: Literal["remove-mean"]


class Features(Settings):
    """Replace each window by its features."""

    step: Literal["features"]
    names: Annotated[tuple[Feature, ...], Field(min_length=1)] = FEATURES


Filling = FillMissing | Hold
Step = Annotated[
    DropMissing | FillMissing | Hold | Clip | Window | RemoveMean | Features,
    Field(discriminator="step"),
]


def output_names(signals: Sequence[str], steps: Sequence[Step]) -> tuple[str, ...]:
    """Name the values that the steps leave. Raises ValueError if their order cannot work."""
    parts: Sequence[object] = ()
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
            parts = step.names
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
            described.append(" ".join([step.step, *step.names]))
        elif not isinstance(step, DropMissing | Hold):
            described.append(" ".join(str(value) for _, value in step))
    return ", ".join(described) or "none"


def holds_across_records(steps: Sequence[Step]) -> bool:
    """Tell whether one reading can be copied into several records."""
    return isinstance(next((s for s in steps if isinstance(s, Hold | Window)), None), Hold)


def dropping_missing(steps: Sequence[Step]) -> list[Step]:
    """Add ``drop-missing``. Dropping whole windows keeps the others in step with other devices'."""
    place = max((n + 1 for n, s in enumerate(steps) if isinstance(s, Window | Filling)), default=0)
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
                if not any(isinstance(s, DropMissing | Filling) for s in self._steps[number:]):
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
            windows = window_features(windows, rows.sample_rate or 1, step.names)
        return rows.replaced(values=windows.reshape(len(rows), -1))

    def _cut(self, window: Window, rows: Readings) -> Readings:
        """Cut by count and clock alone, so that where a window starts shows no value or label."""
        if self._waiting is not None:
            rows = self._waiting + rows
        keys = rows.positions if rows.times is None else rows.times.view(np.int64)
        if (backwards := np.flatnonzero(np.diff(keys) < 0)).size:
            raise DataError(
                f"{rows.place(backwards[0] + 1)}: windows need readings in order, and this one is "
                "earlier than the last. Sort them with --duplicates first; if the clocks went "
                "back, give --timezone."
            )
        starts: list[int] = []
        start = self._to_skip
        for pause in [*_pauses(window, rows), None]:
            end = len(rows) if pause is None else pause
            found = range(start, end - window.size + 1, self._hop)
            starts.extend(found)
            start = start + len(found) * self._hop if pause is None else pause
        # The last row always waits, so that a pause just after it is seen.
        kept = min(start, max(len(rows) - 1, 0))
        self._waiting, self._to_skip = rows[kept:], start - kept
        first = np.array(starts, dtype=np.intp)
        values = rows.values[first[:, None] + np.arange(window.size)].transpose(0, 2, 1)
        return rows[first].replaced(
            values=values.reshape(len(first), len(self._signals) * window.size),
            labels=rows.labels[first + window.size // 2],
            doubt=rows.doubt[first[:, None] + np.arange(window.size)].max(axis=1),
            ends=keys[first + min(window.size, self._hop) - 1],
        )


def _held(values: NDArray[np.float64], *, backwards: bool) -> NDArray[np.float64]:
    """Fill gaps along the last axis. Going ``backwards`` too, the first reading fills the start."""
    present = np.isfinite(values)
    start = present.argmax(axis=-1, keepdims=True) if backwards else 0
    latest = np.maximum.accumulate(np.where(present, np.arange(values.shape[-1]), start), axis=-1)
    return np.take_along_axis(values, latest, axis=-1)


def _pauses(window: Window, rows: Readings) -> list[int]:
    """Return the rows before which the clock jumped."""
    gap = window.max_gap or (max(2, 10 / rows.sample_rate) if rows.sample_rate else None)
    if gap is None or rows.times is None:
        return []
    jumps = np.diff(rows.times).astype(np.int64) > gap * SECOND
    return [int(row) + 1 for row in np.flatnonzero(jumps)]


def _require_values(rows: Readings) -> None:
    if (gaps := np.argwhere(~np.isfinite(rows.values))).size:
        row, column = gaps[0]
        signal = rows.signals[column * len(rows.signals) // rows.values.shape[1]]
        raise DataError(
            f"{rows.place(row)}: {signal!r} is missing or not finite. Correct it, leave such rows "
            "out with --drop-missing, or add a hold or fill-missing step to the factory config."
        )
