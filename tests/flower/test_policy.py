"""What an operator pins in node config holds, whatever the run asks."""

from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.cli import main
from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.errors import ConfigError, TrainingError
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
    resigned,
    step_of,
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
def test_a_node_stays_out_of_a_run_that_asks_for_more(pin, options, said, caplog):
    toy = Toy()
    with MemoryGrid(toy.app, [{}, {}, pin]) as grid, pytest.raises(TrainingError, match=said):
        train(grid, **options)
    assert toy.calls == []
    caplog.clear()
    with MemoryGrid(toy.app, [{}, {}, pin, {}]) as grid:
        train(grid, **options)
    assert {call.partition for call in toy.calls} == {0, 1, 3}
    assert any("partition-2" in line and said in line for line in caplog.messages)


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
def test_a_pin_that_cannot_be_read_keeps_the_node_out(config, said, caplog):
    toy = Toy()
    with MemoryGrid(toy.app, [config, {}, {}]) as grid, pytest.raises(TrainingError):
        train(grid)
    assert toy.calls == []
    assert said in caplog.text


def test_a_run_within_every_pin_works(tmp_path):
    toy = Toy()
    pins = {"ppfl-min-cohort": 3, "ppfl-max-reveal": "final", "ppfl-max-share": 0.75}
    with MemoryGrid(toy.app) as grid:
        pin_roster(grid.nodes, tmp_path / "roster.json", **pins, **{"ppfl-blinders": "node-2"})
        assert_same(train(grid).arrays, toy.mean(2))
    assert identity_of(grid.nodes[2]).public.hex() in journal().rounds[1].blinders


@pytest.mark.parametrize("who", [0, 3], ids=["the blinder", "a training node"])
def test_a_cohort_that_one_node_dominates_is_not_unblinded(who):
    with MemoryGrid(Toy().app, [BLINDER, {}, {}, {}]) as grid:
        grid.nodes[who].config["ppfl-max-share"] = 0.4
        with pytest.raises(TrainingError, match="ppfl-max-share"):
            train(grid, no_evaluation())
    assert not any(isinstance(reply_in(reply).result, m.Unblinded) for reply in grid.received)


def test_a_stranger_is_left_out_and_gets_no_key(tmp_path):
    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        pin_roster(grid.nodes[:3], tmp_path / "roster.json")
        result = train(grid)
    assert cohort(grid, 2) == [0, 1, 2]
    assert not (folder_of(grid.nodes[3]) / "keys").exists()
    assert_same(result.arrays, toy.mean(2))


class _DeafToPins(MemoryGrid):
    """The server acts as if no node had demanded one config in its greeting."""

    def replies(self, node, request, reply):
        if isinstance(hello := reply_in(reply).result, m.Hello):
            reply = resigned(node, reply, replace(hello, one_config=False), {})
        return [(0, reply)]


class _OneLearner(FedAvg):
    """Tells all nodes but the first to learn nothing."""

    def configure_train(self, server_round, arrays, config, grid):
        return [
            Message(
                RecordDict({"arrays": arrays, "config": ConfigRecord({"lr": int(i == 0)})}),
                node,
                "train",
            )
            for i, node in enumerate(grid.get_node_ids())
        ]


def obedient_app():
    app = ClientApp(mods=[BlindedPaillierMod()])

    @app.train()
    def step(message, context):
        secret = 7.0 + context.node_config["partition-id"]
        arrays = ArrayRecord([np.array([secret * message.content["config"]["lr"]])])
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=message)

    return app


def test_under_a_roster_a_config_cannot_isolate_one_node(tmp_path):
    def isolate(grid, **pins):
        pin_roster(grid.nodes, tmp_path / "roster.json", **pins)
        result = train(grid, _OneLearner(fraction_evaluate=0), rounds=1, initial={"0": np.zeros(1)})
        return 3 * result.arrays["0"].numpy()[0]

    with MemoryGrid(obedient_app()) as grid:
        assert isolate(grid, **{"ppfl-allow-mixed-config": True}) == pytest.approx(7)
    with MemoryGrid(obedient_app()) as grid, pytest.raises(ConfigError, match="allow-mixed-config"):
        isolate(grid)
    assert not any(step_of(message)[0] == "train" for message in grid.sent)
    with _DeafToPins(obedient_app()) as grid, pytest.raises(TrainingError, match="another config"):
        isolate(grid)
