"""Stores, exports and proofs of earlier releases open and audit as they did."""

import pytest

from flower_ppfl.audit import audit_export, audit_proof, audit_store
from flower_ppfl.records import load_dataset
from tests.records.releases import SAMPLES, frozen_chain, restore

HELD = {"windows-v2": (6, 2), "noised-v2": (6, 0)}


@pytest.mark.parametrize("name", HELD)
def test_exports_and_proofs_match_their_anchors(name):
    chain, _ = frozen_chain(SAMPLES / name)
    verdict = audit_export(SAMPLES / name / "export.csv", chain=chain)
    assert (verdict.status, verdict.records, verdict.labels) == (0, *HELD[name])
    assert audit_proof(SAMPLES / name / "proof.json", chain=chain).status == 0


@pytest.mark.parametrize("name", HELD)
def test_stores_match_their_anchors(tmp_path, db, name):
    restore(name, tmp_path, db)
    chain, organisation = frozen_chain(tmp_path)
    verdict = audit_store(tmp_path, db, organisation=organisation, chain=chain)
    assert (verdict.status, verdict.records, verdict.labels) == (0, *HELD[name])


def test_windows_train_with_their_later_labels(tmp_path, db):
    restore("windows-v2", tmp_path, db)
    data = load_dataset(tmp_path, db=db)
    assert data.x.ravel().tolist() == [1.5, 3.5, 5.5, 7.5, 9.5]
    assert data.y.tolist() == [0, 0, 0, 1, 1]
