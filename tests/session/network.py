"""The simulated network as a `Transport`, and a plain loop that plays a `Session` on it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.server.context import Server as ServerContext
from flower_ppfl.core.protocol.server.context import SessionSettings
from flower_ppfl.core.protocol.server.phases import Job, Sampling, Task
from flower_ppfl.core.protocol.server.session import Session
from flower_ppfl.core.protocol.server.standing import Failure, Fault, State
from flower_ppfl.core.protocol.server.training import MemoryStore, Training
from tests.network import SimulatedNetwork, result_in, step_of
from tests.session.nodes import INITIAL, KEYS, Node


class Network(SimulatedNetwork):
    """Its messages are the protocol's packets, and its nodes need neither Flower nor files."""

    simulated, latency, longest_run = False, 1, 10**7

    def __init__(self, size):
        super().__init__(1.8e9)
        KEYS.taken = 0
        self.nodes = [Node(number, self) for number in range(size)]
        self.names, self.calls, self.trips = {}, [], []
        self.signed = []
        """Every reply that a node has made, after its request."""

    def handle(self, node, message):
        self.signed.append((message, reply := node.handle(message)))
        return reply

    def unavailable(self, message):
        return Failure(Fault.OFFLINE)

    def results(self, kind):
        return [result for _, reply in self.signed if isinstance(result := result_in(reply), kind)]

    def bodies(self, name, step=None):
        replies = [reply for request, reply in self.signed if step in (None, step_of(request))]
        return [reply.bodies[name] for reply in replies if name in reply.bodies]

    def mean(self, number):
        """Return float64 FedAvg of all the updates of a round."""
        calls = [call for call in self.calls if (call.phase, call.round) == ("train", number)]
        return np.average([call.returned for call in calls], 0, [call.weight for call in calls])

    def send(self, packets):
        messages = [(node_id, packet) for node_id, (packet, _) in packets.items()]
        ids, nodes = self.post(messages), {node.id: node for node in self.nodes}
        self.trips.append((step_of(messages[0][1]), [nodes[n] for n in packets if n in nodes]))
        return dict(zip(ids, packets, strict=True))

    def receive(self, pending, deadline):
        waiting = dict(pending)
        while True:
            for message_id in [id_ for id_ in self.arrived if id_ in waiting]:
                yield waiting.pop(message_id), self.arrived.pop(message_id)[0]
            if not waiting or not self.advance(deadline()):
                break
        for node_id in waiting.values():
            yield node_id, Failure(Fault.SILENT)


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
    assert abs(actual - expected).max() <= 1e-7, (actual, expected)


def set_policy(node, **changes):
    node.policy = replace(node.policy, **changes)
