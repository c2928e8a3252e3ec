"""Named bytes in one SQLite file, so that they are kept, and lost, only together."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.errors import StorageError

_VERSION = 1


class FileShelf:
    """Reads from the file, and holds writes back until `open_shelf` commits them."""

    def __init__(self, database: sqlite3.Connection | None) -> None:
        self._database = database
        self.changes: dict[str, bytes] = {}

    def get(self, name: str) -> bytes | None:
        if name in self.changes or self._database is None:
            return self.changes.get(name)
        row = self._database.execute("SELECT value FROM shelf WHERE name = ?", [name]).fetchone()
        return bytes(row[0]) if row else None

    def __setitem__(self, name: str, value: bytes) -> None:
        if self.get(name) != value:
            self.changes[name] = value


@contextmanager
def open_shelf(path: Path, kind: str) -> Iterator[FileShelf]:
    """Hold a shelf alone. Its changes are on disk when the block ends, even by an error."""
    try:
        # The lock is for all shelves of a kind, so that asking for a missing one leaves no file.
        with storage.locked(path.parent.parent), _connect(path) as database:
            shelf = FileShelf(database)
            try:
                yield shelf
            finally:
                if shelf.changes:
                    _commit(path, shelf.changes)
    except sqlite3.OperationalError as error:
        raise StorageError(f"{path} cannot be used: {error}. Check its disk.") from None
    except sqlite3.DatabaseError:
        raise storage.damaged(path, kind) from None


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection | None]:
    if not path.exists():
        yield None
        return
    with closing(sqlite3.connect(path)) as database:
        # Version 0 is a file whose first commit never happened.
        if version := database.execute("PRAGMA user_version").fetchone()[0]:
            storage.require_version(path, version, _VERSION)
        yield database if version else None


def _commit(path: Path, changes: dict[str, bytes]) -> None:
    if not path.exists():
        with storage.atomic_file(path):
            pass  # SQLite would create it readable by all.
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = EXTRA")
        database.execute("BEGIN IMMEDIATE")
        database.execute("CREATE TABLE IF NOT EXISTS shelf (name TEXT PRIMARY KEY, value BLOB)")
        database.execute(f"PRAGMA user_version = {_VERSION}")
        database.executemany("INSERT OR REPLACE INTO shelf VALUES (?, ?)", changes.items())
        database.execute("COMMIT")
