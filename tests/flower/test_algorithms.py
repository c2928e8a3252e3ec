"""Algorithms beyond FedAvg that need only sums, against plain Flower."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.clientapp.mod import adaptiveclipping_mod
from flwr.serverapp.exception import InconsistentMessageReplies
from flwr.serverapp.strategy import DifferentialPrivacyClientSideAdaptiveClipping, FedAvg

from flower_ppfl import load_model
from flower_ppfl.clients import BlindedPaillierMod, UpdateNoise
from flower_ppfl.errors import ConfigError, TrainingError
from flower_ppfl.flower_records import to_arrays, to_record
from tests.apps import CIPHERS, INITIAL, Toy, assert_same, no_evaluation, nudge, train
from tests.grid import MemoryGrid
from tests.scaffold import Scaffold, StatefulGrid, scaffold_client

MEANS = {"reveal": "every-round", "needs_only_mean": True}
START = {"0": np.array([100.0, -200.0])}
SECRET = np.array([1234.5678, -8765.4321])


def fit(context, weights, correction):
    site = context.node_config["partition-id"] + 1
    for _ in range(5):
        weights = weights - 0.02 * (site * (weights - site) + correction)
    return weights, None


@pytest.mark.parametrize("cipher", CIPHERS)
def test_scaffold_with_two_records_each_way_equals_itself(cipher):
    with StatefulGrid(scaffold_client(fit, 0.1)) as grid:
        expected = to_arrays((plain := Scaffold(2)).start(grid, to_record(START), 3).arrays)
        changes = [reply.content["control"]["0"].numpy() for reply in grid.received]
    with StatefulGrid(scaffold_client(fit, 0.1, [BlindedPaillierMod()])) as grid:
        result = train(grid, ours := Scaffold(2), rounds=3, initial=START, cipher=cipher, **MEANS)
    assert_same(result.arrays, expected, 1e-4)
    assert_same(load_model(), expected, 1e-4)
    np.testing.assert_allclose(ours.control, plain.control, atol=1e-4)
    traffic = grid.traffic
    assert not any(change.tobytes() in traffic for change in changes)


def with_second_record(values=SECRET, update=nudge, **options):
    def add(message, context, call_next):
        reply = call_next(message, context)
        reply.content["a/b"] = ArrayRecord({"c/d": Array(values)})
        return reply

    return Toy(update, mods=[BlindedPaillierMod(**options), add])


class Popping(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.seen = [to_arrays(r.content.pop("a/b")) for r in replies if r.has_content()]
        return super().aggregate_train(server_round, replies)


def test_flowers_aggregation_takes_the_model_only_once_the_other_records_are_out():
    toy = with_second_record()
    with MemoryGrid(toy.app) as grid:
        result = train(grid, inner := Popping(fraction_evaluate=0), **MEANS)
    assert_same(result.arrays, toy.mean(2), 1e-6)
    assert_same(inner.seen[0], {"c/d": SECRET}, 1e-3)
    assert SECRET.tobytes() not in grid.traffic
    with MemoryGrid(toy.app) as grid, pytest.raises(InconsistentMessageReplies):
        train(grid, no_evaluation(), **MEANS)


@pytest.mark.parametrize("options", [{"needs_only_mean": True}, {"reveal": "every-round"}])
def test_several_records_name_their_options_and_spoil_no_training(options):
    with MemoryGrid(with_second_record().app) as grid:
        remedy = r'needs_only_mean=True and reveal="every-round".*one ArrayRecord'
        with pytest.raises(ConfigError, match=remedy):
            train(grid, no_evaluation(), resume=True, **options)
    with MemoryGrid((toy := Toy()).app) as grid:
        train(grid, no_evaluation(), resume=True, **options)
    assert_same(toy.calls[0].received, INITIAL)


def test_noise_refuses_a_record_that_it_does_not_cover(caplog):
    toy = with_second_record(noise=UpdateNoise(epsilon=8, delta=1e-5, clip_norm=1, rounds=3))
    with MemoryGrid(toy.app) as grid, pytest.raises(TrainingError):
        train(grid, Popping(fraction_evaluate=0), rounds=1, **MEANS)
    assert "Under noise, reply with some or all of the arrays that the server sent" in caplog.text
    assert SECRET.tobytes() not in grid.traffic


@pytest.mark.parametrize("on_node", [False, True])
def test_max_change_takes_the_models_change_and_the_other_records_whole(on_node):
    def run(second):
        limit = {"max_change": 5.1}
        toy = with_second_record(
            np.array([second]), lambda _, __, m: {"0": m["0"] + [3, 0]}, **limit if on_node else {}
        )
        with MemoryGrid(toy.app) as grid:
            options = MEANS | ({} if on_node else limit)
            return train(grid, Popping(fraction_evaluate=0), rounds=1, initial=START, **options)

    assert_same(run(4.0).arrays, {"0": START["0"] + [3, 0]}, 1e-4)
    with pytest.raises(TrainingError, match="max_change"):
        run(4.5)


def adaptive():
    np.random.seed(0)  # Flower draws its central noise from it.
    return DifferentialPrivacyClientSideAdaptiveClipping(
        no_evaluation(), 0.1, 3, initial_clipping_norm=3.7, clipped_count_stddev=0.2
    )


def clipping(*mods):
    return Toy(weight=lambda _: 1, mods=[*mods, adaptiveclipping_mod])


def test_adaptive_clipping_equals_itself():
    with MemoryGrid(clipping().app) as grid:
        expected = (plain := adaptive()).start(grid, to_record(INITIAL), 3)
    assert {reply.content["metrics"]["norm_bit"] for reply in grid.received} == {0, 1}
    with MemoryGrid(clipping(BlindedPaillierMod(public=["norm_bit"])).app) as grid:
        result = train(grid, ours := adaptive(), rounds=3, reveal="every-round")
    assert_same(result.arrays, to_arrays(expected.arrays), 1e-6)
    assert ours.clipping_norm == plain.clipping_norm != 3.7


@pytest.mark.parametrize("promise", [False, True])
def test_adaptive_clipping_asks_for_its_bit(promise):
    grid = MemoryGrid(clipping(BlindedPaillierMod()).app)
    with grid, pytest.raises(ConfigError, match=r"public=\['norm_bit'\]"):
        train(grid, adaptive(), reveal="every-round", needs_only_mean=promise)


def test_fednova_needs_only_the_means_of_the_normalised_updates_and_of_the_steps():
    steps, weights = np.array([2, 5, 11]), np.array([10, 20, 30])

    def normalised(partition, server_round, model):
        trained = nudge(partition, server_round, model)
        return {name: a + (trained[name] - a) / steps[partition] for name, a in model.items()}

    def report_steps(message, context, call_next):
        reply = call_next(message, context)
        reply.content["metrics"]["steps"] = int(steps[context.node_config["partition-id"]])
        return reply

    class FedNova(FedAvg):
        def aggregate_train(self, server_round, replies):
            mean, metrics = super().aggregate_train(server_round, replies)
            new = {n: a + metrics["steps"] * (mean[n].numpy() - a) for n, a in INITIAL.items()}
            return to_record(new), metrics

    with MemoryGrid(Toy(normalised, mods=[BlindedPaillierMod(), report_steps]).app) as grid:
        result = train(grid, FedNova(fraction_evaluate=0), rounds=1, reveal="every-round")
    shares = weights / weights.sum()
    expected = {
        name: a
        + shares
        @ steps
        * sum(shares[i] * (nudge(i, 1, INITIAL)[name] - a) / steps[i] for i in range(3))
        for name, a in INITIAL.items()
    }
    assert_same(result.arrays, expected, 1e-5)
