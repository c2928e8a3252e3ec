"""From readings to the rows that are offered to the store. Nothing here needs the store."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records.factory import DeviceSettings, Factory
from flower_ppfl.records.names import folded
from flower_ppfl.records.overlap import overlap, steps_without_overlap
from flower_ppfl.records.readings import Readings, written
from flower_ppfl.records.steps import Pipeline, dropping_missing
from flower_ppfl.records.summary import Summary
from flower_ppfl.records.times import EARLIEST, LATEST, SECOND

#: The keys of the first and the last reading in a row.
Extent = tuple[int, int]


class Feed:
    """One device's readings from one machine, on their way through its steps to the store.

    ``processed`` readings are the device's outputs already, and skip the steps.
    """

    def __init__(
        self,
        factory: Factory,
        machine: str,
        device: DeviceSettings,
        *,
        noised: bool,
        processed: bool,
        drop_missing: bool,
    ) -> None:
        self.machine, self.device = machine, device
        self._factory, self._noised = factory, noised
        self._classes = {folded(name): name for name in factory.classes}
        steps = () if processed else steps_without_overlap(device) if noised else device.steps
        self._pipeline = Pipeline(
            device.outputs if processed else device.signals,
            dropping_missing(steps) if drop_missing else steps,
            None if processed else device.sample_rate,
        )
        #: The last row that was offered to the store, if any was.
        self.previous: Extent | None = None
        #: Whether its steps and its file were held against what was noised before.
        self.checked = False

    def copy(self) -> Self:
        """Return a feed that goes on from here, and leaves this one as it is."""
        twin = copy.copy(self)
        twin._pipeline = copy.copy(self._pipeline)
        return twin

    def prepare(self, readings: Readings, summary: Summary) -> Iterator[Readings]:
        """Run the steps, spell the labels as the config does, and leave out repeated rows."""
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
        spelt = np.array(list(map(spelling.get, rows.labels.tolist())), dtype=object)
        if None in spelling.values():
            row = next(n for n, label in enumerate(rows.labels) if label and not spelt[n])
            raise DataError(
                f"{rows.place(row)}: the label {rows.labels[row]!r} is not one of "
                f"{', '.join(self._factory.classes)}. Correct it, or add it to [labels] classes."
            )
        return rows.replaced(labels=spelt)


@dataclass(frozen=True, repr=False)
class Rows:
    """A feed's finished rows, as the columns that the store keeps.

    Unlike `Readings`, they may come from several sources, as the members of a block can.
    """

    signals: tuple[str, ...]
    windows: bool
    #: The zone that their clock times were read in.
    zone: str
    sources: NDArray[np.object_]
    keys: NDArray[np.int64]
    lasts: NDArray[np.int64]
    revisions: NDArray[np.int64]
    times: NDArray[np.int64]
    middles: NDArray[np.int64]
    counted: NDArray[np.int8]
    values: NDArray[np.float64]
    labels: NDArray[np.object_]
    doubt: NDArray[np.int8]

    @classmethod
    def of(cls, readings: Readings, start: int, zone: str) -> Self:
        """``start`` dates readings that have no time."""
        source, keys = readings.keys()
        times, middles = keys, keys if readings.middles is None else readings.middles
        if source:
            times, middles = (_dates(n, readings.sample_rate, start) for n in (times, middles))
        return cls(
            tuple(readings.signals),
            readings.ends is not None,
            zone,
            np.full(len(keys), source, dtype=object),
            keys,
            keys if readings.ends is None else readings.ends,
            np.zeros_like(keys),
            times,
            middles - times,
            np.ones(len(keys), np.int8) if readings.counted is None else readings.counted,
            readings.values,
            readings.labels,
            readings.doubt,
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: NDArray[Any]) -> Self:
        return replace(self, **{name: column[rows] for name, column in self._columns().items()})

    def __add__(self, later: Self) -> Self:
        joined: dict[str, Any] = {
            name: np.concatenate([column, getattr(later, name)])
            for name, column in self._columns().items()
        }
        return replace(later, windows=self.windows or later.windows, **joined)

    def extents(self) -> list[Extent]:
        return list(zip(self.keys.tolist(), self.lasts.tolist(), strict=True))

    def texts(self) -> list[str]:
        """Return each row's values as the JSON object that the store keeps."""
        first, *later = (f"{json.dumps(name, ensure_ascii=False)}:" for name in self.signals)
        # All rows are written as one text, with what stands after each number in place of a comma.
        after = (*(f",{name}" for name in later), f"}}\n{{{first}")
        numbers = f"{written(self.values.ravel().tolist())},".replace(",", "%s")
        return f"{{{first}{numbers % (after * len(self))}".split("\n")[:-1] if len(self) else []

    def near(self, others: Self) -> Self:
        """Return those of these rows that lie in the source and the range of the others."""
        within = (self.lasts >= others.keys.min()) & (self.keys <= others.lasts.max())
        return self[within & (self.sources == others.sources[0])]

    def sharing(self, taken: set[Extent], previous: Extent | None = None) -> NDArray[np.bool_]:
        """Tell which of these rows of one source may share a reading with the ``taken`` ones.

        On a coarse clock a window ends at the time at which the next begins. They share nothing,
        so the feed's own windows, these and the ``previous`` one, match only themselves.
        """
        own = self.extents()
        shared = np.array([extent in taken for extent in own], dtype=bool)
        if others := sorted(taken - {*own, previous}):
            firsts, lasts = np.array(others, dtype=np.int64).T
            begun = firsts.searchsorted(self.lasts, side="right")
            shared |= (begun > 0) & (np.maximum.accumulate(lasts)[begun - 1] >= self.keys)
        return shared

    def _columns(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}


def _dates(positions: NDArray[np.int64], rate: float | None, start: int) -> NDArray[np.int64]:
    elapsed = np.rint(positions * (SECOND / rate if rate else 0))
    if not EARLIEST <= start + elapsed.min() <= start + elapsed.max() < LATEST:
        raise DataError("Times fall outside 1900 to 2999. Check --start and the sample rate.")
    times: NDArray[np.int64] = start + elapsed.astype(np.int64)
    return times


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
            "If the clocks went back, give --timezone; for several machines, --machine-column."
        )
    return rows[np.sort(first)]
