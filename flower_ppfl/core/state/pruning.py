"""Finding the finished trainings in a home, and what they take up."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.core.protocol.server.training import Stage
from flower_ppfl.core.state import models
from flower_ppfl.core.state.checkpoint import MANIFEST, lock_training, read_manifest
from flower_ppfl.core.state.node import KEY_FILE
from flower_ppfl.core.state.table import open_table
from flower_ppfl.errors import StorageError


@dataclass
class StoredTraining:
    id: str
    checkpoint: Path | None = None
    key_folders: list[Path] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        folders = [*self.key_folders, *filter(None, [self.checkpoint])]
        return [path for folder in folders for path in folder.iterdir() if path.is_file()]

    @property
    def changed(self) -> float:
        return max((path.stat().st_mtime for path in self.files if path.name[0] != "."), default=0)

    @property
    def is_finished(self) -> bool:
        """The server knows best. Without it, a node knows if it was sent the last model."""
        if self.checkpoint:
            manifest = read_manifest(self.checkpoint / MANIFEST)
            return manifest.get("stage") in (Stage.FINISHED.value, Stage.CLOSED.value)
        return any(map(_saw_the_end, self.key_folders))

    @property
    def model(self) -> Path | None:
        """A file of the model that anyone can load."""
        paths = (folder / models.FILE_NAME for folder in self.key_folders)
        return next((path for path in paths if path.exists()), None)

    def remove(self) -> None:
        with ExitStack() as stack:
            if self.checkpoint:
                stack.callback(lock_training(self.checkpoint).release)
            if not self.is_finished:
                raise StorageError(f"Training {self.id} has been resumed. Run the command again.")
            # What marks it as finished goes last, so that an interrupted removal can be repeated.
            for folder in self.key_folders:
                with storage.locked(folder.parent):
                    (folder / models.FILE_NAME).unlink(missing_ok=True)
                    shutil.rmtree(folder)
            for body in self.checkpoint.glob("*.body") if self.checkpoint else ():
                body.unlink()
        if self.checkpoint:
            shutil.rmtree(self.checkpoint)


def stored_trainings(server_folder: Path, node_folders: Iterable[Path]) -> list[StoredTraining]:
    """Return the trainings that these folders hold, newest first."""
    found: dict[str, StoredTraining] = {}
    for manifest in server_folder.glob(f"trainings/*/{MANIFEST}"):
        found[manifest.parent.name] = StoredTraining(manifest.parent.name, manifest.parent)
    for key in (key.parent for node in node_folders for key in node.glob(f"keys/*/{KEY_FILE}")):
        found.setdefault(key.name, StoredTraining(key.name)).key_folders.append(key)
    return sorted(found.values(), key=lambda training: training.changed, reverse=True)


def _saw_the_end(key_folder: Path) -> bool:
    with open_table(key_folder / KEY_FILE) as table:
        return bool(table.get("finished") or table.get("closed"))
