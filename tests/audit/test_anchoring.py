"""Anchoring beside writers, at size, and for a reward."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from sqlalchemy import event

from flower_ppfl.audit import anchor, audit_store, batches
from flower_ppfl.audit.anchoring import own_account
from flower_ppfl.audit.stored import stored_batches
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.roots import RootRegistry
from flower_ppfl.cli import main
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import Collector, open_store, parse_factory
from flower_ppfl.records.readings import SHORT, UNENDED
from tests.records.support import START, stored, table

LATER = 86_400


def ingest(node, values, last=0, first=LATER):
    """Ingest a log whose last line has this doubt."""
    readings = table(values, first=first)
    readings.doubt[-1] = last
    with Collector(node) as collector:
        return collector.ingest(readings, "d")


def counts(node):
    with open_store(node) as store, store.reading() as connection:
        return [batch.count for batch in stored_batches(connection).values()]


@pytest.fixture
def while_hashing(monkeypatch):
    """Have something happen once, while a record is being hashed."""

    def arrange(action):
        def leaf(row, real=batches.stored_leaf):
            monkeypatch.setattr(batches, "stored_leaf", real)
            action()
            return real(row)

        monkeypatch.setattr(batches, "stored_leaf", leaf)

    return arrange


def test_a_writer_gets_in_while_its_period_is_hashed(node, while_hashing):
    def write():
        with closing(sqlite3.connect(node / "records.sqlite", timeout=0)) as connection:
            connection.execute("BEGIN IMMEDIATE")
        ingest(node, [3], first=LATER + 2)

    ingest(node, [1, 2])
    while_hashing(write)
    assert [[added.count for added in anchor(node)] for _ in range(2)] == [[2], [1]]
    assert audit_store(node).status == 0


def test_two_runs_at_once_anchor_each_record_once(node, while_hashing):
    ingest(node, [1, 2])
    while_hashing(lambda: anchor(node))
    assert anchor(node) == []
    assert (counts(node), audit_store(node).status) == ([3, 3, 3, 2], 0)


def test_a_line_that_is_completed_while_it_is_hashed_spoils_no_root(node, while_hashing):
    ingest(node, [1470, 14], UNENDED)
    while_hashing(lambda: ingest(node, [1470, 1481]))
    anchor(node)
    assert (counts(node)[-1], audit_store(node).status) == (2, 0)


def test_a_half_written_line_waits_for_its_end(node, capsys):
    ingest(node, [1470, 14], SHORT)
    assert main(["anchor"]) == 0
    assert "Left out 1 record whose line may be half written" in capsys.readouterr().out
    assert ingest(node, [1470, 1481, 1490]).completed == 1
    assert ingest(node, [1470, 14], SHORT).duplicates == 2
    with pytest.raises(DataError, match="other readings"):
        ingest(node, [1470, 15])
    anchor(node)
    assert [record.values["x"] for record in stored(node)[9:]] == [1470, 1481, 1490]
    assert audit_store(node).status == 0


def test_an_anchored_record_is_never_completed_and_blocks_no_log(node):
    ingest(node, [14], UNENDED)
    anchor(node)
    summary = ingest(node, [1481, 1490])
    assert (summary.incomplete, summary.stored, stored(node)[9].values) == (1, 1, {"x": 14})
    assert not audit_store(node).findings


@pytest.mark.parametrize("anchored_after", [0, 1, None])
def test_a_label_that_was_cut_short_ends_up_whole(node, anchored_after):
    for step, (label, doubt) in enumerate([(None, UNENDED), ("w", UNENDED), ("worn", 0)] * 2):
        readings = table([1], first=LATER, labels=[label])
        readings.doubt[0] = doubt
        with Collector(node) as collector:
            collector.ingest(readings, "d")
        if step == anchored_after:
            anchor(node)
    assert stored(node)[-1].label == "worn"


def test_the_database_s_work_is_linear_in_the_periods(tmp_path, monkeypatch):
    def steps(periods):
        done = []
        with Collector(tmp_path / str(periods)) as collector:
            collector.ingest(table(np.zeros(5 * periods), seconds=720))

            @event.listens_for(collector.store._engine, "checkout")
            def count(connection, *_):
                connection.set_progress_handler(lambda: done.append(1), 100)

            batches.seal(collector.store, 3600)
        assert counts(tmp_path / str(periods)) == [5] * periods
        return len(done)

    monkeypatch.setattr(batches, "_STEP_ROWS", 52)
    assert steps(300) < 11 * steps(30)


def test_thousands_of_roots_for_a_shared_chain_are_priced_first(tmp_path, monkeypatch):
    with Collector(tmp_path) as collector:
        collector.ingest(table(np.zeros(1200), seconds=3600))
    chain, sent = open_chain(), []
    monkeypatch.setattr(chain, "embedded", False)
    monkeypatch.setattr(RootRegistry, "append", lambda _, account, added: sent.extend(added))
    price = rf"1,200 roots .* {chain.roots.gas(1200):,} gas\. With --period 1d it is 51,"
    with pytest.raises(ConfigError, match=price):
        anchor(tmp_path, chain=chain)
    assert (counts(tmp_path), sent) == ([], [])
    assert len(anchor(tmp_path, chain=chain, many_roots=True)) == len(sent) == 1200


@pytest.fixture
def blocks(tmp_path):
    """A node with 40 readings in two block means, and three test records."""
    factory = parse_factory(
        {
            "device_noise": {"epsilon": 8, "block": 20},
            "test": {"unprotected": True},
            "devices": {"d": {"signals": ["x"], "bounds": {"x": [0, 1]}}},
        }
    )
    with Collector(tmp_path / "blocks", factory) as collector:
        collector.ingest(table([0.5] * 40))
        collector.ingest(table([0.5] * 3, first=3599), test=True)
    return tmp_path / "blocks"


def test_the_chain_counts_the_readings_behind_blocks_and_no_test_rows(node, blocks):
    assert [(added.count, added.readings) for added in anchor(blocks)] == [(3, 40), (2, 0)]
    assert open_chain().roots.call("recordCount", own_account(blocks).address) == 40
    assert audit_store(blocks).status == 0


def test_an_anchor_that_overstates_its_readings_is_found(node, blocks, monkeypatch):
    def overstate(self, account, added, real=RootRegistry.append):
        real(self, account, [replace(added[0], readings=41), added[1]])

    monkeypatch.setattr(RootRegistry, "append", overstate)
    anchor(blocks)
    (finding,) = audit_store(blocks).findings
    assert finding.endswith("claims 41 training readings, and its records have 40")


def test_an_export_says_when_it_has_raw_test_records(node, blocks, tmp_path, capsys):
    anchor(blocks)
    out = str(tmp_path / "out.csv")
    assert main(["export", out]) == 0
    assert "test" not in capsys.readouterr().out.replace(out, "")
    until = (START + timedelta(seconds=1)).isoformat()
    assert main(["export", out, "--node", str(blocks), "--until", until]) == 0
    assert "includes 1 raw test record, without noise" in capsys.readouterr().out
