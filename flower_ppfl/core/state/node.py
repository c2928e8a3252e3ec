"""A node's folder, as the protocol uses it.

``keys/`` has a folder for each training. ``sessions/`` has one for each session, with all that must
not outlast it: the exchange key, a blinder's secret, and kept updates.
"""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.messages import Outline, Phase, Terms
from flower_ppfl.core.protocol.outcome import Arrays, Metrics, Outcome
from flower_ppfl.core.state import models
from flower_ppfl.core.state.array_file import read_arrays, write_arrays
from flower_ppfl.core.state.table import FileTable, open_table
from flower_ppfl.errors import StorageError
from flower_ppfl.logs import logger

KEY_FILE = "key.sqlite"
START_FILE = "start.arrays"
_IDLE_SESSION_SECONDS = 24 * 3600
_IDLE_DRAFT_SECONDS = 600
_PLAIN_FIELDS = ("weight", "data_size", "metrics", "largest_step", "noise", "shares_noise")


class NodeStore:
    """The protocol's `NodeStorage`, in files."""

    def __init__(self, folder: Path, terms: Terms) -> None:
        self._folder, self._summing = folder, terms.summing
        self._session = folder / "sessions" / terms.session.hex()
        try:
            os.utime(self._session)
        except FileNotFoundError:
            for pattern in ("", "*/", "keys/*/"):
                storage.sweep(folder, pattern, _IDLE_DRAFT_SECONDS)

    def require_room(self) -> None:
        storage.require_room(self._folder)

    def session_table(self) -> AbstractContextManager[FileTable]:
        return open_table(self._session / "session.sqlite")

    def keep_update(self, phase: Phase, outcome: Outcome) -> None:
        about = {name: getattr(outcome, name) for name in _PLAIN_FIELDS}
        about["records"] = [wire.encode(record).hex() for record in outcome.records]
        about |= {"attachment": outcome.attachment.hex(), "order": outcome.order.hex()}
        write_arrays(self._update(phase), "update", outcome.arrays, about)

    def kept_update(self, phase: Phase) -> Outcome | None:
        if (kept := read_arrays(self._update(phase), "update")) is None:
            return None
        arrays, about = kept
        return Outcome(
            arrays=arrays,
            records=tuple(wire.decode(Outline, bytes.fromhex(frame)) for frame in about["records"]),
            attachment=bytes.fromhex(about["attachment"]),
            order=bytes.fromhex(about["order"]),
            **{name: about[name] for name in _PLAIN_FIELDS},
        )

    def erase_update(self, phase: Phase) -> None:
        self._update(phase).unlink(missing_ok=True)

    def erase_session(self) -> None:
        with storage.locked(self._session.parent), suppress(FileNotFoundError):
            shutil.rmtree(self._session)

    def key_table(self, key_id: bytes) -> AbstractContextManager[FileTable]:
        return open_table(self._key_folder(key_id) / KEY_FILE)

    def save_start(self, key_id: bytes, arrays: Arrays) -> None:
        write_arrays(self._key_folder(key_id) / START_FILE, "starting-model", arrays, {})

    def saved_start(self, key_id: bytes) -> Arrays | None:
        path = self._key_folder(key_id) / START_FILE
        try:
            saved = read_arrays(path, "starting-model")
            return saved[0] if saved else None
        except StorageError as error:
            logger.warning("%s The server's copy is used instead.", error)
            return None

    def save_model(
        self,
        key_id: bytes,
        model_id: bytes,
        arrays: Arrays,
        server_round: int,
        inputs: Mapping[str, str],
    ) -> None:
        models.write_model(self._model_path(key_id), model_id, arrays, server_round, inputs)

    def saved_model(self, key_id: bytes, model_id: bytes) -> Arrays | None:
        path = self._model_path(key_id)
        try:
            if path.exists() and models.read_about(path).id == model_id:
                return models.read_model(path)
        except StorageError as error:
            logger.warning("%s The server's copy is decrypted instead.", error)
        return None

    def mark_final(
        self, key_id: bytes, model_id: bytes, last_round: int, evaluation: Metrics
    ) -> None:
        models.write_ending(self._key_folder(key_id), model_id, last_round, evaluation)

    def note_round(self, key_id: bytes, model_round: int) -> None:
        models.drop_ending_before(self._key_folder(key_id), model_round)

    def model_location(self, key_id: bytes) -> str:
        return str(self._model_path(key_id))

    def _update(self, phase: Phase) -> Path:
        return self._session / f"{phase}.arrays"

    def _key_folder(self, key_id: bytes) -> Path:
        # A sum's key ends with its session, and a sum can never reach a training's key.
        return (self._session if self._summing else self._folder) / "keys" / key_id.hex()

    def _model_path(self, key_id: bytes) -> Path:
        return self._key_folder(key_id) / models.FILE_NAME


def erase_idle_sessions(folder: Path) -> None:
    """Erase the secrets of sessions whose end never came. Release 0.1 kept them in ``blinder/``."""
    for session in [*folder.glob("sessions/*"), *folder.glob("blinder/*")]:
        with suppress(FileNotFoundError):
            if session.stat().st_mtime < time.time() - _IDLE_SESSION_SECONDS:
                shutil.rmtree(session)
