"""The store's tables, in types that every database keeps exactly."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    String,
    Table,
    Text,
    UniqueConstraint,
    and_,
    select,
)
from sqlalchemy.dialects.mysql import MEDIUMTEXT

from flower_ppfl.records.names import MAX_NAME

# Version 2 added the tables from `labels` on. A store gains them when it is first written to, so
# reading one needs no right to change it.
VERSION = 2
SALT_BYTES = 16

metadata = MetaData()


def _table(name: str, *parts: Any) -> Table:
    # MySQL's defaults would take "Pump" and "pump" for one name, and may lack transactions.
    options: dict[str, Any] = {"mysql_collate": "utf8mb4_bin", "mysql_engine": "InnoDB"}
    return Table(name, metadata, *parts, **options)


def _id() -> Column[int]:
    return Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


def _identity(primary_key: bool) -> list[Column[Any]]:
    """A reading is known by device and time (``source`` is empty), or by source and position."""
    return [
        Column("device", String(MAX_NAME), nullable=False, primary_key=primary_key),
        Column("source", String(MAX_NAME), nullable=False, primary_key=primary_key),
        Column("position", BigInteger, nullable=False, primary_key=primary_key),
    ]


# One row, which writers also lock.
header = _table(
    "ppfl_store",
    Column("one", Integer, primary_key=True, autoincrement=False),
    Column("version", Integer, nullable=False),
    Column("id", String(32), nullable=False),
    Column("noised", SmallInteger, nullable=False),
)

records = _table(
    "ppfl_records",
    _id(),
    *_identity(primary_key=False),
    Column("time", BigInteger, nullable=False),
    # JSON text: float columns lose the sign of zero in some databases.
    Column("readings", Text().with_variant(MEDIUMTEXT, "mysql"), nullable=False),
    Column("label", String(MAX_NAME)),
    Column("test", SmallInteger, nullable=False),
    Column("noised", SmallInteger, nullable=False),
    Column("block", Integer, nullable=False),
    Column("salt", LargeBinary, nullable=False),
    Column("batch", Integer),
    UniqueConstraint("device", "source", "position", name="ppfl_records_identity"),
    Index("ppfl_records_batch", "batch", "time"),
)

# The readings, from ``position`` to ``last``, that went into a window or a block mean. A file
# that overlaps an earlier one would be cut elsewhere, and must not release them again.
members = _table(
    "ppfl_members", *_identity(primary_key=True), Column("last", BigInteger, nullable=False)
)

# The records and labels under one Merkle root. Only the chain says whether it is anchored.
batches = _table(
    "ppfl_batches",
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("period_start", BigInteger, nullable=False),
    Column("period_end", BigInteger, nullable=False),
    Column("records", BigInteger, nullable=False),
    Column("root", String(64), nullable=False),
)

# Labels that came after their record, whose identity and time they repeat. The newest counts.
labels = _table(
    "ppfl_labels",
    _id(),
    *_identity(primary_key=False),
    Column("time", BigInteger, nullable=False),
    Column("label", String(MAX_NAME), nullable=False),
    Column("added", BigInteger, nullable=False),
    Column("salt", LargeBinary, nullable=False),
    Column("batch", Integer),
    UniqueConstraint("device", "source", "position", "added", name="ppfl_labels_identity"),
    Index("ppfl_labels_batch", "batch", "time"),
)

# Raw records from a last line that may be half written. Until they are anchored, the same line
# can complete them. ``doubt`` is that of `Readings`.
unfinished = _table(
    "ppfl_unfinished", *_identity(primary_key=True), Column("doubt", SmallInteger, nullable=False)
)

# The most training windows of a device that hold one reading: among those that version 1
# stored, and among later ones without noise. Later ones with noise never overlap.
overlaps = _table(
    "ppfl_overlaps",
    Column("device", String(MAX_NAME), primary_key=True),
    Column("inherited", Integer, nullable=False),
    Column("raw", Integer, nullable=False),
)

# How the times of each noised file were read, and its first and last time by the local clock.
files = _table(
    "ppfl_files",
    _id(),
    Column("device", String(MAX_NAME), nullable=False),
    Column("file", String(MAX_NAME), nullable=False),
    Column("options", Text, nullable=False),
    Column("zone", String(MAX_NAME), nullable=False),
    Column("earliest", BigInteger, nullable=False),
    Column("latest", BigInteger, nullable=False),
    Index("ppfl_files_file", "device", "file"),
    Index("ppfl_files_latest", "device", "latest"),
)

FIRST_TABLES = (header, records, members, batches)


def same_record(table: Table) -> ColumnElement[bool]:
    """Return the condition that joins a table's rows to their records."""
    return and_(*(table.c[name] == records.c[name] for name in ("device", "source", "position")))


def is_current(connection: Connection) -> bool:
    """Tell whether the store has the tables of version 2 yet."""
    return bool(connection.scalar(select(header.c.version)) == VERSION)


def anchored_tables(connection: Connection) -> list[Table]:
    """Return the tables whose rows go into batches."""
    return [records, labels] if is_current(connection) else [records]
