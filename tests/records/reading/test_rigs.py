import shutil

import numpy as np
import pytest
from scipy.io import savemat

from flower_ppfl.errors import DataError
from flower_ppfl.records import Collector, read_whole, window_features


def test_the_first_window_of_a_real_recording_has_the_reference_features(shared_data):
    readings = read_whole(shared_data / "cwru" / "IR007_0.mat")
    assert (readings.signals, readings.sample_rate) == (("DE", "FE", "BA"), 12_000)
    features = window_features(readings.values[:1024, :2].T, 12_000).ravel()
    drive_end = [-0.533466, 0.719758, 4.669628, 2768.675428]
    fan_end = [-0.608304, 0.514747, 3.557806, 2007.882398]
    assert features == pytest.approx(drive_end + fan_end, abs=1e-6)


def test_every_real_recording_is_read_with_its_label(shared_data):
    recordings = [read_whole(path) for path in sorted((shared_data / "cwru").glob("*.mat"))]
    labels = [readings.labels[0] for readings in recordings]
    assert labels == ["ball"] * 6 + ["inner"] * 6 + ["outer"] * 6 + ["normal"]
    assert len({readings.source for readings in recordings}) == 19
    assert all(len(readings) > 120_000 for readings in recordings[:-1])
    assert (recordings[-1].signals, len(recordings[-1])) == (("DE", "FE"), 60_985)


def test_a_48_khz_recording_keeps_its_low_tones_and_aliases_none(tmp_path):
    t = np.arange(48_000)[:, None] / 48_000
    savemat(
        tmp_path / "97.mat", {"X097_DE_time": np.sin(2e3 * np.pi * t) + np.sin(2e4 * np.pi * t)}
    )
    readings = read_whole(tmp_path / "97.mat")
    spectrum = np.abs(np.fft.rfft(readings.values[:, 0])) / 6000
    assert spectrum[1000] == pytest.approx(1, abs=0.01)
    assert spectrum[2000] < 0.01
    assert readings.labels[0] == "normal"


@pytest.mark.parametrize(
    ("name", "variables", "own"),
    [
        ("normal_2", ["X098_DE", "X098_FE", "X099_DE", "X099_FE"], 99),
        ("IR021_3", ["X215_DE", "X215_FE", "X217_DE", "X217_FE"], 217),
        ("IR014_1", ["X175_DE", "X175_FE", "X217_DE"], 175),
    ],
)
def test_copies_of_other_recordings_are_passed_over(tmp_path, name, variables, own):
    contents = {f"{v}_time": np.full((400, 1), float(v[1:4])) for v in variables}
    savemat(tmp_path / f"{name}.mat", contents | {f"X{own:03}RPM": 1797})
    assert read_whole(tmp_path / f"{name}.mat").values == pytest.approx(np.full((100, 2), own))


def test_a_renamed_recording_is_still_recognised(tmp_path):
    savemat(tmp_path / "B007_0.mat", {"X118_DE_time": np.arange(5.0)[:, None]})
    shutil.copy(tmp_path / "B007_0.mat", tmp_path / "b007 (copy).MAT")
    with Collector(tmp_path) as collector:
        assert collector.ingest(tmp_path / "B007_0.mat").stored == 5
        assert collector.ingest(tmp_path / "b007 (copy).MAT").duplicates == 5


def test_other_and_damaged_matlab_files_are_refused(tmp_path):
    path = tmp_path / "a.mat"
    savemat(path, {"speed": np.zeros((500, 1))})
    with pytest.raises(DataError, match="X105_DE_time"):
        read_whole(path)
    savemat(path, {"X105_DE_time": np.zeros((500, 1))})
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(DataError, match="not a whole MATLAB file"):
        read_whole(path)


@pytest.mark.parametrize(
    ("name", "label", "separator", "newline"),
    [("health_20_0", "normal", b"\t", b"\n"), ("ball_20_0", "ball", b",", b"\r\n")],
)
def test_the_seu_rig(shared_data, tmp_path, name, label, separator, newline):
    sample = shared_data / "seu_format" / "gearset_Health_20_0_head.csv"
    text = sample.read_bytes().replace(b"Parameters", "参数".encode("gb18030"))
    path = tmp_path / f"{name}.csv"
    path.write_bytes(text.replace(b"\t", separator).replace(b"\n", newline))
    readings = read_whole(path)
    assert readings.signals == tuple(f"channel{n}" for n in range(1, 9))
    assert np.array_equal(readings.values, np.loadtxt(sample, skiprows=16))
    assert (readings.labels[0], readings.source, readings.times) == (label, name, None)
