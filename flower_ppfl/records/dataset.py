"""A node's stored records, as arrays to train or test on."""

import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import select

from flower_ppfl.errors import ConfigError
from flower_ppfl.logs import logger
from flower_ppfl.noise.dp_sgd import protecting_records
from flower_ppfl.records import schema
from flower_ppfl.records.factory import FACTORY_FILE, Factory, load_factory
from flower_ppfl.records.names import folded
from flower_ppfl.records.overlap import tell_ledger, thinning
from flower_ppfl.records.store import later_label, open_store, parse_readings, stream


@dataclass(frozen=True, repr=False)
class Dataset:
    """Whole records. ``x`` is scaled to the bounds, and ``y`` indexes the config's classes."""

    x: NDArray[np.float32]
    y: NDArray[np.int64]
    #: How many readings or windows stand behind the rows, which may be block means.
    records: int

    def __len__(self) -> int:
        return len(self.y)


def load_dataset(
    folder: str | os.PathLike[str],
    factory: Factory | None = None,
    *,
    test: bool = False,
    db: str | None = None,
) -> Dataset:
    """Load a node's labelled records, with the devices' parts joined.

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
    values, noised, labels = array("d"), array("b"), array("q")
    readings = left_out = 0
    for parts in _parts_of_records(folder, factory, test, db):
        found = _labels(parts)
        whole = len(parts) == len(factory.devices) and len({part.block for part in parts}) == 1
        if not whole or len(found) != 1 or not found <= classes.keys():
            left_out += 1
            continue
        by_device = {part.device: part for part in parts}
        for device in factory.devices:
            part = by_device[device.name]
            values.extend(_values(part, device.outputs))
            noised.extend([part.noised] * len(device.outputs))
        labels.append(classes[found.pop()])
        readings += parts[0].block
    if left_out:
        logger.warning("Left out %d records without a known label or a device's part.", left_out)
    raw = np.array(noised).reshape(-1, len(factory.input_names)) == 0
    return Dataset(factory.scale(values, clip=raw), np.array(labels, dtype=np.int64), readings)


def _parts_of_records(
    folder: str | os.PathLike[str], factory: Factory, test: bool, db: str | None
) -> Iterator[list[Any]]:
    table = schema.records.c
    columns = table["id", "device", "source", "position", "readings", "label", "noised", "block"]
    query = (
        select(*columns)
        .where(table.test == int(test), table.device.in_([d.name for d in factory.devices]))
        .order_by(table.source, table.position)
    )
    if factory.device_noise and not test:
        query = query.where(table.noised == 1)
    with open_store(folder, db, factory=factory) as store, store.reading() as connection:
        query = query.add_columns(*(later_label(connection, name) for name in ("label", "added")))
        stride = 1
        if not test:
            tell_ledger(connection, Path(folder), factory, store.id)
            if factory.dp_sgd or protecting_records.get():
                stride = thinning(connection, factory)
        # Which records stay depends on their positions alone.
        whole = 0
        for _, group in groupby(stream(connection, query), lambda row: (row.source, row.position)):
            parts = list(group)
            if len(parts) < len(factory.devices) or whole % stride == 0:
                yield parts
            whole += len(parts) == len(factory.devices)


def _labels(parts: list[Any]) -> set[str]:
    """Return the newest later label of any part, or else all that the parts were stored with."""
    if later := [(part.later_added, part.later_label) for part in parts if part.later_label]:
        return {folded(max(later)[1])}
    return {folded(part.label) for part in parts if part.label is not None}


def _values(part: Any, names: Sequence[str]) -> list[float]:
    stored = {folded(name): v for name, v in parse_readings(part.id, part.readings).items()}
    try:
        return [stored[folded(name)] for name in names]
    except KeyError:
        raise ConfigError(
            f"Record {part.id} of the device {part.device!r} was stored with other signals or "
            "steps than the config has now. Restore the config, or start a new database."
        ) from None
