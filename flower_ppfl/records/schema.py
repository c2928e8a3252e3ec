"""The store's tables, in types that every database keeps exactly."""

from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Double,
    FromClause,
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
    exists,
    false,
    literal_column,
    select,
    text,
)
from sqlalchemy.dialects.mysql import MEDIUMTEXT

from flower_ppfl.records.names import MAX_NAME

# A store is upgraded when it is first written to, so reading one needs no right to change it.
VERSION = 3
SALT_BYTES = 16
#: The columns that tell a record from all others, and that its labels and its void repeat.
IDENTITY = ("machine", "device", "source", "position", "revision")

metadata = MetaData()


def _table(name: str, *parts: Any, since: int = 1) -> Table:
    # MySQL's defaults would take "Pump" and "pump" for one name, and may lack transactions.
    options: dict[str, Any] = {"mysql_collate": "utf8mb4_bin", "mysql_engine": "InnoDB"}
    return Table(name, metadata, *parts, info={"since": since}, **options)


def _id() -> Column[int]:
    return Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


def _added(name: str, kind: Any, earlier: str, *, primary_key: bool = False) -> Column[Any]:
    """Return a column of version 3, whose value in earlier rows is this SQL literal."""
    return Column(
        name,
        kind,
        nullable=False,
        primary_key=primary_key,
        server_default=text(earlier),
        info={"earlier": earlier},
    )


def _reading(primary_key: bool) -> list[Column[Any]]:
    """A reading is known by its time (``source`` is empty), or by source and position."""
    return [
        _added("machine", String(MAX_NAME), "''", primary_key=primary_key),
        Column("device", String(MAX_NAME), nullable=False, primary_key=primary_key),
        Column("source", String(MAX_NAME), nullable=False, primary_key=primary_key),
        Column("position", BigInteger, nullable=False, primary_key=primary_key),
    ]


def _identity(primary_key: bool) -> list[Column[Any]]:
    """A record that takes the place of a voided one has the next ``revision``."""
    return [*_reading(primary_key), _added("revision", Integer, "0", primary_key=primary_key)]


def _annotations(name: str, wording: str, since: int) -> Table:
    """Return a table of what is said later about records, whose identity and time it repeats."""
    return _table(
        name,
        _id(),
        *_identity(primary_key=False),
        Column("time", BigInteger, nullable=False),
        Column(wording, String(MAX_NAME), nullable=False),
        Column("added", BigInteger, nullable=False),
        Column("salt", LargeBinary, nullable=False),
        Column("batch", Integer),
        UniqueConstraint(*IDENTITY, "added", name=f"{name}_identity"),
        Index(f"{name}_batch", "batch", "time"),
        since=since,
    )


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
    # Its row in `origins`. Records of versions 1 and 2 have none.
    _added("origin", Integer, "0"),
    # Microseconds from its time to that of its window's middle reading.
    _added("middle", BigInteger, "0"),
    # Whether a reward counts it. Of windows that overlap, one counts for each window's length.
    _added("counted", SmallInteger, "1"),
    UniqueConstraint(*IDENTITY, name="ppfl_records_identity"),
    Index("ppfl_records_batch", "batch", "time"),
)

# The readings, from ``position`` to ``last``, that went into a window or a block mean. A file
# that overlaps an earlier one would be cut elsewhere, and must not release them again.
members = _table(
    "ppfl_members", *_reading(primary_key=True), Column("last", BigInteger, nullable=False)
)

# What is under one Merkle root. Only the chain says whether the root is anchored.
batches = _table(
    "ppfl_batches",
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("period_start", BigInteger, nullable=False),
    Column("period_end", BigInteger, nullable=False),
    Column("records", BigInteger, nullable=False),
    Column("root", String(64), nullable=False),
)

# Labels that came after their record. The newest counts.
labels = _annotations("ppfl_labels", "label", since=2)

# Records that were stored by mistake. They stay for audits, and count for nothing else.
voids = _annotations("ppfl_voids", "reason", since=3)

# Raw records from a last line that may be half written. Until they are anchored, the same line
# can complete them. ``doubt`` is that of `Readings`.
unfinished = _table(
    "ppfl_unfinished",
    *_identity(primary_key=True),
    Column("doubt", SmallInteger, nullable=False),
    since=2,
)

# The most training windows of a device that hold one reading: among those that version 1
# stored, and among later ones without noise. Later ones with noise never overlap.
overlaps = _table(
    "ppfl_overlaps",
    Column("device", String(MAX_NAME), primary_key=True),
    Column("inherited", Integer, nullable=False),
    Column("raw", Integer, nullable=False),
    since=2,
)

# How the times of each noised file were read, and its first and last time by the local clock.
files = _table(
    "ppfl_files",
    _id(),
    _added("machine", String(MAX_NAME), "''"),
    Column("device", String(MAX_NAME), nullable=False),
    Column("file", String(MAX_NAME), nullable=False),
    Column("options", Text, nullable=False),
    Column("zone", String(MAX_NAME), nullable=False),
    Column("earliest", BigInteger, nullable=False),
    Column("latest", BigInteger, nullable=False),
    Index("ppfl_files_file", "device", "file"),
    Index("ppfl_files_latest", "device", "latest"),
    since=2,
)

# Each way in which records were made: their steps, and the zone that their times were read in.
origins = _table(
    "ppfl_origins",
    _id(),
    Column("machine", String(MAX_NAME), nullable=False),
    Column("device", String(MAX_NAME), nullable=False),
    Column("steps", Text, nullable=False),
    # 0 if the config states none.
    Column("sample_rate", Double, nullable=False),
    Column("zone", String(MAX_NAME), nullable=False),
    Column("noised", SmallInteger, nullable=False),
    Index("ppfl_origins_machine", "machine", "device"),
    since=3,
)


class Tables(NamedTuple):
    """A store's tables for reading, with today's columns whatever the store's version."""

    records: FromClause
    labels: FromClause
    voids: FromClause
    members: FromClause
    unfinished: FromClause
    overlaps: FromClause
    files: FromClause
    origins: FromClause

    @property
    def anchored(self) -> tuple[FromClause, FromClause, FromClause]:
        """The tables whose rows go into batches."""
        return self.records, self.labels, self.voids

    @property
    def voided(self) -> ColumnElement[bool]:
        """The condition that a record is voided."""
        return exists().where(self.same_record(self.voids)).correlate(self.records)

    def same_record(self, table: FromClause) -> ColumnElement[bool]:
        """Return the condition that joins a table's rows to their records."""
        return and_(*(table.c[name] == self.records.c[name] for name in IDENTITY))


CURRENT = Tables(records, labels, voids, members, unfinished, overlaps, files, origins)


def tables(connection: Connection) -> Tables:
    """Return the tables to read from. A connection that writes always has `CURRENT`."""
    return _tables_of(connection.scalar(select(header.c.version)))


@cache
def _tables_of(version: int) -> Tables:
    return CURRENT if version == VERSION else Tables(*(_view(one, version) for one in CURRENT))


def _view(table: Any, version: int) -> FromClause:
    if version < table.info["since"]:
        columns = (
            literal_column("''" if isinstance(c.type, String) else "0", c.type).label(c.name)
            for c in table.c
        )
        return select(*columns).select_from(header).where(false()).subquery()
    return select(
        *(literal_column(c.info["earlier"], c.type).label(c.name) if c.info else c for c in table.c)
    ).subquery()
