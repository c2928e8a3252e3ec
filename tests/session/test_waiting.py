"""The server waits for a node that it needs and that is connected, and for no other."""

import pytest

from flower_ppfl.errors import TrainingError
from tests.session.network import Network, Server


class Shared(Network):
    """Another run's training, of ten minutes, comes before each of our messages."""

    busy = True

    def requests(self, node, packet):
        if self.busy and node.busy_until <= self.time:
            node.busy_until = self.time + 600 - 60 * node.number
        return [packet]


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("reveal", ["final", "every-round"])
@pytest.mark.parametrize("since", [("greet", None), ("train", 2), ("unblind-train", 2)])
def test_nodes_that_another_run_keeps_busy_are_waited_for(since, reveal, size):
    network = Shared(size)
    network.busy = False
    network.before[since] = lambda: setattr(network, "busy", True)
    server = Server(network, reveal, timeout=3600, evaluate="deferred").succeeds(3)
    assert not server.failed
    assert server.cohorts[3] == list(range(size))


def test_the_wait_for_a_node_that_hangs_ends_at_the_timeout():
    network = Network(3)
    network.nodes[2].busy_until = network.time + 10**6
    with pytest.raises(TrainingError, match=r"(?s)raise timeout.*not answer in time"):
        Server(network, timeout=3600).play(1)
    assert 3600 < network.elapsed < 3600 + 3 * 180


@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
def test_the_end_waits_no_longer_than_patience_for_a_node_that_hangs(reveal):
    def each_round(number):
        if number == 2:
            hanging.busy_until = network.time + 10**6
            server.session.draw_groups = lambda count: server.session.trainers()[:4]

    network = Network(5)
    hanging = network.nodes[4]
    server = Server(network, reveal, timeout=3600, each_round=each_round)
    server.succeeds(2)
    assert server.cohorts == {1: [0, 1, 2, 3, 4], 2: [0, 1, 2, 3]}
    assert network.elapsed < 180 + 40


def test_the_error_for_one_key_holder_does_not_advise_a_lower_min_cohort():
    network = Network(3)
    network.before["end", None] = lambda: [node.stop() for node in network.nodes[1:]]
    with pytest.raises(TrainingError, match=r"needs 2 .* hold the model key.*resume") as caught:
        Server(network).play(1)
    assert "min_cohort" not in str(caught.value)
