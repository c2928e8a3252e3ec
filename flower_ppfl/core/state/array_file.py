"""Arrays that only we read back: a line of JSON, the raw values, and a BLAKE3 hash of both.

The values are mapped and not loaded. Version 1 had no checksum, and is not read: its files were
copies of the server's starting model, or belonged to a session that has ended.
"""

import mmap
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from blake3 import blake3

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.layout import ArraySpec, Layout
from flower_ppfl.core.protocol.models import raw_values, unpack_arrays
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.state.batches import BatchWriter
from flower_ppfl.errors import MalformedError

_VERSION = 2
_ALIGNMENT = 64
_CHECKSUM_BYTES = 32


def write_arrays(path: Path, kind: str, arrays: Arrays, about: Mapping[str, Any]) -> None:
    specs = [[spec.name, spec.dtype, spec.shape] for spec in Layout.of(arrays).arrays]
    line = storage.document_line(kind, _VERSION, {"arrays": specs, **about})
    line = b" " * (-len(line) % _ALIGNMENT) + line
    with storage.atomic_file(path) as file:
        checksum = blake3()
        with closing(BatchWriter(file.write, checksum.update)) as content:
            content.write(line)
            for values in raw_values(arrays):
                content.write(values)
        file.write(checksum.digest())


def read_arrays(path: Path, kind: str) -> tuple[Arrays, dict[str, Any]] | None:
    """Return the arrays and what was stored with them, or None if there is no such file."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        about = storage.parse_document(path, line := file.readline(), kind, _VERSION, 1)
        if about["version"] == 1:
            return None
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    content = data[:-_CHECKSUM_BYTES]
    if blake3(content).digest() != data[-_CHECKSUM_BYTES:]:
        raise storage.damaged(path, kind)
    try:
        layout = Layout(
            tuple(ArraySpec(n, dtype, tuple(shape)) for n, dtype, shape in about["arrays"])
        )
        return unpack_arrays(layout, content[len(line) :]), about
    except (KeyError, TypeError, ValueError, MalformedError):
        raise storage.damaged(path, kind) from None
