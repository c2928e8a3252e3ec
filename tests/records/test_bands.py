import numpy as np
import pytest
from scipy.signal import periodogram

from flower_ppfl.errors import ConfigError
from flower_ppfl.records import Readings, model_inputs, parse_factory, window_features


def config(size=64, **features):
    steps = [{"step": "window", "size": size}, {"step": "features", **features}]
    bounds = {"bands": [-9, 1], "y.bands": [-8, 1], "x.band2": [-7, 1], "rms": [0, 5]}
    return parse_factory(
        {"devices": {"d": {"signals": ["x", "y"], "steps": steps, "bounds": bounds}}}
    )


def test_bands_are_the_mean_of_scipys_periodogram():
    windows = np.random.default_rng(0).normal(5, 2, (3, 1024))
    _, power = periodogram(windows, window="hann", return_onesided=False)
    expected = np.log10(power[:, 1:513].reshape(3, 32, 16).mean(axis=2))
    np.testing.assert_allclose(window_features(windows, 1, ["bands"]), expected, atol=1e-9)


def test_a_constant_or_huge_window_is_finite_and_a_gap_is_not():
    windows = [[3] * 9, 1e200 * np.sin(np.arange(9)), [*range(8), np.nan]]
    finite = np.isfinite(window_features(windows, 1, ["bands"], bands=3))
    assert finite.tolist() == [[True] * 3, [True] * 3, [False] * 3]


def test_each_band_is_a_value_with_a_name_and_bounds():
    factory = config(names=["bands", "rms"], bands=2)
    assert factory.input_names == ("x.band1", "x.band2", "x.rms", "y.band1", "y.band2", "y.rms")
    assert [low for low, _ in factory.devices[0].bounds] == [-9, -7, 0, -8, -8, 0]
    assert factory.inputs()["steps"] != config(names=["bands", "rms"], bands=3).inputs()["steps"]
    tones = np.sin(2 * np.pi * np.arange(64)[:, None] * [0.1, 0.4])
    [inputs] = model_inputs(factory, Readings(["x", "y"], tones))
    assert inputs.values.reshape(2, 3)[:, :2].argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("features", [{"names": ["bands"], "bands": 33}, {"bands": 4}])
def test_impossible_bands_are_refused(features):
    with pytest.raises(ConfigError, match="bands"):
        config(**features)
