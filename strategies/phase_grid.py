"""The Grid that a wrapped strategy gets."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flwr.app import ArrayRecord, Error, Message
from flwr.serverapp import Grid

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_internals import set_reply_to
from flower_ppfl.flower_records import records_of
from flower_ppfl.strategies.hidden import source_of

_PHASES = (Phase.TRAIN, Phase.EVALUATE)
_ID_PREFIX = "flower-ppfl-"


class PhaseGrid(Grid):
    """Shows only the nodes that can work, and plays train and evaluate messages as phases."""

    def __init__(
        self,
        grid: Grid,
        nodes: Callable[[], list[int]],
        play: Callable[[Phase, Sequence[Message], float | None], list[Message]],
    ) -> None:
        self._grid, self._nodes, self._play = grid, nodes, play
        self._played: dict[str, Message] = {}
        self._ids = (f"{_ID_PREFIX}{number}" for number in itertools.count())

    def get_node_ids(self) -> list[int]:
        return self._nodes()

    def get_nodes(self) -> list[Any]:
        node_ids = set(self.get_node_ids())
        return [node for node in self._grid.get_nodes() if node.node_id in node_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        messages = list(messages)
        if phase := _phase_of(messages):
            return self._play(phase, messages, timeout)
        return (
            list(self._grid.send_and_receive(_plain(messages), timeout=timeout)) if messages else []
        )

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        if not (phase := _phase_of(messages)):
            return list(self._grid.push_messages(_plain(messages))) if messages else []
        replies = {reply.metadata.src_node_id: reply for reply in self._play(phase, messages, None)}
        ids = [next(self._ids) for _ in messages]
        for id_, message in zip(ids, messages, strict=True):
            nothing = Message(Error(0, "there is no result"), reply_to=message)
            self._played[id_] = reply = replies.get(message.metadata.dst_node_id, nothing)
            set_reply_to(reply, id_)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        ids = list(message_ids)
        others = [id_ for id_ in ids if not id_.startswith(_ID_PREFIX)]
        played = [reply for id_ in ids if (reply := self._played.pop(id_, None))]
        return played + (list(self._grid.pull_messages(others)) if others else [])

    def set_run(self, *args: Any, **kwargs: Any) -> None:
        self._grid.set_run(*args, **kwargs)

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self._grid.create_message(*args, **kwargs)

    @property
    def run(self) -> Any:
        return self._grid.run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)


def _plain(messages: list[Message]) -> list[Message]:
    """Other types of message go to the nodes as they are, so a stand-in would arrive empty."""
    for message in messages:
        for name, record in records_of(message.content, ArrayRecord).items():
            if source := source_of(record):
                plain = source.read()
                message.content[name] = ArrayRecord({key: plain[key] for key in record})
    return messages


def _phase_of(messages: Sequence[Message]) -> Phase | None:
    kinds = {message.metadata.message_type.partition(".")[0] for message in messages}
    if len(kinds) > 1 and not kinds.isdisjoint(_PHASES):
        raise ConfigError("Send train, evaluate and other messages in separate calls.")
    return next((phase for phase in _PHASES if phase in kinds), None)
