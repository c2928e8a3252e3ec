"""Puts prepared rows into a node's store, through its device noise."""

import os
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from sqlalchemy import Connection, func, select

from flower_ppfl.errors import DataError
from flower_ppfl.records import schema
from flower_ppfl.records.clocks import require_same_zone
from flower_ppfl.records.factory import Device, Factory
from flower_ppfl.records.ingestion import Ingestion, Prepared
from flower_ppfl.records.intake import Intake
from flower_ppfl.records.overlap import steps_without_overlap, tell_ledger
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.rows import Rows
from flower_ppfl.records.steps import Pipeline, Step
from flower_ppfl.records.store import NoStoreError, Store, open_store
from flower_ppfl.records.summary import Summary
from flower_ppfl.records.writer import Writer

if TYPE_CHECKING:
    from flower_ppfl.records.release import Releaser


class Recorder:
    """Holds a node's store open, and the rows that wait for their block to fill.

    A ``dry_run`` only reads the node's store. It writes to a scratch one, which closing deletes.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        factory: Factory,
        db: str | None = None,
        *,
        dry_run: bool = False,
    ) -> None:
        self._factory = factory
        self._real: Store | None = None
        self._releaser: Releaser | None = None
        self._waiting: dict[str, Rows] = {}
        # The store's newest record when the waiting rows were last held against it.
        self._newest: int | None = None
        with ExitStack() as stack:
            if dry_run:
                with suppress(NoStoreError):
                    self._real = stack.enter_context(open_store(folder, db, factory=factory))
                db = str(Path(stack.enter_context(TemporaryDirectory())) / "scratch.sqlite")
            self.store = stack.enter_context(open_store(folder, db, factory=factory, create=True))
            if not dry_run:
                with self.store.reading() as connection:
                    tell_ledger(connection, Path(folder), factory, self.store.id)
            if settings := factory.device_noise:
                from flower_ppfl.records import release

                self._releaser = release.Releaser(
                    factory, settings, Path(folder), self.store.id, dry_run=dry_run
                )
            self._open = stack.pop_all()

    def close(self) -> None:
        self._open.close()

    def steps(self, device: Device, *, test: bool) -> list[Step]:
        """Return the steps to run for a device."""
        return list(steps_without_overlap(device) if self._releaser and not test else device.steps)

    def intake(self, device: Device, pipeline: Pipeline, *, test: bool) -> Intake:
        return Intake(self._factory, device, pipeline, noised=bool(self._releaser) and not test)

    def check(self, prepared: Prepared) -> None:
        """Find what is wrong with the rows before any noise is drawn."""
        labelled: dict[str, bool] = {}
        for intake, readings in prepared:
            name = intake.device.name
            if self._releaser and self._releaser.needs_labels(name):
                labelled[name] = labelled.get(name, False) or any(readings.labels)
            if readings.zone:
                with (self._real or self.store).reading() as connection:
                    if schema.is_current(connection):
                        require_same_zone(Writer(connection, None, name, test=False), readings)
        if not all(labelled.values()):
            raise DataError(
                "the config lists classes, and no row has a label. Once noised, these records "
                "could never get one. Name their column with --label-column, or give --label."
            )

    def write(
        self,
        prepared: Prepared,
        summary: Summary,
        *,
        test: bool,
        options: ReadOptions | None = None,
        file: Path | None = None,
    ) -> None:
        """Store the rows, all or none."""
        chunks = iter(prepared)
        if first := next(chunks, None):
            with (
                self.store.writing() as connection,
                self._real.reading() if self._real else nullcontext() as real,
            ):
                ingestion = Ingestion(connection, real, summary, options, test=test)
                if self._releaser and not test:
                    waiting = self._still_waiting(ingestion)
                    ingestion.add_noised(chain([first], chunks), self._releaser, waiting, file)
                    newest = _newest(connection) if waiting else None
                else:
                    ingestion.add_raw(chain([first], chunks))
                    waiting, newest = self._waiting, self._newest
            self._waiting, self._newest = waiting, newest
        labels = (label for rows in self._waiting.values() for label in rows.labels.tolist())
        summary.held_back_by_label = Counter(labels)
        summary.held_back = summary.held_back_by_label.total()

    def _still_waiting(self, ingestion: Ingestion) -> dict[str, Rows]:
        """Return the waiting rows, without those that another writer has stored meanwhile."""
        if not self._waiting or _newest(ingestion.connection) == self._newest:
            return dict(self._waiting)
        return {device: ingestion.unstored(device, rows) for device, rows in self._waiting.items()}


def _newest(connection: Connection) -> int:
    return int(connection.scalar(select(func.max(schema.records.c.id))) or 0)
