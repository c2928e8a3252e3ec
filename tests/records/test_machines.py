"""Several machines of one kind in one store."""

import json

import pytest

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.noise import Ledger
from flower_ppfl.records import (
    Collector,
    add_label,
    load_dataset,
    model_inputs,
    open_store,
    parse_factory,
    stored_inputs,
)
from tests.records.support import at, log, stored, table, windows

PUMP = """labels = { classes = ["ok", "worn"], public = true }
devices.pump = { signals = ["x"], bounds = { x = [0, 10] } }
"""
NOISED = PUMP + "device_noise = { epsilon = 8 }"
CLASSES = {"labels": {"classes": ["ok", "worn"], "public": True}}


@pytest.mark.parametrize("config", [PUMP, NOISED], ids=["raw", "noised"])
def test_two_pumps_with_a_file_each_are_both_stored_and_trained_on(ingest, node, config):
    ingest(log("x,label", "1,ok", "2,ok"), "--machine", "P1", config=config, name="a.csv")
    ingest(log("x,label", "8,worn", "9,worn"), "--machine", "P2", name="b.csv")
    assert "2 already stored" in ingest(log("x", 1, 2), "--machine", "p1", "--label", "ok")
    data = load_dataset(node)
    assert (data.y.tolist(), data.machines.tolist()) == ([0, 0, 1, 1], ["P1", "P1", "P2", "P2"])
    assert sum(s.lifetime_epsilon for s in Ledger(node).statements()) < 8.1


def test_a_second_pump_without_a_name_is_told_of_the_option(ingest):
    ingest(log("x", 1))
    assert "--machine" in ingest(log("x", 2), status=2)


def test_a_column_names_the_machines_and_an_option_chooses_one(ingest, run, node):
    content = log("asset,x", "1-12,1", "11-2,5", "1-12,2")
    assert "--machine-column" in ingest(content, status=2)
    assert "2 rows of other machines" in ingest(content, "--machine-column=asset", "--machine=11-2")
    assert "3 rows of other" in ingest(content, "--machine-column=asset", "--machine=7", status=2)
    ingest(content, "--machine-column", "asset")
    assert [(r.machine, r.values["x"]) for r in stored(node)] == [
        ("1-12", 1),
        ("11-2", 5),
        ("1-12", 2),
    ]
    assert [line.split()[0] for line in run("records").splitlines()] == ["machine", "1-12", "11-2"]
    [group] = json.loads(run("records", "--machine", "1-12", "--json"))
    assert (group["machine"], group["records"]) == ("1-12", 2)
    assert "'1-12', '11-2', and not '3'" in run("records", "--machine", "3", status=2)


def test_no_window_and_no_block_mixes_machines(tmp_path):
    (path := tmp_path / "log.csv").write_text(log("asset,x", *["a,0", "b,100"] * 4))
    reading = {"machine_column": "asset"}
    means = [
        part.values.ravel().tolist() for part in model_inputs(windows(2, reading=reading), path)
    ]
    assert means == [[0, 0], [100, 100]]
    noised = windows(2, reading=reading, device_noise={"epsilon": 8, "block": 3})
    with Collector(tmp_path, noised) as collector:
        summary = collector.ingest(path)
    assert (summary.stored, summary.held_back) == (0, 4)


def test_live_readings_and_devices_parts_stay_with_their_machine(tmp_path, db):
    devices = {"left": {"signals": ["x"]}, "right": {"signals": ["y"]}}
    factory = parse_factory({"devices": devices, **CLASSES})
    with Collector(tmp_path, factory, db) as collector:
        for machine, device, reading in (
            ("a", "left", {"x": 1}),
            ("b", "right", {"y": 4}),
            ("b", "left", {"x": 3}),
            ("A", "right", {"y": 2}),
            ("c", "left", {"x": 5}),
        ):
            collector.add(reading, device, machine=machine, time=at(0), label="ok")
    assert load_dataset(tmp_path, factory, db=db).x.tolist() == [[1, 2], [3, 4]]


def test_a_label_is_for_one_machine(tmp_path, db):
    with Collector(tmp_path, db=db) as collector:
        for machine, first in (("", 0), ("p2", 1), ("p3", 50)):
            collector.ingest(table([1, 2], first=first), machine=machine)
    with pytest.raises(ConfigError, match=r"'', 'p2', 'p3'.*--machine"):
        add_label(tmp_path, "worn", at(50), at(60), db)
    add_label(tmp_path, "worn", at(0), at(9), db, machine="P2")
    add_label(tmp_path, "ok", at(1), at(9), db, machine="")
    with open_store(tmp_path, db) as store:
        labels = [[r.label for r in store.records(machine=name)] for name in ("", "p2", "p3")]
    assert labels == [[None, "ok"], ["worn", "worn"], [None, None]]


def test_one_file_is_not_noised_for_two_machines(ingest, run, tmp_path, node):
    ingest(log("x,label", "1,ok"), "--machine", "p1", config=NOISED)
    assert "noised twice" in run("ingest", tmp_path / "log.csv", "--machine", "p2", status=2)
    assert "with --machine p1" in ingest(log("x,label", "1,ok", "2,ok"), name="b.csv", status=2)
    assert len(stored(node)) == 1


def test_a_range_of_one_machine_s_records_says_whether_it_has_noise(tmp_path):
    with Collector(tmp_path, windows(2, **CLASSES)) as collector:
        collector.ingest(table([0, 20, 40, 60, 80, 100], labels="ok"), machine="a")
    noised = windows(2, device_noise={"epsilon": 8})
    with Collector(tmp_path, noised) as collector:
        collector.ingest(table([1, 2]), machine="b")
    found = stored_inputs(tmp_path, windows(2, **CLASSES), machine="A", start=at(2), end=at(9))
    assert (found.values.tolist(), found.machine, found.noised) == ([[50], [90]], "a", False)
    assert found.x.ravel() == pytest.approx([0, 0.8])
    assert found.times[0].item() == at(2).replace(tzinfo=None)
    assert found.labels.tolist() == ["ok", "ok"]
    assert stored_inputs(tmp_path, noised, machine="b").noised
    assert len(stored_inputs(tmp_path, noised, machine="b", start=at(9)).x) == 0
    with pytest.raises(DataError, match="not 'c'"):
        stored_inputs(tmp_path, noised, machine="c")
