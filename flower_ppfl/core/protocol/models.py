"""The global model as it travels: a header, and a body that is plain or an aggregate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from flower_ppfl.core.ciphers.layout import DTYPES, Layout
from flower_ppfl.core.ciphers.streams import bulk_digest, digest
from flower_ppfl.core.protocol import headers, old_headers, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import AggregateHeader, Input, ModelHeader, PlainHeader
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.errors import MalformedError

_CHUNK = 2**20
_STORED = {name: np.dtype(name).newbyteorder("<") for name in DTYPES}


@dataclass(frozen=True, repr=False)
class GlobalModel:
    """A model's header, which names its body. Bodies are large, so they are passed separately."""

    frame: bytes

    @classmethod
    def of(cls, header: PlainHeader | AggregateHeader) -> Self:
        return cls(wire.encode(ModelHeader(header), headers.VERSION))

    @classmethod
    def plain(
        cls, arrays: Arrays, server_round: int = 0, inputs: tuple[Input, ...] = ()
    ) -> tuple[Self, bytes]:
        body = pack_arrays(arrays)
        return cls.of(PlainHeader(server_round, Layout.of(arrays), inputs, body_digest(body))), body

    @cached_property
    def header(self) -> PlainHeader | AggregateHeader:
        old = old_headers.read_header(self.frame)
        return old or wire.decode(ModelHeader, self.frame, headers.VERSION).content

    @cached_property
    def id(self) -> bytes:
        return digest("model", self.frame)

    @property
    def aggregate(self) -> AggregateHeader | None:
        return None if isinstance(self.header, PlainHeader) else self.header

    @property
    def layout(self) -> Layout:
        header = self.header
        return header.layout if isinstance(header, PlainHeader) else header.encoding.layout

    @property
    def inputs(self) -> tuple[Input, ...]:
        header = self.header
        return header.inputs if isinstance(header, PlainHeader) else header.encoding.inputs

    @property
    def round(self) -> int:
        header = self.header
        return header.round if isinstance(header, PlainHeader) else header.origin.round

    @property
    def generation(self) -> int:
        return self.aggregate.origin.generation if self.aggregate else 0

    def holds(self, arrays: Arrays) -> bool:
        """Tell whether this is a plain model of exactly these arrays."""
        if self.aggregate or self.layout != Layout.of(arrays):
            return False
        return self.header.body == body_digest(pack_arrays(arrays), self.header.version)

    def require_intact(self, body: bytes) -> None:
        if body_digest(body, self.header.version) != self.header.body:
            raise MalformedError("the global model was damaged on its way")


def empty_model() -> GlobalModel:
    """The starting model of a sum, and of a training that release 0.1 began."""
    return GlobalModel(old_headers.empty_frame())


def body_digest(body: bytes, version: int = headers.VERSION) -> bytes:
    """Hash a body as the header of this version does."""
    return (digest if version < 3 else bulk_digest)("body", body)


def bodies_digest(bodies: m.Bodies) -> bytes:
    return bulk_digest("bodies", *(bodies.get(name, b"") for name in m.Body))


def distance(model: Arrays, previous: Arrays) -> float:
    """Return the L2 norm of the change in the float arrays. A new array changed from zero."""
    total = 0.0
    for name, array in model.items():
        if array.dtype.kind not in "fc":
            continue
        known = name in previous and previous[name].shape == array.shape
        new, old = (
            array.reshape(-1),
            (previous[name] if known else np.zeros_like(array)).reshape(-1),
        )
        for start in range(0, new.size, _CHUNK):
            a, b = new[start : start + _CHUNK], old[start : start + _CHUNK]
            changed = (a != b) & (a == a)  # A mask of infinities or NaN has not moved.
            change = a[changed].astype(np.result_type(a, np.float64)) - b[changed]
            total += float(np.sum(np.abs(change) ** 2))
    return math.sqrt(total)


def raw_values(arrays: Arrays) -> Iterator[memoryview]:
    """Yield each array's bytes, little-endian and in row order."""
    for array in arrays.values():
        yield (
            np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
            .reshape(-1)
            .view(np.uint8)
            .data
        )


def pack_arrays(arrays: Arrays) -> bytes:
    return b"".join(raw_values(arrays))


def unpack_arrays(layout: Layout, body: bytes | memoryview) -> Arrays:
    """Undo `pack_arrays`. The arrays are read-only views of ``body``."""
    if len(body) != sum(spec.size * _STORED[spec.dtype].itemsize for spec in layout.arrays):
        raise MalformedError("a plain model does not have the size of its layout")
    arrays, offset = {}, 0
    for spec in layout.arrays:
        array = np.frombuffer(body, _STORED[spec.dtype], spec.size, offset)
        arrays[spec.name], offset = array.reshape(spec.shape), offset + array.nbytes
    return arrays
