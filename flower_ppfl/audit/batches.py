"""Makes batches: the sets of records, later labels and voids that each have one Merkle root.

Hashing needs no lock. Writers wait only while a few hashed periods get their batches' numbers.
"""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Integer,
    Table,
    and_,
    bindparam,
    func,
    literal_column,
    select,
    union,
)

from flower_ppfl.audit.forest import Forest, Root
from flower_ppfl.audit.leaves import leaf_columns, stored_leaf
from flower_ppfl.records import schema
from flower_ppfl.records.readings import SHORT, UNENDED
from flower_ppfl.records.store import Store, stream
from flower_ppfl.records.times import EARLIEST, LATEST, SECOND

#: A step goes on to the end of the period in which it has this many rows.
_STEP_ROWS = 10_000


@dataclass
class _Step:
    """Some whole periods, as they were when they were hashed."""

    start: int
    end: int
    #: For each table: which of its rows were hashed, apart from their time, and how many.
    taken: dict[Table, tuple[ColumnElement[bool], int]]
    #: The hashed records that an ingest could still complete.
    unfinished: list[Any]
    #: By the start of their period.
    roots: dict[int, Root]


def seal(store: Store, period: int, before: int = LATEST) -> None:
    """Make a batch of each period's rows that are in none yet, for the times ``before``.

    This commits before any root is sent, so a crash cannot leave a root whose records are unknown.
    """
    length, start, doubt = period * SECOND, EARLIEST, SHORT
    with store.reading() as connection:
        if not _any_loose(connection, start, before):
            return
    store.upgrade()
    while True:
        with store.reading() as connection:
            step = _hash(connection, length, start, before, doubt)
        if step is None:
            return
        if step.roots:
            with store.writing() as connection:
                if not _is_unchanged(connection, step):
                    # Another run took these rows, or a file is growing: its last line can wait.
                    doubt = UNENDED
                    continue
                _number(connection, length, step)
        start = step.end


def new_periods(connection: Connection, period: int, before: int = LATEST) -> int:
    """Return about how many batches `seal` would make."""
    length = period * SECOND
    origin = EARLIEST // length * length
    numbers = (
        select((table.c.time - origin) // length).where(_loose(table, EARLIEST, before)).distinct()
        for table in schema.tables(connection).anchored
    )
    return connection.scalar(select(func.count()).select_from(union(*numbers).subquery())) or 0


def half_written(connection: Connection) -> int:
    """Count the records that `seal` leaves out, because their line looks cut short."""
    return sum(row.doubt == SHORT for row in _unfinished(connection, EARLIEST, LATEST))


def _hash(connection: Connection, length: int, start: int, before: int, doubt: int) -> _Step | None:
    if not _any_loose(connection, start, before):
        return None
    tables = schema.records, schema.labels, schema.voids
    limits = (_time_at(connection, table, start, before, _STEP_ROWS) for table in tables)
    end = min([before, *((time // length + 1) * length for time in limits if time is not None)])
    unfinished = _unfinished(connection, start, end)
    step = _Step(start, end, {}, [row for row in unfinished if row.doubt < doubt], {})
    # A list of parameters cannot go into a statement that is run for many periods.
    waiting = [literal_column(f"{row.id:d}", Integer) for row in unfinished if row.doubt >= doubt]
    with Forest[int]() as forest:
        for table in tables:
            # Writers take turns, so later rows have higher ids. The sum keeps the database from
            # searching by id instead of by time.
            taken = table.c.id + 0 <= (connection.scalar(select(func.max(table.c.id))) or 0)
            if table is schema.records and waiting:
                taken &= table.c.id.not_in(waiting)
            count = 0
            query = select(*leaf_columns(table)).where(_loose(table, start, end), taken)
            for row in stream(connection, query):
                leaf, data = stored_leaf(row)
                forest.add(leaf.time // length * length, data)
                count += 1
            if count:
                step.taken[table] = taken, count
        step.roots = forest.roots()
    return step


def _is_unchanged(connection: Connection, step: _Step) -> bool:
    for table, (taken, count) in step.taken.items():
        query = select(func.count()).where(_loose(table, step.start, step.end), taken)
        if connection.scalar(query) != count:
            return False
    return set(step.unfinished) <= set(_unfinished(connection, step.start, step.end))


def _number(connection: Connection, length: int, step: _Step) -> None:
    first = (connection.scalar(select(func.max(schema.batches.c.id))) or 0) + 1
    numbered = list(enumerate(sorted(step.roots.items()), first))
    connection.execute(
        schema.batches.insert(),
        [
            {
                "id": number,
                "period_start": start // SECOND,
                "period_end": (start + length) // SECOND,
                "records": root.leaves,
                "root": root.hash.hex(),
            }
            for number, (start, root) in numbered
        ],
    )
    periods = [
        {"number": number, "start": max(start, step.start), "end": min(start + length, step.end)}
        for number, (start, _) in numbered
    ]
    for table, (taken, _) in step.taken.items():
        within = _loose(table, bindparam("start"), bindparam("end"))
        connection.execute(
            table.update().where(within, taken).values(batch=bindparam("number")), periods
        )


def _any_loose(connection: Connection, start: int, end: int) -> bool:
    tables = schema.tables(connection).anchored
    return any(_time_at(connection, table, start, end, 0) is not None for table in tables)


def _loose(table: FromClause, start: Any, end: Any) -> ColumnElement[bool]:
    """Give one bound on each side: of two, SQLite may search by the wider, and scan the rest."""
    return and_(table.c.batch.is_(None), table.c.time >= start, table.c.time < end)


def _time_at(
    connection: Connection, table: FromClause, start: int, end: int, row: int
) -> int | None:
    query = select(table.c.time).where(_loose(table, start, end))
    time = connection.scalar(query.order_by(table.c.time).offset(row).limit(1))
    return None if time is None else int(time)


def _unfinished(connection: Connection, start: int, end: int) -> list[Any]:
    """Return the records in no batch whose line may be half written."""
    tables = schema.tables(connection)
    table, marks = tables.records.c, tables.unfinished
    # Filtering here leaves the database no reason to search the records, which are far more.
    query = select(*table["id", "time", "batch", "readings", "label"], marks.c.doubt)
    rows = connection.execute(
        query.join_from(marks, tables.records, tables.same_record(marks), isouter=True)
    )
    return [row for row in rows if row.id and row.batch is None and start <= row.time < end]
