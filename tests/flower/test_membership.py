"""Nodes that are missing, late or lose files, as a Grid shows them. tests/session has the rest."""

import shutil

import pytest
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState

from flower_ppfl.errors import TrainingError
from tests.apps import (
    BLINDER,
    Toy,
    assert_same,
    cohort,
    folder_of,
    identity_of,
    journal,
    no_evaluation,
    step_of,
    train,
)
from tests.grid import MemoryGrid
from tests.network import stop


def failed_rounds():
    return [entry.number for entry in journal().rounds if entry.failure]


def test_a_simulations_two_nodes_are_refused_at_once_with_the_remedy():
    with MemoryGrid(Toy().app, 2) as grid:
        grid.state = InMemoryLinkState.__new__(InMemoryLinkState)  # As a simulation's Grid has.
        with pytest.raises(TrainingError, match=r"(?s)num-supernodes=3"):
            train(grid, patience=120)
        assert grid.elapsed < 5
        toy = Toy()
        for node in grid.nodes:
            node.app = toy.app
        assert_same(train(grid, min_cohort=2).arrays, toy.mean(2))


@pytest.mark.parametrize("nodes", [0, 2])
def test_a_deployment_waits_for_nodes_but_not_for_ever(nodes):
    with MemoryGrid(Toy().app, nodes) as grid, pytest.raises(TrainingError, match="Add nodes"):
        train(grid, patience=120)
    assert 110 < grid.elapsed < 130


def test_nodes_that_connect_while_the_server_waits_are_taken():
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        stop(*grid.nodes)
        for seconds, node in zip((1, 5, 15), grid.nodes, strict=True):
            grid.after(seconds, node.restart)
        assert_same(train(grid).arrays, toy.mean(2))


def test_nodes_with_only_a_partition_and_their_number_are_a_deployment():
    """One is late and one loses its folder. A simulation has neither, and would stop."""
    toy, queued = Toy(), []
    with MemoryGrid(toy.app, [{"num-partitions": 4}] * 4) as grid:
        stop(*grid.nodes[2:])
        grid.after(3, lambda: [node.restart() for node in grid.nodes[2:]])
        grid.before["train", 2] = lambda: queued.extend(grid.arrived)
        grid.before["unblind-train", 2] = lambda: shutil.rmtree(folder_of(grid.nodes[3]))
        result = train(grid, rounds=4)
    assert_same(result.arrays, toy.mean(4, [0, 1, 2, 3]))
    assert len(queued) == 4, "round 2 was sent behind round 1's evaluation"


def test_a_marked_blinder_never_trains_and_is_the_only_blinder():
    toy = Toy()
    with MemoryGrid(toy.app, [{}, BLINDER, {}, {}]) as grid:
        result = train(grid)
    assert {call.partition for call in toy.calls} == {0, 2, 3}
    assert journal().rounds[1].blinders == [identity_of(grid.nodes[1]).public.hex()]
    assert_same(result.arrays, toy.mean(2))


def test_a_silent_node_costs_the_timeout_and_nothing_else():
    class Silent(MemoryGrid):
        def replies(self, node, request, reply):
            quiet = node is self.nodes[3] and step_of(request) == ("train", 1)
            return [(10**5 if quiet else 0, reply)]

    toy = Toy()
    with Silent(toy.app, 4) as grid:
        result = train(grid, no_evaluation())
    assert (cohort(grid, 1), cohort(grid, 2)) == ([0, 1, 2], [0, 1, 2, 3])
    assert 55 < grid.elapsed < 70
    assert_same(toy.calls[-1].received, toy.mean(1, [0, 1, 2]))
    assert_same(result.arrays, toy.mean(2))


@pytest.mark.parametrize("lost", ["", "keys", "keys/*/model.npz"], ids=["all", "key", "model"])
def test_a_node_that_loses_files_catches_up(lost):
    def wipe():
        folder = folder_of(grid.nodes[3])
        for path in folder.glob(lost) if lost else [folder]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        grid.before["train", 2] = wipe
        result = train(grid, rounds=3)
    assert failed_rounds() == []
    assert cohort(grid, 3) == [0, 1, 2, 3]
    assert_same(result.arrays, toy.mean(3))


def test_two_nodes_that_share_a_folder_are_told(tmp_path, caplog):
    shared = {"ppfl-home": str(tmp_path / "shared")}
    toy = Toy()
    with (
        MemoryGrid(toy.app, [shared, {}, shared]) as grid,
        pytest.raises(TrainingError, match="share a folder"),
    ):
        train(grid)
    assert caplog.text.count("Another node has this node's identity") == 2
    assert toy.calls == []
