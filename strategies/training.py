"""A training: one key and its line of models, which may span several runs."""

from contextlib import suppress
from dataclasses import dataclass

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.encoding import require_encodable
from flower_ppfl.core.ciphers.keys import PublicKey
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol.models import GlobalModel, layout_digest
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.lineage import Lineage, Snapshot
from flower_ppfl.core.state.checkpoint import Checkpoint, CheckpointFolder, find_training
from flower_ppfl.errors import ConfigError, StorageError
from flower_ppfl.logs import logger


@dataclass
class Training:
    app: str
    """Tells this app's trainings from those of others on the same server."""
    good: Snapshot
    candidate: Snapshot | None = None
    public_key: PublicKey | None = None
    folder: CheckpointFolder | None = None

    def save(self, public_key: PublicKey, lineage: Lineage, *, finished: bool = False) -> None:
        if self.folder is None:
            self.folder = CheckpointFolder(storage.server_folder(), training_id(public_key))
        checkpoint = Checkpoint(public_key, lineage.good, lineage.candidate)
        self.folder.save(checkpoint, app=self.app, finished=finished)

    def release(self) -> None:
        if self.folder:
            self.folder.release()


def training_id(public_key: PublicKey) -> str:
    """It is also the name of the key's folder on each node."""
    return blinding.key_id(public_key).hex()


def open_training(initial: Arrays, app_id: str, resume: bool | str) -> Training:
    """Continue the training that ``resume`` names, or start one from the initial arrays."""
    layout = Layout.of(initial)
    if not layout.size:
        raise ConfigError(
            "The initial model is empty. The server must supply it, as initial_arrays or, on the "
            "older API, as the strategy's initial_parameters: nodes give no model away."
        )
    app = f"{app_id}/{layout_digest(layout).hex()}"
    if not (found := find_training(storage.server_folder(), resume or False, app)):
        require_encodable(layout, initial)
        _mention_unfinished(app)
        return Training(app, Snapshot(0, GlobalModel.plain(initial)))
    folder = CheckpointFolder(storage.server_folder(), found)
    try:
        saved = folder.load()
        if saved.good.model.header.layout != layout:
            raise ConfigError(
                f"Training {found} has other array names, shapes or dtypes than this run's model. "
                "Resume it with the model that it began with."
            )
    except BaseException:
        folder.release()
        raise
    logger.info(
        "Resuming training %s after round %d.", found, (saved.candidate or saved.good).round
    )
    return Training(app, saved.good, saved.candidate, saved.public_key, folder)


def _mention_unfinished(app: str) -> None:
    """A run that was killed could not say how to resume it."""
    with suppress(StorageError):  # A damaged checkpoint must not stop a new training.
        if unfinished := find_training(storage.server_folder(), True, app):
            logger.info(
                'Starting afresh. To finish the last training instead, pass resume="%s".',
                unfinished,
            )
