"""Device noise on the way into the store: blocks, the mechanism and the node's ledger."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import func, select

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.noise import DeviceNoise, Ledger
from flower_ppfl.noise.release import Device
from flower_ppfl.records import schema
from flower_ppfl.records.dataset import load_references
from flower_ppfl.records.factory import DeviceNoiseSettings, Factory, node_factory
from flower_ppfl.records.feed import Rows
from flower_ppfl.records.noised_once import NoisedFile, require_not_noised
from flower_ppfl.records.overlap import record_overlap, tell_ledger
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.store import NoStoreError, open_store
from flower_ppfl.records.writer import Writer


class Releaser:
    """Noises rows that the store has never seen, and holds those that fill no block yet.

    The ledger is charged before the first. In a ``dry_run`` nothing is charged or drawn, and
    every released value is 0.
    """

    def __init__(
        self,
        factory: Factory,
        settings: DeviceNoiseSettings,
        folder: Path,
        store_id: str,
        *,
        dry_run: bool,
    ) -> None:
        self._noise = DeviceNoise(
            epsilon=settings.epsilon,
            delta=settings.delta,
            bounds={device.name: device.bounds for device in factory.devices},
            split=settings.composition,
            block=settings.block,
            classes=factory.classes,
            public_labels=factory.public_labels,
            references=_references(factory, settings, folder),
        )
        self._private_labels = not factory.public_labels
        self._ledger, self._dry_run = Ledger(folder), dry_run
        # The first device reports private labels. If another becomes first, it may report the
        # same records' labels again, so the ledger must count that as a further release.
        private = factory.classes and not factory.public_labels
        self._labeller = factory.devices[0].name if private else None
        self._dataset = f"store {store_id}" + (f" by {self._labeller}" if private else "")
        self._open: dict[str, Device] = {}
        #: For a machine's device: the rows that wait, and the store's newest record at the time.
        self._waiting: dict[tuple[str, str], tuple[Rows, int]] = {}

    @contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """Go around a transaction, so that what waits is rolled back with it."""
        before = dict(self._waiting)
        try:
            yield
        except BaseException:
            self._waiting = before
            raise

    def held_back(self) -> Counter[str | None]:
        """Count the rows that wait for their block, by label."""
        return Counter(label for rows, _ in self._waiting.values() for label in rows.labels)

    def add(self, writer: Writer, readings: Readings, rows: Rows, file: NoisedFile) -> None:
        """Store the blocks that the new ones among these rows fill."""
        key, summary = (writer.machine, writer.device), writer.summary
        require_not_noised(writer, readings, file)
        if writer.feed.previous is None:
            record_overlap(writer.connection, writer.feed.device, raw=False)
        waiting, newest = self._waiting.pop(key, (None, 0))
        if waiting and newest != _newest(writer):
            waiting = writer.unstored(waiting)  # Another writer may have stored some meanwhile.
        rows = writer.new(
            rows, readings.place, noised=True, private_labels=self._private_labels, waiting=waiting
        )
        if self.needs_labels(writer.device):
            labelled = rows[rows.labels.astype(bool)]
            summary.unlabelled += len(rows) - len(labelled)
            rows = labelled
        if len(rows):
            file.remember(writer, readings)
            summary.clipped.update(self._clipped(writer.device, rows))
        rows = waiting + rows if waiting else rows
        left = np.ones(len(rows), dtype=bool)
        for released, members in self._release(writer.device, rows):
            writer.add_noised(released, rows[members])
            left[members] = False
        if left.any():
            self._waiting[key] = rows[left], _newest(writer)

    def needs_labels(self, device: str) -> bool:
        """Tell whether a record that this device stored without a label could never get one."""
        by_class = self._noise.block > 1 or self._noise.references is not None
        return bool(self._noise.classes) and (by_class or device == self._labeller)

    def _clipped(self, device: str, rows: Rows) -> Counter[str]:
        """Count each signal's values that lie outside its bounds."""
        low, high = np.array(self._noise.bounds[device]).T
        outside = ((rows.values < low) | (rows.values > high)).sum(axis=0)
        return +Counter(dict(zip(rows.signals, outside.tolist(), strict=True)))

    def _release(self, device: str, rows: Rows) -> Iterator[tuple[Rows, NDArray[np.intp]]]:
        """Yield noised rows, each dated as its first member, and the numbers of all members."""
        labelled, whole = rows.labels.astype(bool), self._in_whole_blocks(rows)
        for group in (whole[labelled[whole]], whole[~labelled[whole]]):
            if not len(group):
                continue
            if self._dry_run:
                firsts = rows[group[:: self._noise.block]]
                nothing = np.full(len(firsts), None) if self._labeller else firsts.labels
                yield replace(firsts, values=np.zeros_like(firsts.values), labels=nothing), group
                continue
            if device not in self._open:
                self._open[device] = self._noise.open(
                    device, ledger=self._ledger, dataset=self._dataset
                )
            labels = rows.labels[group].tolist() if labelled[group[0]] else None
            out = self._open[device].release(rows.values[group], labels)
            members = group[out.members]
            released = np.array(out.labels or [None] * len(members), dtype=object)
            yield replace(rows[members[:, 0]], values=out.values, labels=released), members.ravel()

    def _in_whole_blocks(self, rows: Rows) -> NDArray[np.intp]:
        """Return the numbers of the rows that fill blocks, so that the others cost nothing yet."""
        block = self._noise.block
        if block == 1:
            return np.arange(len(rows))
        by_label: dict[str | None, list[int]] = {}
        for row, label in enumerate(rows.labels.tolist()):
            by_label.setdefault(label, []).append(row)
        whole = (row for own in by_label.values() for row in own[: len(own) // block * block])
        return np.array(sorted(whole), dtype=np.intp)


def _references(
    factory: Factory, settings: DeviceNoiseSettings, folder: Path
) -> tuple[NDArray[np.float64], list[str]] | None:
    """Return the reference records that the config names, in the signals' own units."""
    if settings.references is None:
        return None
    source = folder / Path(settings.references).expanduser()
    if source.resolve() == folder.resolve():
        raise ConfigError("references names the node's own folder. Give them one of their own.")
    records = load_references(source, factory)
    labels = [factory.classes[index] for index in records.y]
    if missing := [name for name in factory.classes if name not in labels]:
        raise DataError(
            f"{source} has no reference record of the class {missing[0]!r}, and device noise clips "
            "each class about its own. Store some, or remove references from [device_noise]."
        )
    low, high = np.vstack([device.bounds for device in factory.devices]).T
    return low + (records.x + 1.0) / 2 * (high - low), labels


def _newest(writer: Writer) -> int:
    return int(writer.connection.scalar(select(func.max(schema.records.c.id))) or 0)


def state_overlap(folder: Path) -> None:
    """Tell a node's ledger of the overlapping windows in its store, if it has one."""
    factory = node_factory(folder)
    if factory.devices:
        with suppress(NoStoreError), open_store(folder) as store, store.reading() as connection:
            tell_ledger(connection, folder, factory, store.id)
