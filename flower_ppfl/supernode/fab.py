"""Reading a FAB, the zip file in which Flower sends an app, without unpacking or running it."""

import hashlib
import io
import tomllib
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from flower_ppfl.errors import DataError

MAX_BYTES = 10 * 2**20  # Flower's own limit.
_MAX_UNPACKED_BYTES = 10 * MAX_BYTES
_MAX_FILES = 10_000
_MAX_CONFIG_BYTES = 2**18
_MAX_NAME = 200
# Python would load these in place of the source that the operator read. Flower packs none.
_COMPILED = (".pyc", ".pyd", ".so")


@dataclass(frozen=True)
class App:
    """What a FAB holds. All but ``fab_hash`` is its author's text."""

    fab_hash: str
    name: str
    """Flower's id of the app: ``publisher/project``."""
    version: str
    client_app: str
    dependencies: tuple[str, ...]
    run_config: Mapping[str, object]
    files: Mapping[str, int]
    """The size of each, in bytes."""

    def __str__(self) -> str:
        return f"{self.name!r}, version {self.version!r}"


def hash_of(fab: bytes) -> str:
    return hashlib.sha256(fab).hexdigest()


def read_app(fab: bytes) -> App:
    """Raise `DataError` unless what this shows is what Flower would install."""
    _require(len(fab) <= MAX_BYTES, f"is over {MAX_BYTES:,} bytes")
    try:
        with zipfile.ZipFile(io.BytesIO(fab)) as archive:
            files = _files(archive.infolist())
            _require(files["pyproject.toml"] <= _MAX_CONFIG_BYTES, "has too long a pyproject.toml")
            with archive.open("pyproject.toml") as file:
                config = tomllib.loads(file.read(_MAX_CONFIG_BYTES).decode())
        project, app = config["project"], config["tool"]["flwr"]["app"]
        # Flower makes a folder's name of these.
        parts = app["publisher"], project["name"], project["version"]
        _require(all(map(_is_name, parts)), "has a publisher, name or version unfit for a folder")
        return App(
            hash_of(fab),
            f"{app['publisher']}/{project['name']}",
            project["version"],
            str(app["components"]["clientapp"]),
            tuple(map(str, project.get("dependencies", ()))),
            dict(_flattened(app.get("config", {}))),
            files,
        )
    except DataError:
        raise
    except Exception:  # A server may send any bytes, and zipfile has many ways to fail on them.
        raise _unfit("is not a zip file with the pyproject.toml of a ClientApp") from None


def _files(members: list[zipfile.ZipInfo]) -> dict[str, int]:
    _require(len(members) <= _MAX_FILES, f"has over {_MAX_FILES:,} files")
    files = {member.filename: member.file_size for member in members}
    _require(len({name.casefold() for name in files}) == len(members), "has two files of one name")
    _require(
        sum(files.values()) <= _MAX_UNPACKED_BYTES, f"unpacks to over {_MAX_UNPACKED_BYTES:,} bytes"
    )
    # zipfile bounds what it unpacks at a time for these two methods only.
    methods = {member.compress_type for member in members}
    _require(methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "has an unusual compression")
    for name in files:
        shown = repr(name[:_MAX_NAME])
        _require(all(map(_is_name, name.split("/"))), f"has a file with an unsafe name, {shown}")
        _require(not name.lower().endswith(_COMPILED), f"has compiled code, {shown}")
    return files


def _is_name(text: str) -> bool:
    plain = text.isprintable() and not {"/", "\\"} & set(text)
    return plain and len(text) <= _MAX_NAME and text not in ("", ".", "..")


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise _unfit(otherwise)


def _unfit(problem: str) -> DataError:
    return DataError(f"The FAB {problem}, so it cannot be approved. Make one with: flwr build")
