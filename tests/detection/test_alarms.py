"""Which alarms one file raises."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.cli import main
from flower_ppfl.core.state.models import write_model
from flower_ppfl.detection.alarms import AlarmOptions
from flower_ppfl.detection.classifier import Classifier
from flower_ppfl.detection.detector import Detector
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
    ("reading", "problem"), [(0, "stuck"), ("", "missing"), (-9999, "out-of-range")]
)
def test_a_broken_sensor_is_no_machine_fault(pump, detect, config, reading, problem):
    pump(config)
    events = detect(normal(100) + [reading] * 200 + normal(150), "--exit-on-alarm", status=3)
    assert brief(events) == [("sensor", problem), ("sensor-cleared", problem)]
    assert events[0]["signal"] == "flow"
    if config == CONFIG:
        assert [event["since"] for event in events] == [at(100), at(300)]
        spoiled = {"sensor fault": 200} if reading != "" else {}
        assert detect.summary["counts"] == {"normal": 250, "blocked": 0, **spoiled}


@pytest.mark.parametrize(
    ("flows", "problem"),
    [
        ([0] * 100, "stuck"),
        ([""] * 100, "missing"),
        (moving(-40, 100), "out-of-range"),
        (normal(100) + [0] * 20, "stuck"),
        (normal(100) + [70] * 100, "stuck"),
    ],
)
def test_nor_is_one_that_is_broken_from_the_start_or_to_the_end(detect, flows, problem):
    assert brief(detect(flows)) == [("sensor", problem)]


def test_a_long_outage_does_not_hide_the_next(detect):
    events = detect((normal(50) + [0] * 2000) * 2)
    assert [event["event"] for event in events] == ["sensor", "sensor-cleared", "sensor"]


def test_a_short_dropout_to_zero_is_no_fault(detect):
    assert detect(normal(100) + [0] * 30 + normal(1) + blocked(3) + normal(50)) == []


@pytest.mark.parametrize(("temp", "problem"), [(60, "stuck"), (130, "out-of-range")])
def test_a_sensor_that_misleads_nobody_hides_no_fault(detect, temp, problem):
    events = detect(normal(100) + blocked(50), "--exit-on-alarm", temps=[temp] * 150, status=1)
    assert brief(events) == [("sensor", problem), ("fault", "blocked")]


@pytest.mark.parametrize(("temp", "problem"), [(0, "stuck"), (999, "out-of-range")])
def test_after_a_sensor_has_jumped_no_verdict_counts(detect, temp, problem):
    events = detect(normal(200) + blocked(50), temps=moving(60, 50) + [temp] * 200)
    assert brief(events) == [("sensor", problem)]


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
)
def test_it_makes_no_difference_how_the_rows_arrive(pump, stretches, step):
    folder = pump()
    classifier = Classifier(load_factory(folder), folder, torch.nn.Linear(2, 2, False))
    flows = [f for level, n in stretches for f in (moving(level, n) if level else [0] * n)]
    readings = Readings(["temp", "flow"], np.column_stack([moving(60, len(flows)), flows]))
    results = []
    for size in (len(flows), step):
        detector = Detector(classifier, AlarmOptions())
        alarms = [
            a for n in range(0, len(flows), size) for a in detector.feed(readings[n : n + size])
        ]
        results.append((alarms + detector.finish(), detector.take_findings().verdicts))
    assert results[0] == results[1]


def test_people_get_a_line_for_each_alarm(pump, capsys):
    Path("fresh.csv").write_text(HEADER + rows(blocked(20) + normal(20) + [""] * 10))
    assert main(COMMAND) == 0
    assert capsys.readouterr().out.splitlines() == [
        '2025-03-04T08:00:09Z  FAULT    "blocked" since 2025-03-04T08:00:00Z',
        '2025-03-04T08:00:39Z  CLEARED  "blocked" ended at 2025-03-04T08:00:20Z',
        '2025-03-04T08:00:49Z  SENSOR   "flow" has given no readings since 2025-03-04T08:00:40Z',
        "40 records: 20 normal, 20 blocked.",
        "Rows left out for a missing reading: 10.",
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
