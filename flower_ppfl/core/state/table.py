"""Named bytes in one SQLite file, so that they are kept, and lost, only together."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.core.database import Database

_SCHEMA = "CREATE TABLE shelf (name TEXT PRIMARY KEY, value BLOB)"


class FileTable:
    """Reads from the file, and holds writes back until `open_table` commits them."""

    def __init__(self, connection: sqlite3.Connection | None) -> None:
        self._connection = connection
        self.changes: dict[str, bytes] = {}

    def get(self, name: str) -> bytes | None:
        if name in self.changes or self._connection is None:
            return self.changes.get(name)
        row = self._connection.execute("SELECT value FROM shelf WHERE name = ?", [name]).fetchone()
        return bytes(row[0]) if row else None

    def __setitem__(self, name: str, value: bytes) -> None:
        if self.get(name) != value:
            self.changes[name] = value


@contextmanager
def open_table(path: Path) -> Iterator[FileTable]:
    """Hold a table alone. Its changes are on disk when the block ends, even by an error."""
    # The lock is for all tables of a kind, so that asking for a missing one leaves no file.
    with storage.locked(path.parent.parent):
        if path.exists() and not path.stat().st_size:
            path.unlink()  # Release 0.1 left it so if it was killed before its first commit.
        database, changes = Database(path, _SCHEMA) if path.exists() else None, {}
        try:
            with database.reading() if database else nullcontext() as reader:
                table = FileTable(reader)
                changes = table.changes
                yield table
        finally:
            if changes:
                with (database or Database(path, _SCHEMA)).writing() as writer:
                    writer.executemany(
                        "INSERT OR REPLACE INTO shelf VALUES (?, ?)", changes.items()
                    )
