"""The checks for signals that are beyond their bounds or stuck."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.detection.alarms import Alarm, AlarmOptions, Places, Problem
from flower_ppfl.detection.lasting import Lasting, Transition
from flower_ppfl.detection.signals import (
    Placed,
    lasting_alarms,
    signal_names,
    steady_signals,
    value_names,
    window_overlap,
)
from flower_ppfl.records import Factory, Inputs

_REPEATING_AFTER_USUAL_RUNS = 3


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
        return list(lasting_alarms("fault", problem, self._names, self._outside, outside, records))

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
