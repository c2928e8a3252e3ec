"""What a node's side of the protocol needs from the process that runs it."""

from contextlib import AbstractContextManager
from typing import Protocol

from flower_ppfl.core.protocol.messages import Work
from flower_ppfl.core.protocol.outcome import Arrays, Outcome


class Shelf(Protocol):
    """Named bytes that survive or vanish together."""

    def get(self, name: str, /) -> bytes | None: ...

    def __setitem__(self, name: str, value: bytes, /) -> None: ...


class Store(Protocol):
    """A node's durable state.

    A shelf is held by one caller at a time, and is on disk when its block ends, even by an error.
    """

    def key_shelf(self, key_id: bytes) -> AbstractContextManager[Shelf]: ...

    def blinder_shelf(self, session: bytes) -> AbstractContextManager[Shelf]: ...

    def save_model(
        self, key_id: bytes, model_id: bytes, arrays: Arrays, server_round: int
    ) -> None: ...

    def saved_model(self, key_id: bytes, model_id: bytes) -> Arrays | None: ...

    def model_location(self, key_id: bytes) -> str: ...


class Host(Protocol):
    """The user's app, and the rewards that it may claim."""

    @property
    def population(self) -> int | None: ...

    def now(self) -> float: ...

    def work(self, order: Work, model: Arrays) -> Outcome:
        """Train or evaluate. It may empty ``model`` to free the memory."""

    def account(self) -> bytes: ...

    def claim(self, order: Work, data_size: int) -> bytes: ...

    def keep_receipt(self, receipt: bytes) -> None: ...
