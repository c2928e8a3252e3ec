"""Prove one record, showing nothing of the others but how many share its root."""

import os
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, select

from flower_ppfl.audit.anchoring import own_account
from flower_ppfl.audit.batches import batch_tree
from flower_ppfl.audit.export_format import readable_fields
from flower_ppfl.audit.exporting import require_free
from flower_ppfl.audit.leaves import LEAF_COLUMNS, Leaf, stored_leaf
from flower_ppfl.audit.merkle import leaf_hash, verify_inclusion
from flower_ppfl.audit.periods import Span
from flower_ppfl.audit.verdict import Periods, Verdict, claimed_organisation, origin
from flower_ppfl.chain.connection import Chain, open_chain
from flower_ppfl.core import storage
from flower_ppfl.errors import DataError, MalformedError, VerificationError
from flower_ppfl.records import open_store, schema
from flower_ppfl.records.times import format_time, microseconds

_KIND, _VERSION = "proof", 1
_MAX_FILE = 2**22


def prove(
    folder: str | os.PathLike[str],
    path: str | os.PathLike[str],
    record: int | datetime,
    db: str | None = None,
    *,
    device: str | None = None,
    chain: Chain | None = None,
) -> None:
    """Write one record and its Merkle path as JSON, for `audit_proof`.

    Parameters
    ----------
    folder, db, chain
        As for `anchor`.
    path
        The file to write.
    record
        The record's id in the store, or its time.
    device
        Its device, if several have a record at that time.
    """
    require_free(Path(path))
    with open_store(folder, db) as store, store.reading() as connection:
        row = _one_record(connection, record, device)
        if row.batch is None:
            raise DataError("That record is not anchored yet. Run flower-ppfl anchor first.")
        tree = batch_tree(connection, row.batch)
    chain, address, root = (
        chain or open_chain(create=False),
        own_account(folder).address,
        tree.root(),
    )
    if all(anchor.root != root for anchor in chain.roots.anchors(address)):
        raise DataError(
            "The records of that period match no anchor. Run flower-ppfl anchor, then audit."
        )
    leaf, data = stored_leaf(row)
    index, steps = tree.proof(data)
    fields = {
        **origin(chain, address),
        "record": {**leaf._asdict(), "salt": leaf.salt.hex(), "time": format_time(leaf.time)},
        "root": f"0x{root.hex()}",
        "index": index,
        "path": [f"0x{step.hex()}" for step in steps],
    }
    storage.write_document(Path(path).absolute(), _KIND, _VERSION, fields)


def audit_proof(
    path: str | os.PathLike[str], *, organisation: str | None = None, chain: Chain | None = None
) -> Verdict:
    """Check a file that `prove` wrote, both here and in the contract.

    ``organisation`` and ``chain`` are as for `audit_export`.
    """
    if Path(path).stat().st_size > _MAX_FILE:
        raise storage.damaged(Path(path), _KIND)
    document = storage.read_document(Path(path), _KIND, _VERSION)
    try:
        claim = {key: str(document[key]) for key in ("chain", "registry", "organisation")}
        record = document["record"]
        leaf = Leaf(
            **record | {"salt": _unhex(record["salt"]), "time": microseconds(record["time"])}
        )
        hashed, index = leaf_hash(leaf.encode()), document["index"]
        root, steps = _unhex(document["root"]), [_unhex(step) for step in document["path"]]
        if type(index) is not int:
            raise TypeError
    except (AttributeError, KeyError, TypeError, ValueError, MalformedError):
        raise storage.damaged(Path(path), _KIND) from None
    chain = chain or open_chain(create=False)
    verdict = Verdict(claimed_organisation(claim, chain, organisation))
    anchors = chain.roots.anchors(verdict.organisation)
    try:
        anchor = next((anchor for anchor in anchors if anchor.root == root), None)
        if anchor is None or leaf.time not in Span.of(anchor):
            raise VerificationError("No anchor has that root and the record's time.")
        verify_inclusion(hashed, index, anchor.count, steps, root)
        chain.roots.verify(verdict.organisation, root, hashed, index, steps)
    except VerificationError as error:
        period = Periods(anchors).name(leaf.time)
        verdict.findings.append(f"{period}: the record was changed or added. {error}")
        return verdict
    verdict.anchors, verdict.records, verdict.span = 1, 1, Span.of(anchor)
    verdict.anchored_by = anchor.time
    shown = (f"{name!r}: {value!r}" for name, value in readable_fields(leaf).items() if value != "")
    verdict.notes.append(", ".join(shown))
    return verdict


def _one_record(connection: Connection, record: int | datetime, device: str | None) -> Any:
    table = schema.records.c
    query = select(*LEAF_COLUMNS, table.batch).limit(10)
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
        choices = ", ".join(f"{row.id} ({row.device})" for row in rows)
        raise DataError(f"Several records have that time. Give --device, or an id: {choices}.")
    return rows[0]


def _unhex(text: str) -> bytes:
    return bytes.fromhex(text.lower().removeprefix("0x"))
