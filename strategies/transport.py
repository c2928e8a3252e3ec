"""Carrying packets over a Flower Grid."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from flower_ppfl.core.protocol.messages import Packet
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.flower_internals import (
    APP_NOT_LOADED,
    INVALID_FAB,
    MESSAGE_TTL_SECONDS,
    REACHED_NO_APP,
    is_simulation,
)
from flower_ppfl.flower_records import PACKET_RECORD, find_packet, opaque_array, packet_record
from flower_ppfl.supernode.refusals import unapproved_hash

_PULL_BYTES = 2**27
_PULL_MESSAGES = 256
_BYTES_PER_PARAMETER = 12
_LONGEST_POLL_SECONDS = 1.0
_PAUSE_PER_POLL = 20


class GridTransport:
    """Polls for replies itself, to add each upload as it comes and to miss Flower's 3 s sleep.

    Attributes
    ----------
    message_type : str
        That of requests without a message of the app's. Mods see only types that have a handler.
    """

    def __init__(self, grid: Grid, parameters: int, message_type: str = MessageType.TRAIN) -> None:
        self._grid, self.message_type = grid, message_type
        self.simulated = is_simulation(grid)
        self._ttl: float = MESSAGE_TTL_SECONDS
        self._reply_bytes = _BYTES_PER_PARAMETER * parameters or _PULL_BYTES

    def allow_for(self, timeout: float) -> None:
        """Have messages outlive the wait for them, which is twice as long for queued work."""
        self._ttl = max(self._ttl, 2 * timeout)

    def node_ids(self) -> list[int]:
        return list(self._grid.get_node_ids())

    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def send(self, packets: Mapping[int, tuple[Packet, object]]) -> dict[str, int]:
        shared = cache(opaque_array)  # Flower hashes and splits each Array object once.
        messages = []
        for node_id, (packet, carrier) in packets.items():
            content = RecordDict({PACKET_RECORD: packet_record(packet, shared)})
            if isinstance(carrier, Message):
                content.update(carrier.content)
                about = carrier.metadata
                ttl = self._ttl if about.ttl == MESSAGE_TTL_SECONDS else about.ttl
                message = Message(
                    content, node_id, about.message_type, ttl=ttl, group_id=about.group_id
                )
            else:
                message = Message(content, node_id, self.message_type, ttl=self._ttl)
            messages.append(message)
        ids = list(self._grid.push_messages(messages))
        if len(ids) != len(messages):  # A simulation leaves out the ones that it refused.
            accepted = set(ids)
            ids = [
                m.metadata.message_id if m.metadata.message_id in accepted else "" for m in messages
            ]
        return {id_: node_id for id_, node_id in zip(ids, packets, strict=True) if id_}

    def receive(
        self, pending: Mapping[str, int], deadline: Callable[[], float]
    ) -> Iterator[tuple[int, Packet | Failure]]:
        waiting = dict(pending)
        started = self.now()
        while waiting:
            # Replies that came while we were adding others are not late.
            asked, before = self.now(), len(waiting)
            overdue = asked > deadline()
            yield from self._pull(waiting)
            if not waiting or (overdue and self.now() > deadline()):
                break
            # An empty poll costs more on a SuperLink than in a simulation. Pause in proportion.
            wasted = self.now() - asked if len(waiting) == before else 0
            pause = max(0.01 + (self.now() - started) / 25, _PAUSE_PER_POLL * wasted)
            self.sleep(min(_LONGEST_POLL_SECONDS, pause))
        for node_id in waiting.values():
            yield node_id, Failure(Fault.SILENT)

    def _pull(self, waiting: dict[str, int]) -> Iterator[tuple[int, Packet | Failure]]:
        """Pull few enough at a time for their replies to fit in memory."""
        ids, start, largest = list(waiting), 0, 0
        while start < len(ids):
            count = max(1, min(_PULL_MESSAGES, _PULL_BYTES // (largest or self._reply_bytes)))
            replies = list(self._grid.pull_messages(ids[start : start + count]))[::-1]
            start += count
            while replies:
                # An error that the SuperLink made does not come from the node's id.
                node_id = waiting.pop(replies[-1].metadata.reply_to_message_id, None)
                answer = _unwrap(replies.pop())
                if isinstance(answer, Packet) and answer.bodies:
                    largest = max(largest, answer.size)
                if node_id is not None:
                    yield node_id, answer
                del answer


def _unwrap(reply: Message) -> Packet | Failure:
    if reply.has_content():
        return find_packet(reply.content) or Failure(Fault.UNPROTECTED)
    # The error's text comes from outside the mod and may hold the node's data, so it is dropped.
    if reply.error.code == APP_NOT_LOADED:
        return Failure(Fault.NO_APP)
    if reply.error.code == INVALID_FAB:
        if fab_hash := unapproved_hash(reply.error.reason or ""):
            command = f"flower-ppfl approve {fab_hash} --node FOLDER"
            return Failure(Fault.NOT_APPROVED, f"they can, by its hash: {command}")
        return Failure(Fault.APP_REFUSED)
    return Failure(Fault.OFFLINE if reply.error.code in REACHED_NO_APP else Fault.APP_ERROR)
