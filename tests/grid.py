"""An in-memory Flower Grid that runs real ClientApps, without Ray and without real waiting.

Every message goes through Flower's own serialisation, and every node starts each message with an
empty `Context.state`, as after a restart.
"""

import itertools
import os
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.serverapp import Grid

from flower_ppfl.flower_internals import enter_run, set_message_id

_ids = itertools.count(1000)


def serialised(message):
    return message_to_proto(message).SerializeToString()


def parsed(data):
    return message_from_proto(ProtoMessage.FromString(data))


@dataclass
class Node:
    app: object
    config: dict
    id: int = field(default_factory=lambda: next(_ids))
    online: bool = True

    def restart(self):
        """Come back as a SuperNode without authentication does, under a new id."""
        self.id, self.online = next(_ids), True


class MemoryGrid(Grid):
    """Use it in a `with` block, in which sleeping only moves the clock.

    Override `deliver` to lose, delay or change messages.
    """

    def __init__(self, app, nodes=3, *, run_id=None, run_config=None):
        configs = [{} for _ in range(nodes)] if isinstance(nodes, int) else nodes
        self.nodes = [Node(app, {"partition-id": i} | config) for i, config in enumerate(configs)]
        self.run_id = run_id or int.from_bytes(os.urandom(8))
        self.run_config = run_config or {}
        self.sent, self.received = [], []
        self.skipped = 0.0
        self._replies = []

    def __enter__(self):
        enter_run(self.run_id)
        clock = SimpleNamespace(time=self.now, sleep=self._skip)
        self._patches = [
            mock.patch(f"flower_ppfl.{module}.time", clock)
            for module in ("strategies.transport", "clients.host")
        ]
        self._patches.append(mock.patch("flwr.serverapp.strategy.strategy_utils.sleep", self._skip))
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *error):
        for patch in self._patches:
            patch.stop()

    def now(self):
        return time.time() + self.skipped

    def _skip(self, seconds):
        self.skipped += seconds
        assert self.skipped < 10**6, "the run hangs"

    @property
    def traffic(self):
        """Every byte that the server sent or received."""
        return b"".join(map(serialised, self.sent + self.received))

    @property
    def unanswered(self):
        """The replies that the server has yet to pull."""
        return [reply for _, reply in self._replies]

    def handle(self, node, message):
        context = Context(self.run_id, node.id, node.config, RecordDict(), self.run_config)
        try:
            reply = node.app(parsed(serialised(message)), context)
        except Exception as error:
            reply = Message(Error(2, f"{type(error)}: {error}"), reply_to=message)
        return parsed(serialised(reply))

    def deliver(self, node, message):
        """Return the replies to a message, each with its delay in seconds."""
        return [(0, self.handle(node, message))]

    def set_run(self, run):
        raise NotImplementedError

    def create_message(self, *args, **kwargs):
        raise NotImplementedError

    @property
    def run(self):
        return SimpleNamespace(run_id=self.run_id, fab_id="tests/app")

    def get_node_ids(self):
        return [node.id for node in self.nodes if node.online]

    def push_messages(self, messages):
        assert isinstance(messages, list)
        for message in messages:
            set_message_id(message, str(next(_ids)))
            self.sent.append(message)
            wanted = message.metadata.dst_node_id
            node = next((node for node in self.nodes if node.online and node.id == wanted), None)
            gone = Message(Error(5, "node unavailable"), reply_to=message)
            for delay, reply in self.deliver(node, message) if node else [(0, gone)]:
                self._replies.append((self.now() + delay, reply))
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        wanted, now = set(message_ids), self.now()
        ready, waiting = [], []
        for due, reply in self._replies:
            is_ready = due <= now and reply.metadata.reply_to_message_id in wanted
            (ready if is_ready else waiting).append((due, reply))
        self._replies = waiting
        self.received += [reply for _, reply in ready]
        return [reply for _, reply in ready]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(list(messages)))
