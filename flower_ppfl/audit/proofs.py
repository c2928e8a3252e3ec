"""Prove one record, showing nothing of the others but how many share its root."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, select

from flower_ppfl.audit.anchoring import own_account
from flower_ppfl.audit.export_format import PLAIN, VERSION, WITH_LABELS, readable_fields
from flower_ppfl.audit.exporting import require_free
from flower_ppfl.audit.forest import Forest
from flower_ppfl.audit.leaves import Leaf, leaf_columns, stored_leaf
from flower_ppfl.audit.merkle import leaf_hash, verify_inclusion
from flower_ppfl.audit.periods import Span
from flower_ppfl.audit.stored import batch_rows
from flower_ppfl.audit.verdict import Periods, Verdict, claimed_organisation, origin
from flower_ppfl.chain.connection import Chain, open_chain
from flower_ppfl.core import storage
from flower_ppfl.errors import DataError, MalformedError, VerificationError
from flower_ppfl.records import open_store, schema
from flower_ppfl.records.store import choose_machine
from flower_ppfl.records.times import format_time, microseconds

_KIND = "proof"
_MAX_FILE = 2**22


def prove(
    folder: str | os.PathLike[str],
    path: str | os.PathLike[str],
    record: int | datetime,
    db: str | None = None,
    *,
    machine: str | None = None,
    device: str | None = None,
    chain: Chain | None = None,
) -> None:
    """Write one record, its later labels, any void and their Merkle paths, for `audit_proof`.

    Parameters
    ----------
    folder, db, chain
        As for `anchor`.
    path
        The file to write.
    record
        The record's id in the store, or its time.
    machine, device
        Whose it is, if several have a record at that time.
    """
    require_free(Path(path))
    with open_store(folder, db) as store, store.reading() as connection:
        row = _one_record(connection, record, machine, device)
        rows = [row, *_later_labels(connection, row)]
        if any(row.batch is None for row in rows):
            raise DataError(
                "That record, or a later label or void of it, is not anchored yet. "
                "Run flower-ppfl anchor first."
            )
        own, *labels = (_inclusion(connection, row) for row in rows)
    chain, address = chain or open_chain(create=False), own_account(folder).address
    roots = {f"0x{anchor.root.hex()}" for anchor in chain.roots.anchors(address)}
    if any(inclusion["root"] not in roots for inclusion in (own, *labels)):
        raise DataError(
            "The records of that period match no anchor. Run flower-ppfl anchor, then audit."
        )
    fields = {**origin(chain, address), **own} | ({"labels": labels} if labels else {})
    extended = any(stored_leaf(row)[0].extended for row in rows)
    version = VERSION if extended else WITH_LABELS if labels else PLAIN
    storage.write_document(Path(path).absolute(), _KIND, version, fields)


def audit_proof(
    path: str | os.PathLike[str], *, organisation: str | None = None, chain: Chain | None = None
) -> Verdict:
    """Check a file that `prove` wrote, both here and in the contract.

    ``organisation`` and ``chain`` are as for `audit_export`.
    """
    if Path(path).stat().st_size > _MAX_FILE:
        raise storage.damaged(Path(path), _KIND)
    document = storage.read_document(Path(path), _KIND, VERSION, PLAIN, WITH_LABELS)
    try:
        claim = {key: str(document[key]) for key in ("chain", "registry", "organisation")}
        inclusions = [_parse(part) for part in (document, *document.get("labels", ()))]
    except (AttributeError, KeyError, TypeError, ValueError, MalformedError):
        raise storage.damaged(Path(path), _KIND) from None
    chain = chain or open_chain(create=False)
    verdict = Verdict(claimed_organisation(claim, chain, organisation))
    anchors = chain.roots.anchors(verdict.organisation)
    record, used = inclusions[0][0], []
    try:
        for leaf, root, index, steps in inclusions:
            if (leaf.added is None) != (leaf is record) or _identity(leaf) != _identity(record):
                raise VerificationError("It is not one record with its own later labels.")
            anchor = next((anchor for anchor in anchors if anchor.root == root), None)
            if anchor is None or leaf.time not in Span.of(anchor):
                raise VerificationError("No anchor has that root and the record's time.")
            hashed = leaf_hash(leaf.encode())
            verify_inclusion(hashed, index, anchor.count, steps, root)
            chain.roots.verify(verdict.organisation, root, hashed, index, steps)
            used.append(anchor)
    except VerificationError as error:
        period = Periods(anchors).name(record.time)
        verdict.findings.append(f"{period}: the record was changed or added. {error}")
        return verdict
    verdict.anchors, verdict.span = len(set(used)), Span.of(used[0])
    verdict.voids = sum(bool(leaf.void) for leaf, *_ in inclusions)
    verdict.records, verdict.labels = 1, len(used) - 1 - verdict.voids
    verdict.anchored_by = max(anchor.time for anchor in used)
    for leaf, *_ in inclusions:
        shown = readable_fields(leaf).items()
        verdict.notes.append(", ".join(f"{name!r}: {cell!r}" for name, cell in shown if cell != ""))
    return verdict


def _inclusion(connection: Connection, row: Any) -> dict[str, Any]:
    leaf, data = stored_leaf(row)
    with Forest[int]() as forest:
        for table in schema.tables(connection).anchored:
            for other in batch_rows(connection, table, {row.batch}, *leaf_columns(table)):
                forest.add(row.batch, stored_leaf(other)[1])
        root, (index, steps) = forest.roots()[row.batch], forest.proof(row.batch, data)
    fields = {**leaf._asdict(), "salt": leaf.salt.hex(), "time": format_time(leaf.time)}
    for name, default in Leaf._field_defaults.items():
        if fields[name] == default:
            del fields[name]
    if leaf.added is not None:
        fields["added"] = format_time(leaf.added)
    path = [f"0x{step.hex()}" for step in steps]
    return {"record": fields, "root": f"0x{root.hash.hex()}", "index": index, "path": path}


def _parse(inclusion: Any) -> tuple[Leaf, bytes, int, list[bytes]]:
    """Invert `_inclusion`."""
    fields, index = inclusion["record"], inclusion["index"]
    times = {name: microseconds(fields[name]) for name in ("time", "added") if name in fields}
    leaf = Leaf(**fields | times | {"salt": _unhex(fields["salt"])})
    leaf.encode()
    if type(index) is not int:
        raise TypeError
    return leaf, _unhex(inclusion["root"]), index, [_unhex(step) for step in inclusion["path"]]


def _identity(leaf: Any) -> dict[str, Any]:
    return {name: getattr(leaf, name) for name in schema.IDENTITY}


def _later_labels(connection: Connection, record: Any) -> Sequence[Any]:
    """Return a record's later labels, and then its void."""
    rows: list[Any] = []
    for table in schema.tables(connection).anchored[1:]:
        query = select(*leaf_columns(table), table.c.batch).order_by(table.c.added)
        rows += connection.execute(query.filter_by(**_identity(record)))
    return rows


def _one_record(
    connection: Connection, record: int | datetime, machine: str | None, device: str | None
) -> Any:
    records = schema.tables(connection).records
    table = records.c
    query = select(*leaf_columns(records), table.batch).limit(10)
    if machine is not None:
        query = query.where(table.machine == choose_machine(connection, machine))
    if isinstance(record, datetime):
        query = query.where(table.time == microseconds(record))
    else:
        query = query.where(table.id == record)
    if device is not None:
        query = query.where(table.device == device)
    rows = connection.execute(query).all()
    if not rows:
        raise DataError("There is no such record. Give its time as an export shows it.")
    if len(rows) > 1:
        choices = ", ".join(f"{row.id} ({f'{row.machine} {row.device}'.strip()})" for row in rows)
        raise DataError(
            f"Several records have that time. Give --machine, --device, or an id: {choices}."
        )
    return rows[0]


def _unhex(text: str) -> bytes:
    return bytes.fromhex(text.lower().removeprefix("0x"))
