"""What other systems need, as far as Linux can show it."""

import errno
import fcntl
import os
import sqlite3
import stat
from contextlib import closing
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import pytest

from flower_ppfl.core import database, storage
from flower_ppfl.core.database import Database, sqlite_uri
from flower_ppfl.errors import StorageError
from flower_ppfl.records import open_store

SCHEMA = "CREATE TABLE numbers (n INTEGER)"
F_FULLFSYNC = 51


def test_a_database_needs_no_serialize(tmp_path, monkeypatch):
    class Connection(sqlite3.Connection):
        serialize = deserialize = None

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Connection))
    with Database(path := tmp_path / "new.sqlite", SCHEMA).writing() as connection:
        connection.execute("INSERT INTO numbers VALUES (7)")
    with Database(path, SCHEMA).reading() as connection:
        assert connection.execute("SELECT n FROM numbers").fetchall() == [(7,)]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert not list(tmp_path.glob(".draft*"))


def test_a_database_that_does_not_fit_leaves_no_file(tmp_path):
    (folder := tmp_path / "full").mkdir()
    with pytest.raises(StorageError, match=r"disk is full\. Make room"):
        Database(folder / "new.sqlite", f"PRAGMA max_page_count = 1; {SCHEMA}")
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    "path",
    [
        PureWindowsPath(r"\\server\share\Jürgen\key.sqlite"),
        PureWindowsPath(r"\\?\UNC\server\share\key.sqlite"),
        PureWindowsPath(r"C:\My files\key.sqlite"),
        PurePosixPath("100%41 #1?mode=memory"),
    ],
    ids=str,
)
def test_sqlite_reads_the_very_path_from_a_uri(path, tmp_path, monkeypatch):
    """To Linux, a Windows path is one file name."""
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect(f"{sqlite_uri(path)}?mode=rwc", uri=True)) as connection:
        connection.execute(SCHEMA)
    assert (tmp_path / str(path)).stat().st_size


@pytest.fixture
def macos(monkeypatch):
    """Record each sync as its kind and inode. A full one fails with ``error``, if that is set."""
    drive = SimpleNamespace(syncs=[], error=None)

    def full(descriptor, command):
        assert command == F_FULLFSYNC
        if drive.error:
            raise OSError(drive.error, os.strerror(drive.error))
        drive.syncs.append(("full", os.fstat(descriptor).st_ino))

    for module in (storage, database):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full)
    monkeypatch.setattr(os, "fsync", lambda fd: drive.syncs.append(("plain", os.fstat(fd).st_ino)))
    return drive


@pytest.mark.parametrize(("error", "kind"), [(None, "full"), (errno.ENOTSUP, "plain")])
def test_macos_syncs_a_document_and_its_folders_as_fully_as_it_can(tmp_path, macos, error, kind):
    macos.error = error
    storage.write_document(path := tmp_path / "new" / "ledger.json", "ledger", 1, {})
    assert macos.syncs == [(kind, one.stat().st_ino) for one in (tmp_path, path, path.parent)]


def test_a_full_sync_that_fails_is_an_error(tmp_path, macos):
    macos.error = errno.EIO
    with pytest.raises(StorageError, match="cannot be written"):
        storage.write_document(path := tmp_path / "ledger.json", "ledger", 1, {})
    assert not path.exists()


def test_macos_syncs_a_commit_fully(tmp_path, macos):
    numbers = Database(tmp_path / "new.sqlite", SCHEMA)
    macos.syncs.clear()
    with numbers.writing() as connection:
        assert connection.execute("PRAGMA fullfsync").fetchone() == (1,)
        connection.execute("INSERT INTO numbers VALUES (7)")
    assert macos.syncs == [("full", tmp_path.stat().st_ino)]


def test_a_new_record_store_has_its_settings(tmp_path):
    wanted = {"fullfsync": 1, "synchronous": 2, "journal_mode": "wal", "page_size": 16384}
    with open_store(tmp_path, create=True) as store, store.writing() as connection:
        found = {name: connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in wanted}
    assert found == wanted
    assert not list(tmp_path.glob(".draft*"))
