"""Anchoring a store, and auditing it."""

import re
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from flower_ppfl.audit import anchor, audit_export, audit_store, export
from flower_ppfl.audit.anchoring import own_account
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.errors import ChainError
from flower_ppfl.chain.roots import RootRegistry
from flower_ppfl.cli import main
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import Collector
from tests.records.support import START

SECOND_HOUR = "period 2025-03-01T09:00:00Z to 2025-03-01T10:00:00Z"
COPY = (
    "INSERT INTO ppfl_records SELECT 99, machine, device, source, 1, revision, time + 1, readings, "
    "label, test, noised, block, salt, {}, origin, middle, counted FROM ppfl_records WHERE id = 5"
)


def tamper(node, script):
    with closing(sqlite3.connect(node / "records.sqlite")) as connection:
        connection.executescript(script)


def add(node, moment, db=None):
    with Collector(node, db=db) as collector:
        collector.add({"temp": 1}, "press", time=moment)


def on_chain(node):
    return open_chain().roots.anchors(own_account(node).address)


def test_the_commands_work_one_after_another_with_no_options(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    now = datetime.now(UTC).isoformat()
    (tmp_path / "log.csv").write_text(f"time,x\n2025-03-01 08:00,1.5\n{now},2.5\n")
    assert main(["audit"]) == 2
    assert main(["ingest", "log.csv"]) == 0
    assert main(["audit"]) == main(["export", "out.csv"]) == 2
    for command in ("anchor", "export out.csv", "audit out.csv", "audit", "rewards", "anchor"):
        assert main(command.split()) == 0, command
    shown = capsys.readouterr().out
    assert shown.count("Intact: 2 records") == 2
    assert shown.endswith("Nothing new to anchor.\n")

    (out := tmp_path / "out.csv").write_text(out.read_text().replace(",1.5,", ",1.6,"))
    assert main(["audit", "out.csv"]) == 1
    assert "period 2025-03-01T08:00:00Z to 2025-03-01T09:00:00Z: line 2" in capsys.readouterr().out
    assert main(["audit", "log.csv"]) == main(["audit", "absent.csv"]) == 2
    assert main(["export", "log.csv"]) == 2
    assert (tmp_path / "log.csv").read_text().startswith("time,x\n")


@pytest.mark.parametrize(
    ("script", "what"),
    [
        *(
            (f"UPDATE ppfl_records SET {change} WHERE id = 5", "changed")
            for change in (
                "readings = replace(readings, '24.5', '24.500000000000004')",
                "readings = replace(readings, 'temp', 'heat')",
                "readings = 'not JSON'",
                "time = time + 1",
                "time = 'noon'",
                "device = 'lathe'",
                "machine = 'p2'",
                "revision = 1",
                "label = NULL",
                "source = 'x'",
                "position = 0",
                "test = 1",
                "noised = 1",
                "block = 2",
                "salt = 'sixteen letters.'",
            )
        ),
        ("DELETE FROM ppfl_records WHERE id = 5", "removed"),
        ("UPDATE ppfl_records SET batch = NULL WHERE id = 5", "removed"),
        (
            "DELETE FROM ppfl_records WHERE batch = 2; DELETE FROM ppfl_batches WHERE id = 2",
            "removed",
        ),
        (COPY.format("batch"), "added"),
        (COPY.format(77), "added"),
    ],
)
def test_any_edit_of_the_database_is_found_in_its_period(node, chain, script, what):
    tamper(node, script)
    verdict = audit_store(node, chain=chain)
    (finding,) = verdict.findings
    assert verdict.status == 1
    assert finding.startswith(SECOND_HOUR)
    assert what in finding
    assert audit_store(node, start=START + timedelta(hours=2), chain=chain).status == 0


def test_anchoring_again_does_not_launder_an_edit(node, tmp_path):
    tamper(
        node,
        "UPDATE ppfl_records SET label = 'fine', batch = NULL WHERE batch = 2;"
        "DELETE FROM ppfl_batches WHERE id = 2",
    )
    assert len(anchor(node)) == 1
    export(node, tmp_path / "out.csv")
    for verdict in (audit_store(node), audit_export(tmp_path / "out.csv")):
        assert verdict.findings == [f"{SECOND_HOUR}: records were removed (3 anchored, 0 found)"]


def test_a_late_record_gets_its_own_root_and_changes_none(node, ppfl_home, tmp_path):
    before = on_chain(node)
    add(node, START + timedelta(minutes=70))
    assert audit_store(node).status == 2
    assert export(node, tmp_path / "out.csv").unanchored == 1
    (late,) = anchor(node)
    assert (late.start, late.count) == (before[1].start, 1)
    assert on_chain(node)[:-1] == before
    assert (audit_store(node).status, audit_store(node).records) == (0, 10)
    assert "additions to earlier periods: 1 record" in audit_store(node).notes[0]

    older = audit_export(ppfl_home / "all.csv")
    assert (older.status, older.records) == (0, 9)
    assert "1 made after it" in older.notes[0]
    assert audit_export(ppfl_home / "all.csv", start=START).status == 2


def test_periods_of_different_lengths_are_told_apart(node, tmp_path):
    add(node, START + timedelta(hours=12))
    anchor(node, period=24 * 3600)
    export(node, path := tmp_path / "out.csv")
    assert (audit_export(path).status, audit_store(node).status) == (0, 0)
    path.write_text(path.read_text("utf-8").replace(",1.0,,", ",2.0,,"), "utf-8")
    (finding,) = audit_export(path).findings
    assert finding.startswith("period 2025-03-01T00:00:00Z to 2025-03-02T00:00:00Z: line 11")


def test_records_newer_than_the_last_anchor_are_said_to_be_unchecked(node, chain):
    add(node, START + timedelta(days=1))
    verdict = audit_store(node, chain=chain)
    assert (verdict.status, verdict.records) == (0, 9)
    assert "1 newer record" in verdict.notes[0]


@pytest.mark.parametrize("sent", [False, True], ids=["before sending", "after sending"])
def test_a_crash_anchors_each_batch_exactly_once(node, monkeypatch, sent):
    def crash(self, *arguments, real=RootRegistry.append):
        if sent:
            real(self, *arguments)
        raise KeyboardInterrupt

    add(node, START + timedelta(days=1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RootRegistry, "append", crash)
        anchor(node)
    assert audit_store(node).status == (0 if sent else 2)
    add(node, START + timedelta(days=1, seconds=1))
    anchor(node)
    assert [a.count for a in on_chain(node)] == [3, 3, 3, 1, 1]
    assert audit_store(node).status == 0


def test_roots_that_the_chain_lacks_are_sent_again(node, chain, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWER_PPFL_HOME", str(tmp_path / "another chain"))
    open_chain()
    assert audit_store(node).status == 2
    assert [a.root for a in anchor(node)] == [
        a.root for a in chain.roots.anchors(own_account(node).address)
    ]
    assert audit_store(node).status == 0


def test_a_second_store_cannot_spoil_the_history_by_accident(node, tmp_path):
    add(node, START, db := str(tmp_path / "other.sqlite"))
    with pytest.raises(ConfigError, match="--new-store"):
        anchor(node, db)
    assert audit_store(node, db).status == 1
    assert len(anchor(node, db, new_store=True)) == 1


@pytest.fixture
def second(node, tmp_path):
    """A second store of the node. The two have anchored in turns."""
    db = str(tmp_path / "other.sqlite")
    for day, store in enumerate((db, None, db), 1):
        add(node, START + timedelta(days=day), store)
        anchor(node, store, new_store=day == 1)
    return db


def test_each_of_two_stores_is_intact_and_tells_of_the_other(node, second, ppfl_home, tmp_path):
    for db, records, others in ((None, 10, 2), (second, 2, 4)):
        export(node, path := tmp_path / "out.csv", db)
        for verdict in (audit_store(node, db), audit_export(path)):
            assert (verdict.status, verdict.records) == (0, records)
            assert f"{others} anchors of other stores" in verdict.notes[-1]
        assert audit_export(path, start=START).status == 2
    assert audit_export(ppfl_home / "all.csv").status == 0


def test_a_second_store_hides_no_removal(node, second, tmp_path):
    export(node, path := tmp_path / "out.csv", second)
    path.write_text(re.sub(r"store=\w+", f"store={'1' * 32}", path.read_text()))
    assert audit_export(path).status == 1
    tamper(node, "DELETE FROM ppfl_records WHERE batch = 2; DELETE FROM ppfl_batches WHERE id = 2")
    assert "removed" in audit_store(node).findings[0]
    tamper(node, "UPDATE ppfl_store SET id = 'another'")
    assert "removed" in audit_store(node).findings[0]


def test_watch_outlives_an_outage_and_waits_for_a_period_to_end(node, monkeypatch, capsys):
    now = (START + timedelta(days=1, minutes=30)).timestamp()
    add(node, START + timedelta(hours=23))
    add(node, START + timedelta(hours=24))
    real, counts = RootRegistry.append, []

    def fail_once(*_):
        monkeypatch.setattr(RootRegistry, "append", real)
        raise ChainError("No node answers.")

    class Clock:
        monotonic = time.monotonic

        def time():
            return now + 3600 * (len(counts) > 1)

        def sleep(_):
            counts.append(len(on_chain(node)))
            if len(counts) == 3:
                raise KeyboardInterrupt

    monkeypatch.setattr(RootRegistry, "append", fail_once)
    monkeypatch.setattr("flower_ppfl.audit.anchoring.time", Clock)
    monkeypatch.setattr("flower_ppfl.cli.anchor.time", Clock)
    assert main(["anchor", "--watch"]) == 130
    assert counts == [3, 4, 5]
    assert "No node answers. Trying again" in capsys.readouterr().err


def test_a_fault_of_our_own_never_exits_as_tampering(node, monkeypatch):
    monkeypatch.setattr(RootRegistry, "anchors", None)
    assert main(["audit"]) == 2
