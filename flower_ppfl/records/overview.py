"""What a store holds, counted."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import case, func, select

from flower_ppfl.records import schema
from flower_ppfl.records.factory import Factory
from flower_ppfl.records.schema import Tables
from flower_ppfl.records.store import choose_machine, newest, newest_label, open_store, stream
from flower_ppfl.records.times import as_datetime


@dataclass(frozen=True)
class Group:
    """The records of one machine's device that have the same newest label, set and protection."""

    device: str
    label: str | None
    test: bool
    noised: bool
    records: int
    #: The rows or windows behind them, which are more if the records are block means.
    readings: int
    first: datetime
    last: datetime
    #: The records that are anchored, together with their newest label or their void.
    anchored: int
    machine: str = ""
    voided: bool = False


def overview(
    folder: str | os.PathLike[str],
    db: str | None = None,
    *,
    machine: str | None = None,
    factory: Factory | None = None,
    roots: Collection[bytes] | None = None,
) -> list[Group]:
    """Count a node's records by machine, device and label.

    Parameters
    ----------
    folder, db, factory
        As for `open_store`.
    machine
        The only machine to count.
    roots
        The node's roots on the chain. Without them, a record counts as anchored once it has a
        root, even if an outage kept that from the chain.
    """
    groups: dict[Any, Group] = {}
    with open_store(folder, db, factory=factory) as store, store.reading() as connection:
        sent = None if roots is None else {root.hex() for root in roots}
        batches = connection.execute(select(*schema.batches.c["id", "root"])).all()
        anchored = {batch for batch, root in batches if sent is None or root in sent}
        machine = None if machine is None else choose_machine(connection, machine)
        for row in stream(connection, _by_batch(schema.tables(connection), machine)):
            whose = row.machine, bool(row.voided)
            kind = row.device, row.newest_label, bool(row.test), bool(row.noised)
            first, last = as_datetime(row.first), as_datetime(row.last)
            group = groups.get((whose, kind)) or Group(*kind, 0, 0, first, last, 0)
            groups[whose, kind] = Group(
                *kind,
                group.records + row.records,
                group.readings + int(row.readings),
                min(group.first, first),
                max(group.last, last),
                group.anchored + row.records * (row.batch in anchored),
                *whose,
            )
    return sorted(
        groups.values(),
        key=lambda g: (g.machine, g.device, g.voided, g.test, g.label or "", g.noised),
    )


def _by_batch(tables: Tables, machine: str | None) -> Any:
    """Count by the batch of each record's void or newest label, which is never before its own."""
    table = tables.records.c
    batch = case(
        (table.batch.is_(None), table.batch),
        (tables.voided, newest(tables, tables.voids, "batch")),
        (newest(tables, tables.labels, "added").is_(None), table.batch),
        else_=newest(tables, tables.labels, "batch"),
    )
    columns = table["machine", "device", "test", "noised", "block", "time"]
    query = select(
        *columns, newest_label(tables), batch.label("batch"), tables.voided.label("voided")
    )
    each = (query if machine is None else query.where(table.machine == machine)).subquery().c
    kind = each["machine", "device", "newest_label", "test", "noised", "voided", "batch"]
    return select(
        *kind,
        func.count().label("records"),
        func.sum(each.block).label("readings"),
        func.min(each.time).label("first"),
        func.max(each.time).label("last"),
    ).group_by(*kind)
