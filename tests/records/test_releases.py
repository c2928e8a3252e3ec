"""Stores, exports and proofs of earlier releases open and audit as they did."""

from datetime import datetime

import pytest

from flower_ppfl.audit import audit_export, audit_proof, audit_store
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import (
    Collector,
    add_label,
    load_dataset,
    migration,
    open_store,
    overview,
    void_records,
)
from tests.records.releases import SAMPLES, frozen_chain, restore
from tests.records.support import START, at, stored, table

HELD = {"windows-v2": (6, 2), "noised-v2": (6, 0), "machines-v3": (6, 2)}


@pytest.mark.parametrize("name", HELD)
def test_exports_and_proofs_match_their_anchors(name):
    chain, _ = frozen_chain(SAMPLES / name)
    verdict = audit_export(SAMPLES / name / "export.csv", chain=chain)
    assert (verdict.status, verdict.records, verdict.labels) == (0, *HELD[name])
    assert audit_proof(SAMPLES / name / "proof.json", chain=chain).status == 0


def audited(folder, db):
    chain, organisation = frozen_chain(folder)
    verdict = audit_store(folder, db, organisation=organisation, chain=chain)
    return verdict.status, verdict.records, verdict.labels


@pytest.mark.parametrize("name", ["windows-v2", "noised-v2"])
def test_stores_match_their_anchors_before_and_after_an_upgrade(tmp_path, db, name):
    restore(name, tmp_path, db)
    before = stored(tmp_path, db), overview(tmp_path, db)
    assert audited(tmp_path, db) == (0, *HELD[name])
    assert {record.machine for record in before[0]} == {""}
    with open_store(tmp_path, db) as store:
        store.upgrade()
    assert (stored(tmp_path, db), overview(tmp_path, db)) == before
    assert audited(tmp_path, db) == (0, *HELD[name])


def test_a_store_with_machines_and_voids_matches_its_anchors(tmp_path):
    restore("machines-v3", tmp_path)
    assert audited(tmp_path, None) == (0, *HELD["machines-v3"])
    assert [(r.machine, r.values["x"]) for r in stored(tmp_path)] == [
        ("p1", 1),
        ("p2", 5),
        ("p1", 2),
        ("p2", 6),
    ]


def test_an_upgrade_that_was_cut_short_loses_nothing_and_goes_on(tmp_path, db, monkeypatch):
    def second_fails(connection, table, kept, done=[]):  # noqa: B006
        if done:
            raise KeyboardInterrupt
        done.append((rebuild if db is None else alter)(connection, table, kept))

    restore("windows-v2", tmp_path, db)
    rebuild, alter = migration._rebuild, migration._alter
    with monkeypatch.context() as patch, open_store(tmp_path, db) as store:
        patch.setattr(migration, "_rebuild" if db is None else "_alter", second_fails)
        with pytest.raises(KeyboardInterrupt):
            store.upgrade()
    assert audited(tmp_path, db) == (0, 6, 2)
    assert add_label(tmp_path, "ok", START, at(7200), db).added == 2


def test_an_old_store_takes_its_log_again_and_a_second_machine(tmp_path, db):
    restore("windows-v2", tmp_path, db)
    readings = table(range(12), seconds=600, labels="ok")
    with Collector(tmp_path, db=db) as collector:
        assert collector.ingest(readings).duplicates == 5
        assert collector.ingest(readings, machine="p2").stored == 5
        assert void_records(tmp_path, "a slip", START, at(7200), db, machine="").records == 5
        assert collector.ingest(readings).replaced == 5
    assert load_dataset(tmp_path, db=db).machines.tolist() == [""] * 5 + ["p2"] * 5


def test_an_old_window_goes_by_its_middle_and_its_zone_is_asked_for(tmp_path):
    restore("windows-v2", tmp_path)
    assert load_dataset(tmp_path).records == 3
    with pytest.raises(ConfigError, match=r"did not keep.*--timezone"):
        add_label(tmp_path, "worn", datetime(2025, 3, 1), datetime(2025, 3, 2))
    add_label(tmp_path, "worn", at(600), at(1800))
    assert load_dataset(tmp_path).y.tolist() == [1, 0, 0, 1, 1]


def test_an_old_noised_log_is_not_noised_again_under_a_machine_s_name(tmp_path, db):
    restore("noised-v2", tmp_path, db)
    with Collector(tmp_path, db=db) as collector:
        with pytest.raises(DataError, match="noised without --machine"):
            collector.ingest(table(range(12), seconds=600, labels="ok"), machine="p1")
        assert collector.ingest(table([1, 2], first=7200, labels="ok"), machine="p1").stored == 1


def test_windows_train_with_their_later_labels(tmp_path, db):
    restore("windows-v2", tmp_path, db)
    data = load_dataset(tmp_path, db=db)
    assert data.x.ravel().tolist() == [1.5, 3.5, 5.5, 7.5, 9.5]
    assert data.y.tolist() == [0, 0, 0, 1, 1]


def test_a_log_that_was_noised_without_its_milliseconds_is_not_noised_again(ingest, node):
    restore("noised-v2", node)
    content = "time,Millitm,x,label\n" + "".join(
        f"2025-03-01 08:{n}0:00,250,1,ok\n" for n in (0, 1)
    )
    assert "noised twice" in ingest(content, "--timezone", "Europe/Berlin", status=2)
    assert "stored 1 record" in ingest(content.replace("03-01", "03-02"), name="later.csv")
