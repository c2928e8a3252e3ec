"""The apps that a node's operator has approved, and the refused ones that wait to be looked at."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError
from flower_ppfl.supernode.fab import App, hash_of
from flower_ppfl.supernode.refusals import HASH

MAX_KEPT = 8
_KIND, _VERSION = "approvals", 1


@dataclass(frozen=True)
class Approval:
    """One approved app, as the operator's list shows it."""

    name: str
    version: str
    approved_at: str


class Approvals:
    """A node's approvals. Each call reads the file, so a change needs no restart."""

    def __init__(self, node: Path) -> None:
        self.node = node
        self._path, self._refused = node / "approvals.json", node / "refused-apps"

    def read(self) -> dict[str, Approval]:
        """Return them by their FAB's hash."""
        if not self._path.exists():
            return {}
        document = storage.read_document(self._path, _KIND, _VERSION)
        try:
            return {fab_hash: Approval(**fields) for fab_hash, fields in document["apps"].items()}
        except (AttributeError, KeyError, TypeError):
            raise storage.damaged(self._path, _KIND) from None

    def approve(self, app: App) -> None:
        approval = Approval(app.name, app.version, datetime.now(UTC).isoformat(timespec="seconds"))
        with storage.locked(self._path):
            self._write({app.fab_hash: approval} | self.read())

    def revoke(self, fab_hash: str) -> Approval:
        with storage.locked(self._path):
            approvals = self.read()
            if (approval := approvals.pop(fab_hash, None)) is None:
                raise ConfigError(
                    f"The node in {self.node} has not approved {fab_hash}. Check --node, and see "
                    "its approvals with --list."
                )
            self._write(approvals)
        return approval

    def keep(self, fab: bytes) -> None:
        """Store a refused FAB. The oldest go, so that a server cannot fill the disk."""
        path = self.kept_path(hash_of(fab))
        for old in [other for other in self.kept() if other != path][MAX_KEPT - 1 :]:
            old.unlink(missing_ok=True)
        with storage.atomic_file(path) as file:
            file.write(fab)
        storage.sweep(self._refused, "", older_than=3600)

    def kept(self) -> list[Path]:
        """Return the refused FABs, newest first."""
        paths = [path for path in self._refused.glob("*.fab") if HASH.fullmatch(path.stem)]
        return sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)

    def kept_path(self, fab_hash: str) -> Path:
        return self._refused / f"{fab_hash}.fab"

    def _write(self, approvals: dict[str, Approval]) -> None:
        apps = {fab_hash: asdict(approval) for fab_hash, approval in approvals.items()}
        storage.write_document(self._path, _KIND, _VERSION, {"apps": apps})
