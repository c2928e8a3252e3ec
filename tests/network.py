"""The tests' one transport: nodes in this process, on a simulated network and clock.

`tests.grid` shows it to Flower as a Grid, and `tests.session.network` to a `Session`.
"""

import heapq
import itertools
from collections import defaultdict
from functools import partial

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire

_ids = itertools.count(1000)


def request_in(packet):
    return wire.decode(m.Request, wire.decode(m.Envelope, packet.head).frame)


def result_in(packet):
    return wire.decode(m.Reply, wire.decode(m.Signed, packet.head).frame).result


def step_of(packet):
    """Name a request as ("train", 2), ("unblind-evaluate", 1) or ("enrol", None)."""
    order = request_in(packet).order
    if isinstance(order, m.Work):
        return order.attempt.phase.value, order.attempt.round
    if isinstance(order, m.Unblind) and order.questions:
        return f"unblind-{order.questions[0].attempt.phase}", order.questions[0].attempt.round
    return type(order).__name__.lower(), None


class Endpoint:
    """A node as the network knows it. Like a SuperNode, it takes one message after the other."""

    def __init__(self, network):
        self.network, self.id, self.up = network, next(_ids), True
        self.noticed_at = self.busy_until = self.stops = 0

    def stop(self, noticed_after=0):
        if self.up:
            self.up, self.noticed_at = False, self.network.time + noticed_after
            self.stops, self.busy_until = self.stops + 1, 0

    def start(self):
        self.up = True

    def restart(self):
        """Come back as a SuperNode without authentication does, under a new id."""
        self.up, self.id = True, next(_ids)


def stop(*nodes):
    for node in nodes:
        node.stop()


def crash():
    """Stop the server, as an event."""
    raise KeyboardInterrupt


class SimulatedNetwork:
    """Time passes only while the server waits. A subclass says what its messages are."""

    latency = 0
    longest_run = 10**6
    """The seconds after which a run counts as hanging."""

    def __init__(self, time):
        self.time = self._began = time
        self.nodes = []
        self.before = {}
        """What to do before the first message of a step."""
        self.arrived = defaultdict(list)
        """The replies that the server has yet to take, by the id of their request."""
        self._events = []

    @property
    def elapsed(self):
        return self.time - self._began

    def now(self):
        return self.time

    def after(self, seconds, event):
        heapq.heappush(self._events, (self.time + seconds, next(_ids), event))

    def sleep(self, seconds):
        end = self.time + seconds
        while self.advance(end):
            pass

    def advance(self, limit):
        """Run the next event, or else move the clock to the limit and return False."""
        assert self.elapsed < self.longest_run, "the run hangs"
        if not self._events or self._events[0][0] > limit:
            self.time = max(self.time, limit)
            return False
        self.time, _, event = heapq.heappop(self._events)
        event()
        return True

    def node_ids(self):
        return [node.id for node in self.nodes if node.up or self.time < node.noticed_at]

    def post(self, messages):
        """Send each (node id, message), and return the messages' ids."""
        if self.before and messages:
            self.before.pop(step_of(self.packet_in(messages[0][1])), lambda: None)()
        nodes, ids = {node.id: node for node in self.nodes}, []
        for node_id, message in messages:
            ids.append(message_id := str(next(_ids)))
            self.label(message, message_id)
            if node := nodes.get(node_id):
                for request in self.requests(node, message):
                    self.after(self.latency, partial(self._begin, node, node_id, ids[-1], request))
            else:
                self._arrive(message_id, self.unavailable(message))
        return ids

    # What a subclass says.

    def packet_in(self, message):
        return message

    def label(self, message, message_id):
        """Write its id into a message, if messages have one."""

    def handle(self, node, message):
        """Return the node's reply."""
        raise NotImplementedError

    def unavailable(self, message):
        """Return the reply for a node that is gone."""
        raise NotImplementedError

    # For faults on the way.

    def requests(self, node, message):
        """Return what reaches the node."""
        return [message]

    def replies(self, node, request, reply):
        """Return what reaches the server, each with its delay."""
        return [(0, reply)]

    # A message's way.

    def _begin(self, node, node_id, message_id, request):
        if not node.up or node.id != node_id:
            self._lose(node, message_id, request)
        elif node.busy_until > self.time:
            again = partial(self._begin, node, node_id, message_id, request)
            heapq.heappush(self._events, (node.busy_until, next(_ids), again))
        else:
            node.busy_until, stops = self.time, node.stops
            reply = self.handle(node, request)  # It may keep the node busy.
            finish = partial(self._finish, node, stops, message_id, request, reply)
            self.after(max(0, node.busy_until - self.time), finish)

    def _finish(self, node, stops, message_id, request, reply):
        if node.stops != stops:
            self._lose(node, message_id, request)
        else:
            for delay, message in self.replies(node, request, reply):
                self.after(self.latency + delay, partial(self._arrive, message_id, message))

    def _lose(self, node, message_id, request):
        report = partial(self._arrive, message_id, self.unavailable(request))
        self.after(max(0, node.noticed_at - self.time), report)

    def _arrive(self, message_id, reply):
        self.arrived[message_id].append(reply)
