"""The CSV file for auditors.

Spreadsheets round numbers and respell dates, so beside the readable cells each row carries its
record's exact bytes, as text that they leave alone. The name of that column says what the file
covers, which keeps the file a plain table that survives sorting and the loss of every row. The
organisation signs that name, so that nobody else can narrow it to hide a period's removal.
"""

import binascii
import re
from collections.abc import Mapping
from functools import lru_cache

from eth_keys.datatypes import Signature
from eth_keys.exceptions import BadSignature

from flower_ppfl.audit.leaves import Leaf
from flower_ppfl.chain.accounts import Account, keccak256
from flower_ppfl.errors import MalformedError
from flower_ppfl.records.names import folded
from flower_ppfl.records.times import format_time

# Version 2 adds rows for later labels. A file without any stays readable for older auditors.
WITHOUT_LABELS, VERSION = 1, 2
BEFORE_SIGNALS = ("time", "device", "label")
AFTER_SIGNALS = ("set", "noised", "block", "source", "position")

_TITLE = re.compile(r"proof \(flower-ppfl/export ([^()]+)\)", re.IGNORECASE)
_PROOF = re.compile(r"batch(\d{1,18}):([A-Za-z0-9+/=]+)")
_PLAIN = re.compile(
    r"0$|[1-9]\d{0,8}$|(?!(true|false)$)"
    r"(?!(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[^a-z]*\d)[^\W\d_]",
    re.IGNORECASE,
)
# A data frame takes these for a missing value or a number.
_NOT_TEXT = {"na", "n/a", "nan", "none", "null", "inf", "infinity"}
# A spreadsheet that splits on another separator would start a cell here.
_INNER_FORMULA = re.compile(r"(?<=[,;|\t\r\n])(?=[\s\"]*[-=+@'])")


def title(fields: Mapping[str, object], account: Account, *, labels: bool) -> str:
    """Return the name of the proof column."""
    statement = _statement({"version": VERSION if labels else WITHOUT_LABELS, **fields})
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
            batch, data = int(found[1]), binascii.a2b_base64(found[2])
            if proof_cell(batch, data) == found[0]:
                return batch, data
        except binascii.Error:
            pass
    raise MalformedError("This is not the proof of a record.")


def readable_fields(leaf: Leaf) -> dict[str, str | float]:
    """Return what each readable column says of a record. Other columns are empty."""
    fields: dict[str, str | float] = {
        "time": format_time(leaf.time),
        "device": leaf.device,
        "label": leaf.label,
        **{signal_column(name): value for name, value in leaf.values.items()},
        "set": "test" if leaf.test else "training",
        "noised": "yes" if leaf.noised else "no",
        "block": str(leaf.block),
        "source": leaf.source,
        "position": str(leaf.position) if leaf.source else "",
    }
    if leaf.added is not None:
        fields |= {"set": f"label added {format_time(leaf.added)}", "noised": "", "block": ""}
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
def signal_column(name: str) -> str:
    """Name a signal's column, apart from every other column and safe in a spreadsheet."""
    key = folded(name)
    taken = key in BEFORE_SIGNALS + AFTER_SIGNALS or key.startswith(("signal:", "proof"))
    return as_text(f"signal: {name}") if taken or as_text(name) != name else name
