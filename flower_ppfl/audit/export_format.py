"""The CSV file for auditors.

Spreadsheets round numbers and respell dates, so beside the readable cells each row carries its
record's exact bytes, as text that they leave alone. The name of that column says what the file
covers, which keeps the file a plain table that survives sorting and the loss of every row. The
organisation signs that name, so that nobody else can narrow it to hide a period's removal.
"""

import binascii
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from struct import Struct
from typing import Any

from eth_keys.datatypes import Signature
from eth_keys.exceptions import BadSignature

from flower_ppfl.audit.leaves import Leaf, shared_part, varying_part
from flower_ppfl.chain.accounts import Signer, keccak256
from flower_ppfl.errors import MalformedError
from flower_ppfl.records.names import folded
from flower_ppfl.records.readings import written
from flower_ppfl.records.times import EARLIEST, LATEST, format_time

# Version 2 adds later labels, and version 3 machines, voids and further stores. A file has the
# lowest that it can, and so stays readable for older auditors.
PLAIN, WITH_LABELS, VERSION = 1, 2, 3
BEFORE_SIGNALS = ("time", "device", "label")
AFTER_SIGNALS = ("set", "noised", "block", "source", "position")
_SHAPES_KEPT = 4096

_TITLE = re.compile(r"proof \(flower-ppfl/export ([^()]+)\)", re.IGNORECASE)
_PROOF = re.compile(r"batch(0|[1-9][0-9]{0,17}):(.+)")
_PLAIN = re.compile(
    r"0$|[1-9]\d{0,8}$|(?!(true|false)$)"
    r"(?!(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[^a-z]*\d)[^\W\d_]",
    re.IGNORECASE,
)
# A data frame takes these for a missing value or a number.
_NOT_TEXT = {"na", "n/a", "nan", "none", "null", "inf", "infinity"}
# A spreadsheet that splits on another separator would start a cell here.
_INNER_FORMULA = re.compile(r"(?<=[,;|\t\r\n])(?=[\s\"]*[-=+@'])")


def columns(signals: Sequence[str], *, extended: bool) -> list[str]:
    """Return the names of the readable columns. ``extended`` is for a file of version 3."""
    names = [*BEFORE_SIGNALS, *signals, *AFTER_SIGNALS]
    return [names[0], "machine", *names[1:], "revision"] if extended else names


class RowCells:
    """Gives the cells that an export has for a leaf, working out only once what leaves share.

    ``names`` is the file's header, and ``spell`` is applied to each cell of text.
    """

    def __init__(
        self, names: Sequence[str], proof: int, *, extended: bool, spell: Callable[[str], str] = str
    ) -> None:
        self._place = {folded(name): n for n, name in reversed(list(enumerate(names)))}
        self._width, self._proof = len(names), proof
        self._extended, self._spell = extended, spell
        self._shapes: dict[bytes, tuple[Leaf, Struct, list[str], Any]] = {}

    def of(self, data: bytes, proof: str) -> tuple[Leaf, int, list[str] | None, list[str]]:
        """Return a leaf like this one, and this one's time, cells and numbers.

        There are no cells if the header lacks a column for it.
        """
        shape = self._shapes.get(key := shared_part(data))
        if shape is None or shape[1].size != len(data):
            if len(self._shapes) == _SHAPES_KEPT:
                self._shapes.clear()
            shape = self._shapes[key] = self._shape(data)
        like, varying, shared, pick = shape
        time, position, *values = varying.unpack(data)
        if not EARLIEST <= time < LATEST:
            raise MalformedError("No record has such a time.")
        numbers = written(values).split(",") if values else []
        own = [format_time(time), str(position), proof, *numbers, *shared]
        return like, time, pick and list(pick(own)), numbers

    def _shape(self, data: bytes) -> tuple[Leaf, Struct, list[str], Any]:
        leaf, shared = Leaf.decode(data), [""]
        own = {"time": 0, "position": 1} if leaf.source else {"time": 0}
        own |= {signal_column(name, self._extended): n for n, name in enumerate(leaf.values, 3)}
        # For each column, where its cell is in the list that `of` makes.
        order = [empty := 3 + len(leaf.values)] * self._width
        order[self._proof] = 2
        for name, value in readable_fields(leaf, self._extended).items():
            column = self._place.get(folded(name), self._proof)
            if order[column] != empty:
                return leaf, varying_part(data), shared, None
            order[column] = own.get(name, empty + len(shared))
            shared.append(self._spell(as_cell(name, value)))
        return leaf, varying_part(data), shared, itemgetter(*order)


def title(fields: Mapping[str, object], account: Signer) -> str:
    """Return the name of the proof column."""
    statement = _statement(fields)
    return f"proof ({statement} signature={account.sign(_digest(statement)).hex()})"


def is_signed(claim: Mapping[str, str], organisation: str) -> bool:
    """Tell whether the fields of `parse_title` are as this address signed them."""
    digest = _digest(_statement({key: claim[key] for key in claim if key != "signature"}))
    try:
        raw = bytes.fromhex(claim["signature"])
        r, s, parity = int.from_bytes(raw[:32]), int.from_bytes(raw[32:64]), raw[64] - 27
        signature = Signature(vrs=(parity, r, s))
        return (
            signature.recover_public_key_from_msg_hash(digest).to_checksum_address() == organisation
        )
    except (LookupError, ValueError, BadSignature):
        return False


def _statement(fields: Mapping[str, object]) -> str:
    return " ".join(["flower-ppfl/export", *(f"{key}={value}" for key, value in fields.items())])


def _digest(statement: str) -> bytes:
    """Hash as EIP-191 says for a message, which no contract or chain takes for anything else."""
    text = statement.lower().encode()
    return keccak256(b"\x19Ethereum Signed Message:\n%d%b" % (len(text), text))


def parse_title(cell: str) -> dict[str, str] | None:
    """Return the fields of `title`, or None for any other cell."""
    found = _TITLE.fullmatch(cell.strip())
    if found is None:
        return None
    return {key.lower(): value for key, _, value in (p.partition("=") for p in found[1].split())}


def proof_cell(batch: int, data: bytes) -> str:
    return f"batch{batch}:{binascii.b2a_base64(data, newline=False).decode()}"


def parse_proof(cell: str) -> tuple[int, bytes]:
    """Invert `proof_cell`."""
    if found := _PROOF.fullmatch(cell.strip()):
        try:
            data = binascii.a2b_base64(encoded := found[2].encode("ascii"))
            if binascii.b2a_base64(data, newline=False) == encoded:
                return int(found[1]), data
        except ValueError:
            pass
    raise MalformedError("This is not the proof of a record.")


def readable_fields(leaf: Leaf, extended: bool = False) -> dict[str, str | float]:
    """Return what each readable column says of a record. Other columns are empty."""
    extended = extended or leaf.extended
    fields: dict[str, str | float] = {
        "time": format_time(leaf.time),
        **({"machine": leaf.machine} if extended else {}),
        "device": leaf.device,
        "label": leaf.label,
        **{signal_column(name, extended): value for name, value in leaf.values.items()},
        "set": "test" if leaf.test else "training",
        "noised": "yes" if leaf.noised else "no",
        "block": str(leaf.block),
        "source": leaf.source,
        "position": str(leaf.position) if leaf.source else "",
        **({"revision": str(leaf.revision)} if extended else {}),
    }
    if leaf.added is not None:
        event = f"{'voided' if leaf.void else 'label added'} {format_time(leaf.added)}"
        fields |= {"set": event, "noised": "", "block": ""}
    return fields


def as_cell(column: str, value: str | float) -> str:
    if isinstance(value, float):
        return repr(value)
    if value.lower() in _NOT_TEXT:
        return f"'{value}"
    return value if column in ("time", "position") else as_text(value)


@lru_cache(maxsize=4096)
def as_text(text: str) -> str:
    """Keep a spreadsheet from taking a name for a formula, a number or a date."""
    text = _INNER_FORMULA.sub("'", text)
    return text if not text or _PLAIN.match(text) else f"'{text}"


@lru_cache(maxsize=4096)
def signal_column(name: str, extended: bool) -> str:
    """Name a signal's column, apart from every other column and safe in a spreadsheet."""
    key = folded(name)
    taken = key in columns((), extended=extended) or key.startswith(("signal:", "proof"))
    return as_text(f"signal: {name}") if taken or as_text(name) != name else name
