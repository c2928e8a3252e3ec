"""A Grid whose nodes run the real mod in this process, and which notes what each party spends."""

import itertools
import logging
import os
import tempfile
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from flwr.app import Context, Message, RecordDict

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire
from flower_ppfl.flower_internals import enter_run, set_message_id
from flower_ppfl.flower_records import find_packet

App = Callable[[Message, Context], Message]

_RUN_ID = 1
_FIRST_NODE_ID = 2


@dataclass
class Cost:
    """What one party spent. The peak is 0 unless memory was watched."""

    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0
    sent_bytes: int = 0
    received_bytes: int = 0
    peak_bytes: int = 0

    def add(self, other: "Cost") -> None:
        self.cpu_seconds += other.cpu_seconds
        self.wall_seconds += other.wall_seconds
        self.sent_bytes += other.sent_bytes
        self.received_bytes += other.received_bytes
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)


class Stopwatch:
    """Reads CPU time on all threads, and wall time."""

    def __init__(self) -> None:
        self._cpu, self._wall = time.process_time(), time.perf_counter()

    def read(self) -> Cost:
        return Cost(time.process_time() - self._cpu, time.perf_counter() - self._wall)


class RoundCosts:
    """From the sending of one round's work to that of the next. Nodes and blinders are by id."""

    def __init__(self) -> None:
        self.server = Cost()
        self.nodes: dict[int, Cost] = defaultdict(Cost)
        self.blinders: dict[int, Cost] = defaultdict(Cost)


def mean_cost(costs: Iterable[Cost]) -> Cost:
    """Return the mean of the parties' costs, with the highest of their peaks."""
    total, parties = Cost(), list(costs)
    for cost in parties:
        total.add(cost)
    count = len(parties)
    return Cost(
        total.cpu_seconds / count,
        total.wall_seconds / count,
        total.sent_bytes // count,
        total.received_bytes // count,
        total.peak_bytes,
    )


@contextmanager
def scratch_run() -> Iterator[None]:
    """Keep a run's keys and models in a temporary folder, and its progress out of the log."""
    enter_run(_RUN_ID)
    log = logging.getLogger("flwr")
    level = log.level
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, FLOWER_PPFL_HOME=home):
        log.setLevel(logging.ERROR)
        try:
            yield
        finally:
            log.setLevel(level)


def run_node(app: App, message: Message) -> tuple[Message, Cost]:
    """Return the addressed node's reply, and the time that its mod took beside the app's."""
    node_id, in_app = message.metadata.dst_node_id, Cost()
    context = Context(
        _RUN_ID, node_id, {"partition-id": node_id - _FIRST_NODE_ID}, RecordDict(), {}
    )

    def call_app(message: Message, context: Context) -> Message:
        watch = Stopwatch()
        reply = app(message, context)
        in_app.add(watch.read())
        return reply

    watch = Stopwatch()
    reply = BlindedPaillierMod(sums=["query"])(message, context, call_app)
    cost = watch.read()
    return reply, Cost(
        cost.cpu_seconds - in_app.cpu_seconds, cost.wall_seconds - in_app.wall_seconds
    )


class MeteredGrid:
    """As much of a Grid as the strategy uses. A node works when its reply is asked for.

    Attributes
    ----------
    rounds : dict
        Costs by round. Round 0 is the enrolment, and -1 the end of the session.
    """

    run = SimpleNamespace(run_id=_RUN_ID, fab_id="flower-ppfl/bench")

    def __init__(self, app: App, nodes: int) -> None:
        self.app, self._nodes = app, nodes
        self.rounds: dict[int, RoundCosts] = defaultdict(RoundCosts)
        self.round = 0
        self._ids = map(str, itertools.count())
        self._waiting: dict[str, tuple[Message, Cost]] = {}
        self._watch = Stopwatch()

    def get_node_ids(self) -> list[int]:
        return list(range(_FIRST_NODE_ID, _FIRST_NODE_ID + self._nodes))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        with self._server_paused():
            for message in messages:
                ids.append(next(self._ids))
                set_message_id(message, ids[-1])
                self._waiting[ids[-1]] = message, self._account_for(message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = []
        for message_id in message_ids:
            with self._server_paused() as server:
                message, account = self._waiting.pop(message_id)
                reply, cost = self.handle(message)
                cost.received_bytes, cost.sent_bytes = packet_bytes(message), packet_bytes(reply)
                account.add(cost)
                server.add(Cost(sent_bytes=cost.received_bytes, received_bytes=cost.sent_bytes))
                replies.append(reply)
        return replies

    def handle(self, message: Message) -> tuple[Message, Cost]:
        """Run a node. Its peak is the message and all that the mod and the app add to it."""
        before = tracemalloc.get_traced_memory()[0]
        reply, cost = run_node(self.app, message)
        if tracemalloc.is_tracing():
            cost.peak_bytes = packet_bytes(message) + tracemalloc.get_traced_memory()[1] - before
        return reply, cost

    def peak_bytes(self) -> int:
        """Return the most memory that this process has held since the last call."""
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        return peak

    def begin_round(self, number: int) -> None:
        self.round = number

    def charge_server(self) -> Cost:
        """Add what the server has spent since its last call of the Grid, and return its total."""
        server, spent = self.rounds[self.round].server, self._watch.read()
        spent.peak_bytes = self.peak_bytes()
        server.add(spent)
        return server

    def _account_for(self, message: Message) -> Cost:
        packet, node_id = find_packet(message.content), message.metadata.dst_node_id
        if packet is None:  # It is of a scheme that ours is compared with.
            return self.rounds[self.round].nodes[node_id]
        order = wire.decode(m.Request, wire.decode(m.Envelope, packet.head).frame).order
        if isinstance(order, m.Work) and order.attempt.round != self.round:
            self.begin_round(order.attempt.round)
        elif isinstance(order, m.End | m.Save):
            self.begin_round(-1)
        costs = self.rounds[self.round]
        return (costs.blinders if isinstance(order, m.Unblind) else costs.nodes)[node_id]

    @contextmanager
    def _server_paused(self) -> Iterator[Cost]:
        yield self.charge_server()
        self.peak_bytes()
        self._watch = Stopwatch()


def packet_bytes(message: Message) -> int:
    packet = find_packet(message.content)
    return packet.size if packet else 0
