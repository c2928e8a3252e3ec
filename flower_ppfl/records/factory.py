"""The factory config: a node's devices, their bounds, its budget and how it trains."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from string import digits
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, StrictBool, ValidationError, field_validator, model_validator

from flower_ppfl.errors import ConfigError
from flower_ppfl.records.names import folded, repeated
from flower_ppfl.records.reading.options import ReadingSettings, ReadOptions
from flower_ppfl.records.readings import MAX_SIGNALS, Readings
from flower_ppfl.records.settings import ConfigTable, Count, Name, Number, Positive
from flower_ppfl.records.steps import (
    FillMissing,
    Step,
    describe_steps,
    holds_across_records,
    output_names,
)

FACTORY_FILE = "factory.toml"
_MAX_FILE = 2**22
_Delta = Annotated[Positive, Field(lt=1)]


class DeviceSettings(ConfigTable):
    """A device, which measures its part of every record."""

    name: Name
    signals: Annotated[tuple[Name, ...], Field(min_length=1, max_length=MAX_SIGNALS)]
    sample_rate: Positive | None = None
    steps: tuple[Step, ...] = ()
    named_bounds: dict[str, tuple[Number, Number]] = Field(default={}, alias="bounds")

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The names of the values that the device stores."""
        return output_names(self.signals, self.steps)

    @cached_property
    def bounds(self) -> tuple[tuple[float, float], ...]:
        """The low and high bound of each output, or nothing if the config gives none."""
        given = {folded(name): pair for name, pair in self.named_bounds.items()}
        return tuple(given[self._bounds_key(name, given)] for name in self.outputs if given)

    @cached_property
    def stored_steps(self) -> str:
        """The steps that its records remember. Filling gaps changes no record that had none."""
        return describe_steps([s for s in self.steps if not isinstance(s, FillMissing)], None)

    def other_steps(self, steps: str, sample_rate: float) -> str:
        """Say how records with these `stored_steps` differ from today's, or return ``""``."""
        if steps != self.stored_steps:
            return f"with the steps '{steps}', and the config has '{self.stored_steps}'"
        if "window" in steps and sample_rate and self.sample_rate not in (None, sample_rate):
            return f"at {sample_rate:g} Hz, and the config has {self.sample_rate:g} Hz"
        return ""

    def measured(self, readings: Readings) -> bool:
        """Tell whether these are its readings. Without a device column, all are."""
        return readings.device is None or folded(readings.device) == folded(self.name)

    def _bounds_key(self, output: str, given: Mapping[str, object]) -> str:
        signal, _, part = output.rpartition(".")
        whole = (f"{signal}.bands", "bands") if signal and part.rstrip(digits) == "band" else ()
        for name in (output, signal if part.isdecimal() else part, *whole):
            if folded(name) in given:
                return folded(name)
        raise ValueError(f"bounds has no [low, high] for {output}")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if twice := repeated(self.signals):
            raise ValueError(f"the signal {twice} is named twice")
        if len(self.outputs) > MAX_SIGNALS:
            raise ValueError(f"a record may hold {MAX_SIGNALS} values. Add a features step")
        if not all(0 < high - low < np.inf for low, high in self.bounds):
            raise ValueError("each of the bounds must be [low, high], with low below high")
        return self


class LabelSettings(ConfigTable):
    classes: tuple[Name, ...] = ()
    public: StrictBool = False


class DeviceNoiseSettings(ConfigTable):
    epsilon: Positive
    delta: _Delta = 1e-5
    composition: Literal["exact", "even"] = "exact"
    block: Annotated[Count, Field(le=100_000)] = 1
    references: str | None = None


class HoldoutSettings(ConfigTable):
    unprotected: StrictBool = False


class TrainingSettings(ConfigTable):
    epochs: Count = 2
    batch_size: Count = 32
    learning_rate: Positive = 0.05
    momentum: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    server_sets_rate: StrictBool = False
    class_weights: tuple[Positive, ...] = ()


class DpSgdSettings(ConfigTable):
    epsilon: Positive
    delta: _Delta = 1e-5
    rounds: Count
    replacing: StrictBool = False
    clip_norm: Positive = 1.0
    sample_rate: Annotated[Positive, Field(le=1)] = 0.1
    public_size: Count | None = None


class Factory(ConfigTable):
    """A factory's config. `load_factory` reads one from a file, `parse_factory` from a dict."""

    version: Literal[1] = 1
    database: str | None = Field(default=None, repr=False)
    devices: tuple[DeviceSettings, ...] = ()
    reading: ReadingSettings = ReadingSettings()
    labels: LabelSettings = LabelSettings()
    device_noise: DeviceNoiseSettings | None = None
    test: HoldoutSettings = HoldoutSettings()
    training: TrainingSettings = TrainingSettings()
    dp_sgd: DpSgdSettings | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels, in the order of the model's outputs."""
        return self.labels.classes

    @property
    def public_labels(self) -> bool:
        return self.labels.public

    @property
    def unprotected_test(self) -> bool:
        return self.test.unprotected

    @property
    def ties_records(self) -> bool:
        """Whether a step copies a reading into other records, which no budget accounts for."""
        return any(holds_across_records(device.steps) for device in self.devices)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of a whole record's values, in the order of the model's inputs."""
        return tuple(name for device in self.devices for name in device.outputs)

    def inputs(self) -> dict[str, str]:
        """Describe what the model's inputs and outputs mean. Factories that train together agree.

        The keys are ``classes``, ``signals``, ``bounds`` and ``steps``. Names are in lower case,
        without spacing. Which device measures a signal, and how files are read, make no difference.
        """
        bounds = (
            f"{folded(name)} {f'[{pair[0] + 0.0!r}, {pair[1] + 0.0!r}]' if pair else 'none'}"
            for device in self.devices
            for name, pair in zip_longest(device.outputs, device.bounds)
        )
        signals = [(folded(name), device) for device in self.devices for name in device.signals]
        return {
            "classes": ", ".join(map(folded, self.classes)),
            "signals": ", ".join(name for name, _ in signals),
            "bounds": ", ".join(bounds),
            "steps": "; ".join(
                f"{name}: {describe_steps(device.steps, device.sample_rate)}"
                for name, device in signals
            ),
        }

    def read_options(self, given: ReadOptions | None = None) -> ReadOptions:
        """Return the options ``given``, with the config's ``[reading]`` where they are silent."""
        given = given or ReadOptions()
        held = {
            name: value
            for name, value in self.reading
            if getattr(given, name) is None and value is not None
        }
        if given.label:
            held.pop("label_column", None)
        if given.time_format or given.time_unit:
            held.pop("time_format", None)
            held.pop("time_unit", None)
        return replace(
            given, **held, from_config=given.from_config.union(held), classes=self.classes
        )

    def device(self, name: str) -> DeviceSettings:
        """Return the device of this name."""
        for device in self.devices:
            if folded(device.name) == folded(name):
                return device
        known = ", ".join(device.name for device in self.devices)
        raise ConfigError(f"The factory config has no device {name!r}. Add it, or use: {known}.")

    def scale(self, records: ArrayLike, *, clip: ArrayLike = True) -> NDArray[np.float32]:
        """Map whole records from their bounds to [-1, 1]. Values without bounds stay as they are.

        ``clip`` says whether to clip, for all values or for each. Clipping a noised value
        would bias it.
        """
        values = np.array(records, dtype=np.float64).reshape(-1, len(self.input_names))
        clipped = np.broadcast_to(clip, values.shape)
        start = 0
        for device in self.devices:
            columns = slice(start, start + len(device.outputs))
            start = columns.stop
            if device.bounds:
                low, high = np.array(device.bounds).T
                scaled = 2 * (values[:, columns] - low) / (high - low) - 1
                values[:, columns] = np.where(clipped[:, columns], np.clip(scaled, -1, 1), scaled)
        return values.astype(np.float32)

    @field_validator("devices", mode="before")
    @classmethod
    def _name_devices(cls, devices: Any) -> Any:
        if not isinstance(devices, dict) or not all(isinstance(d, dict) for d in devices.values()):
            raise ValueError("write each device as a table, like [devices.pump]")
        return [{**table, "name": name} for name, table in devices.items()]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if twice := repeated(self.classes) or repeated(device.name for device in self.devices):
            raise ValueError(f"{twice} is named twice")
        if self.ties_records and (self.device_noise or self.dp_sgd):
            raise ValueError(
                "hold copies a reading into later records, which the noise does not cover. "
                "Put it after a window step, or use fill-missing"
            )
        if len(self.training.class_weights) not in (0, len(self.classes)):
            raise ValueError("class_weights needs one number for each of the [labels] classes")
        if self.device_noise is None:
            return self
        if not self.devices or not all(device.bounds for device in self.devices):
            raise ValueError("[device_noise] needs devices, each with its bounds")
        if self.device_noise.block > 1 and self.classes and not self.public_labels:
            raise ValueError("a block shows its label. Set block = 1, or public = true in [labels]")
        if self.device_noise.references is not None and not (self.classes and self.public_labels):
            raise ValueError("references need classes, and public = true, in [labels]")
        return self


def parse_factory(tables: Mapping[str, Any], *, source: object = "The factory config") -> Factory:
    """Check a factory config that is given as the dict that its TOML would load to."""
    try:
        return Factory.model_validate(tables)
    except ValidationError as error:
        problem = _problem(tables, error.errors()[0])
        raise ConfigError(f"{source}: {problem}. docs/factory.md lists the settings.") from None


def load_factory(path: str | os.PathLike[str]) -> Factory:
    """Read a factory config from a TOML file, or from ``factory.toml`` in a node's folder."""
    file = Path(path) / FACTORY_FILE if Path(path).is_dir() else Path(path)
    try:
        if file.stat().st_size > _MAX_FILE:
            raise ValueError(f"it is over {_MAX_FILE:,} bytes")
        tables = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise ConfigError(f"There is no factory config at {file}. Write one there.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not a TOML file in UTF-8: {error}.") from None
    return parse_factory(tables, source=file)


def node_factory(folder: Path) -> Factory:
    """Return the config in a node's folder, or the one that stores records as they are."""
    file = folder / FACTORY_FILE
    # A link to a config that has gone must not switch noise off.
    return load_factory(file) if os.path.lexists(file) else Factory()


def _problem(tables: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    path = list(found["loc"])
    if path[:1] == ["devices"] and len(path) > 1:
        path[1] = list(tables["devices"])[path[1]]
    what = {"extra_forbidden": "there is no such setting", "missing": "this setting is needed"}.get(
        found["type"], found["msg"].removeprefix("Value error, ").rstrip(".")
    )
    return f"{'.'.join(map(str, path))}: {what}" if path else what
