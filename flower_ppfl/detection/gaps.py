"""The check for readings that are missing, flagged as bad or filled in."""

from types import UnionType

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.detection.alarms import AlarmOptions, Problem
from flower_ppfl.detection.lasting import Lasting
from flower_ppfl.detection.signals import (
    Placed,
    lasting_alarms,
    signal_names,
    steady_signals,
    window_overlap,
)
from flower_ppfl.records import Factory, Inputs, Readings
from flower_ppfl.records.factory import DeviceSettings
from flower_ppfl.records.inputs import InputSteps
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

_MARK_GAPS = FillMissing(step="fill-missing", value=1)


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
                alarms += lasting_alarms("sensor", Problem.MISSING, names, states, missing, rows)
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


def _has(device: DeviceSettings, kind: type | UnionType) -> bool:
    return any(isinstance(step, kind) for step in device.steps)


def _gap_steps(device: DeviceSettings, upto: type[Grid | Window]) -> tuple[Step, ...]:
    """Return steps that give the share of gaps in each of the grid's rows, or in each window."""
    grids = [step for step in device.steps if isinstance(step, Grid)]
    windows = [step for step in device.steps if isinstance(step, Window) and upto is Window]
    means = [Features(step="features", names=("mean",))] * len(windows)
    return *grids, _MARK_GAPS, *windows, *means
