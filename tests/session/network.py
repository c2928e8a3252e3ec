"""A `Transport` with a clock of its own, and a plain loop that plays a `Session` on it."""

import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.server.context import Server as ServerContext
from flower_ppfl.core.protocol.server.context import SessionSettings
from flower_ppfl.core.protocol.server.phases import Job, Sampling, Task
from flower_ppfl.core.protocol.server.session import Session
from flower_ppfl.core.protocol.server.standing import Failure, Fault, State
from flower_ppfl.core.protocol.server.training import MemoryStore, Training
from tests.session.nodes import INITIAL, KEYS, Node

LATENCY = 1
_LONGEST_RUN = 10**7


def order_in(packet):
    return wire.decode(m.Request, wire.decode(m.Envelope, packet.head).frame).order


def step_of(order):
    """Name an order as ("train", 2), ("unblind-evaluate", 1) or ("enrol", None)."""
    if isinstance(order, m.Work):
        return order.attempt.phase.value, order.attempt.round
    if isinstance(order, m.Unblind) and order.questions:
        return f"unblind-{order.questions[0].attempt.phase}", order.questions[0].attempt.round
    return type(order).__name__.lower(), None


class Network:
    """Like a SuperNode, each node takes its messages one after the other."""

    simulated = False

    def __init__(self, size):
        KEYS.taken = 0
        self.time = self._began = 1.8e9
        self._counter, self._events, self._arrived = itertools.count(1000), [], {}
        self.nodes = [Node(number, self) for number in range(size)]
        self.names, self.calls, self.trips = {}, [], []
        self.before = {}
        """What to do before the first message of a step."""

    @property
    def elapsed(self):
        return self.time - self._began

    def new_id(self):
        return next(self._counter)

    def after(self, seconds, event):
        heapq.heappush(self._events, (self.time + seconds, self.new_id(), event))

    # For faults on the way.

    def requests(self, node, packet):
        """Return what reaches the node."""
        return [packet]

    def replies(self, node, request, reply):
        """Return what reaches the server, each with its delay."""
        return [(0, reply)]

    # The transport.

    def node_ids(self):
        return [node.id for node in self.nodes if node.up or self.time < node.noticed_at]

    def now(self):
        return self.time

    def sleep(self, seconds):
        end = self.time + seconds
        while self._advance(end):
            pass

    def send(self, packets):
        step = step_of(order_in(next(iter(packets.values()))[0]))
        self.before.pop(step, lambda: None)()
        nodes, pending = {node.id: node for node in self.nodes}, {}
        self.trips.append((step, [nodes[n] for n in packets if n in nodes]))
        for node_id, (packet, _) in packets.items():
            pending[message := str(self.new_id())] = node_id
            if node := nodes.get(node_id):
                for request in self.requests(node, packet):
                    self.after(LATENCY, partial(self._begin, node, node_id, message, request))
            else:
                self._arrived[message] = Failure(Fault.OFFLINE)
        return pending

    def receive(self, pending, deadline):
        waiting = dict(pending)
        while True:
            for message in [message for message in self._arrived if message in waiting]:
                yield waiting.pop(message), self._arrived.pop(message)
            if not waiting or not self._advance(deadline()):
                break
        for node_id in waiting.values():
            yield node_id, Failure(Fault.SILENT)

    def _advance(self, limit):
        """Run the next event, or else move the clock to the limit and return False."""
        assert self.elapsed < _LONGEST_RUN, "the run hangs"
        if not self._events or self._events[0][0] > limit:
            self.time = max(self.time, limit)
            return False
        self.time, _, event = heapq.heappop(self._events)
        event()
        return True

    def _begin(self, node, node_id, message, request):
        if not node.up or node.id != node_id:
            self._lost(node, message)
        elif node.busy_until > self.time:
            again = partial(self._begin, node, node_id, message, request)
            heapq.heappush(self._events, (node.busy_until, self.new_id(), again))
        else:
            count, reply = len(self.calls), node.handle(request)
            calls, stops = self.calls[count:], node.stops
            node.busy_until = self.time + node.seconds * len(calls)

            def finish():
                if node.stops != stops:
                    return self._lost(node, message)
                for call in calls:
                    call.finished = True
                for delay, packet in self.replies(node, request, reply):
                    self.after(LATENCY + delay, partial(self._arrived.setdefault, message, packet))
                return None

            self.after(node.seconds * len(calls), finish)

    def _lost(self, node, message):
        report = partial(self._arrived.setdefault, message, Failure(Fault.OFFLINE))
        self.after(max(0, node.noticed_at - self.time), report)


@dataclass
class Server:
    """Plays one training, over as many sessions as `play` is called."""

    network: Network
    reveal: str = "final"
    min_cohort: int = 3
    max_change: float | None = None
    cipher: str = "paillier"
    patience: float = 180
    timeout: float = 600
    sample: int = 10**6
    evaluate: str | None = None
    """Or "at once", or "deferred"."""
    each_round: object = None
    """It is called with the number, before each round."""
    store: MemoryStore = field(default_factory=MemoryStore)

    def __post_init__(self):
        self.training = Training.begin(INITIAL, self.store)
        self.tallies = defaultdict(dict)

    def play(self, rounds):
        """Play up to that round. Return the final model, as whoever may read it has it."""
        settings = SessionSettings(
            *(1, m.Reveal(self.reveal), self.min_cohort, self.cipher, 2048),
            *(self.patience, self.timeout, self.max_change),
            name_of=lambda identity: repr(self.network.names[identity]),
        )
        # A new session has only what a checkpoint holds.
        kept = self.training.stored_candidate
        self.training = replace(
            self.training, candidate=kept, pending=kept and self.training.pending
        )
        self.context = ServerContext(settings, self.network, self.training)
        session = self.session = Session(self.context)
        first = self.training.newest.round + 1
        try:
            session.enrol(self.min_cohort, will_train=first <= rounds)
            for number in range(first, rounds + 1):
                if self.each_round and self.each_round(number) is False:
                    break
                self._round(number, last=number == rounds)
            session.finish()
        finally:
            self.tallies["evaluate"] |= {tally.job.round: tally for tally in session.evaluations}
            session.end()
        if self.reveal != "never":
            return self.training.read(self.training.final)["w"]
        kept = [node.folder.model for node in self.network.nodes if node.folder.model]
        return max(kept, key=lambda model: model[0])[1]

    def _round(self, number, *, last):
        session = self.session
        self.tallies["train"][number] = session.play_round(self._job(number))
        session.accept()
        if self.evaluate and not self.training.last_failure:
            session.evaluate(self._job(number))
            if self.evaluate == "at once" or last:
                session.flush()

    def _job(self, number):
        self.session.trainers()
        peers = self.session.draw_groups(self.sample)
        tasks = {peer.node_id: Task(None, "arrays") for peer in peers}
        return Job(number, tasks, "n", self.timeout, sampling=Sampling(in_groups=True))

    # What came of it.

    @property
    def failed(self):
        return {r.number: r.problem for r in self.training.decided if r.problem}

    @property
    def cohorts(self):
        """The numbers of the nodes in each round that entered the model."""
        return {
            decided.number: sorted(self.network.names[c.identity].number for c in decided.cohort)
            for decided in self.training.decided
            if not decided.problem
        }

    @property
    def barred(self):
        peers = [p for p in self.context.directory.known if p.standing.state is State.BARRED]
        return sorted(self.network.names[peer.identity].number for peer in peers)

    def blinders(self, number):
        peers = self.tallies["train"][number].blinders
        return sorted(self.network.names[peer.identity].number for peer in peers)

    def models(self):
        """Work out each round's model in float64, from what the nodes say that they did."""
        calls = {(c.round, c.node.number): c for c in self.network.calls if c.phase == "train"}
        models = {0: INITIAL["w"]}
        for number, cohort in self.cohorts.items():
            assert len(cohort) >= self.min_cohort
            assert number > max(models)
            members = [calls[number, member] for member in cohort]
            for call in members:
                assert_close(call.received, models[max(models)])
            weights = [call.weight for call in members]
            models[number] = np.average([call.returned for call in members], 0, weights)
        return models

    def succeeds(self, rounds):
        """Play, and require that the result is the true model of the last round."""
        assert_close(self.play(rounds), self.models()[rounds])
        assert not self.network.before
        return self


def assert_close(actual, expected):
    assert abs(actual - expected).max() <= 1e-7 * max(1, abs(expected).max()), (actual, expected)


def set_policy(node, **changes):
    node.policy = replace(node.policy, **changes)
