"""Takes files, streams and live readings into a node's store.

Readings pass through a `Feed`, which runs the steps, to a `Writer`, which stores what is new.
Under device noise the `Releaser` stands between the two.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from io import BufferedIOBase
from itertools import chain, permutations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import select

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import schema
from flower_ppfl.records.factory import DeviceSettings, Factory, node_factory
from flower_ppfl.records.feed import Feed, Rows
from flower_ppfl.records.names import checked_name, counted, folded
from flower_ppfl.records.noised_once import NoisedFile, require_not_noised
from flower_ppfl.records.overlap import tell_ledger
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.files import Source, chunks, described, naming
from flower_ppfl.records.reading.growing import read_stream
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.reading.table import Progress
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.steps import Filling, Grid
from flower_ppfl.records.store import NoStoreError, Store, open_store
from flower_ppfl.records.summary import Summary
from flower_ppfl.records.times import microseconds
from flower_ppfl.records.writer import Writer

if TYPE_CHECKING:
    from flower_ppfl.records.release import Releaser

DEFAULT_DEVICE = "default"
_Prepared = Iterable[tuple[Feed, Readings]]


@dataclass
class _Job:
    """What a caller asked for, and the feeds of the machines and devices that have come so far."""

    device: str | None
    test: bool
    options: ReadOptions = field(default_factory=ReadOptions)
    processed: bool = False
    file: Path | None = None
    feeds: dict[tuple[str, str | None], list[Feed]] = field(default_factory=dict)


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
        self.factory = factory = factory or node_factory(Path(folder))
        self._live: dict[object, _Job] = {}
        self._latest = datetime.now(UTC)
        self._releaser: Releaser | None = None
        #: A dry run only reads the node's store. It writes to a scratch one, which closing deletes.
        self._real: Store | None = None
        with ExitStack() as stack:
            if dry_run:
                with suppress(NoStoreError):
                    self._real = stack.enter_context(open_store(folder, db, factory=factory))
                db = str(Path(stack.enter_context(TemporaryDirectory())) / "scratch.sqlite")
            self.store = stack.enter_context(open_store(folder, db, factory=factory, create=True))
            with (self._real or self.store).reading() as connection:
                names = connection.scalars(select(schema.tables(connection).origins.c.machine))
                self._spellings = {name.casefold(): name for name in names}
                if not dry_run:
                    tell_ledger(connection, Path(folder), factory, self.store.id)
            if settings := factory.device_noise:
                from flower_ppfl.records import release

                self._releaser = release.Releaser(
                    factory, settings, Path(folder), self.store.id, dry_run=dry_run
                )
            self._open = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store. Live readings that fill no window or block are forgotten."""
        self._open.close()

    def ingest(
        self,
        source: Source,
        device: str | None = None,
        *,
        machine: str | None = None,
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
        machine
            Which of several machines it is from, as in `ReadOptions`.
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

        Raises
        ------
        DataError
            For a bad row, and for a source of which no row can be stored.
        """
        options = self._options(options, device, processed)
        options = replace(
            options,
            machine=machine or options.machine,
            drop_missing=drop_missing or options.drop_missing,
        )
        file = Path(source) if isinstance(source, str | os.PathLike) else None
        job = _Job(device, test, options, processed, file)
        passes = 2 if self._releaser and not test else 1
        report = progress or (lambda _: None)

        def read(done: int, summary: Summary, description: Description) -> _Prepared:
            job.feeds = {}
            for readings in chunks(
                source, options, lambda share: report((done + share) / passes), description
            ):
                yield from self._prepare(job, readings, summary, description)
            description.require_any(self._chosen(device))

        summary, description = Summary(), Description()
        with naming(source):
            if passes == 2:
                # Find bad rows before any noise is drawn. A database may keep traces of what it
                # rolls back, and the corrected file would then be noised a second time.
                self._check(job, read(0, Summary(), Description()))
            any_rows = self._write(job, read(passes - 1, summary, description), summary)
            if description.rows and not any_rows:
                raise _nothing_stored(summary, description)
        report(1)
        describe(description)
        return summary

    def follow(
        self,
        stream: BufferedIOBase,
        device: str | None = None,
        *,
        test: bool = False,
        options: ReadOptions | None = None,
        describe: Callable[[Description], None] = Description.warn,
    ) -> Summary:
        """Store the lines of CSV or JSON Lines as they come, until the stream ends.

        The parameters are those of `ingest`, and ``describe`` is called after the first rows.

        Raises
        ------
        DataError
            At the first bad row. The rows before it are stored.
        """
        job = _Job(device, test, self._options(options, device))
        total, description, told = Summary(), Description(), False

        def add(readings: Readings) -> None:
            try:
                total.add(self._add(job, readings, description))
            except DataError:
                if len(readings) == 1:
                    raise
                add(readings[: len(readings) // 2])
                add(readings[len(readings) // 2 :])

        try:
            for readings in read_stream(stream, job.options, description):
                add(readings)
                if not told:
                    told = True
                    describe(description)
        except DataError as error:
            before = f" {counted(total.stored, 'record')} before it stay stored."
            raise DataError(f"{error}{before if total.stored else ''}") from None
        description.require_any(self._chosen(device))
        if not total.took_any and not total.held_back:
            raise _nothing_stored(total, description)
        return total

    def add(
        self,
        reading: Mapping[str, float] | Readings,
        device: str | None = None,
        *,
        machine: str | None = None,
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
        machine, test
            As for `ingest`.
        """
        if not isinstance(reading, Readings):
            moment = time or self._now()
            reading = Readings(list(reading), [list(reading.values())], [moment], [label])
        elif time is not None or label is not None:
            raise ConfigError("Readings carry their own times and labels. Leave these out.")
        signals = None if self.factory.devices else reading.signals
        job = self._live.setdefault((device, test, reading.keys()[0], signals), _Job(device, test))
        return self._add(job, described(reading, ReadOptions(machine=machine)), Description())

    def _add(self, job: _Job, readings: Readings, description: Description) -> Summary:
        """Store some readings of a job that goes on. A failure leaves its feeds as they were."""
        key = readings.machine.casefold(), readings.device
        feeds = {key: [feed.copy() for feed in job.feeds[key]]} if key in job.feeds else {}
        trial, summary = replace(job, feeds=feeds), Summary()
        prepared = list(self._prepare(trial, readings, summary, description))
        if self._releaser and not job.test:
            self._check(job, prepared)
        self._write(job, prepared, summary)
        job.feeds |= feeds
        return summary

    def _prepare(
        self, job: _Job, readings: Readings, summary: Summary, description: Description
    ) -> _Prepared:
        """Run every check and step that needs no store."""
        chosen = self._chosen(job.device)
        if readings.device and chosen and folded(readings.device) not in map(folded, chosen):
            description.skip(len(readings), "of other devices")
            return
        if (key := (readings.machine.casefold(), readings.device)) not in job.feeds:
            job.feeds[key] = self._feeds(job, readings)
        if (waits := self._half_written(job, readings)).any():
            place = readings.place(int(waits.argmax()))
            description.hold_back(f"{place}: the row is not known to be whole.")
            readings = readings[~waits]
        for feed in job.feeds[key]:
            yield from ((feed, rows) for rows in feed.prepare(readings, summary))

    def _check(self, job: _Job, prepared: _Prepared) -> None:
        """Find what is wrong with the rows before any noise is drawn."""
        assert self._releaser is not None
        labelled: dict[str, bool] = {}
        for feed, readings in prepared:
            name = feed.device.name
            if self._releaser.needs_labels(name):
                labelled[name] = labelled.get(name, False) or any(readings.labels)
            with (self._real or self.store).reading() as connection:
                tables = schema.tables(connection)
                writer = Writer(connection, None, feed, Summary(), test=False, tables=tables)
                require_not_noised(writer, readings, NoisedFile.of(job.file, job.options))
        if not all(labelled.values()):
            raise DataError(
                "the config lists classes, and no row has a label. Once noised, these records "
                "could never get one. Name their column with --label-column, or give --label."
            )

    def _write(self, job: _Job, prepared: _Prepared, summary: Summary) -> bool:
        """Store the rows, all or none, and tell whether there were any."""
        releaser, options = None if job.test else self._releaser, job.options
        start = options.start_time
        start = microseconds(datetime.now(UTC)) if start is None else start
        parts = iter(prepared)
        if first := next(parts, None):
            file = NoisedFile.of(job.file, options)
            with self._transaction(job, summary) as writer_for:
                for feed, readings in chain([first], parts):
                    rows = Rows.of(readings, start, readings.zone_name(options.timezone))
                    if releaser:
                        releaser.add(writer_for(feed), readings, rows, file)
                    else:
                        writer_for(feed).add_raw(rows, readings.place)
        summary.held_back_by_label = self._releaser.held_back() if self._releaser else Counter()
        summary.held_back = summary.held_back_by_label.total()
        return first is not None

    @contextmanager
    def _transaction(self, job: _Job, summary: Summary) -> Iterator[Callable[[Feed], Writer]]:
        writers: dict[Feed, Writer] = {}
        with (
            self._releaser.undoing_on_error() if self._releaser else nullcontext(),
            self.store.writing() as connection,
            self._real.reading() if self._real else nullcontext() as real,
        ):

            def writer_for(feed: Feed) -> Writer:
                if feed not in writers:
                    writers[feed] = Writer(connection, real, feed, summary, test=job.test)
                return writers[feed]

            yield writer_for

    def _half_written(self, job: _Job, readings: Readings) -> NDArray[np.bool_]:
        """Tell which rows must wait. A raw record can be completed later; a noised one cannot."""
        waits = np.zeros(len(readings), dtype=bool)
        classes = [folded(name) for name in self.factory.classes]
        steps = [step for device in self._configured(job.device) for step in device.steps]
        for row in np.flatnonzero(readings.doubt):
            label = folded(readings.labels[row] or "")
            lacking = np.isnan(readings.values[row]).any()
            if self._releaser and not job.test:
                # Whether a record exists must not depend on its values, or on which class it has.
                nested = any(a.startswith(b) for a, b in permutations(classes, 2))
                waits[row] = lacking or nested or not readings.label_last or label not in classes
            else:
                cut = label and label not in classes and any(c.startswith(label) for c in classes)
                filled = any(isinstance(step, Filling | Grid) for step in steps)
                waits[row] = bool(cut) or (lacking and not filled)
        return waits

    def _options(
        self, given: ReadOptions | None, device: str | None, processed: bool = False
    ) -> ReadOptions:
        options = self.factory.read_options(given)
        if not (devices := self._configured(device)):
            return options
        if options.signals:
            raise ConfigError("The factory config names the signals. Leave out --signals.")
        names = (name for d in devices for name in (d.outputs if processed else d.signals))
        return replace(options, signals=list(dict.fromkeys(names)))

    def _feeds(self, job: _Job, readings: Readings) -> list[Feed]:
        if job.test and not self.factory.unprotected_test:
            raise ConfigError(
                "Test records are stored without noise. "
                "To allow that, set unprotected = true under [test] in the factory config."
            )
        name = job.device or readings.device
        name = None if name is None else checked_name(name, "device name")
        return [
            Feed(
                self.factory,
                self._spellings.setdefault(readings.machine.casefold(), readings.machine),
                device,
                noised=bool(self._releaser) and not job.test,
                processed=job.processed,
                drop_missing=bool(job.options.drop_missing),
            )
            for device in self._configured(name)
            or [DeviceSettings(name=name or DEFAULT_DEVICE, signals=readings.signals)]
        ]

    def _configured(self, device: str | None) -> Sequence[DeviceSettings]:
        devices = self.factory.devices
        return [self.factory.device(device)] if devices and device is not None else devices

    def _chosen(self, device: str | None) -> list[str]:
        return [one.name for one in self._configured(device)] or ([device] if device else [])

    def _now(self) -> datetime:
        """A coarse or corrected clock must not give two readings one time."""
        self._latest = max(datetime.now(UTC), self._latest + timedelta.resolution)
        return self._latest


def _nothing_stored(summary: Summary, description: Description) -> DataError:
    if summary.dropped:
        cause = (
            "every row or window lacks a reading. If tags are logged at different moments, add "
            'a step like { step = "grid", seconds = 1 } to the factory config. If a signal is '
            "dead or flagged as bad, leave it out."
        )
    else:
        cause = description.held_back or (
            "no run of rows without a pause is long enough to fill a window, or a step of the "
            "grid. Check size, max_gap and sample_rate in the factory config."
        )
    return DataError(f"nothing was stored: {cause}")
