"""One transaction that adds prepared rows to the store, raw or through device noise."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection

from flower_ppfl.records import schema
from flower_ppfl.records.clocks import FileClock, require_same_zone
from flower_ppfl.records.intake import Intake
from flower_ppfl.records.overlap import record_overlap
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.repeats import take_repeats
from flower_ppfl.records.rows import Rows
from flower_ppfl.records.summary import Summary
from flower_ppfl.records.times import microseconds
from flower_ppfl.records.writer import Writer

if TYPE_CHECKING:
    from flower_ppfl.records.release import Releaser

Prepared = Iterable[tuple[Intake, Readings]]


class Ingestion:
    """Counts what it does in ``summary``. The connections are those of `Writer`."""

    def __init__(
        self,
        connection: Connection,
        real: Connection | None,
        summary: Summary,
        options: ReadOptions | None,
        *,
        test: bool,
    ) -> None:
        self.connection, self._real = connection, real
        self._summary, self._options, self._test = summary, options, test
        start = options.start_time if options else None
        self._start = microseconds(datetime.now(UTC)) if start is None else start

    def add_raw(self, prepared: Prepared) -> None:
        for intake, readings in prepared:
            writer, rows = self._writer(intake.device.name), Rows.of(readings, self._start)
            if intake.previous is None and not self._test:
                record_overlap(self.connection, intake.device, raw=True)
            repeated = take_repeats(writer, rows, readings.place, self._summary, noised=False)
            rows = self._new(intake, rows, repeated, writer.used(rows, intake.previous))
            if len(rows):
                writer.add_raw(rows)
            self._summary.stored += len(rows)

    def add_noised(
        self, prepared: Prepared, releaser: "Releaser", waiting: dict[str, Rows], file: Path | None
    ) -> None:
        """``waiting`` has each device's rows that fill no block yet, before and after."""
        clocks: dict[str, FileClock] = {}
        for intake, readings in prepared:
            name = intake.device.name
            writer, clock = (
                self._writer(name),
                clocks.get(name) or FileClock.of(file, self._options),
            )
            if intake.previous is None:
                writer.require_same_steps(intake.device.outputs)
                clock.require_same_options(writer)
                record_overlap(self.connection, intake.device, raw=False)
            require_same_zone(writer, readings)
            rows = self._to_noise(intake, readings, releaser, waiting.get(name))
            if len(rows):
                clocks[name] = clock
                clock.extend(readings)
                self._summary.clipped.update(releaser.clipped(name, rows))
                rows = waiting.pop(name) + rows if name in waiting else rows
                if len(left := self._release(releaser, writer, rows)):
                    waiting[name] = left
        for name, clock in clocks.items():
            clock.save(self._writer(name))

    def unstored(self, device: str, rows: Rows) -> Rows:
        """Return the rows, of any sources, that have no reading in the store."""
        writer, stored = self._writer(device), np.zeros(len(rows), dtype=bool)
        for source in set(rows.sources.tolist()):
            own = rows[rows.sources == source]
            keys = [key for (key,) in writer.find(schema.records, own)]
            stored[rows.sources == source] = writer.used(own) | np.isin(own.keys, keys)
        return rows[~stored]

    def _to_noise(
        self, intake: Intake, readings: Readings, releaser: "Releaser", waiting: Rows | None
    ) -> Rows:
        writer, rows = self._writer(intake.device.name), Rows.of(readings, self._start)
        # A later label is stored as it is, which only a public one may be.
        shown = rows if releaser.public_labels else replace(rows, labels=np.full(len(rows), None))
        repeated = take_repeats(writer, shown, readings.place, self._summary, noised=True)
        used = writer.used(rows, intake.previous)
        if waiting:
            used |= rows.sharing(set(waiting.near(rows).extents()), intake.previous)
        rows = self._new(intake, rows, repeated, used)
        if not releaser.needs_labels(writer.device):
            return rows
        labelled = rows[rows.labels.astype(bool)]
        self._summary.unlabelled += len(rows) - len(labelled)
        return labelled

    def _new(
        self, intake: Intake, rows: Rows, repeated: NDArray[np.bool_], used: NDArray[np.bool_]
    ) -> Rows:
        intake.previous = int(rows.keys[-1]), int(rows.lasts[-1])
        self._summary.duplicates += int((used & ~repeated).sum())
        return rows[~(used | repeated)]

    def _release(self, releaser: "Releaser", writer: Writer, rows: Rows) -> Rows:
        """Store the blocks that the rows fill, and return the rest."""
        left = np.ones(len(rows), dtype=bool)
        for released, members in releaser.release(writer.device, rows):
            writer.add_noised(released, rows[members])
            self._summary.stored += len(released)
            left[members] = False
        return rows[left]

    def _writer(self, device: str) -> Writer:
        return Writer(self.connection, self._real, device, test=self._test)
