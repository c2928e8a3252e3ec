"""Which alarms one file raises."""

import hashlib
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl import load_model
from flower_ppfl.cli import main
from flower_ppfl.clients.linear_training import mark_seen
from flower_ppfl.core.state.models import write_ending, write_model
from flower_ppfl.detection.alarms import AlarmOptions
from flower_ppfl.detection.baseline import Baseline
from flower_ppfl.detection.classifier import Classifier
from flower_ppfl.detection.detector import Detector
from flower_ppfl.detection.lasting import Lasting
from flower_ppfl.linear import LinearClassifier
from flower_ppfl.quality import confusion_metrics
from flower_ppfl.records import Readings, load_factory
from tests.detection.pump import CONFIG, HEADER, WEIGHTS, at, blocked, moving, normal, rows

COMMAND = ["detect", "fresh.csv", "--network", "pump_app:Net"]
MEANS = (
    CONFIG.replace("temp = ", '"temp.mean" = ').replace("flow = ", '"flow.mean" = ')
    + 'steps = [{step = "window", size = 20, hop = 1}, {step = "features", names = ["mean"]}]'
)


@pytest.fixture
def detect(pump, capsys):
    def run(flows, *options, temps=None, status=0):
        Path("fresh.csv").write_text(HEADER + rows(flows, temps))
        assert main([*COMMAND, "--json", *options]) == status
        *events, run.summary = map(json.loads, capsys.readouterr().out.splitlines())
        return events

    return run


def brief(events):
    return [(event["event"], event.get("problem") or event["class"]) for event in events]


def test_a_fault_that_flickers_is_one_alarm(detect):
    flows = normal(50) + (blocked(7) + normal(2)) * 30 + normal(50)
    about = {"class": "blocked", "file": "fresh.csv"}
    assert detect(flows) == [
        {"event": "fault", "since": at(50), "at": at(63), **about},
        {"event": "fault-cleared", "since": at(318), "at": at(337), **about},
    ]
    assert detect.summary["counts"] == {"normal": 160, "blocked": 210}


def test_a_fault_that_does_not_last_is_none(detect):
    flows = (normal(30) + blocked(9)) * 5
    assert detect(flows, "--exit-on-alarm") == []
    assert len(detect(flows, "--persist", "5")) == 9


@pytest.mark.parametrize("config", [CONFIG, MEANS], ids=["rows", "overlapping windows"])
@pytest.mark.parametrize(
    ("reading", "options", "problem"),
    [(70, [], "stuck"), ("", [], "missing"), (-9999, ["--missing=-9999"], "missing")],
)
def test_a_broken_sensor_is_no_machine_fault(pump, detect, config, reading, options, problem):
    pump(config)
    flows = normal(100) + [reading] * 200 + moving(71, 150)
    events = detect(flows, "--exit-on-alarm", *options, status=3)
    assert brief(events) == [("sensor", problem), ("sensor-cleared", problem)]
    assert events[0]["signal"] == "flow"
    if config == CONFIG:
        assert [event["since"] for event in events] == [at(100), at(300)]
        stuck = {"normal": 309, "sensor fault": 141} if problem == "stuck" else {}
        assert detect.summary["counts"] == {"normal": 250, "blocked": 0, **stuck}


@pytest.mark.parametrize(("flows", "problem"), [([70] * 100, "stuck"), ([""] * 100, "missing")])
def test_nor_is_one_that_is_broken_from_the_start(detect, flows, problem):
    assert brief(detect(flows)) == [("sensor", problem)]


def test_a_long_outage_does_not_hide_the_next(detect):
    events = detect((normal(50) + [60] * 2000) * 2)
    assert [event["event"] for event in events] == ["sensor", "sensor-cleared", "sensor"]


@pytest.mark.parametrize("config", [CONFIG, MEANS], ids=["rows", "overlapping windows"])
@pytest.mark.parametrize("hot", [moving(180, 200), [180] * 200], ids=["moving", "saturated"])
def test_a_signal_beyond_its_bounds_is_the_machines_alarm(pump, detect, config, hot):
    pump(config)
    temps = moving(60, 100) + hot + moving(60, 100)
    events = detect(normal(400), "--exit-on-alarm", temps=temps, status=1)
    assert brief(events) == [("fault", "out-of-range"), ("fault-cleared", "out-of-range")]
    assert (events[0]["signal"], events[0]["class"]) == ("temp", None)
    assert (detect.summary["faults"], detect.summary["sensor_alarms"]) == (1, 0)
    assert detect.summary["counts"]["out of range"] >= 200


@pytest.mark.parametrize(("low", "expected"), [(0, ["blocked"]), (15, ["out-of-range", "blocked"])])
def test_a_stopped_pump_is_not_blamed_on_its_sensors(pump, detect, low, expected):
    pump(CONFIG.replace("[0, 100]", f"[{low}, 100]"))
    events = detect(normal(100) + [0] * 200, temps=moving(60, 100) + [20] * 200)
    assert brief(events) == [("fault", name) for name in expected]


def test_one_signal_at_zero_may_be_the_pump_or_the_sensor_so_both_are_said(detect):
    events = detect(normal(100) + [0] * 100, "--exit-on-alarm", status=1)
    assert brief(events) == [("fault", "blocked"), ("sensor", "stuck")]


def test_a_logger_that_freezes_is_a_problem_of_every_sensor(detect):
    events = detect(normal(100) + [70] * 100, temps=moving(60, 100) + [60] * 100)
    assert brief(events) == [("sensor", "stuck")] * 2


@pytest.mark.parametrize("temp", [0, 60])
def test_a_stuck_sensor_hides_no_fault(detect, temp):
    events = detect(normal(200) + blocked(50), temps=moving(60, 50) + [temp] * 200)
    assert brief(events) == [("sensor", "stuck"), ("fault", "blocked")]


def flagged(capsys, *stretches):
    """Return the events for stretches of flows, each with its quality."""
    cells = [f"{flow},{quality}" for flows, quality in stretches for flow in flows]
    Path("fresh.csv").write_text("time,temp,flow,flow quality\n" + rows(cells))
    assert main([*COMMAND, "--json"]) == 0
    *events, summary = map(json.loads, capsys.readouterr().out.splitlines())
    return events, summary


@pytest.mark.parametrize("steps", ["", 'steps = [{step = "grid", seconds = 1}]'])
def test_readings_flagged_as_bad_neither_raise_nor_clear_a_fault(pump, capsys, steps):
    pump(CONFIG + steps)
    events, summary = flagged(capsys, (normal(30), "Good"), (blocked(40), "Bad"), ([70], "Good"))
    assert (brief(events), summary["incomplete_rows"]) == ([("sensor", "missing")], 40)
    events, _ = flagged(capsys, (blocked(30), "Good"), (normal(40), "Bad"))
    assert brief(events) == [("fault", "blocked"), ("sensor", "missing")]


@pytest.mark.parametrize(
    ("step", "sensor"),
    [
        ('{step = "hold"}', []),
        ('{step = "fill-missing", value = 0}', [("sensor", "missing")]),
        ('{step = "grid", seconds = 1}, {step = "hold"}', []),
    ],
)
def test_an_alarm_says_so_if_a_step_filled_in_bad_readings(pump, capsys, step, sensor):
    pump(f"{CONFIG}steps = [{step}]")
    good = normal(30) + blocked(30) + normal(40) + blocked(1)
    events, summary = flagged(capsys, (good, "Good"), (normal(15), "Bad"), ([30], "Good"))
    faults = [event for event in events if event["event"] == "fault"]
    assert [event.get("filled") for event in faults] == [None, ["flow"]]
    assert (brief(events[3:]), summary["filled_records"]) == (sensor, 15)


def test_tags_that_a_grid_brings_together_are_not_missing(pump, capsys):
    pump(CONFIG + 'steps = [{step = "grid", seconds = 2}]')
    flows = [cell for flow in normal(40) for cell in (flow, "")]
    temps = [cell for temp in moving(60, 40) for cell in ("", temp)]
    Path("fresh.csv").write_text(HEADER + rows(flows, temps))
    assert main(COMMAND) == 0
    assert capsys.readouterr().out.splitlines() == [
        "40 records: 40 normal.",
        "Alarms: 0 for the machine, 0 for sensors.",
    ]


@pytest.mark.parametrize("options", [["--steady", "FLOW"], ["--stuck", "0"]])
def test_a_signal_may_be_declared_steady(detect, options):
    assert brief(detect(normal(100) + [0] * 100, *options)) == [("fault", "blocked")]


@pytest.mark.parametrize("flows", [[70] * 30 + [30] * 100, [30] * 20])
def test_a_signal_that_seldom_moves_can_show_a_fault(detect, flows):
    assert brief(detect(flows)) == [("fault", "blocked")]


def test_the_normal_class_is_found_by_its_name_or_given(pump, detect):
    pump(CONFIG.replace('"normal", "blocked"', '"low", "OK"'))
    assert brief(detect(normal(20))) == [("fault", "low")]
    assert detect(normal(20), "--normal", "low") == []


@given(
    st.lists(
        st.tuples(st.sampled_from([70, 30, 0, -5, np.nan]), st.integers(1, 90)),
        min_size=1,
        max_size=6,
    ),
    st.integers(1, 70),
    st.sampled_from([CONFIG, MEANS, MEANS.replace("[{", '[{step = "hold"}, {')]),
)
def test_it_makes_no_difference_how_the_rows_arrive(pump, stretches, step, config):
    folder = pump(config)
    factory = load_factory(folder)
    classifier = Classifier(factory, folder, torch.nn.Linear(2, 2, False))
    baseline = Baseline(["temp", "flow"], np.random.default_rng(0).normal([60, 70], 1, (100, 2)))
    flows = [f for level, n in stretches for f in (moving(level, n) if level else [0] * n)]
    readings = Readings(["temp", "flow"], np.column_stack([moving(60, len(flows)), flows]))
    results = []
    for size in (len(flows), step):
        detector = Detector(factory, AlarmOptions(), classifier, baseline)
        alarms = [
            a for n in range(0, len(flows), size) for a in detector.feed(readings[n : n + size])
        ]
        results.append((alarms, detector.take_findings().verdicts))
    assert results[0] == results[1]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 9)), max_size=30), st.integers(1, 6))
def test_following_runs_is_counting_row_by_row(runs, persist):
    seen = [state for state, length in runs for _ in range(length)]
    state, leads, expected = 0, Counter(), []
    for shown in seen:
        leads = leads - Counter(leads.keys()) if shown == state else leads + Counter([shown])
        if leads[shown] >= persist * (2 if state else 1):
            state, leads = shown, Counter()
        expected.append(state)
    assert Lasting(persist).follow(np.array(seen), np.arange(len(seen)))[1].tolist() == expected


def test_people_get_a_line_for_each_alarm(pump, capsys):
    Path("fresh.csv").write_text(HEADER + rows(blocked(20) + normal(20) + [""] * 10))
    assert main(COMMAND) == 0
    assert capsys.readouterr().out.splitlines() == [
        '2025-03-04T08:00:09Z  FAULT    "blocked" since 2025-03-04T08:00:00Z',
        '2025-03-04T08:00:39Z  CLEARED  "blocked" ended at 2025-03-04T08:00:20Z',
        '2025-03-04T08:00:49Z  SENSOR   "flow" has given no good readings '
        "since 2025-03-04T08:00:40Z",
        "40 records: 20 normal, 20 blocked.",
        "Rows left out for a missing or bad reading: 10.",
        "Alarms: 1 for the machine, 1 for sensors.",
    ]


@pytest.mark.parametrize(
    ("gap", "options"), [("", []), ("", ["--drop-missing"]), ("Bad", ["--missing", "Bad"])]
)
def test_a_gap_is_left_out_and_counted(detect, gap, options):
    assert detect([32, gap], *options) == []
    assert (detect.summary["counts"]["blocked"], detect.summary["incomplete_rows"]) == (1, 1)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"normal", "blocked"', '"blocked", "normal"', ["classes", "'blocked, normal'"]),
        ("[0, 100]", "[0, 1000]", ["bounds", "flow [0.0, 100.0]", "flow [0.0, 1000.0]"]),
        ('"temp", "flow"', '"flow", "temp"', ["signals", "'temp, flow'"]),
        ("bounds", 'steps = [{step = "clip", low = 0, high = 9}]\nbounds', ["steps", "clip"]),
    ],
)
def test_a_config_other_than_the_models_is_refused(pump, capsys, old, new, named):
    (pump() / "factory.toml").write_text(CONFIG.replace(old, new))
    Path("fresh.csv").write_text(HEADER + rows(normal(20)))
    assert main(COMMAND) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert all(text in printed.err for text in named)


def test_a_model_saved_without_its_inputs_is_used_with_a_notice(pump, capsys):
    Path("fresh.csv").write_text(HEADER + rows(normal(20)))
    assert main(COMMAND) == 0
    assert "cannot be checked" not in capsys.readouterr().err
    write_model(pump() / "model.npz", b"", WEIGHTS)
    assert main(COMMAND) == 0
    assert "cannot be checked" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--normal", "idle"], "the classes are 'normal', 'blocked'"),
        (["--steady", "valve"], "The signals are 'temp', 'flow'"),
        (["--skip-old"], "need --watch"),
    ],
)
def test_a_wrong_option_is_named(pump, capsys, options, message):
    assert main([*COMMAND, *options]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def evaluated(pump, capsys):
    """Give the model an evaluation, and return what `detect` then prints on stderr."""

    def run(counts, *options, status=0):
        folder = pump()
        write_model(folder / "model.npz", b"id", WEIGHTS, inputs=load_factory(folder).inputs())
        write_ending(
            folder, b"id", 0, confusion_metrics(["normal", "blocked"], counts) if counts else {}
        )
        Path("fresh.csv").write_text(HEADER + rows(normal(20)))
        assert main([*COMMAND, *options]) == status
        printed = capsys.readouterr()
        assert bool(printed.out) == (status == 0)
        return printed.err

    return run


@pytest.mark.parametrize("counts", [[[60, 0], [40, 0]], [[0, 60], [0, 40]], [[60, 0], [39, 1]]])
def test_a_model_no_better_than_guessing_is_refused_unless_allowed(evaluated, counts):
    assert "--allow-poor-model" in evaluated(counts, status=2)
    assert "no better than always guessing" in evaluated(counts, "--allow-poor-model")


@pytest.mark.parametrize(
    ("counts", "notice"),
    [
        (None, "has no evaluation"),
        ([[100, 0], [0, 0]], "never tested on 'blocked'"),
        ([[980, 10], [0, 2]], "Judge it by class"),
    ],
)
def test_a_model_in_doubt_is_used_after_saying_so(evaluated, counts, notice):
    assert notice in evaluated(counts)


def test_a_good_model_is_used_without_a_doubt(evaluated):
    said = evaluated([[58, 2], [3, 37]])
    assert not any(text in said for text in ("no evaluation", "always guessing", "never"))


@pytest.mark.parametrize(("trained_on", "said"), [([0], True), ([0, 1], False)])
def test_a_class_that_was_never_seen_is_named(pump, capsys, trained_on, said):
    model = LinearClassifier(np.empty((0, 2)), np.empty(0, np.int64), classes=2, nodes=3)
    mark_seen(model, np.array(trained_on))
    pump(weights={name: tensor.numpy() for name, tensor in model.state_dict().items()})
    Path("fresh.csv").write_text(HEADER + rows(normal(20)))
    assert main(["detect", "fresh.csv"]) == 0
    assert ("'blocked' was never seen" in capsys.readouterr().err) == said


def test_a_report_names_the_model_by_the_arrays_as_flower_sends_them(pump):
    folder = pump()
    sent = b"".join(array.data for array in load_model(folder).values())
    classifier = Classifier(load_factory(folder), folder, torch.nn.Linear(2, 2, False))
    assert classifier.digest == hashlib.sha256(sent).hexdigest()
