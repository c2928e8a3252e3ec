import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.errors import ConfigError
from flower_ppfl.noise import DeviceNoise, DpSgd, UpdateNoise
from flower_ppfl.noise.accounting import (
    Gaussian,
    epsilon_spent,
    gaussian_multiplier,
    sampled_multiplier,
)
from flower_ppfl.noise.loss_distribution import composed_epsilon

# From Google's dp-accounting 0.7.0, whose pins keep it out of our environment: get_sigma_gaussian
# at delta 1e-5 and 1e-9, and the multiplier at which its PLD accountant gives this epsilon for
# 600 steps at sample rate 0.1 and delta 1e-5.
DP_ACCOUNTING = {
    0.1: (30.7495661, 50.2098183, 75.381),
    0.5: (7.03182668, 10.6738968, 17.2994),
    1: (3.73063163, 5.49526616, 9.22608),
    3: (1.39059346, 1.94372426, 3.5331),
    8: (0.600229072, 0.79223705, 1.65982),
    20: (0.290041418, 0.359812087, 0.958475),
    50: (0.149760608, 0.174783625, 0.629435),
}


@pytest.mark.parametrize("epsilon", DP_ACCOUNTING)
def test_calibration_agrees_with_dp_accounting(epsilon):
    single, strict, sampled = DP_ACCOUNTING[epsilon]
    assert gaussian_multiplier(epsilon, 1e-5) == pytest.approx(single, rel=1e-7)
    assert gaussian_multiplier(epsilon, 1e-9) == pytest.approx(strict, rel=1e-7)
    assert sampled <= sampled_multiplier(epsilon, 1e-5, 600, 0.1, ()) <= sampled * 1.001


@pytest.mark.parametrize(
    ("releases", "expected"),
    [
        ([(1.7, 600, 0.1), (6, 1, 1), (0.9, 5000, 0.004)], 8.109407),
        ([(0.8, 100_000, 0.004)], 13.070325),
        ([(0.5, 1, 0.01)], 3.025357),
        ([(3, 20, 0.9)], 6.275376),
    ],
)
def test_composition_agrees_with_dp_accounting(releases, expected):
    assert expected <= epsilon_spent([Gaussian(*r) for r in releases], 1e-5) <= expected * 1.001


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        # Its REPLACE_ONE relation, and its mixture of Gaussians for three records at once.
        (Gaussian(1.65982, 600, 0.1, added=1), 16.161382),
        (Gaussian(3.4, 120, 0.5, added=1), 18.044125),
        (Gaussian(0.8, 5000, 0.004, added=1), 3.651201),
        (Gaussian(1.65982, 600, 0.1, removed=3), 32.945161),
    ],
)
def test_other_neighbours_agree_with_dp_accounting(release, expected):
    assert epsilon_spent([release], 1e-5) == pytest.approx(expected, rel=0.001)


@pytest.mark.parametrize("added", [0, 1])
def test_epsilon_rises_with_the_records_that_hold_a_reading(added):
    groups = [Gaussian(1.66, 600, 0.1, n, n * added) for n in (1, 5, 56, 128, 1024)]
    assert (np.diff([epsilon_spent([group], 1e-5) for group in groups]) > 0).all()


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:Optimal order")
@pytest.mark.parametrize("epsilon", [0.1, 1, 8, 50])
def test_a_whole_dp_sgd_plan_agrees_with_opacus(epsilon):
    from opacus.accountants import PRVAccountant

    plan = DpSgd(epsilon=epsilon, delta=1e-5, rounds=5, epochs=2).plan(count_records=True)
    accountant = PRVAccountant()
    releases = [plan.each_round.times(5), *plan.once.values()]
    accountant.history = [(r.multiplier, r.sample_rate, r.count) for r in releases]
    error = epsilon / 100  # Opacus adds this to its estimate.
    estimate = accountant.get_epsilon(1e-5, eps_error=error) - error
    assert estimate == pytest.approx(epsilon, rel=0.002)


@given(st.floats(0.3, 30), st.integers(1, 200), st.sampled_from([1e-3, 1e-5, 1e-9]))
def test_the_loss_distribution_bounds_the_exact_curve_closely(multiplier, count, delta):
    releases = [Gaussian(multiplier, count)]
    exact = epsilon_spent(releases, delta)
    assert exact <= composed_epsilon(releases, delta) <= exact * 1.002


@given(st.floats(1e-3, 1e6), st.floats(1e-12, 0.1), st.integers(1, 10_000))
def test_all_the_rounds_fit_the_budget(epsilon, delta, rounds):
    plan = UpdateNoise(epsilon=epsilon, delta=delta, clip_norm=1, rounds=rounds).plan(3)
    assert epsilon * 0.999 <= epsilon_spent([plan.each_round.times(rounds)], delta) <= epsilon


def test_a_delta_lost_in_rounding_is_refused():
    with pytest.raises(ConfigError, match="too small to account for"):
        DpSgd(epsilon=1, delta=1e-12, rounds=1000).plan(count_records=False)


def test_too_many_steps_are_refused():
    with pytest.raises(ConfigError, match="steps in a run"):
        DpSgd(epsilon=1, delta=1e-5, rounds=1000, sample_rate=1e-6)


BUDGET = {"epsilon": 1, "delta": 1e-5}
SETTINGS = {
    UpdateNoise: {**BUDGET, "clip_norm": 1, "rounds": 3, "public_size": 9},
    DpSgd: {**BUDGET, "clip_norm": 1, "rounds": 3, "epochs": 1, "sample_rate": 0.1},
    DeviceNoise: {**BUDGET, "block": 1, "label_share": 0.5, "bounds": {"pump": [(0, 1)]}},
}


@pytest.mark.parametrize(("kind", "name"), [(k, n) for k, s in SETTINGS.items() for n in s])
def test_senseless_settings_are_refused(kind, name):
    kind(**SETTINGS[kind])
    for value in (math.nan, 0, -1, math.inf, -math.inf, True, "1", np.float32("nan")):
        with pytest.raises(ConfigError, match=name):
            kind(**{**SETTINGS[kind], name: value})


def test_a_quoted_false_declares_nothing_public():
    with pytest.raises(ConfigError, match="public_evaluation"):
        UpdateNoise(**SETTINGS[UpdateNoise], public_evaluation="false")
