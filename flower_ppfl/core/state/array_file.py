"""Arrays that only we read back: a line of JSON, then the raw values, mapped and not loaded."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.layout import ArraySpec, Layout
from flower_ppfl.core.protocol.models import raw_values, unpack_arrays
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.errors import MalformedError

_VERSION = 1
_ALIGNMENT = 64


def write_arrays(path: Path, kind: str, arrays: Arrays, about: Mapping[str, Any]) -> None:
    specs = [[spec.name, spec.dtype, spec.shape] for spec in Layout.of(arrays).arrays]
    line = storage.document_line(kind, _VERSION, {"arrays": specs, **about})
    with storage.atomic_file(path) as file:
        file.write(b" " * (-len(line) % _ALIGNMENT) + line)
        file.writelines(raw_values(arrays))


def read_arrays(path: Path, kind: str) -> tuple[Arrays, dict[str, Any]]:
    with path.open("rb") as file:
        about = storage.parse_document(path, line := file.readline(), kind, _VERSION)
        values = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[len(line) :]
    try:
        layout = Layout(
            tuple(ArraySpec(n, dtype, tuple(shape)) for n, dtype, shape in about["arrays"])
        )
        return unpack_arrays(layout, values), about
    except (KeyError, TypeError, ValueError, MalformedError):
        raise storage.damaged(path, kind) from None
