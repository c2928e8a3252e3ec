"""The recordings that a demo runs on, and the devices that turn them into records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.demo.download import fetch_cwru
from flower_ppfl.demo.simulated import simulate_recordings
from flower_ppfl.errors import DataError
from flower_ppfl.noise import Account
from flower_ppfl.records import Readings, ReadOptions, read_whole, window_features
from flower_ppfl.records.features import BANDS, FEATURES, Feature

_CLASSES = ("normal", "inner", "outer", "ball")
_WINDOW, _SAMPLE_RATE = 1024, 12_000
_FEATURE_BOUNDS = dict(zip(FEATURES, ([-2, 0], [0, 2], [1, 11], [0, 6000]), strict=True))
_Devices = dict[str, dict[str, Any]]
_BAND_BOUNDS = {"bands": [-12, 3]}
_EVERY_NOISE = frozenset(["none", *Account])
_SEU_CHANNELS = {"motor": [1], "planetary": [2, 3, 4], "torque": [5], "parallel": [6, 7, 8]}
_SEU_DEVICES: _Devices = {
    name: {
        "signals": [f"channel{number}" for number in channels],
        "bounds": {f"channel{number}": [-1, 1] for number in channels},
    }
    for name, channels in _SEU_CHANNELS.items()
}


@dataclass(frozen=True)
class Source:
    """Labelled recordings of one rig."""

    description: str
    recordings: dict[str, list[Readings]]
    """By class, in the order of the model's outputs."""
    devices: _Devices
    """The ``[devices]`` table of a factory's config."""
    window: int
    """The number of samples behind one record."""
    needs_network: frozenset[str] = _EVERY_NOISE
    """The choices of noise under which the network does better here than the linear classifier."""
    bands: int | None = None
    """Set if the records are band powers, which the linear classifier is then trained on."""

    def under(self, noise: str, epsilon: float) -> Self:
        """Return it with the records that serve best under this noise."""
        if noise in self.needs_network:
            return self
        # Each further value of a record brings more device noise, which a small budget cannot bear.
        bands = BANDS if noise != "device" else 8 if epsilon < 3 else 16
        return replace(self, devices=_accelerometers(_BAND_BOUNDS, bands=bands), bands=bands)

    @property
    def signals(self) -> tuple[str, ...]:
        return _signals(self.devices)

    def records(self, windows: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn an array of (windows, samples, signals) into one row a window."""
        if self.window == 1:
            return windows[:, 0]
        sensors = np.moveaxis(windows, 2, 0)
        names: Sequence[Feature] = ["bands"] if self.bands else FEATURES
        return np.hstack(
            [window_features(one, _SAMPLE_RATE, names, self.bands or BANDS) for one in sensors]
        )


def _accelerometers(bounds: Mapping[Any, list[int]], **settings: int) -> _Devices:
    steps = [
        {"step": "window", "size": _WINDOW, "hop": _WINDOW},
        {"step": "features", "names": list(bounds), **settings},
    ]
    return {
        name: {"signals": [signal], "sample_rate": _SAMPLE_RATE, "steps": steps, "bounds": bounds}
        for name, signal in (("drive-end", "DE"), ("fan-end", "FE"))
    }


def open_source(data: str | None, announce: Callable[[str], None]) -> Source:
    """Return what ``--data`` names: a folder, "cwru" for a download, or None for a simulation."""
    if data is None:
        description = "simulated vibration signals, made from a bearing's fault frequencies"
        by_class, devices = _by_class(simulate_recordings()), _accelerometers(_FEATURE_BOUNDS)
        return Source(description, by_class, devices, _WINDOW, frozenset(["none", "device"]))
    return _read_folder(fetch_cwru(announce) if data == "cwru" else Path(data), announce)


def _read_folder(folder: Path, announce: Callable[[str], None]) -> Source:
    """Read a folder of CWRU recordings (.mat) or of the Southeast University rig's (.csv)."""
    if not folder.is_dir():
        raise DataError(
            f"{folder} is not a folder. Pass --data a folder of recordings, or the word cwru to "
            "download them."
        )
    if paths := _files(folder, ".mat"):
        origin = "the Case Western Reserve University Bearing Data Center"
        devices, window, needs_network = _accelerometers(_FEATURE_BOUNDS), _WINDOW, frozenset[str]()
    elif paths := _files(folder, ".csv"):
        origin = "the Southeast University bearing rig"
        devices, window, needs_network = _SEU_DEVICES, 1, _EVERY_NOISE
    else:
        raise DataError(
            f"{folder} holds no recordings. It needs CWRU files such as IR007_0.mat, or Southeast "
            "University files such as inner_20_0.csv, directly in it."
        )
    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    announce(f"Reading {megabytes:.0f} MB of recordings in {folder}")
    by_class = _by_class([_read(path, _signals(devices)) for path in paths])
    return Source(
        f"{len(paths)} recordings from {origin}", by_class, devices, window, needs_network
    )


def _files(folder: Path, suffix: str) -> list[Path]:
    """Return them by name, which orders each class by fault size and then by load."""
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted((p for p in paths if p.suffix.lower() == suffix), key=lambda p: p.name.lower())


def _signals(devices: _Devices) -> tuple[str, ...]:
    return tuple(signal for device in devices.values() for signal in device["signals"])


def _read(path: Path, signals: tuple[str, ...]) -> Readings:
    # With a name, any stray table is read, and gets the message below.
    whole = read_whole(path, ReadOptions(source="recording"))
    if not whole.labelled_whole or not set(signals) <= set(whole.signals):
        raise DataError(
            f"{path} is not a recording that the demo knows: it needs the signals "
            f"{', '.join(signals)}, and a name that tells the fault, such as IR007_0.mat or "
            "inner_20_0.csv. Rename it, or move it out of the folder."
        )
    recording = whole.select(signals).replaced(source=str(path))
    if (gaps := np.argwhere(~np.isfinite(recording.values))).size:
        raise DataError(
            f"{path}: sample {gaps[0, 0] + 1} of {signals[gaps[0, 1]]} is missing or not finite. "
            "The demo needs whole recordings; copy the file again."
        )
    return recording


def _by_class(recordings: Sequence[Readings]) -> dict[str, list[Readings]]:
    by_class: dict[str, list[Readings]] = {name: [] for name in _CLASSES}
    for recording in recordings:
        by_class.setdefault(recording.labels[0], []).append(recording)
    if missing := [name for name, found in by_class.items() if not found]:
        raise DataError(
            f"The folder has no recording of the class {' or '.join(missing)}. "
            f"Add at least one of each: {', '.join(_CLASSES)}."
        )
    return by_class
