"""Write anchored records to a file that an auditor can check without the database."""

import csv
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, func, select

from flower_ppfl.audit import export_format
from flower_ppfl.audit.anchoring import own_account
from flower_ppfl.audit.batches import stored_batches
from flower_ppfl.audit.export_format import as_cell, proof_cell, readable_fields, signal_column
from flower_ppfl.audit.leaves import LEAF_COLUMNS, stored_leaf
from flower_ppfl.audit.periods import Span, extent
from flower_ppfl.audit.verdict import origin
from flower_ppfl.chain.connection import Chain, open_chain
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import open_store, schema
from flower_ppfl.records.names import folded
from flower_ppfl.records.store import parse_readings, stream
from flower_ppfl.records.times import format_time


@dataclass(frozen=True)
class Exported:
    """What an export holds."""

    records: int
    #: From its first period to its last, which may reach beyond the range that was asked for.
    span: Span
    #: Records in the range that were left out, because they are not anchored yet.
    unanchored: int


def export(
    folder: str | os.PathLike[str],
    path: str | os.PathLike[str],
    db: str | None = None,
    *,
    start: datetime | None = None,
    end: datetime | None = None,
    chain: Chain | None = None,
) -> Exported:
    """Write a node's anchored records as CSV, for `audit_export`.

    Parameters
    ----------
    folder, db, chain
        As for `anchor`.
    path
        The file to write. Only an earlier export is overwritten.
    start, end
        Write only the periods that touch this range. Each is written whole, as part of a period
        could not show that nothing was removed.
    """
    span = Span.between(start, end)
    require_free(Path(path))
    with open_store(folder, db) as store:
        chain, account = chain or open_chain(create=False), own_account(folder)
        everything = chain.roots.anchors(account.address)
        anchors = [anchor for anchor in everything if span.covers(anchor)]
        if not anchors:
            raise DataError("No records of that time are anchored. Run flower-ppfl anchor first.")
        fields: dict[str, object] = {**origin(chain, account.address), "anchors": len(everything)}
        if span != Span():
            fields |= {"from": format_time(span.start), "until": format_time(span.end)}
        roots = {anchor.root for anchor in anchors}
        with store.reading() as connection:
            batches = {n for n, batch in stored_batches(connection).items() if batch.root in roots}
            title = export_format.title(fields, account)
            written, in_range = _write(Path(path), title, connection, batches, span)
            time = schema.records.c.time
            stored = connection.scalar(
                select(func.count()).where(time >= span.start, time < span.end)
            )
    return Exported(written, extent(anchors), (stored or 0) - in_range)


def require_free(path: Path) -> None:
    """Refuse to overwrite anything but our own export or proof, such as a logger's file."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(2**20)
        if not start or b"(flower-ppfl/export " in start or b'"flower-ppfl/proof"' in start:
            return
    raise ConfigError(f"{path} exists and is not an earlier export. Choose another name.")


def _write(
    path: Path, title: str, connection: Connection, batches: set[int], span: Span
) -> tuple[int, int]:
    """Return how many records were written, and how many of those lie in the span."""
    signals: dict[str, str] = {}
    for row in _rows(connection, batches, schema.records.c.id, schema.records.c.readings):
        for name in parse_readings(row[0], row[1]):
            signals.setdefault(folded(signal_column(name)), signal_column(name))
    columns = [*export_format.BEFORE_SIGNALS, *signals.values(), *export_format.AFTER_SIGNALS]
    place = {folded(column): number for number, column in enumerate(columns)}
    written = in_range = 0
    with storage.atomic_file(path.absolute()) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        table = csv.writer(text)
        table.writerow([*columns, title])
        for row in _rows(connection, batches, *LEAF_COLUMNS):
            leaf, data = stored_leaf(row)
            cells = [""] * len(columns) + [proof_cell(row[-1], data)]
            for column, value in readable_fields(leaf).items():
                cells[place[folded(column)]] = as_cell(column, value)
            table.writerow(cells)
            written += 1
            in_range += leaf.time in span
        text.detach()
    return written, in_range


def _rows(connection: Connection, batches: set[int], *columns: Any) -> Iterator[Any]:
    table = schema.records.c
    query = select(*columns, table.batch).order_by(table.batch, table.time)
    if batches:
        rows = stream(connection, query.where(table.batch.between(min(batches), max(batches))))
        yield from (row for row in rows if row[-1] in batches)
