"""Keep the noised copy of records that a node holds in arrays, so that it is drawn only once."""

import json
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.errors import DataError

Noised = tuple[NDArray[Any], NDArray[Any] | None]

_KIND, _VERSION = "noised records", 1


def draw_once(
    draw: Callable[[], Noised],
    folder: Path,
    name: str,
    settings: Mapping[str, object],
    readings: NDArray[np.float64],
    labels: list[Any] | None,
) -> Noised:
    """Return what ``draw`` gave the first time for this name and these settings."""

    def fingerprint(salt: bytes) -> bytes:
        # It tells a mix-up from a repeat. It stays on the node, which has the raw records anyway.
        raw = readings.astype("<f8").tobytes(), json.dumps(labels).encode()
        return salt + digest("kept-records", salt, *raw)[:4]

    key = json.dumps([name, settings], default=lambda label: label.item())
    path = folder / "noised" / f"{digest('kept-name', key.encode()).hex()[:32]}.npz"
    with storage.locked(path):
        if not path.exists():
            _save(path, fingerprint(secrets.token_bytes(16)), *draw())
    stored, noised = _load(path)
    if stored != fingerprint(stored[:16]):
        raise DataError(
            f"These records differ from those already noised under the name {name!r}. Pass the "
            "same records in the same order, with no random augmentation, or give new records "
            "a new name, which spends the budget again."
        )
    return noised


def _save(
    path: Path, fingerprint: bytes, values: NDArray[Any], labels: NDArray[Any] | None
) -> None:
    arrays: dict[str, Any] = {"fingerprint": np.frombuffer(fingerprint, np.uint8), "values": values}
    if labels is not None:
        arrays["labels"] = labels
    with storage.atomic_file(path) as file:
        np.savez(file, version=_VERSION, **arrays)


def _load(path: Path) -> tuple[bytes, Noised]:
    try:
        with path.open("rb") as file:
            arrays = dict(np.load(file))
        storage.require_version(path, arrays["version"].item(), _VERSION)
        return arrays["fingerprint"].tobytes(), (arrays["values"], arrays.get("labels"))
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError):
        raise storage.damaged(path, _KIND) from None
