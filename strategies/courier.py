"""Carrying packets over a Flower Grid."""

import time
from collections.abc import Iterator, Mapping
from functools import cache

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from flower_ppfl.core.protocol.messages import Packet
from flower_ppfl.core.protocol.server.link import Failure, Lapse
from flower_ppfl.flower_records import PACKET_RECORD, find_packet, opaque_array, packet_record

_PULL_BYTES = 2**27
_PULL_MESSAGES = 256
_BYTES_PER_PARAMETER = 22
# Flower's error codes for a message that reached no ClientApp. It does not export them.
_UNAVAILABLE = (3, 4, 5)


class GridCourier:
    """Polls for replies itself, to add each upload as it comes and to miss Flower's 3 s sleep."""

    def __init__(self, grid: Grid, parameters: int) -> None:
        self._grid = grid
        fitting = _PULL_BYTES // (_BYTES_PER_PARAMETER * parameters)
        self._batch = max(1, min(_PULL_MESSAGES, fitting))

    def node_ids(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def exchange(
        self, packets: Mapping[int, tuple[Packet, object]], timeout: float, rolling: bool
    ) -> Iterator[tuple[int, Packet | Failure]]:
        pending = self._push(packets)
        for node_id in packets.keys() - pending.values():
            yield node_id, Failure(Lapse.OFFLINE)
        started = since = self.now()
        while pending:
            # Replies that came while we were adding others are not late.
            overdue = self.now() > since + timeout
            for node_id, reply in self._pull(pending):
                since = self.now() if rolling else since
                yield node_id, _unwrap(reply)
            if not pending or (overdue and self.now() > since + timeout):
                break
            self.sleep(min(1.0, 0.01 + (self.now() - started) / 25))
        for node_id in pending.values():
            yield node_id, Failure(Lapse.SILENT)

    def _push(self, packets: Mapping[int, tuple[Packet, object]]) -> dict[str, int]:
        """Return the node behind each message id that Flower accepted."""
        shared = cache(opaque_array)  # Flower hashes and splits each Array object once.
        messages = []
        for node_id, (packet, carrier) in packets.items():
            content = RecordDict({PACKET_RECORD: packet_record(packet, shared)})
            if isinstance(carrier, Message):
                content.update(carrier.content)
                about = carrier.metadata
                message = Message(
                    content, node_id, about.message_type, ttl=about.ttl, group_id=about.group_id
                )
            else:
                # Mods see only the types that have a handler, and every app has one for this.
                message = Message(content, node_id, MessageType.TRAIN)
            messages.append(message)
        ids = list(self._grid.push_messages(messages))
        if len(ids) != len(messages):  # A simulation leaves out the ones that it refused.
            ids = [m.metadata.message_id if m.metadata.message_id in ids else "" for m in messages]
        return {id_: node_id for id_, node_id in zip(ids, packets, strict=True) if id_}

    def _pull(self, pending: dict[str, int]) -> Iterator[tuple[int, Message]]:
        ids = list(pending)
        for start in range(0, len(ids), self._batch):
            for reply in self._grid.pull_messages(ids[start : start + self._batch]):
                # An error that the SuperLink made does not come from the node's id.
                if (node_id := pending.pop(reply.metadata.reply_to_message_id, None)) is not None:
                    yield node_id, reply


def _unwrap(reply: Message) -> Packet | Failure:
    if reply.has_content():
        return find_packet(reply.content) or Failure(Lapse.UNPROTECTED)
    if reply.error.code in _UNAVAILABLE:
        return Failure(Lapse.OFFLINE)
    last_line = (reply.error.reason or "").strip().rpartition("\n")[2]  # It may be a traceback.
    return Failure(Lapse.APP_ERROR, repr(last_line[-300:]))
