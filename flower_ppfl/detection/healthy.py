"""Each machine's healthy records, from a file or from the node's store, to learn its baseline."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from flower_ppfl.detection.announcer import note
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import Factory, Inputs, ReadOptions, model_inputs, stored_inputs
from flower_ppfl.records.factory import DeviceSettings
from flower_ppfl.records.names import listed
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.files import chunks, naming

_MOST_VALUES = 20_000_000


def with_signals(factory: Factory, path: Path, options: ReadOptions) -> Factory:
    """Return the config with one device and no steps, for the signals that change in a file."""
    options = replace(factory.read_options(options), source="healthy", drop_missing=True)
    if options.device_column:
        raise ConfigError("--device-column needs a factory config that lists the devices.")
    low = high = np.array(np.nan)
    description = Description()
    with naming(path):
        for chunk in chunks(path, options, description=description):
            low, high = (
                np.fmin(low, np.fmin.reduce(chunk.values)),
                np.fmax(high, np.fmax.reduce(chunk.values)),
            )
    changing = tuple(compress(chunk.signals, low < high))
    if changing and (others := [name for name in chunk.signals if name not in changing]):
        note(f"Left out, as they never change in {path}: {listed(others)}.")
    if description.left_out and not options.signals:
        note(f"Columns of {path} that are not read as signals: {listed(description.left_out)}.")
    devices = (DeviceSettings(name="machine", signals=changing or chunk.signals),)
    return factory.model_copy(update={"devices": devices})


class HealthyFile:
    """A file of healthy readings, of one machine or, with a machine column, of several."""

    def __init__(self, path: Path, factory: Factory, options: ReadOptions) -> None:
        self._path, size = path, 0
        self._parts: defaultdict[str, list[Inputs]] = defaultdict(list)
        for part in model_inputs(factory, path, replace(options, drop_missing=True)):
            self._parts[part.machine.casefold()].append(part)
            if (size := size + part.values.size) > _MOST_VALUES:
                raise DataError(f"{path} gives over {_MOST_VALUES:,} values. Use a part of it.")
        if not self._parts:
            raise DataError(
                f"{path} gives no record for a baseline. Give a stretch of healthy running with "
                "no signal missing. Tags that are logged at different moments need a grid step."
            )
        #: The machines that are known to have records.
        self.machines = [parts[0].machine for parts in self._parts.values()]

    def __str__(self) -> str:
        return str(self._path)

    def records(self, machine: str) -> Inputs:
        if not (parts := self._parts.get(machine.casefold())):
            raise DataError(
                f"there are healthy records only of {listed(self.machines)}. Add this machine's, "
                "or choose another with --machine."
            )
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name, column in vars(parts[0]).items()
            if isinstance(column, np.ndarray)
        }
        return replace(parts[0], **columns)


@dataclass(frozen=True, repr=False)
class HealthyRange:
    """A time in which the machines whose records a node has stored were healthy."""

    folder: Path
    factory: Factory
    start: datetime
    end: datetime
    db: str | None = None
    machines: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.start.tzinfo is None or self.end.tzinfo is None:
            raise ConfigError(
                "The baseline's times have no zone. Give --timezone, or times with an offset like "
                "2025-01-31T08:00+01:00. Logs that were stored without a zone are in UTC: add Z."
            )

    def __str__(self) -> str:
        return f"The store, from {self.start.isoformat()} until {self.end.isoformat()}"

    def records(self, machine: str) -> Inputs:
        found = stored_inputs(
            self.folder,
            self.factory,
            machine=machine or None,
            start=self.start,
            end=self.end,
            db=self.db,
        )
        if found.noised:
            raise DataError(
                "these records have device noise, beside which no fault would look unusual. "
                "Give a file of healthy readings with --baseline."
            )
        return found


Healthy = HealthyFile | HealthyRange
