"""SQLite files that are owner-only, versioned and safe between threads and processes."""

import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path, PurePath
from urllib.parse import quote

from flower_ppfl.core import storage
from flower_ppfl.errors import StorageError

_VERSION = 1
_LOCK_SECONDS = 600
# A commit is the removal of the journal, which only EXTRA waits for. fullfsync is for macOS.
_DURABLY = "PRAGMA synchronous = EXTRA", "PRAGMA fullfsync = ON"


class Database:
    """A file that gets its tables on first use. No connection outlives a transaction."""

    def __init__(self, path: Path, schema: str) -> None:
        self.path, self._uri = path, f"{sqlite_uri(path.absolute())}?mode=rw"
        if not path.exists():
            create_sqlite(path, f"{schema}; PRAGMA user_version = {_VERSION}")

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN")

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._transaction(*_DURABLY, "BEGIN IMMEDIATE") as connection:
            yield connection
        if sys.platform == "darwin":  # SQLite's fullfsync does not cover the journal's removal.
            storage.sync_folder(self.path.parent)

    @contextmanager
    def _transaction(self, *begin: str) -> Iterator[sqlite3.Connection]:
        try:
            connection = sqlite3.connect(self._uri, timeout=_LOCK_SECONDS, uri=True)
            with closing(connection), connection:
                for statement in begin:
                    connection.execute(statement)
                (version,) = connection.execute("PRAGMA user_version").fetchone()
                if not version:
                    raise storage.damaged(self.path, "database")
                storage.require_version(self.path, version, _VERSION)
                yield connection
        except sqlite3.DatabaseError as error:
            raise StorageError(
                f"Cannot use {self.path}: {error}. Check the disk, or restore it from a backup."
            ) from error


def create_sqlite(path: Path, script: str) -> None:
    """Make a file appear with a script already run on it, unless another process is first."""
    with storage.atomic_file(path, replace=False) as draft:
        try:
            with closing(sqlite3.connect(draft.name)) as connection:
                # `atomic_file` syncs the draft, or discards it.
                connection.executescript(
                    f"PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY; {script}"
                )
        except sqlite3.OperationalError as error:
            raise OSError(str(error)) from None  # `atomic_file` adds the path and the remedy.


def sqlite_uri(path: PurePath) -> str:
    """Return a URI without a host. SQLite refuses the one in ``as_uri()`` of a network path."""
    return f"file:{quote(os.fsencode(path), safe='')}"
