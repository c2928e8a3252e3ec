"""Write anchored records to a file that an auditor can check without the database."""

import os
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sqlalchemy import Connection, func, select

from flower_ppfl.audit import export_format
from flower_ppfl.audit.anchoring import own_account
from flower_ppfl.audit.export_format import RowCells, proof_cell, signal_column
from flower_ppfl.audit.history import AnchorHistory
from flower_ppfl.audit.leaves import leaf_columns, stored_leaf
from flower_ppfl.audit.periods import Span, extent
from flower_ppfl.audit.stored import batch_rows, stored_batches
from flower_ppfl.audit.verdict import origin
from flower_ppfl.chain.accounts import Signer
from flower_ppfl.chain.connection import Chain, open_chain
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import open_store, schema
from flower_ppfl.records.names import folded
from flower_ppfl.records.store import damaged, parse_readings
from flower_ppfl.records.times import format_time


@dataclass(frozen=True)
class Exported:
    """What an export holds."""

    records: int
    #: From its first period to its last, which may reach beyond the range that was asked for.
    span: Span
    #: Records, later labels and voids in the range that are left out, as not anchored yet.
    unanchored: int
    #: The later labels that it has besides the records.
    labels: int = 0
    #: The test records among the records. They never have noise.
    test_records: int = 0
    #: The voids that it has besides the records.
    voids: int = 0


def export(
    folder: str | os.PathLike[str],
    path: str | os.PathLike[str],
    db: str | None = None,
    *,
    start: datetime | None = None,
    end: datetime | None = None,
    chain: Chain | None = None,
) -> Exported:
    """Write a node's anchored records, later labels and voids as CSV, for `audit_export`.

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
        history = AnchorHistory(chain.roots.anchors(account.address))
        anchors = [anchor for anchor in history.of(history.tag_of(store.id)) if span.covers(anchor)]
        if not anchors:
            raise DataError("No records of that time are anchored. Run flower-ppfl anchor first.")
        fields: dict[str, object] = {**origin(chain, account.address)}
        fields["anchors"] = len(history.everything)
        if history.marked:
            fields["store"] = history.tag_of(store.id)
        if span != Span():
            fields |= {"from": format_time(span.start), "until": format_time(span.end)}
        roots = {anchor.root for anchor in anchors}
        with store.reading() as connection:
            batches = {n for n, batch in stored_batches(connection).items() if batch.root in roots}
            counts = _write(Path(path), fields, account, connection, batches, span)
            stored = 0
            for table in schema.tables(connection).anchored:
                within = table.c.time >= span.start, table.c.time < span.end
                stored += connection.scalar(select(func.count()).where(*within)) or 0
    return Exported(
        counts["records"],
        extent(anchors),
        stored - counts["in range"],
        counts["labels"],
        counts["test"],
        counts["voids"],
    )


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
    account: Signer,
    connection: Connection,
    batches: set[int],
    span: Span,
) -> Counter[str]:
    """Count the records, labels and voids that were written, and the test and in-range ones."""
    tables, counts = schema.tables(connection), Counter[str]()
    shapes: dict[tuple[str, ...], None] = {}
    extended = "store" in fields
    for name, table in zip(("records", "labels", "voids"), tables.anchored, strict=True):
        signals = table.c["id", "readings"] if table is tables.records else ()
        count = 0
        for row in batch_rows(
            connection, table, batches, *table.c["machine", "revision"], *signals
        ):
            count, extended = count + 1, extended or row[:2] != ("", 0)
            if signals:
                shapes[tuple(parse_readings(row[2], row[3]))] = None
        counts[name] = count
    extended = extended or counts["voids"] > 0
    version = export_format.WITH_LABELS if counts["labels"] else export_format.PLAIN
    fields = {"version": export_format.VERSION if extended else version, **fields}
    spelt: dict[str, str] = {}
    for column in (signal_column(name, extended) for names in shapes for name in names):
        spelt.setdefault(folded(column), column)
    header = export_format.columns(list(spelt.values()), extended=extended)
    header.append(export_format.title(fields, account))
    row_cells = RowCells(header, len(header) - 1, extended=extended, spell=_quoted)
    in_range = test = 0
    with storage.atomic_file(path.absolute()) as file:
        file.write(f"{','.join(map(_quoted, header))}\r\n".encode())
        for table in tables.anchored:
            for row in batch_rows(connection, table, batches, *leaf_columns(table)):
                data = stored_leaf(row)[1]
                like, time, cells, _ = row_cells.of(data, proof_cell(row[-1], data))
                if cells is None:
                    raise damaged(row[0])
                file.write(f"{','.join(cells)}\r\n".encode())
                in_range, test = in_range + (span.start <= time < span.end), test + like.test
    return counts + Counter({"in range": in_range, "test": test})


def _quoted(cell: str) -> str:
    """Quote as `csv` does. Its writer would search every cell of every row again."""
    return '"' + cell.replace('"', '""') + '"' if {*cell} & {*',"\r\n'} else cell
