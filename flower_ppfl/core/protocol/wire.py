"""The one encoding of each message, derived from its dataclass.

A frame is ``PPFL``, a version byte and the fields in order. Integers are 8 bytes, big-endian;
floats are finite doubles; booleans, enum members and union tags are one byte; bytes, text and
tuples carry a 4-byte length unless their size is fixed. Whatever decodes re-encodes to the same
bytes, so a signature or hash over a frame covers exactly one message.
"""

import dataclasses
import enum
import math
import struct
import types
import typing
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar

from flower_ppfl.errors import DataError, MalformedError

VERSION = 3
MAX_FRAME_BYTES = 32 * 2**20
_MAGIC = b"PPFL"

T = TypeVar("T")


class VersionError(MalformedError):
    """The frame is of another version of the protocol."""


@dataclasses.dataclass(frozen=True)
class Size:
    """The most bytes or items that a field may have, or its exact size."""

    limit: int
    exact: bool = False


_DEFAULT_SIZE = Size(65_535)


def encode(message: object, version: int = VERSION) -> bytes:
    """Return a message's frame."""
    out = bytearray(_MAGIC + bytes([version]))
    kind: type = type(message)
    _codec(kind).write(message, out)
    return bytes(out)


def with_version(frame: bytes, version: int) -> bytes:
    """Return the same fields as a frame of another version."""
    return _MAGIC + bytes([version]) + frame[len(_MAGIC) + 1 :]


def has_version(frame: bytes, version: int) -> bool:
    return frame.startswith(_MAGIC + bytes([version]))


def decode(kind: type[T], frame: bytes, version: int = VERSION) -> T:
    """Parse a frame, or raise `MalformedError`. No length is believed before it is checked."""
    if len(frame) > MAX_FRAME_BYTES:
        raise MalformedError(f"a message is larger than {MAX_FRAME_BYTES} bytes")
    reader = _Reader(frame)
    if reader.take(len(_MAGIC)) != _MAGIC:
        raise MalformedError("the bytes are not a flower-ppfl message")
    if (found := reader.number(1)) != version:
        raise VersionError(
            f"the peer speaks protocol version {found}, and this side version {version}; "
            "install the same release of flower-ppfl on both"
        )
    hint: type = kind
    message: T = _codec(hint).read(reader)
    if reader.remaining:
        raise MalformedError("a message has trailing bytes")
    return message


class _Reader:
    def __init__(self, frame: bytes) -> None:
        self._frame, self._at = frame, 0
        self.remaining = len(frame)

    def take(self, size: int) -> bytes:
        if size > self.remaining:
            raise MalformedError("a message is cut short")
        start = self._at
        self._at += size
        self.remaining -= size
        return self._frame[start : self._at]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def pick(self, choices: Sequence[T]) -> T:
        if (index := self.number(1)) >= len(choices):
            raise MalformedError("a message has an unknown tag")
        return choices[index]

    def length(self, size: Size) -> int:
        length = size.limit if size.exact else self.number(4)
        # Every item takes at least a byte.
        if length > size.limit or length > self.remaining:
            raise MalformedError("a message states a length past its end or its limit")
        return length


class _Codec(NamedTuple):
    write: Callable[[Any, bytearray], None]
    read: Callable[[_Reader], Any]


def _codec_for_field(hint: Any, size: Size = _DEFAULT_SIZE) -> _Codec:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _codec_for_field(*arguments)
    if origin in (types.UnionType, typing.Union):
        return _union(arguments)
    if origin is tuple:
        return _tuple(_codec_for_field(arguments[0]), size)
    if hint is bytes:
        return _bytes(size)
    if hint is str:
        return _text(size)
    return _codec(hint)


@cache
def _codec(kind: type) -> _Codec:
    if kind is types.NoneType:
        return _Codec(lambda value, out: None, lambda reader: None)
    if kind is bool:
        return _choice([False, True])
    if kind is int:
        return _Codec(lambda value, out: out.extend(value.to_bytes(8)), lambda r: r.number(8))
    if kind is float:
        return _Codec(lambda value, out: out.extend(struct.pack(">d", value)), _read_float)
    if issubclass(kind, enum.Enum):
        return _choice(list(kind))
    return _record(kind)


def _read_float(reader: _Reader) -> float:
    value: float = struct.unpack(">d", reader.take(8))[0]
    if not math.isfinite(value):
        raise MalformedError("a message has a number that is not finite")
    return value


def _write_length(length: int, size: Size, out: bytearray) -> None:
    if length > size.limit or (size.exact and length != size.limit):
        raise MalformedError(f"a field of size {length} does not fit its size of {size.limit}")
    if not size.exact:
        out.extend(length.to_bytes(4))


def _choice(choices: Sequence[Any]) -> _Codec:
    return _Codec(lambda value, out: out.append(choices.index(value)), lambda r: r.pick(choices))


def _bytes(size: Size) -> _Codec:
    def write(value: bytes, out: bytearray) -> None:
        _write_length(len(value), size, out)
        out.extend(value)

    return _Codec(write, lambda reader: reader.take(reader.length(size)))


def _text(size: Size) -> _Codec:
    raw = _bytes(size)

    def read(reader: _Reader) -> str:
        try:
            return str(raw.read(reader), "utf-8")
        except UnicodeDecodeError:
            raise MalformedError("a message has text that is not UTF-8") from None

    return _Codec(lambda value, out: raw.write(value.encode(), out), read)


def _tuple(item: _Codec, size: Size) -> _Codec:
    def write(values: Sequence[Any], out: bytearray) -> None:
        _write_length(len(values), size, out)
        for value in values:
            item.write(value, out)

    return _Codec(write, lambda r: tuple([item.read(r) for _ in range(r.length(size))]))


def _union(hints: Sequence[Any]) -> _Codec:
    codecs = [_codec_for_field(hint) for hint in hints]
    kinds = [getattr(hint, "__origin__", hint) for hint in hints]  # Without any `Annotated`.

    def write(value: Any, out: bytearray) -> None:
        out.append(index := kinds.index(type(value)))
        codecs[index].write(value, out)

    return _Codec(write, lambda reader: reader.pick(codecs).read(reader))


def _record(kind: type) -> _Codec:
    hints = typing.get_type_hints(kind, include_extras=True)
    fields = {field.name: _codec_for_field(hints[field.name]) for field in dataclasses.fields(kind)}

    def write(value: Any, out: bytearray) -> None:
        for name, codec in fields.items():
            codec.write(getattr(value, name), out)

    def read(reader: _Reader) -> Any:
        try:
            return kind(*[codec.read(reader) for codec in fields.values()])
        except DataError:
            raise MalformedError(f"a message has an impossible {kind.__name__}") from None

    return _Codec(write, read)
