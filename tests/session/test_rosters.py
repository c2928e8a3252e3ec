"""Under a roster, nodes that the server invents get no key and no upload."""

from dataclasses import replace

import pytest

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.errors import TrainingError
from tests.session.network import Network, Server, set_policy


def pin_roster(nodes, blinders=()):
    for node in nodes:
        roster, pins = (frozenset(n.identity for n in some) for some in (nodes, blinders))
        set_policy(node, roster=roster, blinders=pins)


def test_a_stranger_that_connects_first_does_not_spoil_the_run():
    network = Network(4)
    pin_roster(network.nodes[1:])
    assert Server(network).succeeds(2).cohorts[2] == [1, 2, 3]
    assert network.nodes[0].folder.model is None


def test_invented_nodes_cannot_fill_a_cohort_around_one_victim():
    network = Network(4)
    blinder, victim, *puppets = network.nodes
    set_policy(blinder, marked_blinder=True)
    pin_roster([blinder, victim], [blinder])
    with pytest.raises(TrainingError, match="needs 3 training nodes and has 1"):
        Server(network).play(2)
    grants = [(*r.key_grants, *r.secret_grants) for r in network.results(m.Enrolled)]
    assert sum(grant is not None for some in grants for grant in some) == 2
    assert not any(table for puppet in puppets for table in puppet.folder.keys.values())
    assert network.calls == []


def test_an_invented_blinder_gets_no_upload():
    network = Network(4)
    set_policy(network.nodes[3], marked_blinder=True)
    pin_roster(network.nodes[:3])
    with pytest.raises(TrainingError, match="ppfl-roster"):
        Server(network).play(2)
    assert network.calls == []
    assert not network.results(m.Upload)


def test_a_pinned_blinder_cannot_be_passed_over():
    def without_pins(result, bodies):
        """The server acts as if no node had demanded anything in its greeting."""
        is_hello = isinstance(result, m.Hello)
        return replace(result, pinned_blinders=()) if is_hello else result, bodies

    network = Network(4)
    pin_roster(network.nodes, network.nodes[3:])
    for node in network.nodes:
        node.tamper = without_pins
    with pytest.raises(TrainingError, match="ppfl-blinders"):
        Server(network).play(2)
    assert network.calls == []
