"""Write anchored records to a file that an auditor can check without the database."""

import csv
import io
import os
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sqlalchemy import Connection, func, select

from flower_ppfl.audit import export_format
from flower_ppfl.audit.anchoring import own_account
from flower_ppfl.audit.export_format import as_cell, proof_cell, readable_fields, signal_column
from flower_ppfl.audit.leaves import leaf_columns, stored_leaf
from flower_ppfl.audit.periods import Span, extent
from flower_ppfl.audit.stored import batch_rows, stored_batches
from flower_ppfl.audit.verdict import origin
from flower_ppfl.chain.accounts import Account
from flower_ppfl.chain.connection import Chain, open_chain
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import open_store, schema
from flower_ppfl.records.names import folded
from flower_ppfl.records.store import parse_readings
from flower_ppfl.records.times import format_time


@dataclass(frozen=True)
class Exported:
    """What an export holds."""

    records: int
    #: From its first period to its last, which may reach beyond the range that was asked for.
    span: Span
    #: Records and later labels in the range that were left out, as they are not anchored yet.
    unanchored: int
    #: The later labels that it has besides the records.
    labels: int = 0
    #: The test records among the records. They never have noise.
    test_records: int = 0


def export(
    folder: str | os.PathLike[str],
    path: str | os.PathLike[str],
    db: str | None = None,
    *,
    start: datetime | None = None,
    end: datetime | None = None,
    chain: Chain | None = None,
) -> Exported:
    """Write a node's anchored records and later labels as CSV, for `audit_export`.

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
            counts = _write(Path(path), fields, account, connection, batches, span)
            stored = 0
            for table in schema.anchored_tables(connection):
                within = table.c.time >= span.start, table.c.time < span.end
                stored += connection.scalar(select(func.count()).where(*within)) or 0
    records, unanchored = counts["rows"] - counts["labels"], stored - counts["in range"]
    return Exported(records, extent(anchors), unanchored, counts["labels"], counts["test"])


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
    path: Path,
    fields: dict[str, object],
    account: Account,
    connection: Connection,
    batches: set[int],
    span: Span,
) -> Counter[str]:
    """Count the rows that were written, and the labels, test records and rows in range of those."""
    signals: dict[str, str] = {}
    for row in batch_rows(connection, schema.records, batches, *schema.records.c["id", "readings"]):
        for name in parse_readings(row[0], row[1]):
            signals.setdefault(folded(signal_column(name)), signal_column(name))
    columns = [*export_format.BEFORE_SIGNALS, *signals.values(), *export_format.AFTER_SIGNALS]
    place = {folded(column): number for number, column in enumerate(columns)}
    tables = schema.anchored_tables(connection)
    counts: Counter[str] = Counter()
    if schema.labels in tables:
        counts["labels"] = sum(1 for _ in batch_rows(connection, schema.labels, batches))
    with storage.atomic_file(path.absolute()) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        out = csv.writer(text)
        out.writerow([*columns, export_format.title(fields, account, labels=counts["labels"] > 0)])
        for table in tables:
            for row in batch_rows(connection, table, batches, *leaf_columns(table)):
                leaf, data = stored_leaf(row)
                cells = [""] * len(columns) + [proof_cell(row[-1], data)]
                for column, value in readable_fields(leaf).items():
                    cells[place[folded(column)]] = as_cell(column, value)
                out.writerow(cells)
                counts["rows"] += 1
                counts["in range"] += leaf.time in span
                counts["test"] += leaf.test
        text.detach()
    return counts
