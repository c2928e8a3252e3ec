"""The server's checkpoint of a training: the public key and the models, as the server holds them.

A manifest names the files that hold the models' bodies. Those are written first and removed last,
so a crash at any point leaves a whole checkpoint.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.keys import PublicKey
from flower_ppfl.core.protocol.incentives import Contribution, Participant
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.server.lineage import Snapshot
from flower_ppfl.errors import ConfigError, MalformedError, StorageError

_VERSION = 1
_MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    public_key: PublicKey
    good: Snapshot
    candidate: Snapshot | None


class CheckpointFolder:
    """One training's folder, which one run at a time may hold."""

    def __init__(self, server_folder: Path, training_id: str) -> None:
        self._folder = server_folder / "trainings" / training_id
        lock_file = storage.private_folder(self._folder) / ".lock"
        self._lock = FileLock(lock_file, timeout=0, mode=0o600)
        try:
            self._lock.acquire()
        except Timeout:
            raise StorageError(
                f"Another run is working on training {training_id}. Stop it, or wait for it."
            ) from None

    def release(self) -> None:
        self._lock.release()

    def save(self, checkpoint: Checkpoint, *, app: str, finished: bool) -> None:
        snapshots = {"good": checkpoint.good, "candidate": checkpoint.candidate}
        bodies = {self._body_path(s.model): s.model.body for s in snapshots.values() if s}
        for path, body in bodies.items():
            if not path.exists():
                with storage.atomic_file(path) as file:
                    file.write(body)
        fields = {"app": app, "finished": finished, "key": checkpoint.public_key.to_bytes().hex()}
        fields |= {name: _describe(s) if s else None for name, s in snapshots.items()}
        storage.write_document(self._folder / _MANIFEST, "checkpoint", _VERSION, fields)
        for path in set(self._folder.glob("*.body")) - bodies.keys():
            path.unlink()

    def load(self) -> Checkpoint:
        path = self._folder / _MANIFEST
        manifest = storage.read_document(path, "checkpoint", _VERSION)
        try:
            return Checkpoint(
                PublicKey.from_bytes(bytes.fromhex(manifest["key"])),
                self._restore(manifest["good"]),
                self._restore(manifest["candidate"]) if manifest["candidate"] else None,
            )
        except (KeyError, TypeError, ValueError, MalformedError, FileNotFoundError):
            raise storage.damaged(path, "checkpoint") from None

    def _restore(self, entry: dict[str, Any]) -> Snapshot:
        frame = bytes.fromhex(entry["header"])
        model = GlobalModel(frame, self._body_path(GlobalModel(frame, b"")).read_bytes())
        model.require_intact()
        cohort = tuple(
            Contribution(
                Participant(node_id, bytes.fromhex(identity), bytes.fromhex(account)),
                weight,
                bytes.fromhex(claim),
            )
            for node_id, identity, account, weight, claim in entry["cohort"]
        )
        return Snapshot(int(entry["round"]), model, cohort)

    def _body_path(self, model: GlobalModel) -> Path:
        return self._folder / f"{model.id.hex()[:32]}.body"


def find_training(server_folder: Path, resume: bool | str, app: str) -> str | None:
    """Return the training that ``resume`` names: for True, the app's last if it is unfinished."""
    trainings = server_folder / "trainings"
    if isinstance(resume, str):
        if (
            not re.fullmatch("[0-9a-f]{32}", resume)
            or not (trainings / resume / _MANIFEST).exists()
        ):
            raise ConfigError(
                f"There is no checkpoint of training {resume!r} in {trainings}. Pass the id that "
                "the earlier run logged, and give this run the same FLOWER_PPFL_HOME."
            )
        return resume
    paths = trainings.glob(f"*/{_MANIFEST}") if resume else ()
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        manifest = storage.read_document(path, "checkpoint", _VERSION)
        if manifest.get("app") == app:
            return None if manifest.get("finished") else path.parent.name
    return None


def _describe(snapshot: Snapshot) -> dict[str, Any]:
    cohort = [
        [who.node_id, who.identity.hex(), who.account.hex(), entry.weight, entry.claim.hex()]
        for entry in snapshot.cohort
        for who in [entry.participant]
    ]
    return {"round": snapshot.round, "header": snapshot.model.frame.hex(), "cohort": cohort}
