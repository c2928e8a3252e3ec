"""Random schedules of faults, passing and lasting. None may end in a wrong model, or hang.

A seed fixes a run's options, samples and faults. Keys and nonces still come from the OS.
"""

import copy
import os
import random
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

from flower_ppfl.core.protocol.node.policy import Policy
from flower_ppfl.core.protocol.server.standing import Fault
from flower_ppfl.core.protocol.server.training import MemoryStore
from flower_ppfl.errors import TrainingError
from tests.faults import Faults
from tests.session.network import Network, Server, assert_close, set_policy
from tests.session.nodes import Folder, flip_a_bit

SCHEDULES = int(os.environ.get("SCHEDULES", "1000"))
LASTING = {
    "leave": lambda node: node.stop(60),
    "app": lambda node: setattr(node, "broken", True),
    "disk": lambda node: setattr(node.folder, "full", True),
    "clock": lambda node: setattr(node, "clock", 7200),
    "slow": lambda node: setattr(node, "seconds", 100),
    "policy": lambda node: set_policy(node, min_cohort=50),
    "strict": lambda node: set_policy(node, max_share=0.05),
    "heavier": lambda node: setattr(node, "weight", 100),
    "spoil": lambda node: setattr(node, "tamper", flip_a_bit),
    # It overflows its lanes, and with max_change it is poison.
    "scale": lambda node: setattr(node, "scale", 1e5),
}


class Crash(BaseException):
    pass


class CrashStore(MemoryStore):
    """Keeps what a server would find on its disk."""

    def save(self, training):
        super().save(training)
        self.saved = copy.copy(training)
        for name in ("key", "groups", "pending", "decided", "members"):
            setattr(self.saved, name, copy.copy(getattr(training, name)))


class Unreliable(Faults, Network):
    def __init__(self, size, generator):
        super().__init__(
            size, generator=generator, rate=generator.choice([0, 0.02, 0.05, 0.1, 0.25])
        )
        self.at_trip = defaultdict(list)

    def send(self, packets):
        for event in self.at_trip.pop(len(self.trips), []):
            event()
        return super().send(packets)

    def with_packet(self, message, packet):
        return packet

    def lose_secrets(self, node):
        node.folder.sessions.clear()

    def lose_folder(self, node):
        node.folder = Folder()

    def calm_down(self):
        self.rate = 0
        self.at_trip.clear()
        self.sleep(1000)
        for node in self.nodes:
            node.start()
            node.policy = Policy(marked_blinder=node.policy.marked_blinder)
            node.folder.full = node.broken = False
            node.tamper, node.scale, node.seconds = None, 1, 5


def crash():
    raise Crash


def play(seed):
    """Check one schedule, and return a count of what it had."""
    generator = random.Random(seed)
    choice, size, marked = generator.choice, generator.randint(3, 5), generator.choice([0, 0, 1, 2])
    network, rounds = Unreliable(size + marked, generator), choice([2, 3, 3])
    for node in network.nodes[size:]:
        set_policy(node, marked_blinder=True)
    server = Server(
        network,
        reveal=choice(["never", "final", "every-round"]),
        min_cohort=choice([2, 3]),
        max_change=choice([None, 5.0]),
        cipher="hybrid" if seed % 50 == 7 else "paillier",
        patience=20,
        timeout=60,
        sample=choice([size, size, 3]),
        evaluate=choice([None, None, "at once", "deferred"]),
        store=CrashStore(),
    )
    seen = network.seen
    for kind in generator.sample(list(LASTING), choice([0, 1, 1, 2])):
        node = choice(network.nodes)
        if kind == "spoil" or (kind == "scale" and server.max_change):
            rounds = choice([3, 7])
        network.at_trip[generator.randrange(8)].append(partial(LASTING[kind], node))
        seen[kind] += 1
    if generator.random() < 0.1:
        network.at_trip[generator.randrange(2, 14)].append(crash)

    try:
        model = server.play(rounds)
        assert_close(model, server.models()[rounds])
        seen["finished"] += 1
    except TrainingError as error:
        assert len(str(error).split()) > 5
        model, seen["stopped"] = None, 1
    except Crash:
        server.training = getattr(server.store, "saved", server.training)
        model, seen["crashed"] = None, 1
    for peer in server.context.directory.known:
        assert not peer.standing.failure or peer.standing.failure.cause is not Fault.BAD_MAC
    seen["deferred"] += server.evaluate == "deferred"
    if model is None:
        resume(server, rounds)
    require_true_results(server)
    return +seen


def resume(server, rounds):
    """Once the faults are over, the training can be finished, unless the nodes lost the key."""
    network, training = server.network, server.training
    network.calm_down()
    key_id = training.key and bytes.fromhex(training.key.id)
    tables = [node.folder.keys.get(key_id, {}) for node in network.nodes]
    holders = [
        node for node, table in zip(network.nodes, tables, strict=True) if "private-key" in table
    ]
    if training.key and not holders:
        with pytest.raises(TrainingError, match="holds the model key"):
            server.play(rounds)
        return
    # The last round may be a spoiled one that nobody has judged yet.
    unjudged = training.candidate and training.candidate.round == rounds
    try:
        server.succeeds(rounds)
    except TrainingError:
        # A closed key is not passed on, and it takes two training nodes to reveal the model.
        closed = any("closed" in table for table in tables)
        if closed and sum(not node.policy.marked_blinder for node in holders) < 2:
            return
        if not unjudged:
            raise
        assert "spoiled" in server.failed[rounds] or "poisoned" in server.failed[rounds]
        server.succeeds(rounds)


def require_true_results(server):
    network, models = server.network, server.models()
    assert all(len(questions) == 1 for questions in network.answered.values())
    if server.training.candidate is None:
        for call in network.calls:
            assert any(np.allclose(call.received, model, atol=1e-2) for model in models.values())
    for number, evaluation in server.tallies["evaluate"].items():
        if evaluation.totals:
            assert number in models
            losses = [network.names[peer.identity].number + 0.5 for peer in evaluation.uploads]
            mean = np.average(losses, weights=list(evaluation.weights.values()))
            assert evaluation.totals["loss"].value == pytest.approx(mean)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.long] * (n >= 40)) for n in range(SCHEDULES)]
)
def test_a_run_ends_with_the_true_last_model_or_an_error_from_which_it_resumes(seed):
    assert play(seed)
