"""Five factories' folders: their configs, their databases, and the files that they hand over."""

import csv
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from numpy.typing import NDArray

from flower_ppfl.core import storage
from flower_ppfl.demo.source import Source
from flower_ppfl.demo.split import FACTORIES, Examples, unseen_samples
from flower_ppfl.records import Collector, Factory, Readings, parse_factory
from flower_ppfl.records.factory import FACTORY_FILE

_HOUR = 3600
_FRESH_RECORDS = 10


def factory_folders() -> dict[str, Path]:
    """Return each factory's folder by name. Flower's simulation numbers nodes in the same way."""
    return {f"factory-{i}": storage.node_folder({"partition-id": i}) for i in range(FACTORIES)}


def equip(
    folder: Path, tables: Mapping[str, Any], train: Examples, test: Examples | None = None
) -> None:
    """Write a factory's config, and have its devices store records of the last three hours."""
    if "dp_sgd" in tables:
        # The factory's anchors publish the count anyway.
        tables = _with(tables, "dp_sgd", public_size=len(train.labels))
    with storage.atomic_file(folder / FACTORY_FILE) as file:
        tomli_w.dump(tables, file)
    factory, now = parse_factory(tables), int(time.time()) // _HOUR * _HOUR
    earlier = dated(factory, train, now - 3 * _HOUR, now - _HOUR)
    for label in np.unique(train.labels):
        rows, config = earlier[train.labels == label], factory
        if factory.device_noise and len(rows) < factory.device_noise.block:
            # A class that fills no block would be lost, so it gets a smaller and noisier one.
            config = parse_factory(_with(tables, "device_noise", block=len(rows)))
        with Collector(folder, config) as collector:
            collector.ingest(rows, processed=True)
    if test:
        with Collector(folder) as collector:
            collector.ingest(dated(factory, test, now - _HOUR, now), processed=True, test=True)


def store_references(folder: Path, tables: Mapping[str, Any], examples: Examples) -> None:
    """Store the server's records, which are public and so get no noise."""
    equip(folder, {name: tables[name] for name in ("labels", "devices")}, examples)


def _with(tables: Mapping[str, Any], name: str, **settings: int) -> dict[str, Any]:
    return {**tables, name: tables[name] | settings}


def write_fresh_readings(path: Path, source: Source) -> None:
    """Write a logger's file of a machine that runs well, and then has an inner-race fault."""
    healthy = unseen_samples(source, "normal", _FRESH_RECORDS)
    samples = np.concatenate(
        [healthy, unseen_samples(source, "inner", len(healthy) // source.window)]
    )
    rate = source.recordings["normal"][0].sample_rate or 1000
    now = time.time()
    times = np.datetime_as_string(_times(now - len(samples) / rate, now, len(samples)), "us", "UTC")
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time", *source.signals])
        writer.writerows([when, *row] for when, row in zip(times, samples.tolist(), strict=True))


def dated(factory: Factory, examples: Examples, start: float, end: float) -> Readings:
    """Return records with times spread evenly between two moments, in Unix seconds."""
    labels = [factory.classes[index] for index in examples.labels]
    return Readings(factory.input_names, examples.values, _times(start, end, len(labels)), labels)


def _times(start: float, end: float, count: int) -> NDArray[np.datetime64]:
    microseconds = 1e6 * np.linspace(start, end, count, endpoint=False)
    return microseconds.astype(np.int64).astype("datetime64[us]")
