"""The roster: the identity keys that an operator accepts, each with a name."""

import re
from collections.abc import Mapping
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError

_VERSION = 1


def parse_identity(text: str) -> bytes:
    if not (match := re.fullmatch(r"(?:0x)?([0-9a-f]{64})", text.strip().lower())):
        raise ConfigError(
            f"{text[:80]!r} is not an identity key. "
            "Use the 64 hex digits that `flower-ppfl identity` prints on that node."
        )
    return bytes.fromhex(match[1])


def read_roster(path: Path) -> dict[bytes, str]:
    """Return each identity key's name."""
    nodes = storage.read_document(path, "roster", _VERSION).get("nodes")
    if not isinstance(nodes, dict):
        raise storage.damaged(path, "roster")
    return {parse_identity(str(key)): name for name, key in nodes.items()}


def write_roster(path: Path, roster: Mapping[bytes, str]) -> None:
    nodes = {name: key.hex() for key, name in roster.items()}
    storage.write_document(path, "roster", _VERSION, {"nodes": nodes})
