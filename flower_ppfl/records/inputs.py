"""Fresh readings as a model's inputs. Nothing is noised or stored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import ConfigError
from flower_ppfl.records.factory import Factory
from flower_ppfl.records.reading.files import FilePath, chunks, naming
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.steps import Pipeline, dropping_missing


@dataclass(frozen=True, repr=False)
class Inputs:
    """Whole records, each with the time, position and label that its readings had."""

    #: Scaled to the bounds and clipped, as the model takes them.
    x: NDArray[np.float32]
    times: NDArray[np.datetime64] | None
    positions: NDArray[np.int64]
    labels: NDArray[np.object_]
    #: As the steps left them.
    values: NDArray[np.float64]


class InputSteps:
    """Runs every device's steps over one stream of readings, and joins the parts."""

    def __init__(self, factory: Factory, *, drop_missing: bool = False) -> None:
        if not factory.devices:
            raise ConfigError("The factory config lists no devices. Add those that are read.")
        self._factory = factory
        self._pipelines = [
            Pipeline(
                d.signals, dropping_missing(d.steps) if drop_missing else d.steps, d.sample_rate
            )
            for d in factory.devices
        ]
        # Windows of different lengths finish at different moments, so some parts wait for others.
        self._waiting: list[list[Readings]] = [[] for _ in factory.devices]

    def feed(self, readings: Readings) -> Iterator[Inputs]:
        """Take the next readings, and yield the records that they complete."""
        for pipeline, finished in zip(self._pipelines, self._waiting, strict=True):
            finished.extend(pipeline.run(readings))
        if not all(self._waiting):
            return
        parts = [first.joined(later) for first, *later in self._waiting]
        reached = min(part.positions[-1] for part in parts)
        later_parts = (part[part.positions > reached] for part in parts)
        self._waiting = [[part] if len(part) else [] for part in later_parts]
        common = reduce(np.intersect1d, (part.positions for part in parts))
        parts = [part[np.isin(part.positions, common)] for part in parts]
        if len(common):
            values, first = np.hstack([part.values for part in parts]), parts[0]
            x = self._factory.scale(values)
            yield Inputs(x, first.times, first.positions, first.labels, values)


def fresh_options(factory: Factory, options: ReadOptions | None = None) -> ReadOptions:
    """Complete the options for a file that a model is to read."""
    signals = list(dict.fromkeys(name for device in factory.devices for name in device.signals))
    # Nothing is stored, so a file without times needs no name of its own.
    return replace(factory.read_options(options), signals=signals, source="fresh")


def model_inputs(
    factory: Factory, source: FilePath | Readings, options: ReadOptions | None = None
) -> Iterator[Inputs]:
    """Run every device's steps over a file or a table, as ingesting would, and join the parts."""
    options = fresh_options(factory, options)
    steps = InputSteps(factory, drop_missing=bool(options.drop_missing))
    with naming(source):
        for readings in [source] if isinstance(source, Readings) else chunks(Path(source), options):
            yield from steps.feed(readings)
