"""The Grid that a wrapped strategy gets."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_records import records_of
from flower_ppfl.strategies.hidden import source_of

_PHASES = (Phase.TRAIN, Phase.EVALUATE)


class PhaseGrid(Grid):
    """Shows only the nodes that can work, and plays train and evaluate messages as phases."""

    def __init__(
        self,
        grid: Grid,
        nodes: Callable[[], list[int]],
        play: Callable[[Phase, Sequence[Message], float | None], list[Message]],
    ) -> None:
        self._grid, self._nodes, self._play = grid, nodes, play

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
        if phase := _phase_of(messages):
            # A cohort is fixed before its first reply exists, and nothing says how long the loop
            # would have waited, or for how many.
            raise ConfigError(
                f"Replies to {phase.value} messages are added up before any can be pulled, so a "
                "loop cannot choose among them as they come. In place of push_messages, call "
                "grid.send_and_receive(messages, timeout=SECONDS), which goes on with the nodes "
                "that reply in that time."
            )
        return list(self._grid.push_messages(_plain(messages))) if messages else []

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return list(self._grid.pull_messages(message_ids))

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
