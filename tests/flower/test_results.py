"""What comes out of a run equals what plain FedAvg gives."""

import logging
import math
import tracemalloc

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl import load_model
from flower_ppfl.cli.bench_app import make_app
from flower_ppfl.cli.bench_grid import MeteredGrid, scratch_run
from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.core.ciphers.base import Cipher
from flower_ppfl.errors import DataError, EncryptedModelError, StorageError, TrainingError
from flower_ppfl.flower_records import to_arrays, to_record
from tests.apps import (
    CIPHERS,
    INITIAL,
    Toy,
    assert_same,
    cohort,
    folder_of,
    journal,
    no_evaluation,
    nudge,
    train,
)
from tests.grid import MemoryGrid


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
def test_a_clean_run_equals_flowers_fedavg_and_logs_no_warning(cipher, reveal, caplog):
    with MemoryGrid(Toy(mods=[]).app) as grid:
        plain = FedAvg().start(grid, to_record(INITIAL), 3)
    caplog.clear()
    with MemoryGrid(Toy().app) as grid:
        ours = train(grid, rounds=3, cipher=cipher, reveal=reveal)

    for node in grid.nodes:
        assert_same(load_model(folder_of(node)), to_arrays(plain.arrays))
    if reveal != "never":
        assert_same(ours.arrays, to_arrays(plain.arrays))
    for history in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        actual, expected = getattr(ours, history), getattr(plain, history)
        assert list(actual) == [1, 2, 3]
        for number, metrics in expected.items():
            assert dict(actual[number]) == {k: pytest.approx(v) for k, v in metrics.items()}
    assert [r.message for r in caplog.records if r.levelno >= logging.WARNING] == []
    assert f"Cipher: {cipher}" in caplog.text


def test_the_opening_log_says_who_reads_what(caplog):
    with MemoryGrid(Toy().app) as grid:
        train(grid, rounds=1, reveal="never")
    opening = [record.message for record in caplog.records][1:4]
    assert "never the global model" in opening[0]
    assert "at least 3" in opening[1]
    assert "every blinder" in opening[2]
    assert "evaluate_fn" not in caplog.text
    assert caplog.records[-1].message.endswith(f"flower-ppfl report --run {grid.run_id}")


def test_flowers_closing_log_has_the_evaluations_that_came_late(caplog):
    with MemoryGrid(Toy().app) as grid:
        result = train(grid, rounds=3)
    assert caplog.text.partition("Final results")[2].count("'recall'") == 3
    assert {type(metrics) for metrics in result.evaluate_metrics_clientapp.values()} == {
        MetricRecord
    }


def test_an_app_without_the_mod_is_told_so_before_the_first_round(caplog):
    with (
        MemoryGrid(Toy(mods=[]).app) as grid,
        pytest.raises(TrainingError, match="first in its mods"),
    ):
        train(grid)
    assert "[ROUND" not in caplog.text


@pytest.mark.parametrize("cipher", CIPHERS)
def test_names_order_shapes_and_dtypes_are_kept(cipher):
    def arrays(partition, *_):
        return {
            "z.counter": np.asarray(7 + partition, np.int64),
            "ids": np.array([1, -5 * partition, 9_999_999], np.int64),
            "mask": np.array([True, partition > 0, partition == 0]),
            "half": np.array([1.5, 60_000, partition], np.float16),
            "empty": np.zeros((0, 3), np.float32),
            "large": np.array([-300, 9, 50], np.float32),
            "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3) * partition),
        }

    toy = Toy(arrays)
    with MemoryGrid(toy.app) as grid:
        result = to_arrays(train(grid, initial=arrays(0), cipher=cipher).arrays)

    assert list(result) == list(arrays(0))
    for name, mean in toy.mean(2).items():
        dtype = arrays(0)[name].dtype
        assert (result[name].dtype, result[name].shape) == (dtype, mean.shape)
        expected = mean if dtype.kind == "f" else np.rint(mean)
        # Only the last float16 differs between nodes, so only it can show their dither.
        slack = 1e-7 + (np.array([0, 0, 2.0**-10]) if name == "half" else 0)
        assert (abs(result[name].astype(np.float64) - expected.astype(dtype)) <= slack).all()


def test_fifty_nodes_with_uneven_weights_at_both_limits():
    def extremes(partition, *_):
        return {"w": np.array([1e7, -1e7, 1e7 * (-1) ** partition, 1e-6 * partition])}

    weights = np.geomspace(10, 1_000_000, 50).round()
    toy = Toy(extremes, lambda partition: int(weights[partition]))
    with MemoryGrid(toy.app, 50) as grid:
        result = train(grid, no_evaluation(), rounds=1, initial={"w": np.zeros(4)})
    assert len(toy.calls) == 50
    assert_same(result.arrays, toy.mean(1))


def test_weights_may_be_fractions():
    toy = Toy(weight=lambda partition: 1.25 + partition / 3)
    with MemoryGrid(toy.app) as grid:
        assert_same(train(grid).arrays, toy.mean(2))


def test_weights_may_be_huge():
    toy = Toy(weight=lambda partition: 4 * 10**15 * (partition + 1))
    with MemoryGrid(toy.app) as grid:
        assert_same(train(grid).arrays, toy.mean(2))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda arrays: arrays | {"bias": np.array([np.nan, 0])},
        lambda arrays: arrays | {"bias": np.array([0, -np.inf])},
        lambda arrays: arrays | {"bias": np.array([0, 1e23])},
        lambda arrays: arrays | {"bias": np.zeros(3)},
        lambda arrays: {"weight": arrays["weight"]},
    ],
    ids=["nan", "infinity", "too large", "reshaped", "missing"],
)
def test_a_node_with_a_bad_array_is_left_out_and_a_log_names_the_array(spoil, caplog):
    toy = Toy(lambda p, r, model: spoil(nudge(p, r, model)) if p == 3 else nudge(p, r, model))
    with MemoryGrid(toy.app, 4) as grid:
        result = train(grid, rounds=1)
    assert_same(result.arrays, toy.mean(1, [0, 1, 2]))
    assert cohort(grid, 1) == [0, 1, 2]
    assert any("'bias'" in r.message for r in caplog.records if r.levelno >= logging.WARNING)


@pytest.mark.parametrize("weight", [0, -3, 1e-40, math.nan, 1e31])
def test_a_node_with_a_bad_weight_is_left_out(weight):
    toy = Toy(weight=lambda partition: weight if partition == 0 else 10)
    with MemoryGrid(toy.app, 4) as grid:
        assert_same(train(grid, rounds=1).arrays, toy.mean(1, [1, 2, 3]))


def test_an_initial_model_that_is_not_numbers_is_refused_before_any_message():
    with MemoryGrid(Toy().app) as grid, pytest.raises(DataError, match="'w'"):
        train(grid, initial={"w": np.array(["text"])})
    assert grid.sent == []


def test_record_names_and_the_weight_key_are_the_apps_own():
    app = ClientApp(mods=[BlindedPaillierMod(public=["rows"])])

    @app.train()
    def fit(message, context):
        size = context.node_config["partition-id"] + 1
        [w] = message.content["net"].to_numpy_ndarrays()
        step = size * message.content["knobs"]["rate"]
        content = {"trained": ArrayRecord([w + step]), "facts": MetricRecord({"rows": size})}
        return Message(RecordDict(content), reply_to=message)

    inner = FedAvg(
        fraction_evaluate=0, weighted_by_key="rows", arrayrecord_key="net", configrecord_key="knobs"
    )
    config = {"train_config": ConfigRecord({"rate": 3.0})}
    with MemoryGrid(app) as grid:
        result = train(grid, inner, rounds=1, initial={"0": np.zeros(2)}, start=config)
    assert_same(result.arrays, {"0": np.full(2, 3 * (1 + 4 + 9) / 6)})


def test_each_round_samples_a_fixed_group():
    toy = Toy()
    with MemoryGrid(toy.app, 7) as grid:
        result = train(grid, FedAvg(fraction_train=0.5, fraction_evaluate=0), rounds=5)
    cohorts = {frozenset(cohort(grid, number)) for number in range(1, 6)}
    assert {len(members) for members in cohorts} <= {3, 4}
    assert sum(map(len, cohorts)) == len(frozenset().union(*cohorts))
    for call in toy.calls:
        assert_same(call.received, toy.mean(call.round - 1) if call.round > 1 else INITIAL)
    assert_same(result.arrays, toy.mean(5))


def test_the_servers_encrypted_result_says_what_to_do():
    with pytest.raises(StorageError, match="no saved model"):
        load_model()
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        arrays = train(grid, reveal="never").arrays
    for use in (arrays.to_numpy_ndarrays, arrays.to_torch_state_dict, arrays["bias"].numpy):
        with pytest.raises(EncryptedModelError, match="load_model"):
            use()
    assert_same(load_model(), toy.mean(2))


@pytest.mark.parametrize(("reveal", "rounds"), [("final", [0, 2]), ("every-round", [0, 1, 2])])
def test_evaluate_fn_sees_the_models_that_reveal_allows(reveal, rounds, caplog):
    toy, seen = Toy(), {}

    def evaluate_fn(server_round, arrays):
        seen[server_round] = to_arrays(arrays)
        return MetricRecord({"round": server_round})

    with MemoryGrid(toy.app) as grid:
        result = train(grid, reveal=reveal, start={"evaluate_fn": evaluate_fn})
    assert list(seen) == list(result.evaluate_metrics_serverapp) == rounds
    assert ("skipped in between" in caplog.text) == (reveal == "final")
    for number, model in seen.items():
        assert_same(model, toy.mean(number) if number else INITIAL)


def test_a_model_is_sent_to_a_node_and_decrypted_there_once(monkeypatch):
    decryptions, decrypt = [], Cipher.decrypt
    monkeypatch.setattr(
        Cipher, "decrypt", lambda *a, **k: decryptions.append(1) or decrypt(*a, **k)
    )
    with MemoryGrid(Toy().app) as grid:
        train(grid, rounds=3)
    assert len(decryptions) == 3 * 3
    assert sum("model" in message.content["flower-ppfl"] for message in grid.sent) == 3 * (1 + 3)


def test_a_blinders_traffic_does_not_grow_with_the_model():
    def unblinding_bytes(parameters):
        with MemoryGrid(Toy().app) as grid:
            initial = {"w": np.zeros(parameters)}
            train(grid, no_evaluation(), rounds=1, initial=initial, cipher="hybrid")
        [step] = [step for step in journal().rounds[1].steps if step.name == "unblind"]
        return step.bytes_sent + step.bytes_received

    assert unblinding_bytes(10) == unblinding_bytes(200_000)


def test_memory_for_a_convolution_layer_does_not_grow_with_the_nodes(monkeypatch):
    # Replies are pulled in batches of bounded size. This scales that bound down with the model.
    monkeypatch.setattr("flower_ppfl.strategies.transport._PULL_BYTES", 2**20)
    layer = {"conv": np.ones((128, 64, 3, 3), np.float32)}

    class WholeProcess(MeteredGrid):
        """The meter resets the peak between parties, so this keeps the highest of all."""

        highest = 0

        def peak_bytes(self):
            self.highest = max(self.highest, peak := super().peak_bytes())
            return peak

    def peak(nodes):
        grid = WholeProcess(make_app(lambda _, array: array), nodes)
        tracemalloc.start()
        try:
            with scratch_run():
                assert_same(train(grid, no_evaluation(), rounds=1, initial=layer).arrays, layer)
            return max(grid.peak_bytes(), grid.highest)
        finally:
            tracemalloc.stop()

    few, many = peak(3), peak(10)
    upload = 12 * layer["conv"].size
    assert many - few < 4 * upload, "a server that kept the uploads would hold seven more"
    assert upload < many < 16 * 2**20
