"""What a node's side of the protocol needs from the process that runs it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from flower_ppfl.core.protocol.messages import Phase, Work
from flower_ppfl.core.protocol.outcome import Arrays, Metrics, Outcome


class NodeTable(Protocol):
    """Named bytes that are kept, and lost, only together."""

    def get(self, name: str, /) -> bytes | None: ...

    def __setitem__(self, name: str, value: bytes, /) -> None: ...


class NodeStorage(Protocol):
    """A node's durable state, as one session sees it.

    A table is held by one caller at a time, and is on disk when its block ends, even by an error.
    """

    def require_room(self) -> None:
        """Raise `StorageError` unless the folder can be written to."""

    def session_table(self) -> AbstractContextManager[NodeTable]: ...

    def keep_update(self, phase: Phase, outcome: Outcome) -> None: ...

    def kept_update(self, phase: Phase) -> Outcome | None: ...

    def erase_update(self, phase: Phase) -> None: ...

    def erase_session(self) -> None: ...

    def key_table(self, key_id: bytes) -> AbstractContextManager[NodeTable]: ...

    def save_start(self, key_id: bytes, arrays: Arrays) -> None: ...

    def saved_start(self, key_id: bytes) -> Arrays | None: ...

    def save_model(
        self,
        key_id: bytes,
        model_id: bytes,
        arrays: Arrays,
        server_round: int,
        inputs: Mapping[str, str],
    ) -> None: ...

    def saved_model(self, key_id: bytes, model_id: bytes) -> Arrays | None: ...

    def mark_final(
        self, key_id: bytes, model_id: bytes, last_round: int, evaluation: Metrics
    ) -> None: ...

    def note_round(self, key_id: bytes, model_round: int) -> None:
        """Hear of a model that the node works on. A final one from before it is final no more."""

    def model_location(self, key_id: bytes) -> str: ...


class Host(Protocol):
    """The user's app, during one message."""

    @property
    def large_state(self) -> bool: ...

    def now(self) -> float: ...

    def inputs(self) -> Mapping[str, str]:
        """Say what the model's inputs and outputs mean on this node, if the app knows."""

    def config_digest(self, order: Work) -> bytes:
        """Hash all that the app's function is told besides the model."""

    def work(self, order: Work, model: Arrays) -> Outcome:
        """Call the app's function. It may empty ``model`` to free the memory."""

    def greeting_attachment(self) -> bytes: ...

    def receive(self, attachment: bytes) -> None: ...
