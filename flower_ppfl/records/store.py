"""A factory's records, in SQLite, MariaDB/MySQL or PostgreSQL."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import FiniteFloat, TypeAdapter, ValidationError
from sqlalchemy import (
    URL,
    Column,
    Connection,
    Engine,
    Label,
    Table,
    create_engine,
    func,
    inspect,
    make_url,
    select,
)
from sqlalchemy.exc import ArgumentError, DBAPIError

from flower_ppfl.core import storage
from flower_ppfl.core.database import create_sqlite, sqlite_uri
from flower_ppfl.errors import ConfigError, DataError, StorageError
from flower_ppfl.records import schema
from flower_ppfl.records.factory import Factory, node_factory
from flower_ppfl.records.migration import migrate
from flower_ppfl.records.names import listed
from flower_ppfl.records.schema import Tables
from flower_ppfl.records.times import as_datetime, microseconds

STORE_FILE = "records.sqlite"
_WAIT_SECONDS = 600
# SQLite before 3.32 takes no more parameters in a statement.
_MOST_PARAMETERS = 999
_READINGS = TypeAdapter(dict[str, FiniteFloat]).validator
_DRIVERS = {
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
}
_CONNECT_ARGUMENTS: dict[str, dict[str, Any]] = {
    # Python's driver would begin transactions late, and never for reading.
    "sqlite": {"timeout": _WAIT_SECONDS, "isolation_level": None},
    "mysql": {"init_command": f"SET innodb_lock_wait_timeout = {_WAIT_SECONDS}"},
    "postgresql": {"client_encoding": "utf8"},
}
# Such pages are a quarter faster to fill. WAL mode lets readers pass a writer, and is set before
# the file appears, as processes that switch to it at the same moment fail without waiting.
_NEW_SQLITE = "PRAGMA page_size = 16384; PRAGMA journal_mode = WAL"
# PostgreSQL's SQLSTATE codes. Its messages are in the server's language.
_NO_PRIVILEGE, _NO_USABLE_SCHEMA = "42501", "3F000"
# Until the tables exist, there is no row to lock.
_CREATION_LOCKS = {
    "mysql": f"SELECT GET_LOCK('flower-ppfl', {_WAIT_SECONDS})",
    "postgresql": "SELECT pg_advisory_lock(hashtext('flower-ppfl'))",
}


class NoStoreError(StorageError):
    """Nothing was ever stored there."""


@dataclass(frozen=True)
class Record:
    """One device's part of a stored record."""

    id: int
    device: str
    time: datetime
    values: dict[str, float]
    #: Its newest label.
    label: str | None
    test: bool
    noised: bool
    #: How many readings the values are the mean of.
    block: int
    #: The label that it was stored with.
    first_label: str | None = None
    #: ``""`` is the unnamed one.
    machine: str = ""


class Store:
    """An open database. Get one from `open_store`, and close it or use it in ``with``."""

    def __init__(self, url: URL, *, create: bool) -> None:
        self._outdated = False
        self._sqlite = url.get_backend_name() == "sqlite"
        #: Where the store is, without any password.
        self.name = str(url.database if self._sqlite else url.set(query={}))
        if self._sqlite and not Path(self.name).exists():
            if not create:
                raise self._absent()
            create_sqlite(Path(self.name).absolute(), _NEW_SQLITE)
        self._engine = _engine(_readable(url) if self._sqlite else url)
        try:
            #: Random, and the same for the life of the store.
            self.id = self._identify(create)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()

    def records(
        self,
        device: str | None = None,
        start: datetime | None = None,
        end: datetime | None = None,
        *,
        machine: str | None = None,
    ) -> Iterator[Record]:
        """Yield the records from ``start`` to before ``end``, by time, without the voided ones.

        By default they are those of all devices and machines.
        """
        with self.reading() as connection:
            tables = schema.tables(connection)
            table = tables.records.c
            query = select(tables.records, newest_label(tables)).where(~tables.voided)
            if machine is not None:
                query = query.where(table.machine == choose_machine(connection, machine))
            if device is not None:
                query = query.where(table.device == device)
            if start is not None:
                query = query.where(table.time >= microseconds(start))
            if end is not None:
                query = query.where(table.time < microseconds(end))
            for row in stream(connection, query.order_by(table.time, table.id)):
                yield Record(
                    row.id,
                    row.device,
                    as_datetime(row.time),
                    parse_readings(row.id, row.readings),
                    row.newest_label,
                    bool(row.test),
                    bool(row.noised),
                    row.block,
                    row.label,
                    row.machine,
                )

    def upgrade(self) -> None:
        """Give a store of an earlier version today's tables, which earlier releases cannot read."""
        if self._outdated:
            self._create()
            self._outdated = False

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """See the store as it is at one moment, whatever is written meanwhile."""
        with self._connection("BEGIN", "REPEATABLE READ") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Change the store, whole or not at all, while other writers wait."""
        self.upgrade()
        with self._connection("BEGIN IMMEDIATE", "READ COMMITTED") as connection:
            connection.execute(select(schema.header.c.one).with_for_update())
            yield connection
            connection.commit()

    @contextmanager
    def _connection(self, sqlite_begin: str, isolation: str) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                if self._sqlite:
                    connection.exec_driver_sql("PRAGMA synchronous = FULL")
                    connection.exec_driver_sql("PRAGMA fullfsync = ON")  # For macOS.
                    connection.exec_driver_sql(sqlite_begin)
                else:
                    connection.execution_options(isolation_level=isolation)
                yield connection
        except DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            remedy = self._remedy(error)
            raise StorageError(
                f"The database {self.name} failed: {cause}. {remedy}; then run the command again."
            ) from None

    def _remedy(self, error: DBAPIError) -> str:
        if getattr(error.orig, "sqlstate", None) not in (_NO_PRIVILEGE, _NO_USABLE_SCHEMA):
            return "Check that it is running, has room, and is a flower-ppfl store"
        if not str(error.statement).lstrip().startswith("CREATE TABLE"):
            return "Connect as the owner of its ppfl_ tables, or have the owner grant that right"
        # From PostgreSQL 15, rights on a database give none to create tables in it.
        dialect, user = self._engine.dialect, self._engine.url.username
        quote = dialect.identifier_preparer.quote
        return (
            "Have its owner connect to it and run GRANT USAGE, CREATE ON SCHEMA "
            f"{quote(dialect.default_schema_name or 'public')} TO {quote(user) if user else 'ROLE'}"
        )

    def _identify(self, create: bool) -> str:
        header = self._header()
        if header is None and create:
            self._create()
            header = self._header()
        if header is None:
            raise self._absent()
        self._outdated = header.version in range(1, schema.VERSION)
        if not self._outdated:
            storage.require_version(self.name, header.version, schema.VERSION)
        return str(header.id)

    def _header(self) -> Any:
        with self.reading() as connection:
            if not inspect(connection).has_table(schema.header.name):
                return None
            return connection.execute(select(*schema.header.c["version", "id"])).first()

    def _create(self) -> None:
        with self._connection("BEGIN IMMEDIATE", "READ COMMITTED") as connection:
            if lock := _CREATION_LOCKS.get(connection.dialect.name):
                connection.exec_driver_sql(lock)
            migrate(connection)
            connection.commit()
            connection.invalidate()  # Ending the session frees the lock.

    def _absent(self) -> StorageError:
        return NoStoreError(
            f"There is no record store at {self.name}. "
            "Run flower-ppfl ingest first, or check --node and --db."
        )


def open_store(
    folder: str | os.PathLike[str],
    db: str | None = None,
    *,
    factory: Factory | None = None,
    create: bool = False,
) -> Store:
    """Open a node's store.

    Parameters
    ----------
    folder
        The node's folder.
    db
        A database URL, or the path of an SQLite file. By default the config's ``database``,
        or else ``records.sqlite`` in the node's folder.
    factory
        The config, if it is not the one in the node's folder.
    create
        Whether to make the store if there is none.
    """
    if db is None:
        db = (factory or node_factory(Path(folder))).database or STORE_FILE
        if "://" not in db:
            db = str(Path(folder) / db)
    return Store(_url(db), create=create)


def stream(connection: Connection, query: Any) -> Iterator[Any]:
    """Yield a query's rows without holding them all. Run no other query meanwhile."""
    with connection.execute(query.execution_options(yield_per=500)) as rows:
        for some in rows.partitions():
            yield from some


def insert_columns(
    connection: Connection, table: Table, columns: Mapping[str, Any], **shared: object
) -> None:
    """Insert rows that are given as lists or arrays, each with the ``shared`` values too."""
    if not (count := len(next(iter(columns.values())))):
        return
    varying = {}
    for name, column in columns.items():
        if not isinstance(column, np.ndarray):
            varying[name] = column
        elif count > 1 and (column == column[0]).all():
            shared[name] = column.item(0)
        else:
            varying[name] = column.tolist()
    rows = zip(*varying.values(), strict=True)
    if connection.dialect.name != "sqlite":
        connection.execute(
            table.insert(), [dict(zip(varying, row, strict=True), **shared) for row in rows]
        )
        return
    # SQLite's time goes into binding values and starting statements, so a statement binds the
    # shared values once and inserts many rows. OR ROLLBACK spares it an undo log of its own.
    marks = [*(f"?{n + 1}" for n in range(len(shared))), *"?" * len(varying)]
    begin = f"INSERT OR ROLLBACK INTO {table.name} ({', '.join([*shared, *varying])}) VALUES "
    values, step = list(chain.from_iterable(rows)), (_MOST_PARAMETERS - len(shared)) // len(varying)
    whole = count - count % step
    for first, end, size in ((0, whole, step), (whole, count, count - whole)):
        if first < end:
            width = size * len(varying)
            starts = range(first * len(varying), end * len(varying), width)
            connection.exec_driver_sql(
                begin + ",".join([f"({','.join(marks)})"] * size),
                [(*shared.values(), *values[at : at + width]) for at in starts],
            )


def annotate(connection: Connection, wording: Column[str], rows: Sequence[Sequence[Any]]) -> None:
    """Store later labels or voids. Each row is a record's identity, its time, and the wording."""
    if not rows:
        return
    table = wording.table
    last = connection.scalar(select(table.c.added).order_by(table.c.id.desc()).limit(1))
    # The newest label counts, even if the clock was set back.
    added = max(microseconds(datetime.now(UTC)), (last or 0) + 1)
    names = *schema.IDENTITY, "time", wording.name
    columns = dict(zip(names, np.array(rows, dtype=object).T, strict=True))
    insert_columns(connection, table, columns | {"salt": new_salts(len(rows))}, added=added)


def choose_machine(connection: Connection, wanted: str | None) -> str:
    """Return a machine's name as the store spells it. With one machine, none need be named."""
    found = sorted(
        connection.scalars(select(schema.tables(connection).records.c.machine).distinct())
    )
    if wanted is None and len(found) < 2:
        return "".join(found)
    for name in found:
        if wanted is not None and name.casefold() == " ".join(wanted.split()).casefold():
            return str(name)
    known = f"the machines {listed(found)}" if found else "no records"
    unnamed = ", where '' is the unnamed one" if "" in found else ""
    if wanted is None:
        raise ConfigError(f"The store has {known}{unnamed}. Choose one with --machine.")
    raise DataError(f"The store has {known}{unnamed}, and not {wanted!r}. Check --machine.")


def newest(tables: Tables, table: Any, column: str) -> Any:
    """Return a column for a query of records: this one of its newest later label, or void."""
    query = select(table.c[column]).where(tables.same_record(table))
    return query.order_by(table.c.added.desc()).limit(1).scalar_subquery()


def newest_label(tables: Tables) -> Label[Any]:
    """Return a column for a query of records: the label that counts now."""
    later = newest(tables, tables.labels, "label")
    return func.coalesce(later, tables.records.c.label).label("newest_label")


def new_salts(count: int) -> list[bytearray]:
    """Draw the salts of records. SQLite's driver binds a bytearray faster than bytes."""
    drawn = np.frombuffer(os.urandom(schema.SALT_BYTES * count), f"V{schema.SALT_BYTES}")
    return list(map(bytearray, drawn.tolist()))


def parse_readings(record: int, text: str) -> dict[str, float]:
    """Decode the ``readings`` column."""
    try:
        values: dict[str, float] = _READINGS.validate_json(text, strict=True)
    except ValidationError:
        raise damaged(record) from None
    return values


def damaged(number: int, what: str = "Record") -> StorageError:
    return StorageError(f"{what} {number} is damaged. Restore the database from a backup.")


def _url(db: str) -> URL:
    try:
        url = make_url(db) if "://" in db else URL.create("sqlite", database=db)
    except (ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("sqlite", *_DRIVERS):
        raise ConfigError(
            "The database URL must look like mysql://user:password@host/name, "
            "postgresql://user:password@host/name or sqlite:///path."
        )
    if url.database in (None, "", ":memory:") or "@" in (url.host or ""):
        raise ConfigError("End the database URL with a name or file; write @ in a password as %40.")
    # The "mariadb" dialect would ignore the tables' "mysql" options, and "mysql" serves both.
    driver = _DRIVERS.get(url.drivername, url.drivername.replace("mariadb+", "mysql+"))
    return url.set(drivername=driver)


def _readable(url: URL) -> URL:
    """Return how to open an SQLite file, whose readers need two more files beside it."""
    path = Path(str(url.database)).resolve()
    if os.access(path.parent, os.W_OK) or Path(f"{path}-shm").exists():
        return url
    if (log := Path(f"{path}-wal")).exists() and log.stat().st_size:
        raise StorageError(
            f"{log} holds a part of the store, which SQLite cannot read in a read-only folder. "
            f"Copy it and {path.name} to another folder."
        )
    return url.set(database=sqlite_uri(path), query={"immutable": "1", "uri": "true"})


def _engine(url: URL) -> Engine:
    backend = url.get_backend_name()
    try:
        return create_engine(
            url, connect_args=_CONNECT_ARGUMENTS[backend], hide_parameters=True, pool_pre_ping=True
        )
    except (ArgumentError, ImportError):
        raise ConfigError(
            f"The driver for {url.drivername} is not installed. "
            f'In a checkout of flower-ppfl, run: pip install ".[{backend}]"'
        ) from None
