"""Where durable state lives, and how it is written: owner-only, atomic and versioned."""

import errno
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from platformdirs import user_data_path

from flower_ppfl.errors import StorageError

_DRAFT = ".draft-"
_UNSUPPORTED = errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY


def home() -> Path:
    """Return ``$FLOWER_PPFL_HOME``, or else our folder among the user's data."""
    chosen = os.environ.get("FLOWER_PPFL_HOME")
    return Path(chosen).expanduser().absolute() if chosen else user_data_path("flower-ppfl")


def node_folder(node_config: Mapping[str, object]) -> Path:
    """Return the folder of the node that has this node config."""
    if "ppfl-home" in node_config:
        return Path(str(node_config["ppfl-home"])).expanduser().absolute()
    if "partition-id" in node_config:
        return home() / "nodes" / f"partition-{quote(str(node_config['partition-id']), safe='')}"
    return home() / "nodes" / "default"


def server_folder() -> Path:
    """Return the folder of the parameter server."""
    return home() / "server"


def private_folder(path: Path) -> Path:
    """Create a folder, and any missing parents, for the owner alone."""
    with _writing(path):
        if not path.is_dir():
            private_folder(path.parent)
            path.mkdir(mode=0o700, exist_ok=True)
            sync_folder(path.parent)
    return path


@contextmanager
def atomic_file(path: Path, *, replace: bool = True) -> Iterator[IO[bytes]]:
    """Write an owner-only file that appears whole, on disk, or not at all.

    With ``replace=False`` a file that is already there stays, so the first writer wins.
    Until the block ends, the open file's ``name`` is the path of a draft.
    """
    with _writing(path):
        descriptor, draft = tempfile.mkstemp(dir=private_folder(path.parent), prefix=_DRAFT)
        try:
            with open(draft, "wb", opener=lambda *_: descriptor) as file:
                yield file
                file.flush()
                _sync(descriptor)
            # A lock, as some file systems have no hard links.
            with nullcontext() if replace else locked(path.parent / "new-file"):
                if replace or not path.exists():
                    Path(draft).replace(path)
            sync_folder(path.parent)
        finally:
            Path(draft).unlink(missing_ok=True)


def append(path: Path, data: bytes) -> None:
    """Add to a file that `atomic_file` began. A crash may leave only part of ``data``."""
    with _writing(path), path.open("ab") as file:
        file.write(data)


def sync_folder(path: Path) -> None:
    """Wait until the names that were added to a folder, or removed from it, are on disk."""
    if os.name == "posix":
        with _writing(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)


def require_room(folder: Path, size: int = 0) -> None:
    """Raise `StorageError` unless a folder can be written to, and has so many bytes free."""
    with _writing(folder), tempfile.TemporaryFile(dir=private_folder(folder), buffering=0) as file:
        file.write(b"\0")
        if shutil.disk_usage(folder).free < size:
            raise OSError(errno.ENOSPC, f"it has less than the {size:,} bytes that are needed")


def sweep(folder: Path, pattern: str, older_than: float) -> None:
    """Remove the half-written files that killed processes left in the folders of a glob pattern."""
    for draft in folder.glob(f"{pattern}{_DRAFT}*"):
        with suppress(FileNotFoundError):
            if draft.stat().st_mtime <= time.time() - older_than:
                draft.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes and threads from changing ``path`` while we do."""
    from filelock import FileLock  # It loads asyncio, which most commands do not need.

    lock = FileLock(private_folder(path.parent) / f".{path.name}.lock", mode=0o600)
    with _writing(path):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def write_document(
    path: Path, kind: str, version: int, fields: Mapping[str, Any], *, replace: bool = True
) -> None:
    """Store JSON that says which format it has."""
    document = {"format": f"flower-ppfl/{kind}", "version": version, **fields}
    with atomic_file(path, replace=replace) as file:
        file.write(json.dumps(document, indent=1).encode() + b"\n")


def read_document(path: Path, kind: str, version: int, *older: int) -> dict[str, Any]:
    """Read what `write_document` stored, refusing other formats and versions."""
    try:
        return parse_document(path, path.read_bytes(), kind, version, *older)
    except FileNotFoundError:
        raise StorageError(f"There is no {kind} file at {path}. Check the path.") from None


def parse_document(path: Path, data: bytes, kind: str, version: int, *older: int) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != f"flower-ppfl/{kind}":
        raise damaged(path, kind)
    if document.get("version") not in older:
        require_version(path, document.get("version"), version)
    return document


def document_line(kind: str, version: int, fields: Mapping[str, Any]) -> bytes:
    """Return the first line of a file whose other content is not JSON, or grows."""
    return (
        json.dumps({"format": f"flower-ppfl/{kind}", "version": version, **fields}).encode() + b"\n"
    )


def require_version(source: object, found: object, supported: int) -> None:
    """Refuse a stored format that this release cannot read."""
    if found != supported:
        raise StorageError(
            f"{source} has format version {found}, and this release reads version {supported}. "
            "Upgrade flower-ppfl."
        )


def damaged(path: Path, kind: str) -> StorageError:
    """Return the error for a file that cannot be parsed. It quotes none of the content."""
    return StorageError(
        f"{path} is damaged, or is not a flower-ppfl {kind} file. "
        "Check the path, or restore the file from a backup."
    )


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written: {error.strerror or error}. Make room there and check its "
            "permissions, or choose another place (FLOWER_PPFL_HOME; on a node also ppfl-home)."
        ) from None


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # Network file systems may have only fsync.
                raise
        else:
            return
    os.fsync(descriptor)
