"""What an operator pins in node config holds, whatever the run asks."""

import pytest

from flower_ppfl.cli import main
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.server import enrolment
from flower_ppfl.core.protocol.server.link import Peer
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
    reply_in,
    train,
)
from tests.grid import MemoryGrid


def pin_roster(nodes, path, **pins):
    entries = [f"node-{i}={identity_of(node).public.hex()}" for i, node in enumerate(nodes)]
    assert main(["roster", str(path), *entries]) == 0
    for node in nodes:
        node.config |= {"ppfl-roster": str(path)} | pins


@pytest.mark.parametrize(
    ("pin", "options", "said"),
    [
        ({"ppfl-min-cohort": 4}, {}, "ppfl-min-cohort"),
        ({"ppfl-max-reveal": "never"}, {"reveal": "final"}, "ppfl-max-reveal"),
        ({"ppfl-max-reveal": "Final"}, {"reveal": "every-round"}, "ppfl-max-reveal"),
        ({"ppfl-blinders": "ab" * 32}, {}, "ppfl-blinders"),
    ],
)
def test_a_run_that_asks_for_more_is_refused_before_training(pin, options, said):
    toy = Toy()
    with MemoryGrid(toy.app, [{}, {}, {}, pin]) as grid, pytest.raises(TrainingError, match=said):
        train(grid, **options)
    assert toy.calls == []


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"ppfl-min-cohorts": 4}, "Did you mean ppfl-min-cohort"),
        ({"PPFL_ROSTER": "x"}, "Did you mean ppfl-roster"),
        ({"ppfl-min-cohort": "4"}, "whole number"),
        ({"ppfl-max-share": 0}, "above 0"),
        ({"ppfl-max-share": float("nan")}, "above 0"),
        ({"ppfl-role": "blinders"}, "one of: blinder, trainer"),
        ({"ppfl-allow-loosening": "false"}, "without quotes"),
        ({"ppfl-roster": "/no/such/roster.json"}, "no roster file"),
        ({"ppfl-blinders": "somebody"}, "not an identity key"),
    ],
)
def test_a_pin_that_cannot_be_read_stops_the_run(config, said, caplog):
    toy = Toy()
    with MemoryGrid(toy.app, [config, {}, {}, {}]) as grid, pytest.raises(TrainingError):
        train(grid)
    assert toy.calls == []
    assert said in caplog.text


def test_a_run_within_every_pin_works(tmp_path):
    toy = Toy()
    pins = {"ppfl-min-cohort": 3, "ppfl-max-reveal": "final", "ppfl-max-share": 0.5}
    with MemoryGrid(toy.app) as grid:
        pin_roster(grid.nodes, tmp_path / "roster.json", **pins, **{"ppfl-blinders": "node-2"})
        assert_same(train(grid).arrays, toy.mean(2))
    assert journal().rounds[1].blinders == [identity_of(grid.nodes[2]).public.hex()]


@pytest.mark.parametrize("who", [0, 3], ids=["the blinder", "a training node"])
def test_a_cohort_that_one_node_dominates_is_not_unblinded(who):
    with MemoryGrid(Toy().app, [BLINDER, {}, {}, {}]) as grid:
        grid.nodes[who].config["ppfl-max-share"] = 0.4
        with pytest.raises(TrainingError, match="ppfl-max-share"):
            train(grid, no_evaluation())
    assert not any(isinstance(reply_in(reply).result, m.Answer) for reply in grid.received)


def test_a_stranger_is_left_out_and_gets_no_key(tmp_path):
    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        pin_roster(grid.nodes[:3], tmp_path / "roster.json")
        result = train(grid)
    assert cohort(grid, 2) == [0, 1, 2]
    assert not (folder_of(grid.nodes[3]) / "keys").exists()
    assert_same(result.arrays, toy.mean(2))


def test_a_stranger_that_connects_first_does_not_spoil_the_run(tmp_path):
    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        pin_roster(grid.nodes[1:], tmp_path / "roster.json")
        result = train(grid)
    assert cohort(grid, 2) == [1, 2, 3]
    assert not list(folder_of(grid.nodes[0]).rglob("model.npz"))
    assert_same(result.arrays, toy.mean(2))


def test_invented_nodes_cannot_fill_a_cohort_around_one_victim(tmp_path, monkeypatch):
    """The server skips its own checks, and keeps asking on behalf of its puppets."""
    toy = Toy()
    with MemoryGrid(toy.app, [BLINDER, {}, {}, {}]) as grid:
        blinder, victim, *puppets = grid.nodes
        pin_roster([blinder, victim], tmp_path / "roster.json", **{"ppfl-blinders": "node-0"})
        monkeypatch.setattr(Peer, "bar", lambda node, why: None)
        with pytest.raises(TrainingError, match="needs 3 training nodes and has 1"):
            train(grid)
    grants = [r for r in (reply_in(r).result for r in grid.received) if isinstance(r, m.Enrolled)]
    assert sum(g is not None for r in grants for g in (*r.key_grants, *r.secret_grants)) == 2
    assert not any((folder_of(puppet) / "keys").exists() for puppet in puppets)
    assert toy.calls == []


@pytest.mark.parametrize("pins", [{}, {"ppfl-blinders": "node-0"}], ids=["roster", "and blinder"])
def test_an_invented_blinder_gets_no_upload(tmp_path, monkeypatch, pins):
    def choose(self):
        self.blinders = [peer for peer in self._directory.online if peer.introduction.marked]

    monkeypatch.setattr(enrolment.Enrolment, "_choose_blinders", choose)
    toy = Toy()
    with MemoryGrid(toy.app, [{}, {}, {}, BLINDER]) as grid:
        pin_roster(grid.nodes[:3], tmp_path / "roster.json", **pins)
        with pytest.raises(TrainingError, match="ppfl-roster"):
            train(grid)
    assert toy.calls == []
    assert not any(isinstance(reply_in(reply).result, m.Upload) for reply in grid.received)


def test_a_pinned_blinder_cannot_be_passed_over(tmp_path, monkeypatch):
    def choose(self):
        self.blinders = self._directory.online[1:]

    monkeypatch.setattr(enrolment.Enrolment, "_choose_blinders", choose)
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        pin_roster(grid.nodes, tmp_path / "roster.json", **{"ppfl-blinders": "node-0"})
        with pytest.raises(TrainingError, match="ppfl-blinders"):
            train(grid)
    assert toy.calls == []
