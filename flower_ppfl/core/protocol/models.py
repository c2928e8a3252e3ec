"""The global model as it travels: a header, and a body that is plain or an aggregate."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.messages import ModelHeader, Origin
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.errors import MalformedError


@dataclass(frozen=True, repr=False)
class GlobalModel:
    """The header stays encoded: it lists the cohort, and goes to every node."""

    frame: bytes
    body: bytes

    @classmethod
    def plain(cls, arrays: Arrays) -> Self:
        return cls.of(Layout.of(arrays), None, pack_arrays(arrays))

    @classmethod
    def of(cls, layout: Layout, origin: Origin | None, body: bytes) -> Self:
        return cls(wire.encode(ModelHeader(layout, origin, body_digest(body))), body)

    @cached_property
    def header(self) -> ModelHeader:
        return wire.decode(ModelHeader, self.frame)

    @cached_property
    def id(self) -> bytes:
        return digest("model", self.frame)

    @property
    def encrypted(self) -> bool:
        return self.header.origin is not None

    @property
    def generation(self) -> int:
        return self.header.origin.attempt.generation if self.header.origin else 0

    def require_intact(self) -> None:
        if body_digest(self.body) != self.header.body:
            raise MalformedError("the global model was damaged on its way")

    def plain_arrays(self) -> Arrays:
        self.require_intact()
        return unpack_arrays(self.header.layout, self.body)


def body_digest(body: bytes) -> bytes:
    return digest("body", body)


def layout_digest(layout: Layout) -> bytes:
    return digest("layout", wire.encode(layout))


def pack_arrays(arrays: Arrays) -> bytes:
    """Join the arrays' values, little-endian and in row order."""
    return b"".join(
        np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).data
        for array in arrays.values()
    )


def unpack_arrays(layout: Layout, body: bytes) -> Arrays:
    """Undo `pack_arrays`. The arrays are read-only views of ``body``."""
    dtypes = [np.dtype(spec.dtype).newbyteorder("<") for spec in layout.arrays]
    specs = list(zip(layout.arrays, dtypes, strict=True))
    if len(body) != sum(spec.size * dtype.itemsize for spec, dtype in specs):
        raise MalformedError("a plain model does not have the size of its layout")
    arrays, offset = {}, 0
    for spec, dtype in specs:
        arrays[spec.name] = np.frombuffer(body, dtype, spec.size, offset).reshape(spec.shape)
        offset += spec.size * dtype.itemsize
    return arrays
