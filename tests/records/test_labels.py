"""Labels that come after their records, and what `flower-ppfl records` shows."""

import json
from datetime import timedelta
from types import SimpleNamespace

import pytest

from flower_ppfl.chain.errors import ChainError
from flower_ppfl.chain.roots import RootRegistry
from flower_ppfl.cli import main
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.noise import Ledger
from flower_ppfl.records import Collector, load_dataset, parse_factory
from flower_ppfl.records.labels import add_label
from tests.records.support import START, stored, table

CLASSES = {"classes": ["ok", "worn"]}
DEVICE = {"signals": ["x"], "bounds": {"x": [0, 9]}}
RAW = parse_factory({"labels": CLASSES, "devices": {"d": DEVICE}})


def noised(public, block=1):
    return parse_factory(
        {
            "labels": CLASSES | {"public": public},
            "device_noise": {"epsilon": 8, "block": block},
            "test": {"unprotected": True},
            "devices": {"d": DEVICE},
        }
    )


def label(folder, name, first, until, factory=RAW, **options):
    start, end = (START + timedelta(seconds=n) for n in (first, until))
    return add_label(folder, name, start, end, factory=factory, **options)


def ingest(folder, readings, factory=RAW, device=None, **options):
    with Collector(folder, factory) as collector:
        return collector.ingest(readings, device, **options)


def labels(folder):
    return [record.label for record in stored(folder)]


def test_training_uses_the_newest_label_and_the_record_keeps_its_first(tmp_path):
    ingest(tmp_path, table(range(5), labels=["ok", "ok", "ok", None, None]))
    done = label(tmp_path, "WORN", 1, 4)
    assert (done.label, done.added, done.replaced, done.unchanged) == ("worn", 3, 2, 0)
    assert label(tmp_path, "ok", 0, 2).unchanged == 1
    assert load_dataset(tmp_path, RAW).y.tolist() == [0, 0, 1, 1]
    assert [record.first_label for record in stored(tmp_path)] == ["ok", "ok", "ok", None, None]


def test_the_newest_label_counts_after_the_clock_was_set_back(tmp_path, monkeypatch):
    ingest(tmp_path, table([1]))
    label(tmp_path, "worn", 0, 1)
    monkeypatch.setattr("flower_ppfl.records.store.datetime", SimpleNamespace(now=lambda _: START))
    label(tmp_path, "ok", 0, 1)
    assert labels(tmp_path) == ["ok"]


def test_a_range_of_several_pages_is_labelled_once(tmp_path, monkeypatch):
    monkeypatch.setattr("flower_ppfl.records.labels._PAGE", 3)
    ingest(tmp_path, table([1] * 12))
    assert label(tmp_path, "worn", 1, 11, dry_run=True).added == 10
    assert [label(tmp_path, "worn", 1, 11).added for _ in range(2)] == [10, 0]
    assert labels(tmp_path) == [None, *["worn"] * 10, None]


def test_a_slip_labels_nothing(tmp_path):
    for device in ("press", "lathe"):
        ingest(tmp_path, table([1]), parse_factory({}), device)
    for arguments, options, error, complaint in (
        (("wron", 0, 1), {}, DataError, "not one of ok, worn"),
        (("worn", 5, 9), {}, DataError, "No record is stored from 2025-03-01T08:00:05Z"),
        (("worn", 1, 0), {}, ConfigError, "range is empty"),
        (("worn", 0, 1), {}, ConfigError, "'lathe', 'press'. Choose one with --device"),
        (("worn", 0, 1), {"device": "mill"}, ConfigError, "'lathe', 'press'"),
    ):
        with pytest.raises(error, match=complaint):
            label(tmp_path, *arguments, **options)
    assert labels(tmp_path) == [None, None]
    label(tmp_path, "worn", 0, 1, device="Press")
    assert labels(tmp_path) == ["worn", None]


def test_a_record_of_several_parts_has_the_newest_label_of_any(tmp_path):
    factory = parse_factory({"labels": CLASSES, "devices": {"a": DEVICE, "b": DEVICE}})
    ingest(tmp_path, table([1], labels=["ok"]), factory)
    for name, device in (("worn", "a"), ("ok", "b"), ("worn", None)):
        label(tmp_path, name, 0, 1, factory, device=device)
        assert load_dataset(tmp_path, factory).y.tolist() == [factory.classes.index(name)]


def test_a_log_that_comes_again_with_labels_adds_them(tmp_path, ppfl_home, capsys):
    rows = "2025-03-04 08:00:00,71.2{}\n2025-03-04 08:00:01,95.3{}\n"
    (bare := tmp_path / "bare.csv").write_text("time,temp\n" + rows.format("", ""))
    (full := tmp_path / "full.csv").write_text("time,temp,label\n" + rows.format(",fine", ",hot"))
    assert main(["ingest", *map(str, (bare, full, full, bare)), "--device", "d"]) == 0
    assert capsys.readouterr().out.count("2 labels added") == 1
    assert labels(ppfl_home / "nodes/default") == ["fine", "hot"]


def test_a_log_that_comes_again_neither_undoes_nor_makes_a_correction(tmp_path):
    ingest(tmp_path, table([1, 2], labels=["ok", "ok"]))
    with pytest.raises(DataError, match="flower-ppfl label"):
        ingest(tmp_path, table([1, 2], labels=["ok", "worn"]))
    label(tmp_path, "worn", 1, 2)
    for second in ("ok", "worn"):
        assert ingest(tmp_path, table([1, 2], labels=["ok", second])).duplicates == 2
    assert labels(tmp_path) == ["ok", "worn"]


def test_public_labels_come_later_at_no_cost(tmp_path):
    ingest(tmp_path, table([1, 2, 3]), noised(True))
    before, ledger = stored(tmp_path), Ledger(tmp_path).path.read_bytes()
    assert ingest(tmp_path, table([1], labels=["ok"]), noised(True)).labelled == 1
    label(tmp_path, "worn", 1, 3, noised(True))
    assert load_dataset(tmp_path, noised(True)).y.tolist() == [0, 1, 1]
    assert [r.values for r in stored(tmp_path)] == [r.values for r in before]
    assert Ledger(tmp_path).path.read_bytes() == ledger


@pytest.mark.parametrize("factory", [noised(False), RAW], ids=["private", "config lost"])
def test_a_private_label_is_never_stored_as_it_is(tmp_path, factory):
    ingest(tmp_path, table([1, 2]), noised(True))
    ingest(tmp_path, table([1], first=5), noised(False), test=True)
    with pytest.raises(ConfigError, match="labels are private"):
        label(tmp_path, "worn", 0, 9, factory)
    assert ingest(tmp_path, table([1, 2], labels=["ok", "worn"]), factory).duplicates == 2
    label(tmp_path, "worn", 5, 9, factory)
    assert labels(tmp_path) == [None, None, "worn"]


def test_a_block_mean_keeps_its_label(tmp_path):
    ingest(tmp_path, table([1, 2], labels="ok"), noised(True, block=2))
    with pytest.raises(ConfigError, match="means of blocks"):
        label(tmp_path, "worn", 0, 1, noised(True, block=2))


def test_the_commands_label_in_the_plant_s_zone_and_show_the_result(tmp_path, capsys):
    assert main(["records"]) == 2
    (log := tmp_path / "log.csv").write_text(
        "time,x\n" + "".join(f"2025-03-04 0{hour}:00Z,1\n" for hour in range(4))
    )
    span = ["--from", "2025-03-04T02:00", "--until", "2025-03-04T04:00"]
    assert main(["ingest", str(log), "--device", "pump"]) == main(["anchor"]) == 0
    assert main(["label", "leak", *span, "--timezone", "Mars"]) == 2
    capsys.readouterr()
    assert main(["label", "leak", *span, "--timezone", "Europe/Berlin"]) == main(["records"]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "Labelled 2 records from 2025-03-04T01:00:00Z to before 2025-03-04T03:00:00Z as 'leak'.",
        "device label set records first last noised anchored",
        "pump (none) training 2 2025-03-04T00:00:00Z 2025-03-04T03:00:00Z no yes",
        "pump leak training 2 2025-03-04T01:00:00Z 2025-03-04T02:00:00Z no no",
    ]
    assert main(["anchor"]) == 0
    assert "Anchored 2 later labels under 2 roots" in capsys.readouterr().out
    assert main(["records", "--json"]) == 0
    assert [group["anchored"] for group in json.loads(capsys.readouterr().out)] == [2, 2]


def test_a_root_that_did_not_reach_the_chain_is_not_shown_as_anchored(
    ppfl_home, monkeypatch, capsys
):
    def outage(*_):
        raise ChainError("No node answers.")

    ingest(ppfl_home / "nodes/default", table([1]))
    monkeypatch.setattr(RootRegistry, "append", outage)
    assert (main(["anchor"]), main(["records"])) == (2, 0)
    assert capsys.readouterr().out.split()[-1] == "no"
    monkeypatch.setattr(RootRegistry, "anchors", outage)
    assert main(["records"]) == 0
    assert capsys.readouterr().out.split()[-1] == "unknown"
