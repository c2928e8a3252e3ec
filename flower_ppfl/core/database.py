"""SQLite files that are owner-only, versioned and safe between threads and processes."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.errors import StorageError

_VERSION = 1
_LOCK_SECONDS = 600


class Database:
    """A file that gets its tables on first use. No connection outlives a transaction."""

    def __init__(self, path: Path, schema: str) -> None:
        self.path = path
        if not path.exists():
            with (
                closing(sqlite3.connect(":memory:")) as empty,
                storage.atomic_file(path, replace=False) as file,
            ):
                empty.executescript(f"{schema}; PRAGMA user_version = {_VERSION}")
                file.write(empty.serialize())
        with self.reading() as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
        if not version:
            raise storage.damaged(path, "database")
        storage.require_version(path, version, _VERSION)

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN")

    def writing(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN IMMEDIATE")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        try:
            connection = sqlite3.connect(uri, timeout=_LOCK_SECONDS, uri=True)
            with closing(connection), connection:
                # A commit is the removal of the journal, which only this level waits for.
                connection.execute("PRAGMA synchronous = EXTRA")
                connection.execute(begin)
                yield connection
        except sqlite3.DatabaseError as error:
            raise StorageError(
                f"Cannot use {self.path}: {error}. Check the disk, or restore it from a backup."
            ) from error
