"""A node's identity file."""

import os
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.core.protocol.identity import SEED_BYTES, Identity

_VERSION = 1


def load_identity(folder: Path, *, create: bool = True) -> Identity:
    """Return the identity kept in a folder, making it on first use."""
    path = folder / "identity.json"
    if create and not path.exists():
        fields = {"seed": os.urandom(SEED_BYTES).hex()}
        storage.write_document(path, "identity", _VERSION, fields, replace=False)
    try:
        seed = bytes.fromhex(storage.read_document(path, "identity", _VERSION)["seed"])
    except (KeyError, TypeError, ValueError):
        seed = b""
    if len(seed) != SEED_BYTES:
        raise storage.damaged(path, "identity")
    return Identity(seed)
