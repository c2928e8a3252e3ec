"""What ``--data`` takes, what it refuses, and how the records are shared out."""

import shutil
import sys

import numpy as np
import pytest
from scipy.io import loadmat, savemat
from scipy.signal import hilbert

from flower_ppfl.cli import main
from flower_ppfl.demo.source import Source, open_source
from flower_ppfl.demo.split import pooled, split
from flower_ppfl.records import Readings


def source_of(folder):
    return open_source(folder and str(folder), print)


def write_cwru(folder, names, samples=30_000):
    folder.mkdir(exist_ok=True)
    for number, name in enumerate(names, 300):
        signals = np.random.default_rng(number).normal(size=(2, samples, 1))
        channels = {f"X{number}_DE_time": signals[0], f"X{number}_FE_time": signals[1]}
        savemat(folder / name, channels, appendmat=False)
    return folder


@pytest.fixture
def cwru_folder(tmp_path):
    names = ["Normal_3.MAT", "IR007_2.mat", "or021@3_3.mat", "B014_2.mat", "B014_3.mat"]
    return write_cwru(tmp_path / "recordings", names)


@pytest.fixture
def refusal(capsys, ppfl_home):
    def run(*options):
        assert main(["demo", "--json", *map(str, options)]) == 2
        printed = capsys.readouterr()
        assert not printed.out
        assert not ppfl_home.exists(), "a refused demo leaves no folder"
        return printed.err

    return run


def test_real_recordings_give_the_reference_features_and_split(shared_data):
    data = split(source_of(shared_data / "cwru"))
    reference = [-0.533466, 0.719758, 4.669628, 2768.675428]
    reference += [-0.608304, 0.514747, 3.557806, 2007.882398]
    first_inner = data.server.values[data.server.labels == 1][0]
    np.testing.assert_allclose(first_inner, reference, atol=1e-6)
    assert [np.bincount(part.labels).tolist() for part in data.test] == [[250] * 4] * 5
    healthy, *faulty = np.bincount(pooled(data.train).labels)
    assert (healthy, healthy + sum(faulty)) == (25, 998)
    last = loadmat(shared_data / "cwru" / "OR014@6_0.mat")["X197_DE_time"][-1024:]
    held = data.test[2].values[data.test[2].labels == 2]
    assert held[-1, 0] == pytest.approx(np.log10(last.std()))


@pytest.mark.parametrize("recordings", [1, 2, 4, 5, 6, 13])
def test_no_sample_serves_two_holders_or_both_training_and_testing(recordings):
    class Spans(Source):
        def records(self, windows):
            return windows[:, [0, -1], 0]

    numbered = np.arange(recordings * 40_000.0).reshape(recordings, -1, 1)
    one_class = {"normal": [Readings(["DE"], values) for values in numbered]}
    data = split(Spans("numbered samples", one_class, {}, 1024))
    used = [
        {sample for first, last in part.values.astype(int) for sample in range(first, last + 1)}
        for part in [data.server, *data.train, *data.test]
    ]
    assert sum(map(len, used)) == len(set().union(*used))
    # A sample that lay in two training windows would have more than a record's epsilon.
    assert [len(samples) for samples in used[1:6]] == [1024 * len(t.labels) for t in data.train]
    assert (pooled([data.server, *data.train]).values % 40_000 < 20_000).all()
    assert (pooled(data.test).values % 40_000 >= 20_000).all()


@pytest.mark.parametrize(("fault", "hertz"), [("inner", 162.2), ("outer", 107.4), ("ball", 141.2)])
def test_simulated_faults_strike_at_a_6205_bearings_frequencies(fault, hertz):
    source = source_of(None)
    envelope = np.abs(hilbert(source.recordings[fault][0].values[:, 0]))
    spectrum = np.abs(np.fft.rfft(envelope - envelope.mean()))
    frequencies = np.fft.rfftfreq(len(envelope), 1 / 12_000)
    assert frequencies[(spectrum * (frequencies > 50)).argmax()] == pytest.approx(hertz, rel=0.01)
    assert "simulated" in source.description


def test_any_loads_and_letter_case_will_do_and_other_files_are_ignored(cwru_folder):
    for name in ("README.txt", "._IR007_2.mat", "index.csv"):
        (cwru_folder / name).write_text("not a recording")
    source = source_of(cwru_folder)
    assert [len(found) for found in source.recordings.values()] == [1, 1, 1, 2]
    assert [len(part.labels) for part in split(source).train] == [12, 12, 10, 10, 10]


def test_each_row_of_the_southeast_university_set_is_a_record(seu_folder):
    source = source_of(seu_folder)
    assert list(source.recordings) == ["normal", "inner", "outer", "ball", "combined"]
    data = split(source)
    rows = np.loadtxt(seu_folder / "ball_20_0.csv", delimiter=",", skiprows=16, usecols=range(8))
    held = data.train[0].values[data.train[0].labels == 3]
    assert len(held) == 250
    assert {*map(tuple, held)} <= {*map(tuple, rows)}


def test_a_missing_ray_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "Ray is not installed" in refusal()


def test_a_missing_or_empty_folder_is_refused(refusal, tmp_path):
    assert "is not a folder" in refusal("--data", tmp_path / "absent")
    assert "holds no recordings" in refusal("--data", tmp_path)


def test_a_missing_class_is_named(refusal, cwru_folder):
    (cwru_folder / "IR007_2.mat").unlink()
    assert "no recording of the class inner" in refusal("--data", cwru_folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "not a whole MATLAB file"),
        (lambda path: savemat(path, {"X1_DE_time": np.ones((9, 1))}), "needs the signals DE, FE"),
        (lambda path: write_cwru(path.parent, [path.name], 4000), "too short"),
    ],
)
def test_a_bad_recording_is_named(refusal, cwru_folder, spoil, message):
    spoil(cwru_folder / "IR007_2.mat")
    said = refusal("--data", cwru_folder)
    assert "IR007_2.mat" in said
    assert message in said


def test_a_name_that_tells_no_fault_is_refused(refusal, cwru_folder):
    shutil.copy(cwru_folder / "IR007_2.mat", cwru_folder / "105.mat")
    assert "105.mat is not a recording that the demo knows" in refusal("--data", cwru_folder)


def test_a_gap_or_a_stray_table_in_the_southeast_university_set_is_named(refusal, seu_folder):
    with (seu_folder / "outer_30_2.csv").open("a") as file:
        file.write("0\t0\tNaN\t0\t0\t0\t0\t0\t\n")
    assert "outer_30_2.csv: sample 2001 of channel3" in refusal("--data", seu_folder)
    (seu_folder / "about.csv").write_text("speed,load\n20,0\n")
    assert "about.csv is not a recording" in refusal("--data", seu_folder)


@pytest.mark.parametrize(
    "options",
    ["--rounds=0", "--rounds=1001", "--noise=none --epsilon=1", "--out=/"]
    + [f"--epsilon={value}" for value in ("0", "-1", "nan", "inf")],
)
def test_an_impossible_option_is_refused(refusal, options):
    named = options.split("--")[-1].split("=")[0]
    assert named in refusal(*options.split())
