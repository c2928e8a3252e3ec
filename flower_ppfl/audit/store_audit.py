"""Check a database against the chain."""

import os
from datetime import datetime

from sqlalchemy import Connection, FromClause, func, select

from flower_ppfl.audit.anchoring import own_account
from flower_ppfl.audit.forest import Forest
from flower_ppfl.audit.history import AnchorHistory
from flower_ppfl.audit.leaves import Leaf, leaf_columns, stored_leaf
from flower_ppfl.audit.periods import Span
from flower_ppfl.audit.stored import stored_batches
from flower_ppfl.audit.verdict import (
    Found,
    FoundBatches,
    Verdict,
    compare,
    contents,
    report_other_stores,
)
from flower_ppfl.chain.accounts import parse_address
from flower_ppfl.chain.connection import Chain, open_chain
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.errors import StorageError
from flower_ppfl.records import open_store, schema
from flower_ppfl.records.names import counted
from flower_ppfl.records.schema import Tables
from flower_ppfl.records.store import stream
from flower_ppfl.records.times import SECOND


def audit_store(
    folder: str | os.PathLike[str],
    db: str | None = None,
    *,
    start: datetime | None = None,
    end: datetime | None = None,
    organisation: str | None = None,
    chain: Chain | None = None,
) -> Verdict:
    """Check that a store holds exactly what its organisation anchored.

    Parameters
    ----------
    folder, db, chain
        As for `anchor`.
    start, end
        Check only the periods that touch this range.
    organisation
        The address whose anchors count; by default the node's.
    """
    span = Span.between(start, end)
    with open_store(folder, db) as store:
        chain = chain or open_chain(create=False)
        address = parse_address(organisation) if organisation else own_account(folder).address
        # Anchoring may go on meanwhile. A root that is on the chain was stored before it was sent.
        history = AnchorHistory(chain.roots.anchors(address))
        with store.reading() as connection:
            return _audit(connection, address, history, history.tag_of(store.id), span)


def _audit(
    connection: Connection, address: str, history: AnchorHistory, tag: str, span: Span
) -> Verdict:
    stored = stored_batches(connection)
    roots = {anchor.root for anchor in history.anchors}
    unsent = {number for number, batch in stored.items() if batch.root not in roots}
    tables = schema.tables(connection)
    found = _found(connection, tables, stored, span)
    verdict = compare(
        address,
        [anchor for anchor in history.of(tag) if span.covers(anchor)],
        [batch for n, batch in found.items() if n not in unsent or batch.root in roots],
    )
    pending = [found[number] for number in unsent & found.keys()]
    labels, voids = sum(one.labels for one in pending), sum(one.voids for one in pending)
    overdue, newer = [sum(one.count for one in pending) - labels - voids, labels, voids], [0, 0, 0]
    for kind, table in enumerate(tables.anchored):
        time = table.c.time
        loose = select(func.count()).where(table.c.batch.is_(None))
        if span != Span():
            loose = loose.where(time >= span.start, time < span.end)
        if verdict.span:
            newer[kind] = connection.scalar(loose.where(time >= verdict.span.end)) or 0
        overdue[kind] += (connection.scalar(loose) or 0) - newer[kind]
    if any(overdue):
        verdict.doubts.append(
            f"{contents(*overdue)} came late or were never anchored, and cannot be "
            "checked. If they are genuine, run flower-ppfl anchor."
        )
    if any(newer):
        said = f" with {contents(0, *newer[1:])}" if any(newer[1:]) else ""
        verdict.notes.append(
            f"Not checked: {counted(newer[0], 'newer record')}{said}, not anchored yet."
        )
    if any(astray := [_astray(connection, tables, table) for table in tables.anchored[1:]]):
        verdict.findings.append(f"{contents(0, *astray)} with another time than the record's")
    report_other_stores(verdict, history.not_of(tag), span)
    return verdict


def _found(
    connection: Connection, tables: Tables, stored: dict[int, Anchor], span: Span
) -> dict[int, Found]:
    batches = schema.batches.c
    covered = select(batches.id).where(
        batches.period_start * SECOND < span.end, batches.period_end * SECOND > span.start
    )
    # A damaged row counts as a record, and one that matches no anchor.
    damaged = Leaf(b"", span.start, "", "", 0, "", 0, 0, 0, {}), b""
    with Forest[int]() as forest:
        collected = FoundBatches(forest)
        for table in tables.anchored:
            batch, time = table.c["batch", "time"]
            query = select(*leaf_columns(table), batch).where(batch.is_not(None))
            if span != Span():
                query = query.where(batch.in_(covered) | (time >= span.start) & (time < span.end))
            for row in stream(connection, query):
                try:
                    leaf, data = stored_leaf(row)
                except StorageError:
                    leaf, data = damaged
                collected.add(row[-1], leaf, leaf.time, data)
        found = collected.finish()
    for number in found.keys() & stored.keys():
        found[number].time = stored[number].start * SECOND
    return found


def _astray(connection: Connection, tables: Tables, table: FromClause) -> int:
    """A label or void dated later than its record could pass for one of a period to come."""
    query = select(func.count()).join_from(table, tables.records, tables.same_record(table))
    return connection.scalar(query.where(table.c.time != tables.records.c.time)) or 0
