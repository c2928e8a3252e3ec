import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from flower_ppfl.errors import BudgetError, ConfigError, DataError, StorageError
from flower_ppfl.noise import DeviceNoise, Ledger, release
from tests.noise.helpers import ledger

SAMPLES = Path(__file__).parents[1] / "samples" / "noise"
BOUNDS = {"pump": [(0, 10), (-1, 1)], "fan": [(0, 6000)]}


def device_noise(**settings):
    return DeviceNoise(**{"epsilon": 8, "delta": 1e-5, "bounds": BOUNDS, **settings})


def opened(device="pump", dataset="store", **settings):
    return device_noise(**settings).open(device, ledger=ledger(), dataset=dataset)


def lifetime():
    return ledger().statements()[0].lifetime_epsilon


def test_exact_composition_needs_far_less_noise_than_an_even_split():
    bounds = {f"device {n}": [(0, 1)] for n in range(50)}
    for split, sigma in (("exact", 26), ("even", 181)):
        noise = device_noise(epsilon=1, bounds=bounds, split=split)
        assert round(noise.sigmas("device 7").item()) == sigma


@pytest.mark.parametrize(
    "labels", [{}, {"classes": "ab"}, {"classes": "ab", "public_labels": True}]
)
def test_devices_and_labels_together_spend_the_budget(labels):
    opened(**labels)
    assert 7.9999 < lifetime() <= 8


def test_the_noise_is_as_stated_around_the_clipped_readings():
    noised = opened().release(np.tile([99, 0.5], (5000, 1))).values
    sigmas = device_noise().sigmas("pump")
    assert sigmas == pytest.approx(0.600229 * 3**0.5 * np.array([10, 2]))
    assert noised.std(axis=0) == pytest.approx(sigmas, rel=0.06)
    assert (abs(noised.mean(axis=0) - [10, 0.5]) < 0.08 * sigmas).all()


@pytest.mark.parametrize("scale", [1, 1e-7, 0])
def test_in_a_ball_a_replaced_record_moves_a_mean_by_what_is_charged(monkeypatch, scale):
    """Whatever the references are. The devices' shifts, each in its own deviations, compose."""
    drawn = []
    monkeypatch.setattr(release, "_add_discrete_gaussian", lambda v, s: drawn.append(v / s) or v)
    references = scale * np.random.default_rng(0).normal(size=(6, 3)), [0, 1] * 3
    bounds = {"pump": [(-99, 99)] * 2, "fan": [(-99, 99)]}
    noise = DeviceNoise(
        epsilon=1, delta=1e-5, bounds=bounds, block=3, public_labels=True, references=references
    )
    for side in (-1e9, 1e9):
        noise.apply([[side] * 3, [0.1] * 3, [5] * 3], [1] * 3, ledger=ledger(), name=str(side))
    shift = np.linalg.norm(np.hstack(drawn[:2]) - np.hstack(drawn[2:]))
    # 3.7306 is Balle and Wang's deviation for this budget, at sensitivity 1.
    assert (0.99 if scale else 0.5) < shift * 3.7306 <= 1


def test_a_ball_needs_public_labels_that_its_references_have():
    settings = {
        "epsilon": 1,
        "delta": 1e-5,
        "bounds": {"pump": [(0, 1)]},
        "references": ([0], ["a"]),
    }
    with pytest.raises(ConfigError, match="public_labels"):
        DeviceNoise(**settings, classes="ab")
    for labels in (None, ["b"]):
        with pytest.raises(DataError, match="no reference record has it"):
            DeviceNoise(**settings, public_labels=True).apply([0], labels, ledger=ledger())
    assert not ledger().statements()


def test_blocks_hold_one_label_and_leave_the_remainder_out():
    device = opened("fan", epsilon=1e6, block=2, public_labels=True)
    released = device.release([100, 5000, 3000, 300, 1e9, 4000, 900], list("abbabba"))
    assert released.members.tolist() == [[0, 3], [1, 2], [4, 5]]
    assert released.labels == ["a", "b", "b"]
    assert released.values.ravel() == pytest.approx([200, 4000, 5000], abs=30)
    assert device.release([1], ["a"]).values.shape == (0, 1)


def test_only_one_device_reports_a_private_label():
    assert opened("pump", classes="ab").release([[1, 1]], ["a"]).labels in (["a"], ["b"])
    assert opened("fan", classes="ab").release([[1]], ["a"]).labels is None
    assert opened("fan", classes="ab", label_device="fan").release([[1]], ["a"]).labels
    assert lifetime() == pytest.approx(8 + 2)  # Two devices may now have reported each label.


@pytest.mark.parametrize(
    ("settings", "features", "labels", "message"),
    [
        ({}, [[1, 0, 77.5]], ["a"], "private unless declared public"),
        ({"classes": "bc"}, [[1, 0, 77.5]], ["a"], "not among the declared classes"),
        ({"classes": "ab"}, [[1, 0, 77.5]], ["a", "b"], "one label for each"),
        ({"classes": "ab"}, [[1, 0, 77.5]], [["a"]], "flat array"),
        ({}, [[1, np.nan, 77.5]], None, "NaN or infinite"),
        ({}, [[1, 77.5]], None, "3 signals"),
        ({}, [[1, 0, "77.5 Hz"]], None, "must be numbers"),
    ],
)
def test_bad_records_cost_nothing_and_are_not_quoted(settings, features, labels, message):
    with pytest.raises(DataError, match=message) as error:
        device_noise(**settings).apply(features, labels, ledger=ledger())
    assert "77.5" not in str(error.value)
    assert not ledger().statements()


@pytest.mark.parametrize(
    "settings",
    [
        {"block": 5, "classes": "ab"},
        {"classes": "aa"},
        {"split": "fair"},
        {"label_device": "mill"},
        *({"bounds": {"pump": b}} for b in ([], [(1, 1)], [(0, np.inf)], [(np.nan, 1)], (0, 1))),
    ],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ConfigError):
        device_noise(**settings)


def test_a_data_set_is_charged_once_at_its_weakest_and_data_sets_add_up():
    opened(epsilon=2), opened("fan", epsilon=2), opened(epsilon=1)
    assert lifetime() == pytest.approx(2)
    opened(epsilon=2, bounds={"pump": BOUNDS["pump"]})
    alone = lifetime()
    assert alone > 2.2
    opened(epsilon=2, dataset="another store")
    assert lifetime() > alone + 0.5


def test_the_cap_from_node_config_binds_tools_that_see_none():
    ledger().start()
    Ledger.of_node({"ppfl-cap-device": 8})
    opened()
    with pytest.raises(BudgetError, match="ppfl-cap-device"):
        opened(dataset="another store")


def test_arrays_are_noised_once():
    noise, raw = device_noise(classes=np.arange(2)), np.full((6, 3), 0.8125, np.float32)
    first, again = (noise.apply(raw, [0, 1] * 3, ledger=ledger()) for _ in range(2))
    assert (first[0].shape, first[0].dtype) == (raw.shape, raw.dtype)
    assert (first[0] != raw).all()
    np.testing.assert_equal(first, again)
    assert lifetime() == pytest.approx(8)

    with pytest.raises(DataError, match="differ from those already noised"):
        noise.apply(raw + 1, [0, 1] * 3, ledger=ledger())

    (kept,) = (ledger().folder / "noised").glob("*.npz")
    assert np.float64(0.8125).tobytes() not in kept.read_bytes()
    kept.write_bytes(kept.read_bytes()[:100])
    with pytest.raises(StorageError, match="damaged"):
        noise.apply(raw, [0, 1] * 3, ledger=ledger())
    kept.unlink()
    noise.apply(raw, [0, 1] * 3, ledger=ledger())
    assert lifetime() > 12


def test_a_torch_data_set_is_the_same_in_each_epoch_and_round():
    noise = device_noise(bounds={"camera": [(0, 1)] * 4}, block=2, public_labels=True)
    raw = TensorDataset(torch.rand(8, 1, 2, 2), torch.tensor([0, 1] * 4))
    first, again = (noise.apply_to_dataset(raw, ledger=ledger()) for _ in range(2))
    images, labels = first.tensors
    assert (images.shape, images.dtype) == ((4, 1, 2, 2), torch.float32)
    assert (labels.tolist(), labels.dtype) == ([0, 1, 0, 1], torch.int64)
    assert torch.equal(images, again.tensors[0])
    with pytest.raises(DataError, match="pairs"):
        noise.apply_to_dataset([{"image": 1, "label": 0}], ledger=ledger())


def test_the_frozen_noised_records_open(tmp_path):
    node = Ledger(shutil.copytree(SAMPLES / "node-v1", tmp_path / "node"))
    before = node.statements()
    values, labels = device_noise(public_labels=True).apply([[5.0, 0, 9]], ["a"], ledger=node)
    (kept,) = (node.folder / "noised").glob("*.npz")
    assert (values.tolist(), labels.tolist()) == (np.load(kept)["values"].tolist(), ["a"])
    assert node.statements() == before
