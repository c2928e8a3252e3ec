"""A sampled cohort that cannot be unblinded gets more nodes, and gives no dominated group away."""

import random

import pytest

from flower_ppfl.errors import TrainingError
from tests.session.network import Network, Server


def every_third_heavy():
    network = Network(18)
    for node in network.nodes:
        node.weight = 200 if node.number % 3 == 0 else 1
    return network


@pytest.mark.parametrize("seed", range(3))
def test_all_rounds_are_played_where_some_groups_are_dominated(seed):
    random.seed(seed)
    network = every_third_heavy()
    server = Server(network, "never", sample=3, evaluate="deferred")
    server.succeeds(6).succeeds(12)
    assert list(server.cohorts) == list(server.tallies["evaluate"]) == list(range(1, 13))
    assert all(tally.totals for tally in server.tallies["evaluate"].values())
    assert len(server.training.groups) < 6
    trained = [(call.node, call.phase, call.round) for call in network.calls]
    assert len(set(trained)) == len(trained)


@pytest.mark.parametrize("sample", [3, 6])
def test_a_dominated_group_is_never_again_drawn_without_its_first_company(sample):
    network = Network(12)
    network.nodes[5].weight = 700
    server = Server(network, "never", sample=sample).succeeds(20)
    with_heavy = [set(cohort) for cohort in server.cohorts.values() if 5 in cohort]
    assert len(with_heavy) > 2
    assert len(set.intersection(*with_heavy)) == 6


def test_a_run_stops_only_if_all_nodes_together_are_dominated():
    network = Network(9)
    network.nodes[5].weight = 1e6
    server = Server(network, sample=3)
    with pytest.raises(TrainingError, match=r"cannot be unblinded: n5 .*max_share"):
        server.play(50)
    assert len({call.node for call in network.calls if call.round == network.calls[-1].round}) == 9
    assert len(server.training.groups) == 3, "a resumed run with other weights samples as before"


def test_no_round_is_lost_where_a_tenth_of_the_trainings_raise():
    def each_round(number):
        for node in network.nodes:
            node.broken = generator.random() < 0.1

    network, generator = Network(30), random.Random(1)
    server = Server(network, "never", sample=3, each_round=each_round).succeeds(30)
    assert not server.failed
    assert 3 < max(map(len, server.cohorts.values())) <= 6
    assert len(server.training.groups) == 10
