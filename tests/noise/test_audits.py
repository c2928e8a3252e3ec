"""Play the strongest distinguisher between two neighbouring inputs, through each real mechanism.

Its error rate gives a lower bound on epsilon (Nasr et al. 2023, for Gaussian trade-off curves)
that is wrong with probability 1e-6. None of our accounting goes into the bound.
"""

import numpy as np
import pytest
import torch
from opacus.accountants.analysis.gdp import eps_from_mu
from scipy import stats
from torch.utils.data import TensorDataset

from flower_ppfl.clients import dp_sgd, dp_sgd_step, linear_training
from flower_ppfl.linear import LinearClassifier
from flower_ppfl.noise import DeviceNoise, DpSgd, UpdateNoise, release, update
from flower_ppfl.records import Dataset
from tests import shortcuts
from tests.noise.helpers import arrays_of, descend, ledger, linear, protected

EPSILON, DELTA = 8, 1e-5


def audited_epsilon(low, high):
    """The scores should be negative for one input and positive for the other."""
    errors, trials = int((low >= 0).sum() + (high < 0).sum()), len(low) + len(high)
    error_rate = stats.beta.ppf(1 - 1e-6, errors + 1, trials - errors)
    return eps_from_mu(mu=-2 * stats.norm.ppf(error_rate), delta=DELTA)


def device_scores(side):
    """Opposite corners of the bounds, over two devices, for one record of a block."""
    bounds = {"pump": [(-1, 1), (-50, 50)], "fan": [(-3, 3)]}
    noise = DeviceNoise(epsilon=EPSILON, delta=DELTA, bounds=bounds, block=2)
    records = np.tile([[side * 1e6] * 3, [0] * 3], (3000, 1))
    return noise.apply(records, ledger=ledger(), name=str(side))[0] @ [1, 1 / 50, 1 / 3]


def ball_scores(side):
    """Opposite sides of the balls about the references' mean, over two devices."""
    bounds, units = {"pump": [(-9, 9), (-450, 450)], "fan": [(-27, 27)]}, np.array([1, 50, 3])
    references = np.outer([-1, 1], units), ["a", "a"]
    noise = DeviceNoise(
        epsilon=EPSILON,
        delta=DELTA,
        bounds=bounds,
        block=2,
        public_labels=True,
        references=references,
    )
    records = np.tile([[side * 1e6] * 3, [0] * 3], (3000, 1))
    return noise.apply(records, ["a"] * 6000, ledger=ledger(), name=str(side))[0] @ (1 / units)


def linear_scores(side):
    """One record of the built-in classifier, and in its place the same with the other label."""
    noise = DpSgd(epsilon=EPSILON, delta=DELTA, rounds=1, replacing=True, public_size=1)
    records = Dataset(np.zeros((1, 1), np.float32), np.array([int(side > 0)]), 1)

    def run():
        ledger().path.unlink(missing_ok=True)
        model = LinearClassifier(np.empty((0, 1)), np.empty(0, np.int64), 2, 1)

        def train():
            linear_training.train(model, records, None)
            return arrays_of(model)

        weight = protected(linear_training.one_full_step(noise), train, arrays_of(model)).arrays[
            "weight"
        ]
        return weight[1, 1] - weight[0, 1]

    return np.array([run() for _ in range(200)])


def update_scores(side):
    """Opposite huge updates, in both rounds of a run."""
    noise = UpdateNoise(epsilon=EPSILON, delta=DELTA, clip_norm=0.5, rounds=2)
    received, trained = ({"a": np.full(2, v), "b": np.full(1, v)} for v in (0.0, side * 1e3))

    def run():
        ledger().path.unlink(missing_ok=True)
        uploads = [protected(noise, lambda: trained, received).arrays for _ in range(2)]
        return sum(array.sum() for upload in uploads for array in upload.values())

    return np.array([run() for _ in range(200)])


def dp_sgd_scores(side):
    """Records with no gradient, with and without one whose gradient is huge."""
    noise = DpSgd(epsilon=EPSILON, delta=DELTA, rounds=1, epochs=2, sample_rate=1, public_size=1)
    records = TensorDataset(torch.tensor([[0.0], [0.0]] + [[-1e3]] * (side > 0)))

    def train():
        model = linear(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        with dp_sgd.private_batches(model, optimizer, records) as batches:
            descend(model, optimizer, batches)
            descend(model, optimizer, batches)
        return arrays_of(model)

    def run():
        ledger().path.unlink(missing_ok=True)
        return protected(noise, train, arrays_of(linear(1))).arrays["weight"].item() - 1

    return np.array([run() for _ in range(200)])


MECHANISMS = {
    # OpenDP takes no seed, so this audit has more trials in its place.
    "device": (device_scores, release, "_add_discrete_gaussian"),
    "device, in a ball": (ball_scores, release, "_add_discrete_gaussian"),
    "linear, replacing": (linear_scores, dp_sgd_step, "add_gaussian"),
    "update": (update_scores, update, "add_gaussian"),
    "dp-sgd": (dp_sgd_scores, dp_sgd_step, "add_gaussian"),
}


@pytest.mark.parametrize(
    "mechanism",
    [pytest.param(name, marks=[pytest.mark.long] * ("linear" in name)) for name in MECHANISMS],
)
def test_the_audit_fails_only_with_half_the_noise(
    mechanism, seeded, monkeypatch, tmp_path, request
):
    shortcuts.take(request, shortcuts.QUICK_FILES)
    scores, module, sampler = MECHANISMS[mechanism]
    as_built = audited_epsilon(scores(-1), scores(1))

    add_noise = getattr(module, sampler)
    monkeypatch.setattr(module, sampler, lambda values, sigma: add_noise(values, sigma / 2))
    monkeypatch.setenv("FLOWER_PPFL_HOME", str(tmp_path / "halved"))
    halved = audited_epsilon(scores(-1), scores(1))

    print(
        f"\n{mechanism}: epsilon is at least {as_built:.1f}, and {halved:.1f} with half the noise"
    )
    assert EPSILON / 3 < as_built <= EPSILON < halved


def test_randomised_response_has_the_odds_that_it_is_charged_for():
    bounds = {"pump": [(0, 1)]}
    noise = DeviceNoise(epsilon=4, delta=DELTA, bounds=bounds, classes="abc", label_share=0.25)
    labels = noise.apply(np.zeros(6000), ["b"] * 6000, ledger=ledger())[1]
    expected = np.array([1, np.e, 1]) / (np.e + 2) * 6000
    assert stats.chisquare(np.unique(labels, return_counts=True)[1], expected).pvalue > 1e-6
