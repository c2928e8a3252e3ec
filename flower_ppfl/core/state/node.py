"""A node's folder, as the protocol uses it."""

from contextlib import AbstractContextManager
from pathlib import Path

from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.state import models
from flower_ppfl.core.state.shelf import FileShelf, open_shelf
from flower_ppfl.errors import StorageError
from flower_ppfl.logs import logger


class NodeStore:
    """Keys and models go under ``keys/``, and a blinder's state for each run under ``blinder/``."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def key_shelf(self, key_id: bytes) -> AbstractContextManager[FileShelf]:
        return open_shelf(self._folder / "keys" / key_id.hex() / "key.sqlite", "key")

    def blinder_shelf(self, session: bytes) -> AbstractContextManager[FileShelf]:
        return open_shelf(self._folder / "blinder" / session.hex() / "blinder.sqlite", "blinder")

    def save_model(self, key_id: bytes, model_id: bytes, arrays: Arrays, server_round: int) -> None:
        models.write_model(self._model_path(key_id), model_id, arrays, server_round)

    def saved_model(self, key_id: bytes, model_id: bytes) -> Arrays | None:
        path = self._model_path(key_id)
        try:
            if path.exists() and models.read_model_id(path) == model_id:
                return models.read_model(path)
        except StorageError as error:
            logger.warning("%s The server's copy is decrypted instead.", error)
        return None

    def model_location(self, key_id: bytes) -> str:
        return str(self._model_path(key_id))

    def _model_path(self, key_id: bytes) -> Path:
        return self._folder / "keys" / key_id.hex() / models.FILE_NAME
