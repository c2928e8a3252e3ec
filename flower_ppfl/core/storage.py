"""Where durable state lives, and how it is written: owner-only, atomic and versioned."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from platformdirs import user_data_path

from flower_ppfl.errors import StorageError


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
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        _sync_folder(path.parent)
    return path


@contextmanager
def atomic_file(path: Path, *, replace: bool = True) -> Iterator[IO[bytes]]:
    """Write an owner-only file that appears whole, on disk, or not at all.

    With ``replace=False`` a file that is already there stays, so the first writer wins.
    """
    descriptor, draft = tempfile.mkstemp(dir=private_folder(path.parent), prefix=".draft-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            Path(draft).replace(path)
        else:
            try:
                os.link(draft, path)
            except FileExistsError:
                return
        _sync_folder(path.parent)
    finally:
        Path(draft).unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes and threads from changing ``path`` while we do."""
    from filelock import FileLock  # It loads asyncio, which most messages do not need.

    with FileLock(private_folder(path.parent) / f".{path.name}.lock", mode=0o600):
        yield


def write_document(
    path: Path, kind: str, version: int, fields: Mapping[str, Any], *, replace: bool = True
) -> None:
    """Store JSON that says which format it has."""
    document = {"format": f"flower-ppfl/{kind}", "version": version, **fields}
    with atomic_file(path, replace=replace) as file:
        file.write(json.dumps(document, indent=1).encode() + b"\n")


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read what `write_document` stored, refusing other formats and versions."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StorageError(f"There is no {kind} file at {path}. Check the path.") from None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != f"flower-ppfl/{kind}":
        raise damaged(path, kind)
    require_version(path, document.get("version"), version)
    return document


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


def _sync_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
