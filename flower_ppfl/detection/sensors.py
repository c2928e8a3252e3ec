"""Checks on the sensors themselves: readings that are missing, stuck or out of range.

A model takes a broken sensor for a broken machine, so its verdicts are weighed against these.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.detection.alarms import Alarm, AlarmOptions, Problem, places
from flower_ppfl.detection.lasting import Lasting
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import Factory, Inputs, Readings
from flower_ppfl.records.factory import DeviceSettings
from flower_ppfl.records.names import folded, listed
from flower_ppfl.records.steps import Filling, Grid

#: An alarm, after the position of the row that settled it.
Placed = tuple[int, Alarm]

# These describe a window's shape, so their bounds say nothing about the sensor's range.
_SHAPES = ("log_kurtosis", "crest_factor", "spectral_centroid")
_SUSPECT_AFTER_USUAL_RUNS = 3
_JUMP = 0.2  # A tenth of the way from bound to bound, in the model's scale.


@dataclass(frozen=True)
class Doubts:
    """For each record, the number of the record at which its newest doubt began, or -1."""

    repeating: list[int]
    """A signal has kept one value for longer than it usually does."""
    stuck: list[int]
    """It has done so for long enough to raise an alarm."""
    out_of_range: list[int]
    jumped: list[bool]
    """Whether a signal that is stuck or out of range got there by a jump, as broken ones do."""


class SensorChecks:
    """Follows each signal of one machine. Records are numbered from 0, across files."""

    def __init__(self, factory: Factory, options: AlarmOptions, overlap: int) -> None:
        signals = [(device, name) for device in factory.devices for name in device.signals]
        known = [name for _, name in signals]
        uses = Counter(map(folded, known))
        if unknown := [name for name in options.steady if folded(name) not in uses]:
            raise ConfigError(f"--steady names {listed(unknown)}. The signals are {listed(known)}.")
        self._devices, self._stuck_after = factory.devices, options.stuck
        self._names = [n if uses[folded(n)] == 1 else f"{d.name}.{n}" for d, n in signals]
        widths = [len(device.outputs) // len(device.signals) for device, _ in signals]
        self._first_columns = np.cumsum([0, *widths[:-1]])
        self._low, self._high = np.array([b for d in factory.devices for b in _ranges(d)]).T
        steady = set(map(folded, options.steady))
        self._may_stick = np.array([options.stuck > 0 and folded(n) not in steady for n in known])
        self._missing = [Lasting[str](False, options.persist) for _ in signals]
        self._outside = [Lasting[str](False, options.persist + overlap) for _ in signals]
        self._records = 0
        self._last_values = np.full(sum(widths), np.nan)
        # A jump takes as many records to show in full as there are windows that hold a reading.
        self._jump_records = overlap + 1
        self._last_inputs: NDArray[np.float32] | None = None
        self._last_jumps = np.full(len(signals), -1)
        self._runs = np.zeros(len(signals), np.int64)
        self._log_lengths = np.zeros(len(signals))
        self._run_starts = np.zeros(len(signals), np.int64)
        self._run_places = [""] * len(signals)
        self._inside_until = np.zeros(len(signals), np.int64)
        self._repeating = self._stuck = np.zeros(len(signals), bool)
        #: Rows that lacked a reading, and so gave no record.
        self.incomplete_rows = 0

    def check_readings(self, readings: Readings) -> list[Placed]:
        alarms: list[Placed] = []
        incomplete, end = np.zeros(len(readings), bool), 0
        for device in self._devices:
            first, end = end, end + len(device.signals)
            gaps_are_usual = any(isinstance(step, Filling | Grid) for step in device.steps)
            if gaps_are_usual or not device.measured(readings):
                continue
            missing = ~np.isfinite(readings.select(device.signals).values)
            alarms += self._lasting(Problem.MISSING, self._missing, missing, readings, first)
            incomplete |= missing.any(axis=1)
        self.incomplete_rows += int(incomplete.sum())
        return alarms

    def check_records(self, records: Inputs, where: list[str]) -> tuple[Doubts, list[Placed]]:
        values = records.values
        numbers = np.arange(self._records, self._records + len(values))[:, None]
        outside = self._by_signal((values < self._low) | (values > self._high))
        inside_until = np.maximum.accumulate(np.where(outside, self._inside_until, numbers + 1))

        starts, usual = self._runs_of_one_value(values, numbers)
        lengths = np.where(self._may_stick & ~outside, numbers - starts + 1, 0)
        stuck = lengths >= np.maximum(2, self._stuck_after * np.maximum(1, usual / 2))
        repeating = stuck | (lengths > _SUSPECT_AFTER_USUAL_RUNS * usual + 1)

        jumps = self._jumps(records.x, numbers)
        jumped = (stuck & (jumps >= starts)) | (outside & (jumps >= inside_until))

        def place(number: int, signal: int) -> str:
            earlier = number < self._records
            return self._run_places[signal] if earlier else where[number - self._records]

        alarms = [*self._lasting(Problem.OUT_OF_RANGE, self._outside, outside, records)]
        for row, signal in np.argwhere(stuck != np.vstack([self._stuck, stuck[:-1]])):
            raised, since = bool(stuck[row, signal]), place(starts[row, signal], signal)
            alarm = Alarm(self._names[signal], Problem.STUCK, raised, since, where[row])
            alarms.append((int(records.positions[row]), alarm))
        self._run_places = [place(start, signal) for signal, start in enumerate(starts[-1])]
        self._inside_until = inside_until[-1].copy()
        self._repeating, self._stuck = repeating[-1].copy(), stuck[-1].copy()
        self._records += len(values)
        doubts = Doubts(
            repeating=np.where(repeating, starts, -1).max(axis=1).tolist(),
            stuck=np.where(stuck, starts, -1).max(axis=1).tolist(),
            out_of_range=np.where(outside, inside_until, -1).max(axis=1).tolist(),
            jumped=jumped.any(axis=1).tolist(),
        )
        return doubts, alarms

    def stopped_moving(self, at: str) -> list[Alarm]:
        """Return an alarm for each signal that used to move and now repeats, but has none yet."""
        return [
            Alarm(self._names[signal], Problem.STUCK, True, self._run_places[signal], at)
            for signal in np.flatnonzero(self._repeating & ~self._stuck & (self._runs > 1))
        ]

    def _runs_of_one_value(
        self, values: NDArray[np.float64], numbers: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return, for each record and signal, where its run began and how long runs usually are.

        A coarse sensor keeps each value for a while, so a run is judged by the earlier ones. Theirs
        is the geometric mean, which an earlier outage hardly moves.
        """
        moved = self._by_signal(values != np.vstack([self._last_values, values[:-1]]))
        starts = np.maximum.accumulate(np.where(moved, numbers, self._run_starts))
        ended = starts - np.vstack([self._run_starts, starts[:-1]])
        logs = self._log_lengths + np.log(np.maximum(ended, 1)).cumsum(axis=0)
        runs = self._runs + moved.cumsum(axis=0)
        self._last_values, self._run_starts = values[-1].copy(), starts[-1].copy()
        self._log_lengths, self._runs = logs[-1].copy(), runs[-1].copy()
        return starts, np.exp(logs / np.maximum(1, runs - 1))

    def _jumps(self, inputs: NDArray[np.float32], numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return, for each record and signal, the number of the last record that showed a jump."""
        if self._last_inputs is None:
            self._last_inputs = np.repeat(inputs[:1], self._jump_records, axis=0)
        series = np.vstack([self._last_inputs, inputs])
        jumped = self._by_signal(np.abs(inputs - series[: len(inputs)]) > _JUMP)
        jumps = np.maximum.accumulate(np.where(jumped, numbers, self._last_jumps))
        self._last_inputs, self._last_jumps = series[len(inputs) :].copy(), jumps[-1].copy()
        return jumps

    def _by_signal(self, flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Turn a flag for each of the model's inputs into one for each signal."""
        return np.logical_or.reduceat(flags, self._first_columns, axis=1)

    def _lasting(
        self,
        problem: Problem,
        states: list[Lasting[str]],
        flags: NDArray[np.bool_],
        rows: Readings | Inputs,
        first: int = 0,
    ) -> Iterator[Placed]:
        where: list[str] = []
        for signal, flagged in enumerate(np.logical_or.reduce(flags), first):
            state = states[signal]
            if not flagged and state.at_rest:
                continue
            where = where or places(rows.times, rows.positions)
            for row, flag in enumerate(flags[:, signal - first].tolist()):
                state.see(flag, where[row])
                if state.due() is not None:
                    alarm = Alarm(
                        self._names[signal], problem, flag, state.change(flag), where[row]
                    )
                    yield int(rows.positions[row]), alarm


def _ranges(device: DeviceSettings) -> Iterator[tuple[float, float]]:
    for column, name in enumerate(device.outputs):
        checked = device.bounds and name.rpartition(".")[2] not in _SHAPES
        yield device.bounds[column] if checked else (-np.inf, np.inf)
