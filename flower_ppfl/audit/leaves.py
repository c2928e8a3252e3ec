"""The canonical bytes of a record, of a label that came later, and of a void."""

import struct
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

from sqlalchemy import FromClause, literal, null

from flower_ppfl.errors import MalformedError
from flower_ppfl.records import schema
from flower_ppfl.records.store import damaged, parse_readings
from flower_ppfl.records.times import EARLIEST, LATEST

# The last three forms also hold a machine and a revision.
_RECORD, _LABEL, _MACHINE_RECORD, _MACHINE_LABEL, _VOID = range(1, 6)
_OWN = struct.Struct(f">B{schema.SALT_BYTES}sqq")  # Form, salt, time, position.
_KIND = struct.Struct(">BBIH")  # Test, noised, block, the number of signals.
_REVISION = struct.Struct(">I")
_ADDED = struct.Struct(">q")
_COUNT = slice(_OWN.size + _KIND.size - 2, _OWN.size + _KIND.size)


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
    #: For a later label or a void, when it was added. Such a leaf has no values, and zeros for
    #: test, noised and block.
    added: int | None = None
    machine: str = ""
    revision: int = 0
    #: It voids its record, and ``label`` is the reason.
    void: bool = False

    @property
    def extended(self) -> bool:
        """Whether it needs a form that versions 1 and 2 of the store lacked."""
        return bool(self.machine or self.revision or self.void)

    @property
    def training_readings(self) -> int:
        return 0 if self.test else self.block

    def encode(self) -> bytes:
        """Return the bytes to hash, which depend on no database and no order of signals."""
        salt, time, device, source, position, label, test, noised, block, values, added = self[:11]
        try:
            if len(salt) != schema.SALT_BYTES or not EARLIEST <= time < LATEST:
                raise ValueError
            form, kind, in_order, pack = _shape(
                test, noised, block, device, source, label, tuple(values), added is None, *self[11:]
            )
            data = pack(form, salt, time, position, kind, *in_order(values))
            if added is None:
                return data
            if not EARLIEST <= added < LATEST:
                raise ValueError
            return data + _ADDED.pack(added)
        except (AttributeError, TypeError, ValueError, struct.error):
            raise MalformedError("A field has a value that no record can have.") from None

    @staticmethod
    def decode(data: bytes) -> "Leaf":
        """Invert `encode`. No other bytes give the same leaf."""
        try:
            form, salt, time, position = _OWN.unpack_from(data)
            test, noised, block, count = _KIND.unpack_from(data, _OWN.size)
            start, revision = _OWN.size + _KIND.size, 0
            is_record, extended = form in (_RECORD, _MACHINE_RECORD), form > _LABEL
            end = len(data) - (8 * count if is_record else _ADDED.size)
            if extended:
                (revision,), start = _REVISION.unpack_from(data, start), start + _REVISION.size
            machine, device, source, label, *names = [""] * (not extended) + _texts(data[start:end])
            values, added = {}, None
            if is_record:
                values = dict(zip(names, struct.unpack(f">{count}d", data[end:]), strict=True))
            else:
                (added,) = _ADDED.unpack(data[end:])
            own = salt, time, device, source, position, label, test, noised, block, values
            leaf = Leaf(*own, added, machine, revision, form == _VOID)
            if leaf.encode() == data:
                return leaf
        except (ValueError, struct.error):
            pass
        raise MalformedError("These are not the bytes of a record.")


def shared_part(data: bytes) -> bytes:
    """Return a leaf's bytes without its salt, time, position and values, which vary freely."""
    return data[:1] + data[_OWN.size : len(data) - 8 * int.from_bytes(data[_COUNT])]


def varying_part(data: bytes) -> struct.Struct:
    """Return what unpacks the time, position and values of any leaf with this `shared_part`."""
    count = int.from_bytes(data[_COUNT])
    return struct.Struct(f">{1 + schema.SALT_BYTES}xqq{len(data) - _OWN.size - 8 * count}x{count}d")


def leaf_columns(table: FromClause) -> list[Any]:
    """Return what to select first, from records, later labels or voids, for `stored_leaf`."""
    void = "reason" in table.c
    first = table.c["id", "salt", "time", "device", "source", "position"]
    if "readings" in table.c:
        middle = [*table.c["label", "test", "noised", "block", "readings"], null()]
    else:
        nothing = literal(0), literal(0), literal(0), literal("{}")
        middle = [table.c["reason" if void else "label"], *nothing, table.c.added]
    return [*first, *middle, *table.c["machine", "revision"], literal(int(void))]


def stored_leaf(row: Any) -> tuple[Leaf, bytes]:
    """Return a row of `leaf_columns` as a leaf and as its bytes."""
    number, *fields, void = row[:15]
    fields[5], fields[9] = fields[5] or "", parse_readings(number, fields[9])
    leaf = Leaf._make((*fields, bool(void)))
    try:
        return leaf, leaf.encode()
    except MalformedError:
        what = "Void" if void else "Record" if leaf.added is None else "Later label"
        raise damaged(number, what) from None


@lru_cache(maxsize=4096)
def _shape(
    test: int,
    noised: int,
    block: int,
    device: str,
    source: str,
    label: str,
    names: tuple[str, ...],
    is_record: bool,
    machine: str,
    revision: int,
    void: bool,
) -> tuple[int, bytes, Callable[[Mapping[str, float]], Iterable[float]], Callable[..., bytes]]:
    """Return what leaves of one kind share: their form, middle bytes, values' order and packer."""
    if test | noised > 1 or (void if is_record else test or noised or block or names):
        raise ValueError
    order = sorted(names)
    kind, texts = _KIND.pack(test, noised, block, len(order)), [device, source, label, *order]
    form = _RECORD if is_record else _LABEL
    if (machine, revision, void) != ("", 0, False):
        form = _VOID if void else _MACHINE_RECORD if is_record else _MACHINE_LABEL
        kind, texts = kind + _REVISION.pack(revision), [machine, *texts]
    kind += b"".join(struct.pack(">H", len(text)) + text for text in map(str.encode, texts))
    in_order = itemgetter(*order) if len(order) > 1 else methodcaller("values")
    return form, kind, in_order, struct.Struct(f"{_OWN.format}{len(kind)}s{len(order)}d").pack


@lru_cache(maxsize=256)
def _texts(packed: bytes) -> list[str]:
    texts, at = [], 0
    while at < len(packed):
        (size,) = struct.unpack_from(">H", packed, at)
        texts.append(packed[at + 2 : at + 2 + size].decode())
        at += 2 + size
    return texts
