"""Puts prepared rows into a node's store, through its device noise."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from flower_ppfl.records.factory import Device, Factory
from flower_ppfl.records.intake import Intake, Summary
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.steps import Pipeline, Step
from flower_ppfl.records.store import open_store
from flower_ppfl.records.times import microseconds
from flower_ppfl.records.writer import Writer

if TYPE_CHECKING:
    from flower_ppfl.records import ReadOptions

Prepared = Iterable[tuple[Intake, Readings]]


class Recorder:
    """Holds a node's store open. In a ``dry_run`` it stores and charges nothing."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        factory: Factory,
        db: str | None = None,
        *,
        dry_run: bool = False,
    ) -> None:
        self._factory, self._dry_run = factory, dry_run
        self.store = open_store(folder, db, factory=factory, create=True)
        self._releaser = None
        if settings := factory.device_noise:
            from flower_ppfl.records.release import Releaser

            self._releaser = Releaser(factory, settings, Path(folder), self.store.id)

    def steps(self, device: Device, *, test: bool) -> list[Step]:
        """Return the steps to run for a device."""
        return list(device.steps)

    def intake(self, device: Device, pipeline: Pipeline, *, test: bool) -> Intake:
        return Intake(self._factory, device, pipeline, None if test else self._releaser)

    def check(self, prepared: Prepared) -> None:
        """Find what is wrong with the rows before any noise is drawn."""
        for _ in prepared:
            pass

    def write(
        self,
        prepared: Prepared,
        summary: Summary,
        *,
        test: bool,
        options: "ReadOptions | None" = None,
        file: Path | None = None,
    ) -> None:
        """Store the rows, all or none."""
        start = options.start_time if options else None
        start = microseconds(datetime.now(UTC)) if start is None else start
        intakes = set()
        if self._dry_run:
            summary.stored += sum(len(rows) for _, rows in prepared)
            return
        with self.store.writing() as connection:
            for intake, rows in prepared:
                writer = Writer(connection, intake.device.name, test=test, start=start)
                intake.store(rows, writer, summary)
                intakes.add(intake)
        summary.held_back = sum(len(i.waiting) for i in intakes if i.waiting is not None)
