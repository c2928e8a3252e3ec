"""Which nodes blind, and what happens when one of them goes."""

import pytest

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.errors import TrainingError
from tests.network import request_in
from tests.session.network import Network, Server, set_policy


def trainings(network, server_round):
    return sorted(
        c.node.number for c in network.calls if (c.phase, c.round) == ("train", server_round)
    )


@pytest.mark.parametrize(("size", "blinders"), [(2, [0, 1]), (3, [0, 1, 2]), (6, [0, 1, 2])])
def test_three_training_nodes_blind_or_all_if_there_are_fewer(size, blinders):
    assert Server(Network(size), min_cohort=2).succeeds(1).blinders(1) == blinders


def test_a_pinned_trainer_is_added_to_the_three():
    network = Network(6)
    set_policy(network.nodes[5], blinders=frozenset([network.nodes[5].identity]))
    assert Server(network).succeeds(1).blinders(1) == [0, 1, 2, 5]


@pytest.mark.parametrize("role", ["marked", "pinned"])
@pytest.mark.parametrize("noticed_after", [0, 60])
def test_a_late_blinder_is_added_and_is_not_waited_for_when_it_leaves(role, noticed_after):
    network = Network(5)
    late = network.nodes[4]
    set_policy(late, marked_blinder=role == "marked", blinders=frozenset([late.identity]))
    late.stop()
    events = {2: late.start, 3: lambda: late.stop(noticed_after)}
    server = Server(network, each_round=lambda number: events.get(number, int)()).succeeds(4)
    assert [server.blinders(n) for n in (1, 2, 3)] == [[0, 1, 2], [0, 1, 2, 4], [0, 1, 2]]
    assert not server.failed
    assert network.elapsed < 180


@pytest.mark.parametrize("role", ["marked", "pinned"])
def test_a_blinder_that_was_named_at_the_start_is_never_replaced(role):
    network = Network(5)
    blinder = network.nodes[4]
    set_policy(blinder, marked_blinder=role == "marked", blinders=frozenset([blinder.identity]))
    network.before["train", 2] = blinder.stop
    server = Server(network)
    with pytest.raises(TrainingError, match=r"blinder n4 .* is gone"):
        server.play(3)
    assert ("unblind-train", 2) not in [step for step, _ in network.trips]
    blinder.start()
    assert 4 in server.succeeds(3).blinders(3)


@pytest.mark.parametrize("lost", [[0], [0, 1]])
def test_lost_blinders_are_replaced_and_nobody_trains_twice(lost):
    network = Network(6)
    network.before["train", 1] = lambda: [network.nodes[n].stop(60) for n in lost]
    server = Server(network).succeeds(1)
    assert server.blinders(1) == list(range(len(lost), len(lost) + 3))
    assert server.cohorts[1] == trainings(network, 1) == list(range(len(lost), 6))


def test_a_blinder_that_goes_after_its_upload_is_missed_in_time_if_the_round_is_long():
    network = Network(5)
    network.nodes[4].seconds = 100
    network.before["train", 1] = lambda: network.after(70, lambda: network.nodes[0].stop(60))
    network.nodes[0].seconds = 30
    server = Server(network).succeeds(1)
    assert server.cohorts[1] == [1, 2, 3, 4]


def test_a_calm_round_has_two_trips():
    network = Network(5)
    Server(network, "every-round").succeeds(2)
    steps = [step for (step, _), _ in network.trips]
    assert steps == ["greet", "enrol", *["train", "unblind-train"] * 2, "end"]


@pytest.mark.parametrize(("away", "failed"), [(100, []), (10**5, [1])])
def test_with_every_blinder_gone_the_round_waits_for_one_and_else_is_lost(away, failed):
    def outage():
        for node in network.nodes[:3]:
            node.stop()
        network.after(away, network.nodes[1].start)

    network = Network(7)
    network.before["train", 1] = outage
    server = Server(network).succeeds(2)
    assert list(server.failed) == failed
    assert trainings(network, 1) == [3, 4, 5, 6]


def test_a_node_that_has_been_away_does_not_blind_while_steadier_ones_can():
    network = Network(5)
    events = {2: network.nodes[0].stop, 3: network.nodes[0].start, 4: network.nodes[1].stop}
    server = Server(network, each_round=lambda number: events.get(number, int)()).succeeds(4)
    assert server.blinders(4) == [2, 3, 4]
    assert {len(peer.holdings.secret_grants) for peer in server.context.directory.ready} == {3}


@pytest.mark.parametrize("marked", [False, True])
def test_two_trips_follow_the_last_round(marked):
    network = Network(5)
    set_policy(network.nodes[4], marked_blinder=marked)
    server = Server(network, "final", evaluate="deferred")
    network.before["close", None] = lambda: times.append(network.time)
    times = []
    server.succeeds(2)
    assert network.time - times[0] == 2 * 2 * network.latency
    assert not any(node.folder.sessions for node in network.nodes)


@pytest.mark.parametrize("marked", [False, True])
def test_a_blinder_that_loses_its_records_has_lost_its_secrets_too(marked):
    network = Network(3 + marked)
    set_policy(network.nodes[0], marked_blinder=marked)
    network.before["unblind-train", 1] = network.nodes[0].folder.sessions.clear
    assert m.Reason.NO_SECRETS.value in Server(network).succeeds(2).failed[1]
    orders = [request_in(request).order for request, _ in network.signed]
    assert len({o.attempt.blinders[0].secret_id for o in orders if isinstance(o, m.Work)}) == 2
