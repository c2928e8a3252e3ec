"""`detect --baseline`: alarms from a machine's own healthy readings."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.detect import measure
from flower_ppfl.cli import main
from flower_ppfl.core import storage
from flower_ppfl.detection.alarms import AlarmOptions
from flower_ppfl.detection.baseline import Baseline
from flower_ppfl.detection.detector import Detector
from flower_ppfl.records import Readings, parse_factory
from tests.detection.pump import CONFIG, HEADER, at, moving, noisy, of_machines, rows

FILE = ["--baseline", "healthy.csv"]
RANGE = ["--baseline-from", "2025-03-04T08:00Z", "--baseline-until", "2025-03-04T08:05Z"]
MODEL = ["--network", "pump_app:Net"]
HEALTHY = HEADER + rows(noisy(70, 300))
SURGE = HEADER + rows(noisy(70, 100) + noisy(90, 100) + noisy(70, 101))


@pytest.fixture
def detect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(fresh, *options, healthy=HEALTHY, status=0):
        Path("fresh.csv").write_text(fresh)
        Path("healthy.csv").write_text(healthy)
        capsys.readouterr()
        assert main(["detect", "fresh.csv", "--json", *options]) == status
        printed = capsys.readouterr()
        events, run.errors = list(map(json.loads, printed.out.splitlines())), printed.err
        run.summary = events.pop() if status != 2 else None
        return events

    return run


def kinds(events):
    return [event["event"] for event in events]


def with_column(log, name, cells):
    return "".join(f"{a},{b}\n" for a, b in zip(log.splitlines(), [name, *cells], strict=True))


def test_on_skabs_valves_it_beats_always_alarming(shared_data):
    found = measure(shared_data / "skab")
    assert found["Baseline"].f1 >= 0.8 > found["Always alarming"].f1 + 0.05
    assert found["Baseline"].false_alarms <= 0.15


def test_an_alarm_gives_its_score_and_the_signal_that_moved(detect):
    raised, cleared = detect(SURGE, *FILE, "--exit-on-alarm", status=1)
    assert (raised["event"], raised["since"], raised["at"]) == ("unusual", at(100), at(118))
    assert (cleared["event"], cleared["since"]) == ("unusual-cleared", at(209))
    assert raised["score"] > raised["limit"] > cleared["score"]
    # Two means of ten readings that scatter by 1 differ by the root of 0.2.
    assert raised["signals"] == {"flow": pytest.approx(20 / 0.2**0.5, rel=0.3)}
    assert detect.summary["counts"]["unusual"] >= 109
    assert not storage.node_folder({}).exists()


def test_it_needs_no_pytorch_and_tells_people_the_same(detect):
    detect(SURGE, *FILE)
    script = "import sys; sys.modules['torch'] = None; from flower_ppfl.cli import main; main()"
    command = [sys.executable, "-c", script, "detect", "fresh.csv", *FILE]
    raised, cleared, *_ = subprocess.check_output(command, text=True).splitlines()
    assert raised.startswith("2025-03-04T08:01:58Z  UNUSUAL  since 2025-03-04T08:01:40Z; score ")
    assert '"flow" +' in raised
    assert cleared.endswith("CLEARED  usual again since 2025-03-04T08:03:29Z")


@pytest.mark.parametrize("signals", [1, 2, 8])
@pytest.mark.parametrize("length", [100, 1000])
def test_steady_noise_raises_nothing_and_a_step_does(signals, length):
    names, generator = list("abcdefgh"[:signals]), np.random.default_rng(signals)
    baseline = Baseline(names, generator.normal(5, 2, (length, signals)))
    factory = parse_factory({"devices": {"rig": {"signals": names}}})
    detector = Detector(factory, AlarmOptions(), baseline=baseline)
    assert detector.feed(Readings(names, generator.normal(5, 2, (10_000, signals)))) == []
    stepped = generator.normal(5, 2, (100, signals)) - 10 * np.eye(signals)[0]
    [alarm] = detector.feed(Readings(names, stepped))
    assert next(iter(alarm.score.moved)) == "a"
    assert alarm.score.moved["a"] < 0


@pytest.mark.parametrize("spike", [1e3, 1e300])
def test_one_spike_raises_nothing_and_hides_nothing(detect, spike):
    flows = [*noisy(70, 50), spike, *noisy(70, 49), *noisy(90, 50)]
    assert [event["since"] for event in detect(HEADER + rows(flows), *FILE)] == [at(100)]


@pytest.mark.parametrize("period", [2, 30, 50, 150])
def test_a_machine_that_works_in_cycles_is_not_unusual(detect, period):
    cycles = [60 + 20 * (n % period < period / 2) for n in range(300)]
    log = HEADER + rows(cycles)
    assert detect(log, *FILE, "--stuck", "0", healthy=log) == []
    assert "Left out" not in detect.errors


@pytest.mark.parametrize(
    ("cells", "why"),
    [([5] * 300, "never change"), (range(300), "only rise"), ([""] * 300, "not read")],
)
def test_a_constant_a_counter_or_an_empty_column_is_named_and_left_out(detect, cells, why):
    healthy = with_column(HEALTHY, "other", cells)
    later = range(1000, 1300)
    assert detect(with_column(HEALTHY, "other", later), *FILE, healthy=healthy) == []
    [line] = [line for line in detect.errors.splitlines() if why in line]
    assert line.endswith("'other'.")


def test_a_configs_signal_that_is_constant_when_healthy_is_not_stuck(pump, detect):
    log = HEADER + rows(noisy(70, 300), [60] * 300)
    assert detect(log, *FILE, healthy=log) == []
    assert "never change in it: 'temp'" in detect.errors


@pytest.mark.parametrize(
    ("healthy", "options", "message"),
    [
        (HEADER + rows(noisy(70, 99)), [], "needs 100 whole records, and this one has 99"),
        (HEADER + rows([70] * 200, [60] * 200), [], "constant"),
        (HEADER + rows([1e300, -1e300] * 100), [], "'flow' is too large"),
        (HEADER, [], "healthy.csv: no row"),
        (HEALTHY, RANGE, "either --baseline"),
        (HEALTHY, ["--signals", "speed"], "speed"),
        (HEALTHY, ["--model", "absent.npz"], "no saved model"),
    ],
)
def test_a_baseline_that_will_not_do_is_refused(detect, healthy, options, message):
    assert detect(SURGE, *FILE, *options, healthy=healthy, status=2) == []
    assert message in detect.errors


def test_signals_chooses_the_columns(detect):
    assert detect(SURGE, *FILE, "--signals", "temp") == []


def test_bad_readings_enter_neither_the_baseline_nor_the_score(detect):
    quality = ["Good"] * 200 + ["Bad"] * 100
    log = with_column(HEADER + rows(noisy(70, 200) + noisy(900, 100)), "flow quality", quality)
    assert kinds(detect(log, *FILE, healthy=log)) == ["sensor"]
    assert kinds(detect(SURGE, *FILE, healthy=log)) == ["unusual", "unusual-cleared"]


def test_a_stopped_pump_is_unusual_and_no_problem_of_its_sensors(detect):
    log = HEADER + rows(noisy(70, 100) + [0] * 200, moving(60, 100) + [20] * 200)
    [alarm] = detect(log, *FILE)
    assert alarm["signals"].keys() <= {"temp", "flow"}


def test_each_machine_has_its_own_baseline(detect):
    healthy = of_machines({"A": noisy(70, 200), "B": noisy(90, 200)})
    fresh = of_machines({"a": noisy(90, 100), "b": noisy(90, 100)})
    [alarm] = detect(fresh, *FILE, "--machine-column", "pump", healthy=healthy)
    assert alarm["machine"] == "a"
    assert not detect(fresh, *FILE, "--machine-column", "pump", "--machine", "B", healthy=healthy)
    detect(fresh, *FILE, healthy=healthy, status=2)
    assert "--machine-column" in detect.errors


@pytest.mark.parametrize(
    ("flow", "expected"),
    [(30, [("fault", "blocked"), ("unusual", "blocked")]), (90, [("unusual", None)])],
)
def test_the_model_names_the_fault_if_it_knows_it(pump, detect, flow, expected):
    events = detect(HEADER + rows(noisy(70, 50) + noisy(flow, 50)), *FILE, *MODEL)
    assert [(event["event"], event["class"]) for event in events] == expected


def test_a_model_that_finds_a_fault_in_the_baseline_is_set_aside(pump, detect):
    log = HEADER + rows(noisy(30, 200))
    assert detect(log, *FILE, *MODEL, healthy=log) == []
    assert "The model finds 'blocked' in it" in detect.errors


def test_a_nodes_model_that_cannot_be_used_does_not_stop_a_baseline(pump, detect):
    assert kinds(detect(SURGE, *FILE)) == ["unusual", "unusual-cleared"]
    assert "baseline alone" in detect.errors


def test_a_baseline_with_a_labelled_fault_is_refused(pump, detect):
    healthy = with_column(HEALTHY, "label", ["normal"] * 290 + ["Blocked"] * 10)
    detect(SURGE, *FILE, healthy=healthy, status=2)
    assert "labelled 'blocked'" in detect.errors


def stored(pump, config, log, *options):
    (pump(config) / "model.npz").unlink()
    Path("log.csv").write_text(log)
    assert main(["ingest", "log.csv", *options]) == 0


def test_a_range_of_stored_records_is_as_good_as_their_file(pump, detect):
    log = of_machines({"A": noisy(70, 300) + noisy(30, 100), "B": noisy(90, 400)})
    stored(pump, CONFIG, log, "--machine-column", "pump")
    events = detect(SURGE, *RANGE, "--machine", "A")
    assert events == detect(SURGE, *FILE, "--machine", "A") != []
    local = [text.replace("T08", "T09").removesuffix("Z") for text in RANGE]
    in_berlin = detect(SURGE, *local, "--machine", "A", "--timezone", "Europe/Berlin")
    assert in_berlin[0]["score"] == events[0]["score"]
    for options, message in [
        (RANGE, "Choose one with --machine"),
        ([*local, "--machine", "A"], "no zone"),
        ([*RANGE[:3], "2025-03-04T08:01Z", "--machine", "A"], "this one has 60"),
        (RANGE[:2], "both --baseline-from and --baseline-until"),
    ]:
        detect(SURGE, *options, status=2)
        assert message in detect.errors


def test_noised_records_are_no_baseline(pump, detect):
    noised = CONFIG.replace("[labels]", "[device_noise]\nepsilon = 8\n[labels]\npublic = true")
    stored(pump, noised, HEALTHY, "--label", "normal")
    detect(SURGE, *RANGE, status=2)
    assert "device noise" in detect.errors
