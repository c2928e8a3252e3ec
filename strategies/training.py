"""Beginning a training, or finding the one that a run is to resume."""

from contextlib import suppress

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.models import empty_model
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.training import Training
from flower_ppfl.core.state.checkpoint import CheckpointStore, find_training
from flower_ppfl.errors import ConfigError, StorageError
from flower_ppfl.logs import logger


def open_training(
    initial: Arrays, app_id: str, resume: bool | str
) -> tuple[Training, CheckpointStore]:
    """Continue the training that ``resume`` names, or start one from the initial arrays."""
    layout, folder = Layout.of(initial), storage.server_folder()
    # Checkpoints are found by this, so it keeps the form that it has in the oldest.
    app = f"{app_id}/{digest('layout', wire.encode(layout, version=1)).hex()}"
    store = CheckpointStore(folder, app)
    if not (found := find_training(folder, resume or False, app)):
        training = Training.begin(initial, store)
        # A run that was killed could not say how to resume it.
        with suppress(StorageError):
            if unfinished := find_training(folder, True, app):
                logger.info(
                    'Starting afresh. To finish the last training, pass resume="%s".', unfinished
                )
        return training, store
    try:
        training = store.load(found)
        begun_with = (
            training.good.model
            if training.start == empty_model() and layout.size
            else training.start
        )
        if begun_with.layout != layout:
            raise ConfigError(
                f"Training {found} has other array names, shapes or dtypes than this run's model. "
                "Resume it with the model that it began with."
            )
    except BaseException:
        store.release()
        raise
    logger.info("Resuming training %s after round %d.", found, training.newest.round)
    return training, store
