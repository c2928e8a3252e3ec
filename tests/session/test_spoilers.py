"""Nodes that spoil sums or poison by scale are found and barred, and no others."""

import math
import random

import pytest

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.server import groups
from flower_ppfl.core.protocol.server.spoilers import Search
from flower_ppfl.errors import TrainingError
from tests.session.network import Network, Server
from tests.session.nodes import flip_a_bit

REVEALS = ["never", "final", "every-round"]


def search(size, spoilers, grouped):
    """Play the search alone. Return the nodes that it bars, and the rounds that it loses."""
    nodes, finder, fixed = [bytes([n]) for n in range(size)], Search(3), []
    bad, barred, lost, stalled = set(random.sample(nodes, spoilers)), set(), 0, 0
    if grouped:
        groups.draw(fixed, nodes, 1, 3)
    for _ in range(100):
        if bad <= barred:
            return barred == bad, lost
        cohort = finder.choose([node for node in nodes if node not in barred], fixed)
        assert len(set(cohort)) == len(cohort) >= 3
        if bad.isdisjoint(cohort):
            finder.passed(cohort)
            stalled = 0
            continue
        spoiler, progress = finder.failed(cohort)
        barred |= {spoiler} - {None}
        lost, stalled = lost + 1, 0 if progress else stalled + 1
        assert stalled < 3, "the run would have ended"
    raise AssertionError("the search does not end")


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("spoilers", [1, 2])
def test_the_search_is_right_and_quick_at_every_size(spoilers, grouped):
    for size in [*range(5, 101), *range(5, 20)] * 4:
        right, lost = search(size, spoilers, grouped)
        assert right
        assert lost <= (math.log2(size) + 3 if spoilers == 1 else 2 * math.log2(size) + 10), size


def play_until_barred(server, spoilers):
    """Play until the spoilers are barred and a round has passed without them."""

    def goes_on(number):
        return len(server.barred) < len(spoilers) or server.session.failing

    server.each_round = goes_on
    model = server.play(100)
    assert model == pytest.approx(server.models()[max(server.cohorts)], abs=1e-7)
    assert server.barred == sorted(spoilers)
    assert not set(spoilers) & {n for cohort in server.cohorts.values() for n in cohort}
    return len(server.failed)


@pytest.mark.parametrize(
    "size",
    [pytest.param(n, marks=[pytest.mark.long] * (n not in (5, 6, 17))) for n in range(5, 101)],
)
def test_a_node_that_flips_a_bit_is_barred_within_log_n_plus_3_lost_rounds(size, record_property):
    network, spoiler = Network(size), random.Random(size).randrange(size)
    network.nodes[spoiler].tamper = flip_a_bit
    lost = play_until_barred(Server(network, REVEALS[size % 3]), [spoiler])
    record_property("lost", lost)
    assert lost <= math.log2(size) + 3


@pytest.mark.parametrize("size", [5, 8, pytest.param(100, marks=pytest.mark.long)])
def test_two_spoilers_are_found(size):
    network = Network(size)
    network.nodes[1].tamper = network.nodes[4].tamper = flip_a_bit
    play_until_barred(Server(network), [1, 4])


def test_a_spoiler_is_found_where_nodes_are_sampled():
    network = Network(12)
    network.nodes[7].tamper = flip_a_bit
    assert play_until_barred(Server(network, sample=6, evaluate="deferred"), [7]) <= 6


@pytest.mark.parametrize("evaluate", [None, "at once", "deferred"])
@pytest.mark.parametrize("reveal", REVEALS)
def test_max_change_bars_a_node_that_poisons_by_scale(reveal, evaluate, caplog):
    network = Network(5)
    network.before["train", 2] = lambda: setattr(network.nodes[3], "scale", 1000)
    server = Server(network, reveal, max_change=5.0, evaluate=evaluate)
    server.each_round = lambda number: not server.barred or server.session.failing
    assert abs(server.play(20)).max() < 30
    assert server.barred == [3]
    assert all("max_change" in problem for problem in server.failed.values())
    assert all(abs(call.received).max() < 30 for call in network.calls)
    assert all(abs(n.folder.model[1]).max() < 30 for n in network.nodes if n.folder.model)
    assert not [
        n for n in server.failed if getattr(server.collections["evaluate"].get(n), "totals", 0)
    ]
    [named] = {line.split(" (")[0] for line in caplog.messages if line.startswith("Leaving out")}
    assert named == "Leaving out n3"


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


def test_the_search_unblinds_no_metrics_and_does_not_wait_on_a_suspect_that_fails():
    network = Network(8)
    culprit = network.nodes[7]
    culprit.tamper = flip_a_bit
    network.before["train", 2] = lambda: setattr(culprit, "broken", True)
    server = Server(network).succeeds(8)
    assert server.cohorts[8] == list(range(7))
    searched = [c for c in server.collections["train"].values() if len(c.uploads) < 7]
    assert searched
    assert not any(collection.totals for collection in searched)
    assert server.collections["train"][8].totals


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
    play_until_barred(server, [0])
