import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

from flower_ppfl.clients.privacy import refuse_if_protected
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.protocol.outcome import Outcome
from flower_ppfl.errors import BudgetError, ConfigError, DataError
from flower_ppfl.noise import DeviceNoise, DpSgd, NoisedRecords, UpdateNoise
from tests.noise.helpers import TRUE_COUNT, context, ledger, protected

ZEROS = {"w": np.zeros(20_000, np.float32)}


def update_noise(**settings):
    return UpdateNoise(**{"epsilon": 1, "delta": 1e-5, "clip_norm": 1, "rounds": 1, **settings})


def test_without_noise_the_outcome_is_untouched_and_nothing_is_stored(ppfl_home):
    assert protected(None, dict) == Outcome(TRUE_COUNT, TRUE_COUNT, {}, {"loss": 0.123})
    assert not ppfl_home.exists()


def test_neither_the_count_nor_the_metrics_leave():
    noise = update_noise(rounds=3)
    outcome = protected(noise, ZEROS.copy, ZEROS)
    assert (outcome.weight, outcome.data_size, outcome.metrics) == (1, 1, {})
    noise = update_noise(rounds=3, public_size=70)
    assert protected(noise, ZEROS.copy, ZEROS).data_size == 70
    outcome = protected(noise, ZEROS.copy, ZEROS, node_config={"ppfl-data-size": 500})
    assert (outcome.weight, outcome.data_size) == (1, 500)


@pytest.mark.parametrize("kind", [UpdateNoise, DpSgd])
def test_evaluation_runs_only_on_data_declared_public(kind):
    settings = {"epsilon": 1, "delta": 1e-5, "clip_norm": 1, "rounds": 1}
    outcome = protected(kind(**settings), pytest.fail, training=False)
    assert (outcome.weight, outcome.metrics) == (1, {})
    outcome = protected(kind(**settings, public_evaluation=True), dict, training=False)
    assert (outcome.weight, outcome.metrics) == (TRUE_COUNT, {"loss": 0.123})
    assert not ledger().statements()


def test_device_noise_stops_an_evaluation_from_the_first_message_on():
    def noising():
        DeviceNoise(epsilon=1, delta=1e-5, bounds={"pump": [(0, 1)]}).apply([[0]], ledger=ledger())
        return {}

    def metrics(noise, function, declared=None):
        node_config = {} if declared is None else {"ppfl-public-evaluation": declared}
        return protected(noise, function, training=False, node_config=node_config).metrics

    assert metrics(None, dict) == {"loss": 0.123}
    assert not metrics(NoisedRecords(), pytest.fail)
    assert not metrics(None, noising)
    assert not metrics(None, pytest.fail)
    assert metrics(None, dict, declared=True) == {"loss": 0.123}
    assert not metrics(NoisedRecords(public_evaluation=True), pytest.fail, declared=False)
    with pytest.raises(ConfigError, match="ppfl-public-evaluation"):
        metrics(None, pytest.fail, declared="false")


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({}, 2),
        ({"clip_norm": 0.01}, 0.02),
        ({"rounds": 25}, 10),
        ({"shared": True}, 1),
        ({"shared": True, "colluders": 3}, 2**0.5),
    ],
)
def test_the_noise_follows_from_the_clip_the_rounds_and_the_sharing(seeded, settings, factor):
    noised = protected(update_noise(**settings), ZEROS.copy, ZEROS, min_cohort=5).arrays["w"]
    assert noised.std() == pytest.approx(3.730632 * factor, rel=0.02)


@pytest.mark.parametrize(("size", "expected"), [(100, 1), (0.1, 0.5)])
def test_the_change_is_clipped_over_all_float_arrays_together(seeded, size, expected):
    received = {"a": np.array([7.0]), "b": np.array([-2.0], np.float32)}
    trained = {"a": received["a"] + 3 * size, "b": received["b"] + 4 * size}
    arrays = protected(update_noise(epsilon=1e6), trained.copy, received).arrays
    change = [(arrays[name] - received[name]).item() for name in received]
    assert change == pytest.approx([0.6 * expected, 0.8 * expected], abs=0.006)


def test_every_dtype_and_shape_is_kept_and_only_floats_change(seeded):
    received = {
        "steps": np.array(7),
        "ids": np.arange(3),
        "mask": np.array([True, False]),
        "half": np.full(50, 65504, np.float16),
        "scalar": np.array(1.0, np.float32),
        "empty": np.zeros((0, 3)),
    }
    trained = {name: np.zeros_like(array) for name, array in received.items()}
    arrays = protected(update_noise(clip_norm=100), trained.copy, received).arrays
    assert Layout.of(arrays) == Layout.of(received)
    assert all(isinstance(a, np.ndarray) and np.isfinite(a).all() for a in arrays.values())
    changed = [name for name in received if not np.array_equal(arrays[name], received[name])]
    assert changed == ["half", "scalar"]


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e300])
def test_diverged_training_looks_like_any_other_upload(seeded, caplog, value):
    received = {"w": np.zeros(5000)}
    noised = protected(update_noise(), lambda: {"w": np.full(5000, value)}, received).arrays["w"]
    assert noised.std() == pytest.approx(2 * 3.730632, rel=0.05)
    assert "uploads only noise" in caplog.text


@pytest.mark.parametrize("trained", [{}, {"w": np.zeros(1)}, {**ZEROS, "extra": np.zeros(1)}])
def test_another_model_is_refused_and_not_charged(trained):
    with pytest.raises(DataError, match="differ from the global model's"):
        protected(update_noise(), trained.copy, ZEROS)
    assert not ledger().statements()


def test_a_reply_may_hold_some_of_the_arrays(seeded):
    received = {"backbone": np.ones(3), **ZEROS}
    outcome = protected(update_noise(), lambda: {"w": np.zeros(20_000)}, received)
    assert {name: array.dtype for name, array in outcome.arrays.items()} == {"w": np.float32}
    assert outcome.largest_step == pytest.approx(1 + 12 * 2 * 3.730632)
    assert not outcome.shares_noise
    assert protected(update_noise(shared=True), ZEROS.copy, ZEROS, run=2).shares_noise


def test_a_mask_of_minus_infinity_neither_changes_nor_spoils_the_update(seeded):
    received = {"mask": np.array([-np.inf, 0]), "w": np.zeros(1)}
    arrays = protected(
        update_noise(epsilon=1e6), lambda: {**received, "w": np.ones(1)}, received
    ).arrays
    assert arrays["mask"][0] == -np.inf
    assert arrays["w"] == pytest.approx([1], abs=0.006)


def test_a_complex_value_counts_as_two_floats(seeded):
    received, trained = {"z": np.ones(1, np.complex64)}, {"z": np.array([31 + 40j])}
    noised = protected(update_noise(epsilon=1e6), trained.copy, received).arrays["z"]
    assert noised.dtype == np.complex64
    assert noised == pytest.approx([1.6 + 0.8j], abs=0.01)


def test_a_resumed_training_has_one_budget():
    noise = update_noise(rounds=3)
    for run in (1, 1, 2):
        protected(noise, ZEROS.copy, ZEROS, run=run, training_id="a")
    with pytest.raises(BudgetError, match="all 3 rounds"):
        protected(noise, pytest.fail, ZEROS, run=2, training_id="a")
    assert ledger().statements()[0].lifetime_epsilon == pytest.approx(1)
    # Charged by the run, as a new training is, the same rounds would pass the budget.
    protected(noise, ZEROS.copy, ZEROS, run=2, training_id="b")
    assert ledger().statements()[0].lifetime_epsilon > 1.1


def test_a_protected_node_joins_no_secure_sum():
    refuse_if_protected(None, context())
    with pytest.raises(BudgetError, match="secure sum"):
        refuse_if_protected(update_noise(), context())
    DeviceNoise(epsilon=1, delta=1e-5, bounds={"pump": [(0, 1)]}).apply([[0]], ledger=ledger())
    for node_config in ({}, {"partition-id": 1, "ppfl-cap-update": 1}):
        with pytest.raises(BudgetError):
            refuse_if_protected(None, context(node_config=node_config))


def test_variances_stay_positive_and_do_not_drift(seeded):
    received = {"bn.running_var": np.full(5000, 0.001, np.float32)}
    variances = protected(update_noise(), received.copy, received).arrays["bn.running_var"]
    assert variances.min() > 0
    assert variances.mean() == pytest.approx(0.001, rel=0.03)


@pytest.mark.parametrize(
    ("colluders", "received", "message"),
    [
        (3, ZEROS, "no honest node"),
        (0, ZEROS, "colluders is 0"),
        (1, {"bn.running_var": np.ones(2)}, "GroupNorm"),
        (1, {"half": np.full(2, 1000, np.float16)}, "Rounding array 'half'"),
    ],
)
def test_sharing_that_would_not_add_up_is_refused(colluders, received, message):
    with pytest.raises(ConfigError, match=message):
        protected(update_noise(shared=True, colluders=colluders), pytest.fail, received)


def test_run_config_can_set_epsilon():
    def from_run_config(context):
        return update_noise(epsilon=context.run_config["epsilon"])

    for epsilon in (math.nan, math.inf, 0):
        with pytest.raises(ConfigError, match="epsilon"):
            protected(from_run_config, pytest.fail, run_config={"epsilon": epsilon})
    protected(from_run_config, ZEROS.copy, ZEROS, run_config={"epsilon": 2})
    assert ledger().statements()[0].run_epsilon == pytest.approx(2)


def test_the_mod_refuses_noise_that_it_would_not_add():
    with pytest.raises(ConfigError, match="where records are collected"):
        protected(DeviceNoise(epsilon=1, delta=1e-5, bounds={"pump": [(0, 1)]}), pytest.fail)


def test_settings_survive_the_trip_to_a_simulated_node():
    noise = update_noise(epsilon=np.float32(2), rounds=np.int64(3))
    assert pickle.loads(pickle.dumps(noise)) == update_noise(epsilon=2, rounds=3)  # noqa: S301


def test_update_noise_needs_only_the_base_install():
    script = """
import sys
sys.modules.update(dict.fromkeys(["scipy", "opendp", "torch", "opacus", "sqlalchemy"]))
import numpy as np
from flwr.app import Context, RecordDict
from flower_ppfl.cli import main
from flower_ppfl.clients.privacy import Outcome, UpdateNoise, protect
model = {"w": np.zeros(3)}
protect(
    lambda: Outcome(1, 1, model, {}),
    noise=UpdateNoise(epsilon=2, delta=1e-5, clip_norm=1, rounds=1),
    context=Context(1, 1, {}, RecordDict(), {}), training=True, received=model, min_cohort=3,
    training_id="1",
)
main(["budget"])
"""
    assert "epsilon 2 of 2" in subprocess.check_output([sys.executable, "-c", script], text=True)
