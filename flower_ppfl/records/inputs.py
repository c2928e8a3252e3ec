"""Fresh readings as a model's inputs. Nothing is noised or stored."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import ConfigError
from flower_ppfl.records.factory import Factory
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.files import Source, chunks, naming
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
    #: ``""`` is the unnamed one.
    machine: str = ""
    #: Some have device noise, as only stored records can.
    noised: bool = False


class InputSteps:
    """Runs every device's steps over one machine's readings, and joins the parts."""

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
        for device, pipeline, finished in zip(
            self._factory.devices, self._pipelines, self._waiting, strict=True
        ):
            if device.measured(readings):
                finished.extend(pipeline.run(readings))
        if not all(self._waiting):
            return
        parts = [first.joined(later) for first, *later in self._waiting]
        if len(parts) == 1:
            self._waiting = [[]]
        else:
            reached = min(_keys(part)[-1] for part in parts)
            later_parts = (part[_keys(part) > reached] for part in parts)
            self._waiting = [[part] if len(part) else [] for part in later_parts]
            common = reduce(np.intersect1d, map(_keys, parts))
            parts = [
                part[np.intersect1d(_keys(part), common, return_indices=True)[1]] for part in parts
            ]
        if len(parts[0]):
            values, first = np.hstack([part.values for part in parts]), parts[0]
            x = self._factory.scale(values)
            yield Inputs(x, first.times, first.positions, first.labels, values, first.machine)


def _keys(part: Readings) -> NDArray[np.int64]:
    """Devices that have rows of their own are joined by time."""
    return (
        part.positions if part.device is None or part.times is None else part.times.view(np.int64)
    )


def fresh_options(factory: Factory, options: ReadOptions | None = None) -> ReadOptions:
    """Complete the options for a file that a model is to read."""
    signals = list(dict.fromkeys(name for device in factory.devices for name in device.signals))
    # Nothing is stored, so a file without times needs no name of its own.
    return replace(factory.read_options(options), signals=signals, source="fresh")


def model_inputs(
    factory: Factory, source: Source, options: ReadOptions | None = None
) -> Iterator[Inputs]:
    """Run every device's steps over a file or a table, as ingesting would, and join the parts.

    Each chunk is one machine's.
    """
    options = fresh_options(factory, options)
    new_steps = partial(InputSteps, factory, drop_missing=bool(options.drop_missing))
    steps: defaultdict[str, InputSteps] = defaultdict(new_steps)
    description = Description()
    with naming(source):
        for readings in chunks(source, options, description=description):
            yield from steps[readings.machine].feed(readings)
        description.require_any([device.name for device in factory.devices])
    description.warn()
