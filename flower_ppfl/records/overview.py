"""What a store holds, counted."""

import os
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, case, func, select

from flower_ppfl.records import schema
from flower_ppfl.records.factory import Factory
from flower_ppfl.records.store import later_label, newest_label, open_store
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
    folder: str | os.PathLike[str], db: str | None = None, *, factory: Factory | None = None
) -> list[Group]:
    """Count a node's records by device and label. The arguments are those of `open_store`."""
    with open_store(folder, db, factory=factory) as store, store.reading() as connection:
        groups = _groups(connection)
    return sorted(groups, key=lambda g: (g.device, g.test, g.label or "", g.noised))


def _groups(connection: Connection) -> list[Group]:
    table = schema.records.c
    batch = case(
        (later_label(connection, "added").is_(None), table.batch),
        else_=later_label(connection, "batch"),
    )
    columns = table["device", "test", "noised", "block", "time"]
    each = select(*columns, newest_label(connection), batch.label("batch")).subquery().c
    kind = each["device", "newest_label", "test", "noised"]
    counts = func.count(), func.sum(each.block), func.min(each.time), func.max(each.time)
    rows = connection.execute(select(*kind, *counts, func.count(each.batch)).group_by(*kind))
    return [
        Group(
            device,
            label,
            bool(test),
            bool(noised),
            records,
            int(readings),
            as_datetime(first),
            as_datetime(last),
            anchored,
        )
        for device, label, test, noised, records, readings, first, last, anchored in rows
    ]
