"""Nodes that leave or restart, at each step of a run."""

import pytest

from tests.network import stop
from tests.session.network import Network, Server, assert_close, set_policy

STEPS = [
    ("greet", None),
    ("enrol", None),
    *((step, 1) for step in ("train", "unblind-train", "evaluate")),
    *((step, 2) for step in ("train", "unblind-evaluate")),
    *((step, None) for step in ("close", "end")),
]


@pytest.mark.parametrize("step", STEPS, ids=str)
@pytest.mark.parametrize("leaver", [0, 3], ids=["a blinder that trains", "a plain node"])
def test_a_node_may_leave_at_any_step(step, leaver):
    network = Network(4)
    network.before[step] = network.nodes[leaver].stop
    server = Server(network, evaluate="deferred", patience=20, timeout=60).succeeds(2)
    # Once blinders were asked, another cohort for that round is out of the question.
    assert list(server.failed) == ([1] if (step, leaver) == (("unblind-train", 1), 0) else [])


@pytest.mark.parametrize("step", STEPS[1:], ids=str)
@pytest.mark.parametrize("marked", [0, 1])
def test_every_node_may_restart_at_once_at_any_step(step, marked):
    def outage():
        stop(*network.nodes)
        network.after(8, lambda: [node.restart() for node in network.nodes])

    network = Network(3 + marked)
    set_policy(network.nodes[-1], marked_blinder=bool(marked))
    network.before[step] = outage
    server = Server(network, evaluate="deferred", patience=20, timeout=60).succeeds(2)
    assert not server.failed
    assert server.cohorts[2] == [0, 1, 2]


def test_too_few_uploads_are_never_unblinded_and_the_model_stays():
    network = Network(3)
    server = Server(network, each_round=lambda n: setattr(network.nodes[2], "broken", n == 2))
    assert "only 2 nodes contributed" in server.succeeds(3).failed[2]
    assert ("unblind-train", 2) not in [step for step, _ in network.trips]


def test_a_late_joiner_gets_the_key_after_its_maker_has_left():
    network = Network(5)
    network.nodes[4].stop()
    network.before["train", 2] = lambda: stop(*network.nodes[:2]) or network.nodes[4].restart()
    assert Server(network).succeeds(3).cohorts[3] == [2, 3, 4]
    [first, *_] = [call for call in network.calls if call.node.number == 4]
    assert_close(first.received, network.mean(1))
