"""The canonical bytes of a record, and of a label that came later."""

import struct
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

from sqlalchemy import Table, literal, null

from flower_ppfl.errors import MalformedError
from flower_ppfl.records import schema
from flower_ppfl.records.store import damaged, parse_readings
from flower_ppfl.records.times import EARLIEST, LATEST

_RECORD, _LABEL = 1, 2
_OWN = struct.Struct(f">B{schema.SALT_BYTES}sqq")  # Which of the two, salt, time, position.
_KIND = struct.Struct(">BBIH")  # Test, noised, block, the number of signals.
_ADDED = struct.Struct(">q")


class Leaf(NamedTuple):
    """All that an anchor fixes of a record. The salt keeps its hash from being guessed."""

    salt: bytes
    time: int
    device: str
    source: str
    position: int
    label: str
    test: int
    noised: int
    block: int
    values: Mapping[str, float]
    #: For a later label, when it was added. It has no values, and zeros for test, noised and block.
    added: int | None = None

    @property
    def training_readings(self) -> int:
        return 0 if self.test else self.block

    def encode(self) -> bytes:
        """Return the bytes to hash, which depend on no database and no order of signals."""
        salt, time, device, source, position, label, test, noised, block, values, added = self
        try:
            if len(salt) != schema.SALT_BYTES or not EARLIEST <= time < LATEST:
                raise ValueError
            kind, in_order, pack = _shape(test, noised, block, device, source, label, tuple(values))
            if added is None:
                return pack(_RECORD, salt, time, position, kind, *in_order(values))
            if test or noised or block or values or not EARLIEST <= added < LATEST:
                raise ValueError
            return pack(_LABEL, salt, time, position, kind) + _ADDED.pack(added)
        except (AttributeError, TypeError, ValueError, struct.error):
            raise MalformedError("A field has a value that no record can have.") from None

    @staticmethod
    def decode(data: bytes) -> "Leaf":
        """Invert `encode`. No other bytes give the same leaf."""
        try:
            form, salt, time, position = _OWN.unpack_from(data)
            test, noised, block, count = _KIND.unpack_from(data, _OWN.size)
            end = len(data) - (_ADDED.size if form == _LABEL else 8 * count)
            device, source, label, *names = _texts(data[_OWN.size + _KIND.size : end])
            values, added = {}, None
            if form == _LABEL:
                (added,) = _ADDED.unpack(data[end:])
            else:
                values = dict(zip(names, struct.unpack(f">{count}d", data[end:]), strict=True))
            leaf = Leaf(
                salt, time, device, source, position, label, test, noised, block, values, added
            )
            if leaf.encode() == data:
                return leaf
        except (ValueError, struct.error):
            pass
        raise MalformedError("These are not the bytes of a record.")


def leaf_columns(table: Table) -> list[Any]:
    """Return what to select first, from the records or the later labels, for `stored_leaf`."""
    shared = table.c["id", "salt", "time", "device", "source", "position", "label"]
    if table is schema.records:
        return [*shared, *table.c["test", "noised", "block", "readings"], null()]
    return [*shared, literal(0), literal(0), literal(0), literal("{}"), table.c.added]


def stored_leaf(row: Any) -> tuple[Leaf, bytes]:
    """Return a row of `leaf_columns` as a leaf and as its bytes."""
    number, salt, time, device, source, position, label, test, noised, block, text, added = row[:12]
    values = parse_readings(number, text)
    leaf = Leaf(
        salt, time, device, source, position, label or "", test, noised, block, values, added
    )
    try:
        return leaf, leaf.encode()
    except MalformedError:
        raise damaged(number, "Record" if added is None else "Later label") from None


@lru_cache(maxsize=256)
def _shape(
    test: int, noised: int, block: int, device: str, source: str, label: str, names: tuple[str, ...]
) -> tuple[bytes, Callable[[Mapping[str, float]], Iterable[float]], Callable[..., bytes]]:
    """Return what records of one kind share: their middle bytes, values' order and packer."""
    if test | noised > 1:
        raise ValueError
    order = sorted(names)
    texts = (text.encode() for text in (device, source, label, *order))
    kind = _KIND.pack(test, noised, block, len(order))
    kind += b"".join(struct.pack(">H", len(text)) + text for text in texts)
    in_order = itemgetter(*order) if len(order) > 1 else methodcaller("values")
    return kind, in_order, struct.Struct(f"{_OWN.format}{len(kind)}s{len(order)}d").pack


@lru_cache(maxsize=256)
def _texts(packed: bytes) -> list[str]:
    texts, at = [], 0
    while at < len(packed):
        (size,) = struct.unpack_from(">H", packed, at)
        texts.append(packed[at + 2 : at + 2 + size].decode())
        at += 2 + size
    return texts
