"""One device's path from readings to stored records: steps, labels, repeats, noise."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records.factory import Device, Factory
from flower_ppfl.records.names import folded
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.steps import Pipeline

if TYPE_CHECKING:
    from flower_ppfl.records.release import Releaser
    from flower_ppfl.records.writer import Writer


@dataclass
class Summary:
    """What became of the readings, counted for each device and added up."""

    #: New records in the store.
    stored: int = 0
    #: Rows or windows that were there already.
    duplicates: int = 0
    #: Rows or windows that a cleaning step left out.
    dropped: int = 0
    #: Rows or windows that do not yet fill a block, and were not released.
    held_back: int = 0

    def remarks(self) -> list[str]:
        """Say what happened, besides what was stored or held back."""
        counts = (self.duplicates, "already stored"), (self.dropped, "dropped for missing readings")
        return [f"{count:,} {what}" for count, what in counts if count]

    def held_back_remark(self) -> str:
        """Say what waits for its block, if anything."""
        return f"{self.held_back:,} held back, as they fill no block." if self.held_back else ""


class Intake:
    """Takes one stream of a device's readings. With a ``releaser``, only noised rows are stored."""

    def __init__(
        self, factory: Factory, device: Device, pipeline: Pipeline, releaser: Releaser | None
    ) -> None:
        self.device = device
        self._factory, self._pipeline, self._releaser = factory, pipeline, releaser
        self._classes = {folded(name): name for name in factory.classes}
        #: Rows that wait for their block to fill.
        self.waiting: Readings | None = None

    def copy(self) -> Intake:
        """Return an intake that goes on from here, and leaves this one as it is."""
        twin = copy.copy(self)
        twin._pipeline = copy.copy(self._pipeline)
        return twin

    def prepare(self, readings: Readings, summary: Summary) -> Iterator[Readings]:
        """Run every check and step that needs no store."""
        before = self._pipeline.dropped
        for rows in self._pipeline.run(readings):
            distinct = _without_repeats(self._with_classes(rows))
            summary.duplicates += len(rows) - len(distinct)
            yield distinct
        summary.dropped += self._pipeline.dropped - before

    def store(self, rows: Readings, writer: Writer, summary: Summary) -> None:
        """Add what `prepare` yielded."""
        offered = len(rows)
        if self.waiting is not None:
            rows = self.waiting + rows[~np.isin(rows.keys()[1], self.waiting.keys()[1])]
            offered += len(self.waiting)
        rows = writer.unseen(rows)
        summary.duplicates += offered - len(rows)
        if self._releaser is None:
            if len(rows):
                writer.add_raw(rows)
            summary.stored += len(rows)
            return
        left = np.ones(len(rows), dtype=bool)
        for released, members in self._releaser.release(self.device.name, rows):
            writer.add_noised(released, rows[members])
            summary.stored += len(released)
            left[members] = False
        self.waiting = rows[left] if left.any() else None

    def _with_classes(self, rows: Readings) -> Readings:
        labels = set(rows.labels.tolist()) - {None}
        if labels and self._releaser is not None and not self._factory.public_labels:
            _require_private_labels(rows, self._factory)
        if not self._classes:
            return rows
        spelling = {label: self._classes.get(folded(label)) for label in labels}
        spelt = np.array([spelling.get(label) for label in rows.labels.tolist()], dtype=object)
        if None in spelling.values():
            row = next(n for n, label in enumerate(rows.labels) if label and not spelt[n])
            raise DataError(
                f"{rows.place(row)}: the label {rows.labels[row]!r} is not one of "
                f"{', '.join(self._factory.classes)}. Correct it, or add it to [labels] classes."
            )
        return rows.replaced(labels=spelt)


def _require_private_labels(rows: Readings, factory: Factory) -> None:
    if not factory.classes:
        raise ConfigError(
            "Labels can be noised only if all of them are known. "
            "List them as classes in [labels], or set public = true there."
        )
    if rows.labelled_whole:
        raise ConfigError(
            "One label covers this whole source, so noise on each record cannot hide it. "
            "Set public = true in [labels]."
        )


def _without_repeats(rows: Readings) -> Readings:
    _, first, group = np.unique(rows.keys()[1], return_index=True, return_inverse=True)
    if len(first) == len(rows):
        return rows
    earlier = first[group]
    differs = (rows.values != rows.values[earlier]).any(axis=1)
    differs |= rows.labels != rows.labels[earlier]
    if differs.any():
        row = int(differs.argmax())
        raise DataError(
            f"{rows.place(row)}: the time repeats that of {rows.place(earlier[row])}, with other "
            "readings. Write times with more digits; if the clocks went back, give --timezone."
        )
    return rows[np.sort(first)]
