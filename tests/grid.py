"""The simulated network as a Flower Grid, whose nodes run real ClientApps.

Every message goes through Flower's own serialisation, and every node starts each message with an
empty `Context.state`, as after a restart.
"""

import os
import time
from types import SimpleNamespace
from unittest import mock

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.serverapp import Grid

from flower_ppfl.flower_internals import enter_run, set_message_id
from flower_ppfl.flower_records import find_packet
from tests.network import Endpoint, SimulatedNetwork


def serialised(message):
    return message_to_proto(message).SerializeToString()


def parsed(data):
    return message_from_proto(ProtoMessage.FromString(data))


class Node(Endpoint):
    def __init__(self, network, app, config):
        super().__init__(network)
        self.app, self.config = app, config


class MemoryGrid(SimulatedNetwork, Grid):
    """Use it in a `with` block, in which sleeping only moves the clock."""

    def __init__(self, app, nodes=3, *, run_id=None, run_config=None):
        super().__init__(time.time())
        self.run_id = run_id or int.from_bytes(os.urandom(8))
        self.run_config = run_config or {}
        self.sent, self.received = [], []
        for config in [{}] * nodes if isinstance(nodes, int) else nodes:
            self.add_node(app, config)

    def __enter__(self):
        enter_run(self.run_id)
        clock = SimpleNamespace(time=self.now, sleep=self.sleep)
        self._patches = [
            mock.patch(f"flower_ppfl.{module}.time", clock)
            for module in ("strategies.transport", "clients.host")
        ]
        self._patches.append(mock.patch("flwr.serverapp.strategy.strategy_utils.sleep", self.sleep))
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *error):
        for patch in self._patches:
            patch.stop()

    def add_node(self, app, config=()):
        self.nodes.append(Node(self, app, {"partition-id": len(self.nodes), **dict(config)}))
        return self.nodes[-1]

    @property
    def traffic(self):
        """Every byte that the server sent or received."""
        return b"".join(map(serialised, self.sent + self.received))

    # The network's messages.

    def packet_in(self, message):
        return find_packet(message.content)

    def label(self, message, message_id):
        set_message_id(message, message_id)

    def context_of(self, node):
        return Context(self.run_id, node.id, node.config, RecordDict(), self.run_config)

    def handle(self, node, message):
        try:
            reply = node.app(parsed(serialised(message)), self.context_of(node))
        except Exception as error:
            reply = Message(Error(2, f"{type(error)}: {error}"), reply_to=message)
        return parsed(serialised(reply))

    def unavailable(self, message):
        return Message(Error(5, "node unavailable"), reply_to=message)

    # The Grid.

    def set_run(self, run):
        raise NotImplementedError

    def create_message(self, *args, **kwargs):
        raise NotImplementedError

    @property
    def run(self):
        return SimpleNamespace(run_id=self.run_id, fab_id="tests/app")

    def get_node_ids(self):
        return self.node_ids()

    def push_messages(self, messages):
        assert isinstance(messages, list)
        ids = self.post([(message.metadata.dst_node_id, message) for message in messages])
        self.sent += messages
        self.sleep(0)
        return ids

    def pull_messages(self, message_ids):
        replies = [reply for id_ in message_ids for reply in self.arrived.pop(id_, [])]
        self.received += replies
        return replies

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(list(messages)))
