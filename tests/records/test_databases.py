"""The same behaviour on SQLite, MariaDB and PostgreSQL."""

import json
import math
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from flower_ppfl.audit import anchor, audit_export, audit_store, export, prove
from flower_ppfl.audit.batches import seal
from flower_ppfl.audit.stored import stored_batches
from flower_ppfl.errors import DataError, StorageError
from flower_ppfl.records import Collector, Readings, load_dataset, open_store, parse_factory, schema
from flower_ppfl.records.labels import add_label
from flower_ppfl.records.overview import overview
from flower_ppfl.records.readings import SHORT, WHOLE
from tests.records.releases import restore
from tests.records.support import START, stored, table, windows

SAMPLES = Path(__file__).parents[1] / "samples"
AWKWARD = [0.1 + 0.2, -0.0, 5e-324, sys.float_info.max, -1e-300, math.pi, 2.0**53 + 2, 1e22]


def test_values_times_and_names_come_back_exactly(tmp_path, db):
    names = [f'温度 "{n}" %s\\' for n in range(len(AWKWARD))]
    times = [datetime(1969, 7, 20, 20, 17, 40, 1, UTC), datetime(2999, 1, 1, 0, 0, 0, 999999, UTC)]
    label = "🔧'); DROP TABLE ppfl_records; --"
    with Collector(tmp_path, db=db) as collector:
        collector.ingest(Readings(names, [AWKWARD] * 2, times, [label, None]), "Präzision")
    first, second = stored(tmp_path, db)
    assert list(first.values) == names
    assert struct.pack("8d", *first.values.values()) == struct.pack("8d", *AWKWARD)
    assert [first.time, second.time] == times
    assert (first.device, first.label, second.label) == ("Präzision", label, None)


def test_names_that_differ_in_case_or_accent_stay_apart(tmp_path, db):
    with Collector(tmp_path, db=db) as collector:
        for value, source in enumerate(["health", "Health", "héalth"]):
            assert collector.ingest(Readings(["x"], [[value]], source=source)).stored == 1


def test_a_file_goes_in_whole_or_not_at_all_and_only_once(tmp_path, db):
    rows = [f"{1_700_000_000 + n},{n},1,2,3,4,5,6,7,8,9,10,11,12,13,14" for n in range(2500)]
    header = "time," + ",".join("abcdefghijklmno")
    path = tmp_path / "log.csv"
    with Collector(tmp_path, db=db) as collector:
        path.write_text("\n".join([header, *rows[:-1], rows[-1].replace(",14", ",x"), ""]))
        with pytest.raises(DataError, match=r"log\.csv: line 2501: 'x' in column 'o'"):
            collector.ingest(path)
        assert stored(tmp_path, db) == []
        path.write_text("\n".join([header, *rows[:100]]))
        assert collector.ingest(path).stored == 100
        path.write_text("\n".join([header, *rows[:150]]))
        summary = collector.ingest(path)
    assert (summary.stored, summary.duplicates) == (50, 100)
    assert [record.values["a"] for record in stored(tmp_path, db)] == list(range(150))


@pytest.mark.parametrize("tables", [{}, {"device_noise": {"epsilon": 8}}], ids=["raw", "noised"])
def test_logs_that_overlap_put_no_reading_in_two_windows(tmp_path, db, tables):
    with Collector(tmp_path, windows(10, **tables), db) as collector:
        summaries = [collector.ingest(table([1] * 30, first=first)) for first in (20, 35, 5, 20)]
    assert [(s.stored, s.duplicates) for s in summaries] == [(3, 0), (1, 2), (1, 2), (0, 3)]
    assert [(record.time - START).seconds for record in stored(tmp_path, db)] == [5, 20, 30, 40, 55]


def test_writers_that_race_noise_each_reading_once(tmp_path, db):
    factory = parse_factory(
        {
            "device_noise": {"epsilon": 8, "block": 5},
            "labels": {"classes": ["ok", "bad"], "public": True},
            "devices": {"a": {"signals": ["x"], "bounds": {"x": [0, 1]}}},
        }
    )

    def ingest(shift):
        with Collector(tmp_path, factory, db) as collector:
            return collector.ingest(table([0.5] * 50, first=shift, labels="ok")).stored

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(ingest, range(3))) == 10
    assert load_dataset(tmp_path, factory, db=db).records == 50


def test_openers_that_race_make_one_store(tmp_path, db):
    def identity(_):
        with open_store(tmp_path, db, create=True) as store:
            return store.id

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(identity, range(8)))) == 1


def test_every_database_gives_the_same_root(tmp_path, db):
    with Collector(tmp_path / "original") as collector:
        collector.ingest(table(AWKWARD, labels="größer 🔧", seconds=900))
        with collector.store.reading() as connection:
            rows = [row._asdict() for row in connection.execute(schema.records.select())]
    with open_store(tmp_path / "copy", db, create=True) as copy, copy.writing() as connection:
        renumbered = [{**row, "id": 100 - row["id"]} for row in rows]
        connection.execute(schema.records.insert(), renumbered)

    def roots(folder, db):
        with open_store(tmp_path / folder, db) as store:
            seal(store, 3600)
            with store.reading() as connection:
                return list(stored_batches(connection).values())

    expected = roots("original", None)
    assert [batch.count for batch in expected] == [4, 4]
    assert roots("copy", db) == expected


def test_anchor_export_and_audit(tmp_path, db):
    with Collector(tmp_path, db=db) as collector:
        collector.ingest(table(AWKWARD, seconds=900))
        anchor(tmp_path, db)
        assert export(tmp_path, tmp_path / "all.csv", db).records == 8
        assert audit_export(tmp_path / "all.csv").status == 0
        assert audit_store(tmp_path, db, end=datetime(2025, 3, 1, 9)).records == 4
        with collector.store.writing() as connection:
            connection.execute(schema.records.delete().where(schema.records.c.id == 8))
    assert audit_store(tmp_path, db).findings == [
        "period 2025-03-01T09:00:00Z to 2025-03-01T10:00:00Z: "
        "records were removed (4 anchored, 3 found)"
    ]


def test_a_store_of_version_1_is_read_as_it_is_and_upgraded_by_a_write(tmp_path, db):
    def version():
        with open_store(tmp_path, db) as store, store.reading() as connection:
            return connection.execute(schema.header.select()).one().version

    restore("store-v1", tmp_path, db)
    proof = json.loads((SAMPLES / "audit/proof-v1.json").read_text())
    assert [f"0x{added.root.hex()}" for added in anchor(tmp_path, db)] == [proof["root"]]
    assert export(tmp_path, tmp_path / "out.csv", db).records == 3
    prove(tmp_path, tmp_path / "one.json", START, db)
    assert (audit_store(tmp_path, db).status, len(stored(tmp_path, db)), version()) == (0, 3, 1)
    assert sum(group.anchored for group in overview(tmp_path, db)) == 3

    for name in ("leak", "worn"):
        assert add_label(tmp_path, name, START, START + timedelta(hours=1), db).added == 3
    assert [(g.label, g.records, g.anchored) for g in overview(tmp_path, db)] == [("worn", 3, 0)]
    anchor(tmp_path, db)
    export(tmp_path, tmp_path / "out.csv", db)
    for verdict in (audit_store(tmp_path, db), audit_export(tmp_path / "out.csv")):
        assert (verdict.status, verdict.records, verdict.labels, version()) == (0, 3, 6, 3)


def test_a_half_written_line_is_completed_and_then_anchored(tmp_path, db):
    with Collector(tmp_path, db=db) as collector:
        collector.ingest(table([1470, 14]).replaced(doubt=np.array([WHOLE, SHORT])))
        assert [added.count for added in anchor(tmp_path, db)] == [1]
        assert collector.ingest(table([1470, 1481], labels="ok")).completed == 1
    assert [added.count for added in anchor(tmp_path, db)] == [2]
    assert [(r.values["x"], r.label) for r in stored(tmp_path, db)] == [(1470, "ok"), (1481, "ok")]
    assert audit_store(tmp_path, db).status == 0


def test_a_newer_or_absent_store_is_refused(tmp_path, db):
    with pytest.raises(StorageError, match="no record store"):
        open_store(tmp_path, db)
    with open_store(tmp_path, db, create=True) as store, store.writing() as connection:
        connection.execute(schema.header.update().values(version=4))
    with pytest.raises(StorageError, match="version 4"):
        open_store(tmp_path, db)
