"""What a store holds, counted."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, case, func, select

from flower_ppfl.records import schema
from flower_ppfl.records.factory import Factory
from flower_ppfl.records.store import later_label, newest_label, open_store, stream
from flower_ppfl.records.times import as_datetime


@dataclass(frozen=True)
class Group:
    """The records of one device that have the same newest label, set and protection."""

    device: str
    label: str | None
    test: bool
    noised: bool
    records: int
    #: The rows or windows behind them, which are more if the records are block means.
    readings: int
    first: datetime
    last: datetime
    #: The records that are anchored, together with their newest label.
    anchored: int


def overview(
    folder: str | os.PathLike[str],
    db: str | None = None,
    *,
    factory: Factory | None = None,
    roots: Collection[bytes] | None = None,
) -> list[Group]:
    """Count a node's records by device and label.

    Parameters
    ----------
    folder, db, factory
        As for `open_store`.
    roots
        The node's roots on the chain. Without them, a record counts as anchored once it has a
        root, even if an outage kept that from the chain.
    """
    groups: dict[Any, Group] = {}
    with open_store(folder, db, factory=factory) as store, store.reading() as connection:
        sent = None if roots is None else {root.hex() for root in roots}
        batches = connection.execute(select(*schema.batches.c["id", "root"])).all()
        anchored = {batch for batch, root in batches if sent is None or root in sent}
        for row in stream(connection, _by_batch(connection)):
            kind = row.device, row.newest_label, bool(row.test), bool(row.noised)
            first, last = as_datetime(row.first), as_datetime(row.last)
            group = groups.get(kind) or Group(*kind, 0, 0, first, last, 0)
            groups[kind] = Group(
                *kind,
                group.records + row.records,
                group.readings + int(row.readings),
                min(group.first, first),
                max(group.last, last),
                group.anchored + row.records * (row.batch in anchored),
            )
    return sorted(groups.values(), key=lambda g: (g.device, g.test, g.label or "", g.noised))


def _by_batch(connection: Connection) -> Any:
    """Count by the batch of each record's newest label, which is anchored with it or after."""
    table = schema.records.c
    batch = case(
        (table.batch.is_(None) | later_label(connection, "added").is_(None), table.batch),
        else_=later_label(connection, "batch"),
    )
    columns = table["device", "test", "noised", "block", "time"]
    each = select(*columns, newest_label(connection), batch.label("batch")).subquery().c
    kind = each["device", "newest_label", "test", "noised", "batch"]
    return select(
        *kind,
        func.count().label("records"),
        func.sum(each.block).label("readings"),
        func.min(each.time).label("first"),
        func.max(each.time).label("last"),
    ).group_by(*kind)
