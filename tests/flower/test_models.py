"""Models that are awkward to encode come out as under plain FedAvg."""

import math

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.flower_records import to_arrays, to_record
from tests.apps import Toy, assert_same, cohort, no_evaluation, nudge, step_of, train
from tests.flower.plain import App, assert_same_model, warnings_in
from tests.grid import MemoryGrid

# Smaller arrays always take the widest lanes.
LARGE = 5000
LONG = pytest.mark.long
CIPHERS = ["hybrid", pytest.param("paillier", marks=LONG)]
SETTINGS = [
    ("message", "final"),
    pytest.param("message", "every-round", marks=LONG),
    pytest.param("older", "final", marks=LONG),
]
everywhere = pytest.mark.parametrize(("api", "reveal"), SETTINGS)
both_reveals = pytest.mark.parametrize("reveal", ["final", pytest.param("every-round", marks=LONG)])


def both(app, reveal, rounds=2, **options):
    ours = app.ours(app.strategy(evaluate=False), rounds, reveal=reveal, **options)
    assert list(ours.train) == list(range(1, rounds + 1)) or app.api == "older"
    return ours.model, app.plain(app.strategy(evaluate=False), rounds).model


def attempts(grid):
    steps = [step_of(message) for message in grid.sent]
    rounds = sorted({number for name, number in steps if name == "train"})
    return [steps.count(("train", number)) // len(grid.nodes) for number in rounds]


@everywhere
def test_masks_seeds_counters_and_tiny_values_survive(api, reveal):
    initial = {
        "w": np.linspace(-1, 1, LARGE, dtype=np.float32),
        "mask": np.triu(np.full((80, 80), -np.inf, np.float32), 1),
        "seed": np.array([873_204_511], np.uint32),
        "tokens": np.array([9_999_990], np.int64),
        "epsilon": np.full(LARGE, 1e-8, np.float32),
        "moments": np.zeros(LARGE, np.float32),
    }

    def update(node, number, model):
        moments = np.random.default_rng([node, number]).uniform(3e-12, 5e-12, LARGE)
        return initial | {
            "w": model["w"] + np.float32(0.01 * node),
            "tokens": np.array([round(model["tokens"][0]) + 3_000_000 * (node + 1)]),
            "moments": moments.astype(np.float32),
        }

    ours, plain = both(App((1, 1, 1), update=update, initial=initial, api=api), reveal, 3)
    assert [array.dtype for array in ours.values()] == [array.dtype for array in initial.values()]
    for name in ("mask", "seed", "epsilon"):
        assert ours[name].tobytes() == initial[name].tobytes()
    assert ours["tokens"] == 27_999_990
    # Flower's older FedAvg rounds each node's share to the array's dtype, and so gets 0.
    assert api == "older" or ours["tokens"] == plain["tokens"].round()
    np.testing.assert_allclose(ours["moments"], plain["moments"], rtol=1e-3)
    np.testing.assert_allclose(ours["w"], plain["w"], atol=1e-6)


@pytest.mark.parametrize("cipher", CIPHERS)
@both_reveals
def test_batch_norm_on_a_column_whose_deviation_is_20_000(cipher, reveal):
    import torch  # Here, so that a base install runs the other tests.

    def update(node, number, model):
        layer = torch.nn.BatchNorm1d(2)
        layer.load_state_dict(to_record(model).to_torch_state_dict())
        layer(torch.tensor(np.random.default_rng(node).normal(0, [1, 20_000], (64, 2))).float())
        return to_arrays(ArrayRecord(layer.state_dict()))

    initial = to_arrays(ArrayRecord(torch.nn.BatchNorm1d(2).state_dict()))
    ours, plain = both(App(update=update, initial=initial), reveal, cipher=cipher)
    assert ours["running_var"][1] > 5e7
    assert_same_model(ours, plain)


@everywhere
def test_complex_weights_and_fractional_node_weights(api, reveal):
    def update(node, number, model):
        return {"z": (model["z"] * (0.5 + 0.25j * node) + 1j).astype(np.complex64)}

    weights = (0.2, 0.3, 0.5) if api == "message" else (2, 3, 5)
    initial = {"z": np.linspace(0, 1 + 1j, LARGE, dtype=np.complex64)}
    ours, plain = both(App(weights, update=update, initial=initial, api=api), reveal)
    assert ours["z"].dtype == np.complex64
    assert_same_model(ours, plain)


@everywhere
def test_nodes_return_only_adapters_and_then_raise_their_rank(api, reveal):
    def update(node, number, model):
        adapter = model["adapter"] + np.float32(node)
        return {"adapter": np.vstack([adapter, adapter]) if number == 2 else adapter}

    initial = {"adapter": np.ones((2, LARGE), np.float32), "base": np.ones(LARGE, np.float32)}
    ours, plain = both(App(update=update, initial=initial, api=api), reveal, 3)
    assert ours["adapter"].shape == (4, LARGE)
    assert_same_model(ours, plain)


@both_reveals
def test_the_initial_model_may_be_empty(reveal):
    def update(node, number, model):
        return nudge(node, number, model or {"w": np.zeros(LARGE)})

    assert_same_model(*both(App(update=update, initial={}), reveal))


@everywhere
def test_a_change_of_1e15_is_sent_again_and_trained_once(api, reveal):
    calls = []

    def update(node, number, model):
        calls.append((node, number))
        step = np.linspace(-1, 1, LARGE) * (1e15 if (node, number) == (1, 3) else 1e-3)
        return {"w": model["w"] + step.astype(np.float32)}

    app = App(update=update, initial={"w": np.ones(LARGE, np.float32)}, api=api)
    ours = app.ours(app.strategy(evaluate=False), 4, reveal=reveal)
    assert len(calls) == len(set(calls)) == 12
    assert attempts(ours.grid)[1:3] == [1, 3]
    assert_same_model(ours.model, app.plain(app.strategy(evaluate=False), 4).model)


@pytest.mark.parametrize("cipher", CIPHERS)
@both_reveals
def test_any_integer_of_its_dtype_gets_the_rounded_mean(cipher, reveal):
    kinds = [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64]

    def update(node, number, model):
        limits = {kind: np.iinfo(kind) for kind in kinds}
        return {
            kind.__name__: np.array([i.max - node, i.min + node, (i.min, i.max, i.max)[node]], kind)
            for kind, i in limits.items()
        }

    initial = {kind.__name__: np.zeros(3, kind) for kind in kinds}
    app = App((10, 10, 10), update=update, initial=initial)
    ours = app.ours(app.strategy(evaluate=False), reveal=reveal, cipher=cipher).model
    for kind in kinds:
        low, high = np.iinfo(kind).min, np.iinfo(kind).max
        assert ours[kind.__name__].dtype == kind
        assert ours[kind.__name__].tolist() == [high - 1, low + 1, (low + 2 * high + 1) // 3]


@both_reveals
def test_nodes_may_differ_in_dtypes_and_order(reveal):
    def update(node, number, model):
        dtype = (np.float32, np.float64, np.float32)[node]
        arrays = [(name, (model[name] + node / 3).astype(dtype)) for name in ("a", "b")]
        arrays += [("new", np.full(3, node, dtype)), ("newer", np.full(2, node, dtype))]
        return dict(arrays[:: -1 if node == 2 else 1])

    initial = {"a": np.ones(LARGE, np.float32), "b": np.zeros(3, np.float32)}
    ours, plain = both(App(update=update, initial=initial), reveal)
    assert_same_model(dict(sorted(ours.items())), dict(sorted(plain.items())))


@everywhere
def test_a_node_of_weight_0_stays_out_without_a_warning(api, reveal, caplog):
    assert_same_model(*both(App((0, 10, 20, 30), api=api), reveal, 3))
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@both_reveals
def test_a_value_that_is_not_finite_drops_that_node_alone(value, reveal, caplog):
    def update(node, number, model):
        arrays = nudge(node, number, model)
        arrays["w"][7] = value if (node, number) == (3, 2) else arrays["w"][7]
        return arrays

    toy = Toy(update)
    with MemoryGrid(toy.app, 4) as grid:
        result = train(
            grid, no_evaluation(), initial={"w": np.zeros(LARGE)}, reveal=reveal, cipher="hybrid"
        )
    assert cohort(grid, 2) == [0, 1, 2]
    assert_same(result.arrays, toy.mean(2, [0, 1, 2]))
    assert any("'w'" in record.message for record in caplog.records)


@both_reveals
def test_a_node_that_missed_many_rounds_gets_the_newest_model(reveal):
    class Absence(FedAvg):
        def configure_train(self, server_round, *args):
            grid.nodes[3].up = server_round in (1, 7)
            return super().configure_train(server_round, *args)

    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        options = {"initial": {"w": np.ones(LARGE)}, "reveal": reveal, "cipher": "hybrid"}
        result = train(grid, Absence(fraction_evaluate=0), rounds=7, **options)
    [_, back] = [call for call in toy.calls if call.partition == 3]
    assert_same(back.received, toy.mean(6))
    assert_same(result.arrays, toy.mean(7, range(4)))
