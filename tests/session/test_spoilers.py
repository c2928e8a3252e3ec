"""A round that a node spoils, or poisons by scale, is undone. Three in a row stop the run."""

import re

import pytest

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.errors import TrainingError
from tests.session.network import Network, Server
from tests.session.nodes import flip_a_bit

REVEALS = ["never", "final", "every-round"]


@pytest.mark.parametrize("reveal", REVEALS)
def test_three_spoiled_rounds_stop_the_run_and_name_the_nodes_that_were_in_all(reveal):
    def each_round(number):
        for node in network.nodes:
            node.broken = node.number == number + 2

    network = Network(6)
    network.nodes[1].tamper = flip_a_bit
    server = Server(network, reveal, each_round=each_round)
    with pytest.raises(TrainingError, match="3 rounds in a row failed") as caught:
        server.play(200)
    assert re.findall(r"n\d", str(caught.value).partition("in all of them")[2]) == [
        "n0",
        "n1",
        "n2",
    ]
    assert (server.cohorts, list(server.failed)) == ({}, [1, 2, 3])


@pytest.mark.parametrize("reveal", REVEALS)
def test_a_spoiled_round_changes_no_cohort(reveal):
    """Cohorts that differ by one node would give that node's update to whoever spoiled a round."""
    network = Network(4)
    spoiler = network.nodes[0]
    spoiler.tamper = flip_a_bit
    network.before["unblind-train", 1] = lambda: setattr(spoiler, "tamper", None)
    server = Server(network, reveal).succeeds(4)
    assert server.cohorts == {number: [0, 1, 2, 3] for number in (2, 3, 4)}


@pytest.mark.parametrize("evaluate", [None, "at once", "deferred"])
@pytest.mark.parametrize("reveal", REVEALS)
def test_max_change_undoes_a_round_that_was_poisoned_by_scale(reveal, evaluate):
    network = Network(5)
    network.before["train", 2] = lambda: setattr(network.nodes[3], "scale", 1000)
    network.before["unblind-train", 2] = lambda: setattr(network.nodes[3], "scale", 1)
    server = Server(network, reveal, max_change=5.0, evaluate=evaluate).succeeds(4)
    assert list(server.failed) == [2]
    assert "max_change" in server.failed[2]
    assert all(abs(call.received).max() < 30 for call in network.calls)
    assert all(abs(n.folder.model[1]).max() < 30 for n in network.nodes if n.folder.model)
    assert not getattr(server.tallies["evaluate"].get(2), "totals", None)


@pytest.mark.parametrize("reveal", REVEALS)
def test_a_max_change_that_no_round_meets_ends_the_run_and_bars_nobody(reveal):
    server = Server(Network(4), reveal, max_change=1e-3)
    with pytest.raises(TrainingError, match="max_change is too small"):
        server.play(200)
    assert (server.cohorts, server.barred) == ({}, [])


def test_a_node_that_missed_rounds_judges_the_change_too():
    network = Network(6)
    late = network.nodes[3:]
    events = {
        1: lambda: [n.stop() for n in late],
        3: lambda: setattr(network.nodes[0], "scale", 1e3),
    }
    events[4] = lambda: [n.start() for n in late] + [n.stop() for n in network.nodes[:3]]
    server = Server(network, "never", max_change=5.0, each_round=lambda n: events.get(n, int)())
    assert list(server.succeeds(4).cohorts) == [1, 2, 4]


@pytest.mark.parametrize("reveal", REVEALS)
def test_a_spoiled_last_round_is_an_error_and_leaves_the_key_open(reveal):
    network = Network(4)
    network.before["train", 2] = lambda: setattr(network.nodes[3], "tamper", flip_a_bit)
    server = Server(network, reveal)
    with pytest.raises(TrainingError, match=r"last round, 2, failed.*spoiled"):
        server.play(2)
    network.nodes[3].tamper = None
    server.succeeds(2)


def test_a_lying_blinder_ends_the_run_and_frames_nobody():
    def lie(result, bodies):
        if factors := bodies.get(m.Body.FACTORS):
            bodies[m.Body.FACTORS] = factors[:100] + bytes([factors[100] ^ 1]) + factors[101:]
        return result, bodies

    network = Network(5)
    network.nodes[0].tamper = lie
    server = Server(network)
    with pytest.raises(TrainingError, match="a node or a blinder spoiled"):
        server.play(200)
    assert (server.cohorts, server.barred) == ({}, [])


def test_one_voice_does_not_settle_a_model():
    def accept(result, bodies):
        is_rejection = result == m.Refusal(m.Reason.CHECK_FAILED)
        return flip_a_bit(m.Abstention() if is_rejection else result, bodies)

    network = Network(4)
    network.nodes[0].tamper = accept
    network.before["train", 2] = lambda: [
        setattr(n, "busy_until", network.time + 610) for n in network.nodes[1:]
    ]
    server = Server(network)
    with pytest.raises(TrainingError, match="in a row failed"):
        server.play(200)
    assert server.cohorts == {}
