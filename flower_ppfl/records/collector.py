"""Takes files and live readings into a node's store."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import permutations
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records.factory import Device, Factory, node_factory
from flower_ppfl.records.intake import Intake
from flower_ppfl.records.names import checked_name, folded
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.files import Source, chunks, naming
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.reading.table import Progress
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.recorder import Recorder
from flower_ppfl.records.steps import Filling, Pipeline, dropping_missing
from flower_ppfl.records.summary import Summary

DEFAULT_DEVICE = "default"


class Collector:
    """Stores a factory's readings, after its steps and its device noise. Not thread-safe.

    Parameters
    ----------
    folder
        The node's folder, which holds its ledger and, by default, its config and its store.
    factory
        The config. By default ``factory.toml`` in the folder; if there is none, records are
        stored as they are.
    db
        A database URL, in place of the config's.
    dry_run
        Check and count as usual, but store nothing and charge nothing.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        factory: Factory | None = None,
        db: str | None = None,
        *,
        dry_run: bool = False,
    ) -> None:
        self.factory = factory or node_factory(Path(folder))
        self._recorder = Recorder(folder, self.factory, db, dry_run=dry_run)
        self.store = self._recorder.store
        self._live: dict[object, list[Intake]] = {}
        self._latest = datetime.now(UTC)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store. Live readings that fill no window or block are forgotten."""
        self._recorder.close()

    def ingest(
        self,
        source: Source,
        device: str | None = None,
        *,
        test: bool = False,
        processed: bool = False,
        drop_missing: bool = False,
        options: ReadOptions | None = None,
        progress: Progress | None = None,
        describe: Callable[[Description], None] = Description.warn,
    ) -> Summary:
        """Store a file or a table, whole or not at all. What is stored already is skipped.

        Parameters
        ----------
        source
            A file, a data frame, or `Readings`.
        device
            The device that measured it; by default, all the devices in the config.
        test
            Store it without noise, as the test set that the config declares unprotected.
        processed
            Skip the steps: the columns are already the devices' outputs.
        drop_missing
            Leave out the rows or windows that lack a reading, instead of refusing the file.
        options
            What the file does not say about itself.
        progress
            Called with the share of the work that is done, from 0 to 1.
        describe
            Called with how the source was read. By default, what was left out is logged.
        """
        options = self.factory.read_options(options)
        drop_missing = drop_missing or bool(options.drop_missing)
        if devices := self._configured(device):
            if options.signals:
                raise ConfigError("The factory config names the signals. Leave out --signals.")
            names = (name for d in devices for name in (d.outputs if processed else d.signals))
            options = replace(options, signals=list(dict.fromkeys(names)))
        noised = bool(self.factory.device_noise) and not test
        passes = 2 if noised else 1
        report = progress or (lambda _: None)
        chosen = [d.name for d in devices] or ([device] if device else [])
        filled = any(isinstance(step, Filling) for d in devices for step in d.steps)

        def read(
            done: int, summary: Summary, description: Description
        ) -> Iterator[tuple[Intake, Readings]]:
            intakes: dict[str | None, list[Intake]] = {}
            for readings in chunks(
                source, options, lambda share: report((done + share) / passes), description
            ):
                name = readings.device
                if name and chosen and folded(name) not in map(folded, chosen):
                    description.skip(len(readings), "of other devices")
                    continue
                if name not in intakes:
                    intakes[name] = self._intakes(
                        device or name, readings, test, processed, drop_missing
                    )
                if (waits := self._half_written(readings, noised, filled)).any():
                    place = readings.place(int(waits.argmax()))
                    description.hold_back(f"{place}: the row is not known to be whole.")
                    readings = readings[~waits]
                yield from _prepared(intakes[name], readings, summary)
            description.require_any(chosen)

        summary, description = Summary(), Description()
        with naming(source):
            if noised:
                # Find bad rows before any noise is drawn. A database may keep traces of what it
                # rolls back, and the corrected file would then be noised a second time.
                self._recorder.check(read(0, Summary(), Description()))
            self._recorder.write(
                read(passes - 1, summary, description),
                summary,
                test=test,
                options=options,
                file=Path(source) if isinstance(source, str | os.PathLike) else None,
            )
            rows = len(source) if isinstance(source, Readings) else description.rows
            if rows and not description.held_back and summary == Summary():
                raise DataError(
                    "no run of rows without a pause is long enough to fill a window. "
                    "Check size, max_gap and sample_rate in the factory config."
                )
        report(1)
        describe(description)
        return summary

    def add(
        self,
        reading: Mapping[str, float] | Readings,
        device: str | None = None,
        *,
        time: datetime | None = None,
        label: str | None = None,
        test: bool = False,
    ) -> Summary:
        """Take a live reading, or a burst of them. Each finished record is on disk on return.

        Windows and blocks fill across calls, in memory. A call that fails can be repeated.

        Parameters
        ----------
        reading
            A value for each signal, or `Readings`, which carry their own times and labels.
        device
            The device that measured it; by default, all the devices in the config.
        time
            When it was measured; by default now. Devices' parts of a record are joined by time.
        label
            Its class, if known.
        test
            As for `ingest`.
        """
        if not isinstance(reading, Readings):
            moment = time or self._now()
            reading = Readings(list(reading), [list(reading.values())], [moment], [label])
        elif time is not None or label is not None:
            raise ConfigError("Readings carry their own times and labels. Leave these out.")
        signals = None if self.factory.devices else reading.signals
        stream = (device, test, reading.keys()[0], signals)
        if stream not in self._live:
            self._live[stream] = self._intakes(device, reading, test)
        intakes, summary = [intake.copy() for intake in self._live[stream]], Summary()
        prepared = list(_prepared(intakes, reading, summary))
        if self.factory.device_noise and not test:
            self._recorder.check(prepared)
        self._recorder.write(prepared, summary, test=test)
        self._live[stream] = intakes
        return summary

    def _half_written(self, readings: Readings, noised: bool, filled: bool) -> NDArray[np.bool_]:
        """Tell which rows must wait. A raw record can be completed later; a noised one cannot."""
        waits = np.zeros(len(readings), dtype=bool)
        classes = [folded(name) for name in self.factory.classes]
        for row in np.flatnonzero(readings.doubt):
            label, lacking = (
                folded(readings.labels[row] or ""),
                np.isnan(readings.values[row]).any(),
            )
            if noised:
                # Whether a record exists must not depend on its values, or on which class it has.
                nested = any(a.startswith(b) for a, b in permutations(classes, 2))
                waits[row] = lacking or nested or not readings.label_last or label not in classes
            else:
                cut = label and label not in classes and any(c.startswith(label) for c in classes)
                waits[row] = bool(cut) or (lacking and not filled)
        return waits

    def _now(self) -> datetime:
        """A coarse or corrected clock must not give two readings one time."""
        self._latest = max(datetime.now(UTC), self._latest + timedelta.resolution)
        return self._latest

    def _configured(self, device: str | None) -> Sequence[Device]:
        devices = self.factory.devices
        return [self.factory.device(device)] if devices and device is not None else devices

    def _intakes(
        self,
        name: str | None,
        readings: Readings,
        test: bool,
        processed: bool = False,
        drop_missing: bool = False,
    ) -> list[Intake]:
        if test and not self.factory.unprotected_test:
            raise ConfigError(
                "Test records are stored without noise. "
                "To allow that, set unprotected = true under [test] in the factory config."
            )
        name = None if name is None else checked_name(name, "device name")
        intakes = []
        for device in self._configured(name) or [
            Device(name=name or DEFAULT_DEVICE, signals=readings.signals)
        ]:
            steps = [] if processed else self._recorder.steps(device, test=test)
            if drop_missing:
                steps = dropping_missing(steps)
            pipeline = (
                Pipeline(device.outputs, steps, None)
                if processed
                else Pipeline(device.signals, steps, device.sample_rate)
            )
            intakes.append(self._recorder.intake(device, pipeline, test=test))
        return intakes


def _prepared(
    intakes: Sequence[Intake], readings: Readings, summary: Summary
) -> Iterator[tuple[Intake, Readings]]:
    return ((intake, rows) for intake in intakes for rows in intake.prepare(readings, summary))
