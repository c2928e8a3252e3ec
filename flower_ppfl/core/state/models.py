"""Saved global models: NumPy archives, with the names and the version in a JSON entry."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers import npy
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.errors import StorageError

FILE_NAME = "model.npz"
_VERSION = 1
# A flipped flag makes zipfile ask for a password or a codec, with a RuntimeError.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    LookupError,
    TypeError,
    ValueError,
)


def write_model(
    path: Path,
    model_id: bytes,
    arrays: Arrays,
    server_round: int = 0,
    inputs: Mapping[str, str] | None = None,
) -> None:
    about = {"version": _VERSION, "id": model_id.hex(), "round": server_round}
    about |= {"names": list(arrays), "inputs": dict(inputs or {})}
    entries = {f"arr_{index}": array for index, array in enumerate(arrays.values())}
    entries["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    # As `numpy.savez` does, but without copying large arrays or lingering over small ones.
    with storage.atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                entry.writelines(npy.parts(array))


def read_model_id(path: Path) -> bytes:
    with _archive(path) as (about, _):
        return bytes.fromhex(about["id"])


def read_inputs(path: Path) -> dict[str, str]:
    """Return what the model's inputs and outputs mean, if the app that trained it said."""
    with _archive(path) as (about, _):
        return dict(about.get("inputs", {}))


def read_model(path: Path) -> Arrays:
    """Return the arrays, read-only."""
    with _archive(path) as (about, archive):
        return {
            name: npy.view(archive.read(f"arr_{index}.npy"))
            for index, name in enumerate(about["names"])
        }


def find_model(path: Path) -> Path:
    """Return ``path`` if it is a file, and otherwise the newest model below it."""
    if path.is_file():
        return path
    if not (models := list(path.rglob(FILE_NAME))):
        raise StorageError(
            f"There is no saved model at {path}. Nodes save the global model in their own "
            "folders, and log where. Run this on a node, or pass the logged path."
        )
    # A slow node may save an earlier round last, so the time only picks the training.
    training = max(models, key=lambda model: model.stat().st_mtime_ns).parent.name
    return max((model for model in models if model.parent.name == training), key=_progress)


def _progress(path: Path) -> tuple[int, int]:
    with _archive(path) as (about, _):
        return int(about["round"]), path.stat().st_mtime_ns


@contextmanager
def _archive(path: Path) -> Iterator[tuple[dict[str, Any], zipfile.ZipFile]]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                about = json.loads(npy.view(archive.read("about.npy")).tobytes())
                storage.require_version(path, about["version"], _VERSION)
                yield about, archive
        except _DAMAGE:
            raise storage.damaged(path, "model") from None
