"""A factory's records, in SQLite, MariaDB/MySQL or PostgreSQL."""

import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from pydantic import FiniteFloat, TypeAdapter, ValidationError
from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Label,
    create_engine,
    func,
    inspect,
    make_url,
    null,
    select,
)
from sqlalchemy.exc import ArgumentError, DBAPIError

from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError, StorageError
from flower_ppfl.records import schema
from flower_ppfl.records.factory import Factory, node_factory
from flower_ppfl.records.times import as_datetime, microseconds

STORE_FILE = "records.sqlite"
_WAIT_SECONDS = 600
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
            _create_sqlite(Path(self.name))
        self._engine = _engine(url)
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
        self, device: str | None = None, start: datetime | None = None, end: datetime | None = None
    ) -> Iterator[Record]:
        """Yield the records of one device or all, from ``start`` to before ``end``, by time."""
        table = schema.records.c
        query = select(schema.records).order_by(table.time, table.id)
        if device is not None:
            query = query.where(table.device == device)
        if start is not None:
            query = query.where(table.time >= microseconds(start))
        if end is not None:
            query = query.where(table.time < microseconds(end))
        with self.reading() as connection:
            for row in stream(connection, query.add_columns(newest_label(connection))):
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
                )

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """See the store as it is at one moment, whatever is written meanwhile."""
        with self._connection("BEGIN", "REPEATABLE READ") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Change the store, whole or not at all, while other writers wait."""
        if self._outdated:
            self._create()
            self._outdated = False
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
                    connection.exec_driver_sql(sqlite_begin)
                else:
                    connection.execution_options(isolation_level=isolation)
                yield connection
        except DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            raise StorageError(
                f"The database {self.name} failed: {cause}. Check that it is running, "
                "has room, and is a flower-ppfl store; then run the command again."
            ) from None

    def _identify(self, create: bool) -> str:
        header = self._header()
        if header is None and create:
            self._create()
            header = self._header()
        if header is None:
            raise self._absent()
        self._outdated = header.version == 1
        if not self._outdated:
            storage.require_version(self.name, header.version, schema.VERSION)
        return str(header.id)

    def _header(self) -> Any:
        with self.reading() as connection:
            if not inspect(connection).has_table(schema.header.name):
                return None
            return connection.execute(select(*schema.header.c["version", "id"])).first()

    def _create(self) -> None:
        """Make the tables that are missing: all of them, or those that version 1 lacked."""
        with self._connection("BEGIN IMMEDIATE", "READ COMMITTED") as connection:
            if lock := _CREATION_LOCKS.get(connection.dialect.name):
                connection.exec_driver_sql(lock)
            schema.metadata.create_all(connection)
            if connection.scalar(select(schema.header.c.one)) is None:
                row = {"one": 1, "version": schema.VERSION, "id": secrets.token_hex(16)}
                connection.execute(schema.header.insert(), {**row, "noised": 0})
            outdated = schema.header.update().where(schema.header.c.version == 1)
            connection.execute(outdated.values(version=schema.VERSION))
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
        yield from rows


def later_label(connection: Connection, column: str) -> Label[Any]:
    """Return a column for a query of records: this one of the newest later label."""
    if not schema.is_current(connection):
        return null().label(f"later_{column}")
    later = schema.labels.c
    own = schema.same_record(schema.labels)
    newest = select(later[column]).where(own).order_by(later.added.desc()).limit(1)
    return newest.scalar_subquery().label(f"later_{column}")


def newest_label(connection: Connection) -> Label[Any]:
    """Return a column for a query of records: the label that counts now."""
    later = later_label(connection, "label")
    return func.coalesce(later, schema.records.c.label).label("newest_label")


def new_salts(count: int) -> list[bytes]:
    size = schema.SALT_BYTES
    drawn = os.urandom(size * count)
    return [drawn[at : at + size] for at in range(0, len(drawn), size)]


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


def _create_sqlite(path: Path) -> None:
    """Make the file appear in WAL mode, which lets readers pass a writer.

    Processes that switch a shared file to that mode at the same moment fail without waiting.
    """
    with TemporaryDirectory() as folder:
        empty = Path(folder) / STORE_FILE
        with closing(sqlite3.connect(empty)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
        with storage.atomic_file(path.absolute(), replace=False) as file:
            file.write(empty.read_bytes())
