"""Saved global models: NumPy archives, with the names and the version in a JSON entry.

A small file beside a model says that its training ended on it. Version 1 had no such file.
"""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers import npy
from flower_ppfl.core.protocol.outcome import Arrays, Metrics
from flower_ppfl.core.state.batches import BatchWriter
from flower_ppfl.errors import StorageError

FILE_NAME = "model.npz"
ENDING_NAME = "final.json"
_VERSION = 2
_ENDING_VERSION = 1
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


@dataclass(frozen=True)
class ModelFacts:
    """What a model's file says besides its arrays."""

    id: bytes
    round: int
    inputs: dict[str, str]
    """What the model's inputs and outputs mean, if the app that trained it said."""
    marks_final: bool
    """Whether the release that saved it notes which model is final."""


@dataclass(frozen=True)
class FinalMark:
    """What the server said at the end of a training."""

    model_id: bytes
    last_round: int
    evaluation: Metrics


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
    # Given a stream that can seek, zipfile would go back to rewrite the header of each entry.
    with (
        storage.atomic_file(path) as file,
        closing(BatchWriter(file.write)) as stream,
        zipfile.ZipFile(stream, "w") as archive,
    ):
        for name, array in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                entry.writelines(npy.parts(array))


def read_about(path: Path) -> ModelFacts:
    with _archive(path) as (about, _):
        inputs = dict(about.get("inputs", {}))
        return ModelFacts(
            bytes.fromhex(about["id"]), int(about["round"]), inputs, about["version"] > 1
        )


def read_model(path: Path) -> Arrays:
    """Return the arrays, read-only."""
    with _archive(path) as (about, archive):
        return {
            name: npy.view(archive.read(f"arr_{index}.npy"))
            for index, name in enumerate(about["names"])
        }


def write_ending(folder: Path, model_id: bytes, last_round: int, evaluation: Metrics) -> None:
    fields = {"model": model_id.hex(), "last_round": last_round, "evaluation": dict(evaluation)}
    storage.write_document(folder / ENDING_NAME, "final-model", _ENDING_VERSION, fields)


def read_ending(folder: Path) -> FinalMark | None:
    if not (path := folder / ENDING_NAME).exists():
        return None
    fields = storage.read_document(path, "final-model", _ENDING_VERSION)
    try:
        model_id, evaluation = bytes.fromhex(fields["model"]), dict(fields["evaluation"])
        return FinalMark(model_id, int(fields["last_round"]), evaluation)
    except (KeyError, TypeError, ValueError):
        raise storage.damaged(path, "final-model") from None


def drop_ending_before(folder: Path, number: int) -> None:
    """A training that has gone on past its ending has no final model."""
    with suppress(StorageError):  # The next ending replaces a damaged one.
        if (ending := read_ending(folder)) and ending.last_round < number:
            (folder / ENDING_NAME).unlink(missing_ok=True)


@contextmanager
def _archive(path: Path) -> Iterator[tuple[dict[str, Any], zipfile.ZipFile]]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                about = json.loads(npy.view(archive.read("about.npy")).tobytes())
                if about["version"] != 1:
                    storage.require_version(path, about["version"], _VERSION)
                yield about, archive
        except _DAMAGE:
            raise storage.damaged(path, "model") from None
