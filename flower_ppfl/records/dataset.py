"""A node's stored records, as arrays to train or test on."""

import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, select

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.logs import logger
from flower_ppfl.noise.dp_sgd import protecting_records
from flower_ppfl.records import schema
from flower_ppfl.records.factory import FACTORY_FILE, Factory, load_factory
from flower_ppfl.records.inputs import Inputs
from flower_ppfl.records.names import folded
from flower_ppfl.records.overlap import stored_overlap, tell_ledger, thinning
from flower_ppfl.records.schema import Tables
from flower_ppfl.records.store import choose_machine, newest, open_store, parse_readings, stream
from flower_ppfl.records.times import EARLIEST, LATEST, format_time, microseconds

_REMEDY = "Restore the config, or take them back with flower-ppfl void and ingest their logs again."


class _StoredPart(NamedTuple):
    """One device's part of a record, as the store has it."""

    machine: str
    source: str
    position: int
    id: int
    device: str
    time: int
    readings: str
    label: str | None
    noised: int
    block: int
    origin: int
    counted: int
    later_label: str | None
    later_added: int | None


@dataclass(frozen=True, repr=False)
class Dataset:
    """Whole records. ``x`` is scaled to the bounds, and ``y`` indexes the config's classes."""

    x: NDArray[np.float32]
    y: NDArray[np.int64]
    #: How many readings, or windows that do not overlap, stand behind the rows. A node's weight.
    records: int
    #: Each row's machine.
    machines: NDArray[np.object_] | None = None

    def __len__(self) -> int:
        return len(self.y)


def load_dataset(
    folder: str | os.PathLike[str],
    factory: Factory | None = None,
    *,
    test: bool = False,
    db: str | None = None,
) -> Dataset:
    """Load the labelled records of all a node's machines, with the devices' parts joined.

    Under device noise the training set holds noised records only. A record that lacks its label
    or a device's part is left out, with a warning. Each record has its newest label. For DP-SGD,
    windows that overlap are thinned out, so that no reading is in two.

    Parameters
    ----------
    folder
        The node's folder.
    factory
        The config; by default ``factory.toml`` in the folder.
    test
        Load the test set that the config declares unprotected, instead of the training set.
    db
        A database URL, in place of the config's.
    """
    factory = factory or load_factory(Path(folder) / FACTORY_FILE)
    if not factory.devices or not factory.classes:
        raise ConfigError("To train, list the devices and the [labels] classes in the config.")
    if test and not factory.unprotected_test:
        raise ConfigError("There is no test set unless [test] says unprotected = true.")
    if not test and factory.ties_records and protecting_records.get():
        raise ConfigError(
            "A hold step copies a reading into several records, and DP-SGD's epsilon covers one. "
            "Put the step after window, or use fill-missing."
        )
    classes = {folded(name): index for index, name in enumerate(factory.classes)}
    kept, labels, machines = _Joined(factory), array("q"), []
    readings = left_out = whole = 0
    with open_store(folder, db, factory=factory) as store, store.reading() as connection:
        tables = schema.tables(connection)
        chosen = tables.records.c.test == int(test)
        if factory.device_noise and not test:
            chosen &= tables.records.c.noised == 1
        if not test:
            tell_ledger(connection, Path(folder), factory, store.id)
        thinned = not test and bool(factory.dp_sgd or protecting_records.get())
        stride = (thinning if thinned else stored_overlap)(connection, factory)
        for parts in _records(connection, tables, factory, chosen):
            # Which records stay depends on their positions alone.
            apart = whole % stride == 0
            if len(parts) == len(factory.devices):
                whole += 1
                if thinned and not apart:
                    continue
            found = _labels(parts)
            if not kept.is_whole(parts) or len(found) != 1 or not found <= classes.keys():
                left_out += 1
                continue
            kept.add(parts)
            labels.append(classes[found.pop()])
            machines.append(parts[0].machine)
            # Records of versions 1 and 2 have no origin, and do not say whether they count.
            if thinned or all(part.counted if part.origin else apart for part in parts):
                readings += parts[0].block
    if left_out:
        logger.warning("Left out %d records without a known label or a device's part.", left_out)
    y, weight = np.array(labels, dtype=np.int64), max(readings, min(1, len(labels)))
    return Dataset(kept.x(), y, weight, np.array(machines, dtype=object))


def load_references(folder: str | os.PathLike[str], factory: Factory) -> Dataset:
    """Load the store in a folder of reference records, which everyone may see."""
    plain = factory.model_copy(update={"database": None, "device_noise": None, "dp_sgd": None})
    records = load_dataset(folder, plain)
    if not len(records):
        raise DataError(
            f"{folder} has no labelled reference records. Store some with `flower-ppfl ingest`."
        )
    return records


def stored_inputs(
    folder: str | os.PathLike[str],
    factory: Factory | None = None,
    *,
    machine: str | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
    db: str | None = None,
) -> Inputs:
    """Load one machine's whole records from ``start`` to before ``end``, as `model_inputs` would.

    They come in order of time, labelled or not, test records included. ``noised`` says whether any
    has device noise. ``machine`` is needed if the store has several.
    """
    factory = factory or load_factory(Path(folder) / FACTORY_FILE)
    if not factory.devices:
        raise ConfigError("The factory config lists no devices. Add those that are read.")
    first = EARLIEST if start is None else microseconds(start)
    until = LATEST if end is None else microseconds(end)
    kept, times, labels = _Joined(factory), array("q"), []
    with open_store(folder, db, factory=factory) as store, store.reading() as connection:
        tables, machine = schema.tables(connection), choose_machine(connection, machine)
        table = tables.records.c
        chosen = (table.machine == machine) & (table.time >= first) & (table.time < until)
        spelling = {folded(name): name for name in factory.classes}
        for parts in filter(kept.is_whole, _records(connection, tables, factory, chosen)):
            kept.add(parts)
            times.append(parts[0].time)
            found = _labels(parts)
            labels.append(spelling.get(label := found.pop(), label) if len(found) == 1 else None)
    order = np.argsort(times, kind="stable")
    return Inputs(
        kept.x()[order],
        np.array(times, dtype="datetime64[us]")[order],
        np.arange(len(order)),
        np.array(labels, dtype=object)[order],
        kept.values()[order],
        machine,
        noised=any(kept.noised),
    )


class _Joined:
    """The values of whole records, in the order of the model's inputs."""

    def __init__(self, factory: Factory) -> None:
        self._factory, self._values, self.noised = factory, array("d"), array("b")

    def is_whole(self, parts: list[_StoredPart]) -> bool:
        return len(parts) == len(self._factory.devices) and len({p.block for p in parts}) == 1

    def add(self, parts: list[_StoredPart]) -> None:
        by_device = {part.device: part for part in parts}
        for device in self._factory.devices:
            part = by_device[device.name]
            self._values.extend(_values(part, device.outputs))
            self.noised.extend([part.noised] * len(device.outputs))

    def values(self) -> NDArray[np.float64]:
        return np.array(self._values).reshape(-1, len(self._factory.input_names))

    def x(self) -> NDArray[np.float32]:
        values = self.values()
        return self._factory.scale(values, clip=np.array(self.noised).reshape(values.shape) == 0)


def _records(
    connection: Connection, tables: Tables, factory: Factory, chosen: Any
) -> Iterator[list[_StoredPart]]:
    """Yield the parts of each chosen record that is not voided. Refuse those of other steps."""
    devices = {device.name: device for device in factory.devices}
    other = {
        origin.id: devices[origin.device].other_steps(origin.steps, origin.sample_rate)
        for origin in connection.execute(select(tables.origins))
        if origin.device in devices
    }
    table = tables.records.c
    later = (newest(tables, tables.labels, name) for name in ("label", "added"))
    query = select(*table[_StoredPart._fields[:-2]], *later)
    query = query.where(chosen, table.device.in_(list(devices)), ~tables.voided)
    rows = stream(connection, query.order_by(table.machine, table.source, table.position))
    for _, group in groupby(map(_StoredPart._make, rows), itemgetter(0, 1, 2)):
        parts = list(group)
        for part in parts:
            if how := other.get(part.origin):
                raise ConfigError(f"{_named(part)} were made {how}. {_REMEDY}")
        yield parts


def _named(part: _StoredPart) -> str:
    machine = f" of {part.machine!r}" if part.machine else ""
    return f"Records of the device {part.device!r}{machine}, from {format_time(part.time)} on,"


def _labels(parts: list[_StoredPart]) -> set[str]:
    """Return the newest later label of any part, or else all that the parts were stored with."""
    if later := [(part.later_added or 0, part.later_label) for part in parts if part.later_label]:
        return {folded(max(later)[1])}
    return {folded(part.label) for part in parts if part.label is not None}


def _values(part: _StoredPart, names: tuple[str, ...]) -> Sequence[float]:
    stored = parse_readings(part.id, part.readings)
    if tuple(stored) == names:
        return list(stored.values())
    stored = {folded(name): value for name, value in stored.items()}
    try:
        return [stored[folded(name)] for name in names]
    except KeyError:
        raise ConfigError(
            f"{_named(part)} were stored with other signals or steps than the config has now. "
            f"{_REMEDY}"
        ) from None
