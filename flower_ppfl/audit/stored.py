"""Reads the batches that a store has, and their rows."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from sqlalchemy import Connection, FromClause, func, select

from flower_ppfl.chain.roots import Anchor
from flower_ppfl.errors import StorageError
from flower_ppfl.records.schema import batches, tables
from flower_ppfl.records.store import stream


def stored_batches(connection: Connection) -> dict[int, Anchor]:
    """Return what each batch should have on the chain, by its number."""
    rows = connection.execute(select(batches).order_by(batches.c.id))
    try:
        return {
            batch: Anchor(bytes.fromhex(root), int(start), int(end), int(count))
            for batch, start, end, count, root in rows
        }
    except (TypeError, ValueError):
        raise StorageError(f"The table {batches.name} is damaged. Restore a backup.") from None


def training_readings(connection: Connection, numbers: Collection[int]) -> dict[int, int]:
    """Count the rows, or windows that do not overlap, behind these batches' training records."""
    table, voided = tables(connection).records.c, tables(connection).voided
    query = select(table.batch, func.sum(table.block * table.counted)).where(
        table.batch.between(min(numbers), max(numbers)), table.test == 0, ~voided
    )
    sums = {batch: int(total) for batch, total in connection.execute(query.group_by(table.batch))}
    return {number: sums.get(number, 0) for number in numbers}


def annotations(connection: Connection, roots: Collection[bytes]) -> list[Counter[bytes]]:
    """Count the later labels, and then the voids, under each of these roots."""
    numbers = {n: one.root for n, one in stored_batches(connection).items() if one.root in roots}
    return [
        Counter(numbers[batch] for (batch,) in batch_rows(connection, table, numbers))
        for table in tables(connection).anchored[1:]
    ]


def batch_rows(
    connection: Connection, table: FromClause, numbers: Collection[int], *columns: Any
) -> Iterator[Any]:
    """Yield these columns, and then its batch, of each of a table's rows in these batches."""
    query = select(*columns, table.c.batch).order_by(table.c.batch, table.c.time)
    if numbers:
        rows = stream(connection, query.where(table.c.batch.between(min(numbers), max(numbers))))
        yield from (row for row in rows if row[-1] in numbers)
