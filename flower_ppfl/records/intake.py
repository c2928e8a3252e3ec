"""One stream of a device's readings on its way to the store: its steps, labels and repeats."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records.factory import Device, Factory
from flower_ppfl.records.names import folded
from flower_ppfl.records.overlap import overlap
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.rows import Extent
from flower_ppfl.records.steps import Pipeline
from flower_ppfl.records.summary import Summary


class Intake:
    """Takes one stream of a device's readings, which will be stored ``noised`` or raw."""

    def __init__(
        self, factory: Factory, device: Device, pipeline: Pipeline, *, noised: bool
    ) -> None:
        self.device = device
        self._factory, self._pipeline, self._noised = factory, pipeline, noised
        self._classes = {folded(name): name for name in factory.classes}
        #: The stream's last row that was offered to the store, if any was.
        self.previous: Extent | None = None

    def copy(self) -> Intake:
        """Return an intake that goes on from here, and leaves this one as it is."""
        twin = copy.copy(self)
        twin._pipeline = copy.copy(self._pipeline)
        return twin

    def prepare(self, readings: Readings, summary: Summary) -> Iterator[Readings]:
        """Run every check and step that needs no store."""
        before = self._pipeline.dropped
        for rows in self._pipeline.run(readings):
            if self._noised and overlap(self.device) > 1:
                if rows.ends is None:
                    raise ConfigError(
                        "The config's windows overlap, so a reading would be noised more than "
                        "once. Give the raw readings, or cut windows whose hop is their size."
                    )
                summary.thinned = True
            distinct = _without_repeats(self._with_classes(rows))
            summary.duplicates += len(rows) - len(distinct)
            yield distinct
        summary.dropped += self._pipeline.dropped - before

    def _with_classes(self, rows: Readings) -> Readings:
        labels = set(rows.labels.tolist()) - {None}
        if labels and self._noised and not self._factory.public_labels:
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
            "readings. Write times with more digits, or keep one with --duplicates first or last. "
            "If the clocks went back, give --timezone."
        )
    return rows[np.sort(first)]
