"""Labels, steps and windows land on the right readings, and a mistake can be taken back."""

from datetime import datetime

import pandas as pd
import pytest

from flower_ppfl.audit import anchor, audit_export, audit_proof, audit_store, export, prove
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import (
    Collector,
    Readings,
    ReadOptions,
    add_label,
    load_dataset,
    open_store,
    overview,
    parse_factory,
    schema,
    void_records,
)
from tests.records.support import START, at, log, stored, table, windows

CLASSES = {"labels": {"classes": ["ok", "worn"], "public": True}}
LOCAL = ["--from", "2025-03-01T08:00", "--until", "2025-03-01T08:01"]


def store(folder, factory, readings, db=None, **options):
    with Collector(folder, factory, db) as collector:
        return collector.ingest(readings, **options)


@pytest.mark.parametrize("dated", [True, False], ids=["by time", "by position"])
def test_a_label_takes_the_windows_that_a_label_column_would(tmp_path, dated):
    def readings(labels):
        if dated:
            return table(range(1800), labels=labels)
        return Readings(["x"], table(range(1800)).values, None, labels, "run", sample_rate=1)

    factory, options = windows(600, **CLASSES), ReadOptions(start=START)
    column = ["ok"] * 10 + ["worn"] * 600 + ["ok"] * 1190
    store(tmp_path / "column", factory, readings(column), options=options)
    store(tmp_path / "later", factory, readings("ok"), options=options)
    add_label(tmp_path / "later", "worn", at(10), at(610), factory=factory)
    for folder in ("column", "later"):
        assert [record.label for record in stored(tmp_path / folder)] == ["worn", "ok", "ok"]


def test_a_label_s_times_are_in_the_zone_of_the_logs(ingest, run, node):
    ingest(log("x", 1), "--timezone", "Europe/Berlin")
    assert "1 record from 2025-03-01T07:00:00Z" in run("label", "worn", *LOCAL)
    assert add_label(node, "ok", datetime(2025, 3, 1, 8), datetime(2025, 3, 1, 9)).added == 1
    (node / "factory.toml").write_text('reading.timezone = "Asia/Tokyo"')
    assert "read in Europe/Berlin. Give --timezone" in run("label", "worn", *LOCAL, status=2)


@pytest.mark.parametrize("second", [log("x", 1), "time,x\n2025-03-02T08:00+01:00,1\n"])
def test_where_the_logs_leave_the_zone_open_it_is_asked_for(ingest, run, second):
    ingest(log("x", 1), "--timezone", "Europe/Berlin")
    ingest(second)
    assert "Give --timezone" in run("label", "worn", *LOCAL, status=2)
    assert "Labelled 1 record" in run("label", "worn", *LOCAL, "--timezone", "Europe/Berlin")


def test_records_of_other_steps_are_refused_by_name_until_they_are_voided(tmp_path, db):
    readings, new = table(range(120), labels="ok"), windows(60, **CLASSES)
    store(tmp_path, windows(10, **CLASSES), readings, db)
    both = "'window 10, features mean', and the config has 'window 60, features mean'"
    with pytest.raises(ConfigError, match=f"'d', from 2025-03-01T08:00:00Z on, .*{both}"):
        load_dataset(tmp_path, new, db=db)
    with pytest.raises(ValueError, match=both):
        store(tmp_path, new, readings, db)
    void_records(tmp_path, "windows of 10", START, at(120), db, factory=new)
    store(tmp_path, new, readings, db)
    assert len(load_dataset(tmp_path, new, db=db)) == 2


def test_a_step_for_gaps_can_be_added_later(tmp_path):
    def factory(*steps):
        return parse_factory({"devices": {"d": {"signals": ["x"], "steps": steps}}, **CLASSES})

    store(tmp_path, factory(), table([1], labels="ok"))
    assert len(load_dataset(tmp_path, factory({"step": "fill-missing", "value": 0}))) == 1


def test_noised_readings_go_through_no_other_steps(tmp_path):
    noise = {"device_noise": {"epsilon": 8}}
    store(tmp_path, windows(10, **noise), table([1] * 10))
    with pytest.raises(ConfigError, match=r"'window 10.*noised twice"):
        store(tmp_path, windows(20, **noise), table([1] * 40))


@pytest.mark.parametrize("hop", [1, 7, 20, 60])
def test_pay_does_not_depend_on_the_hop(tmp_path, hop):
    steps = [{"step": "window", "size": 60, "hop": hop}, {"step": "features", "names": ["mean"]}]
    factory = parse_factory({"devices": {"d": {"signals": ["x"], "steps": steps}}, **CLASSES})
    for first, rows in ((0, 606), (1000, 60), (2000, 60)):
        store(tmp_path, factory, table([1] * rows, first=first, labels="ok"))
    assert load_dataset(tmp_path, factory).records == 12
    assert sum(added.readings for added in anchor(tmp_path)) == 12


def test_a_file_in_the_wrong_zone_is_voided_and_stored_again(ingest, run, node):
    content = "time,x\n" + "".join(f"2025-03-01 {hour:02}:00,{hour}\n" for hour in (8, 9, 10))
    ingest(content)
    assert "flower-ppfl void" in ingest(content, "--timezone", "Europe/Berlin", status=2)
    day = "--from", "2025-03-01", "--until", "2025-03-02"
    assert "Would void 3 records" in run("void", "wrong zone", *day, "--dry-run")
    assert "Voided 3 records" in run("void", "wrong zone", *day)
    assert "2 in place of voided ones" in ingest(content, "--timezone", "Europe/Berlin")
    assert "3 already stored" in ingest(content, "--timezone", "Europe/Berlin")
    assert [(r.time.hour, r.values["x"]) for r in stored(node)] == [(7, 8), (8, 9), (9, 10)]
    assert [line.split()[2:4] for line in run("records").splitlines()[1:]] == [
        ["training", "3"],
        ["voided", "3"],
    ]
    assert "from 2025-03-01T07:00:00Z" in run("label", "ok", *LOCAL)


def test_a_void_is_anchored_exported_proved_and_cannot_be_undone_unseen(tmp_path, db):
    signals = ("machine", "revision")  # The names of an export's own columns.
    store(tmp_path, None, table([1, 2], signals=signals, labels="ok"), db, machine="=p1")
    add_label(tmp_path, "worn", START, at(1), db)
    anchor(tmp_path, db)
    void_records(tmp_path, 'wrong, "pump"', START, at(1), db)
    assert "1 void came late" in audit_store(tmp_path, db).doubts[0]
    store(tmp_path, None, table([3, 4], signals=signals), db, machine="=p1")
    assert [(r.values["machine"], r.label) for r in stored(tmp_path, db)] == [(3, None)]
    assert [(g.voided, g.anchored) for g in overview(tmp_path, db)] == [(False, 0), (True, 0)]
    anchor(tmp_path, db)
    export(tmp_path, out := tmp_path / "out.csv", db)
    prove(tmp_path, tmp_path / "one.json", 1, db)
    frame = pd.read_csv(out)
    assert (set(frame.machine), sorted(frame.revision)) == ({"'=p1"}, [0, 0, 0, 1])
    assert frame.label[frame["set"].str.startswith("voided")].tolist() == ['wrong, "pump"']
    verdicts = audit_store(tmp_path, db), audit_export(out), audit_proof(tmp_path / "one.json")
    counts = [(v.status, v.records, v.labels, v.voids) for v in verdicts]
    assert counts == [(0, 2, 1, 1), (0, 2, 1, 1), (0, 1, 1, 1)]
    for edited in (frame[:-1], frame.assign(machine="p2"), frame.drop(columns="machine")):
        edited.to_csv(out, index=False)
        assert audit_export(out).status == 1
    with open_store(tmp_path, db) as opened, opened.writing() as connection:
        connection.execute(schema.voids.delete())
    assert audit_store(tmp_path, db).status == 1


@pytest.mark.parametrize("block", [1, 2])
def test_a_voided_noised_record_is_not_trained_on_and_not_noised_again(tmp_path, block):
    factory = windows(2, device_noise={"epsilon": 8, "block": block}, **CLASSES)
    store(tmp_path, factory, readings := table([1] * 8, labels="ok"))
    assert void_records(tmp_path, "a slip", START, at(4), factory=factory).noised == 2 // block
    assert store(tmp_path, factory, readings).stored == 0
    assert load_dataset(tmp_path, factory).records == 2
