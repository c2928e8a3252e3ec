"""Checks on single signals: readings that are missing, stuck, or beyond their bounds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from types import UnionType

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.detection.alarms import Alarm, AlarmOptions, Kind, Places, Problem
from flower_ppfl.detection.lasting import Transition, Lasting
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import Factory, Inputs, Readings
from flower_ppfl.records.factory import DeviceSettings
from flower_ppfl.records.inputs import InputSteps
from flower_ppfl.records.names import folded, listed
from flower_ppfl.records.steps import (
    Features,
    Filling,
    FillMissing,
    Grid,
    Hold,
    Pipeline,
    Step,
    Window,
)

#: An alarm, after the position of the row that settled it.
Placed = tuple[int, Alarm]

_REPEATING_AFTER_USUAL_RUNS = 3
_MARK_GAPS = FillMissing(step="fill-missing", value=1)


def signal_names(factory: Factory) -> list[str]:
    """Name each signal, with its device's name if another device has one like it."""
    return _told_apart([(device, name) for device in factory.devices for name in device.signals])


def value_names(factory: Factory) -> list[str]:
    """Do the same for each value of a record."""
    return _told_apart([(device, name) for device in factory.devices for name in device.outputs])


def window_overlap(factory: Factory) -> int:
    """Return how many later records share a reading with each."""
    windows = [s for device in factory.devices for s in device.steps if isinstance(s, Window)]
    return max(((w.size - 1) // (w.hop or w.size) for w in windows), default=0)


def steady_signals(factory: Factory, options: AlarmOptions) -> NDArray[np.bool_]:
    """Tell for each signal whether the options call it steady."""
    known = [name for device in factory.devices for name in device.signals]
    if unknown := [name for name in options.steady if folded(name) not in map(folded, known)]:
        raise ConfigError(f"--steady names {listed(unknown)}. The signals are {listed(known)}.")
    return np.array([folded(name) in map(folded, options.steady) for name in known])


class Gaps:
    """Follows the readings of one machine that are missing, or that their source flagged as bad."""

    def __init__(self, factory: Factory, options: AlarmOptions) -> None:
        self._factory, self._names = factory, signal_names(factory)
        self._steady = steady_signals(factory, options)
        self._missing = [Lasting(options.persist) for _ in self._names]
        self._fills = any(_has(device, Filling) for device in factory.devices)
        self._records_back = options.persist + window_overlap(factory)
        self._records_since_filled = np.full(len(self._names), self._records_back)
        #: Rows that lacked a reading and so gave no record, and records in which one was filled in.
        self.incomplete_rows = self.filled_records = 0
        self.restart_windows()

    def restart_windows(self) -> None:
        """Set up steps that keep pace with the config's, on 1 for a gap and 0 for a reading."""
        devices = self._factory.devices
        self._grids = [Pipeline(d.signals, _gap_steps(d, Grid), d.sample_rate) for d in devices]
        marking = tuple(
            DeviceSettings(
                name=d.name,
                signals=d.signals,
                sample_rate=d.sample_rate,
                steps=_gap_steps(d, Window),
            )
            for d in (devices if self._fills else ())
        )
        self._steps = InputSteps(Factory.model_construct(devices=marking)) if marking else None
        self._marks: Inputs | None = None

    def check(self, readings: Readings) -> list[Placed]:
        """Take the next readings, before `filled` is asked about the records that they complete."""
        readings = readings.replaced(values=np.where(np.isfinite(readings.values), 0.0, np.nan))
        self._marks = next(self._steps.feed(readings), None) if self._steps else None
        alarms: list[Placed] = []
        incomplete: set[int] = set()
        end = 0
        for device, grid in zip(self._factory.devices, self._grids, strict=True):
            first, end = end, end + len(device.signals)
            # Holding is for tags that are logged only when they change. A dead one gets stuck.
            if _has(device, Hold) or not device.measured(readings):
                continue
            for rows in grid.run(readings):
                missing = rows.values > 0
                if _has(device, FillMissing):
                    missing &= ~self._steady[first:end]
                else:
                    incomplete.update(rows.positions[missing.any(axis=1)].tolist())
                names, states = self._names[first:end], self._missing[first:end]
                alarms += _lasting("sensor", Problem.MISSING, names, states, missing, rows)
        self.incomplete_rows += len(incomplete)
        return alarms

    def filled(self, records: Inputs) -> NDArray[np.bool_]:
        """Tell, for each record and signal, whether an alarm there would rest on a filled gap."""
        if self._marks is None:
            return np.zeros((len(records.values), len(self._names)), bool)
        rows = np.searchsorted(self._marks.positions, records.positions)
        filled = self._marks.values.take(rows, axis=0, mode="clip") > 0
        self.filled_records += int(filled.any(axis=1).sum())
        numbers = np.arange(1, len(filled) + 1)[:, None]
        last = np.maximum.accumulate(np.where(filled, numbers, -self._records_since_filled))
        self._records_since_filled = len(filled) - last[-1]
        recent: NDArray[np.bool_] = numbers - last < self._records_back
        return recent


class Levels:
    """Follows the values of one machine's records, for signals beyond their bounds or stuck.

    One signal cannot show whether the machine or its sensor has failed. To miss a machine's fault
    is the worse mistake, so a value beyond its bounds is the machine's, and a stuck sensor holds
    back no other alarm.
    """

    def __init__(self, factory: Factory, options: AlarmOptions, constant: Sequence[str]) -> None:
        """``constant`` names values that never change on a healthy machine."""
        devices, self._names = factory.devices, signal_names(factory)
        widths = [len(d.outputs) // len(d.signals) for d in devices for _ in d.signals]
        self._first_columns = np.cumsum([0, *widths[:-1]])
        bounds = [b for d in devices for b in d.bounds or [(-np.inf, np.inf)] * len(d.outputs)]
        self._low, self._high = np.array(bounds).T
        persist = options.persist + window_overlap(factory)
        self._outside = [Lasting(persist) for _ in widths]
        moves = self._by_signal(~np.isin(value_names(factory), constant)[None])[0]
        self._may_stick = moves & ~steady_signals(factory, options) & (options.stuck > 0)
        self._stuck_after, self._records = options.stuck, 0
        self._last_values = np.full(sum(widths), np.nan)
        self._log_lengths = np.zeros(len(widths))
        self._runs, self._run_starts, self._run_keys = np.zeros((3, len(widths)), np.int64)
        self._stuck = np.zeros(len(widths), bool)

    def beyond_bounds(self, records: Inputs) -> NDArray[np.bool_]:
        """Tell this for each record and signal."""
        return self._by_signal((records.values < self._low) | (records.values > self._high))

    def check_bounds(self, records: Inputs, outside: NDArray[np.bool_]) -> list[Placed]:
        problem = Problem.OUT_OF_RANGE
        return list(_lasting("fault", problem, self._names, self._outside, outside, records))

    def check_stuck(
        self, records: Inputs, outside: NDArray[np.bool_], alarmed: NDArray[np.bool_]
    ) -> tuple[list[Placed], NDArray[np.bool_]]:
        """Return the alarms, and for each record whether a signal is stuck.

        Several signals that stand still while the machine is ``alarmed`` show that it has stopped.
        """
        places = Places.of(records)
        numbers = np.arange(self._records, self._records + len(places.keys))[:, None]
        earlier = np.vstack([self._last_values, records.values[:-1]])
        moved = self._by_signal(records.values != earlier)
        self._last_values = records.values[-1].copy()
        starts, usual = self._runs_of_one_value(moved, numbers)
        lengths = np.where(self._may_stick, numbers - starts + 1, 0)
        long = lengths >= np.maximum(2, self._stuck_after * np.maximum(1, usual / 2))
        repeating = long | (lengths > _REPEATING_AFTER_USUAL_RUNS * usual + 1)
        stopped = (alarmed | outside.any(axis=1)) & (repeating.sum(axis=1) > 1)
        due = long & ~outside & ~stopped[:, None]
        carried = np.where(self._stuck, self._records - 1, -1)
        stuck = np.maximum.accumulate(np.where(due, numbers, carried)) >= starts

        def key(start: int, signal: int) -> int:
            first = start - self._records
            return int(self._run_keys[signal] if first < 0 else places.keys[first])

        alarms = []
        for row, signal in np.argwhere(stuck != np.vstack([self._stuck, stuck[:-1]])):
            raised = bool(stuck[row, signal])
            span = places.span(
                Transition(row, not raised, raised, key(starts[row, signal], signal))
            )
            alarm = Alarm("sensor", raised, *span, self._names[signal], Problem.STUCK)
            alarms.append((int(records.positions[row]), alarm))
        self._run_keys = np.array([key(start, signal) for signal, start in enumerate(starts[-1])])
        self._stuck, self._records = stuck[-1].copy(), self._records + len(stuck)
        return alarms, np.logical_or.reduce(stuck, axis=1)

    def _runs_of_one_value(
        self, moved: NDArray[np.bool_], numbers: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return, for each record and signal, where its run began and how long runs usually are.

        A coarse sensor keeps each value for a while, so a run is judged by the earlier ones. Theirs
        is the geometric mean, which an earlier outage hardly moves.
        """
        starts = np.maximum.accumulate(np.where(moved, numbers, self._run_starts))
        ended = starts - np.vstack([self._run_starts, starts[:-1]])
        logs = self._log_lengths + np.log(np.maximum(ended, 1)).cumsum(axis=0)
        runs = self._runs + moved.cumsum(axis=0)
        self._run_starts = starts[-1].copy()
        self._log_lengths, self._runs = logs[-1].copy(), runs[-1].copy()
        return starts, np.exp(logs / np.maximum(1, runs - 1))

    def _by_signal(self, flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Turn a flag for each of a record's values into one for each signal."""
        if flags.shape[1] == len(self._first_columns):
            return flags
        return np.logical_or.reduceat(flags, self._first_columns, axis=1)


def _lasting(
    kind: Kind,
    problem: Problem,
    names: Sequence[str],
    states: Sequence[Lasting],
    flags: NDArray[np.bool_],
    rows: Readings | Inputs,
) -> Iterator[Placed]:
    places = Places.of(rows)
    for name, state, flagged in zip(names, states, flags.T, strict=True):
        for change in state.follow(flagged, places.keys)[0]:
            alarm = Alarm(kind, bool(change.after), *places.span(change), name, problem)
            yield int(rows.positions[change.row]), alarm


def _has(device: DeviceSettings, kind: type | UnionType) -> bool:
    return any(isinstance(step, kind) for step in device.steps)


def _gap_steps(device: DeviceSettings, upto: type[Grid | Window]) -> tuple[Step, ...]:
    """Return steps that give the share of gaps in each of the grid's rows, or in each window."""
    grids = [step for step in device.steps if isinstance(step, Grid)]
    windows = [step for step in device.steps if isinstance(step, Window) and upto is Window]
    means = [Features(step="features", names=("mean",))] * len(windows)
    return *grids, _MARK_GAPS, *windows, *means


def _told_apart(named: Sequence[tuple[DeviceSettings, str]]) -> list[str]:
    uses = Counter(folded(name) for _, name in named)
    return [name if uses[folded(name)] == 1 else f"{d.name}.{name}" for d, name in named]
