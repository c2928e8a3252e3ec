"""Later labels are anchored, exported, proved and audited like records."""

import gzip
import json
import math
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from flower_ppfl.audit import anchor, audit_export, audit_proof, audit_store, export, prove
from flower_ppfl.audit.merkle import verify_inclusion
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.cli import main
from flower_ppfl.errors import DataError
from flower_ppfl.records import Collector, Readings
from flower_ppfl.records.labels import add_label
from tests.audit.test_exports import SAMPLES, SECOND_HOUR
from tests.audit.test_store import on_chain, tamper
from tests.records.support import START, stored, table

RANGE = START + timedelta(minutes=70), START + timedelta(minutes=110)


@pytest.fixture
def labelled(node):
    """The node, with two anchored labels each for records 5 and 6."""
    for name in ("leak", "worn"):
        add_label(node, name, *RANGE)
    anchor(node)
    return node


def test_a_label_changes_no_root_and_no_earlier_export(node, ppfl_home, tmp_path):
    before = on_chain(node)
    add_label(node, "leak", *RANGE)
    assert "2 later labels came late" in audit_store(node).doubts[0]
    assert export(node, tmp_path / "out.csv").unanchored == 2
    with pytest.raises(DataError, match="not anchored yet"):
        prove(node, tmp_path / "one.json", 5)
    (added,) = anchor(node)
    assert (added.count, added.readings, on_chain(node)[:-1]) == (2, 0, before)
    result = export(node, tmp_path / "out.csv")
    assert (result.records, result.labels, result.unanchored) == (9, 2, 0)
    for verdict in (audit_store(node), audit_export(tmp_path / "out.csv")):
        assert (verdict.status, verdict.records, verdict.labels) == (0, 9, 2)
        assert "additions to earlier periods: 2 later labels" in verdict.notes[0]
    assert audit_export(ppfl_home / "all.csv").status == 0


@pytest.mark.parametrize(
    "script",
    [
        "UPDATE ppfl_labels SET label = 'fine' WHERE id = 4",
        "UPDATE ppfl_labels SET added = added + 99999999 WHERE id = 1",
        "UPDATE ppfl_labels SET position = 0 WHERE id = 4",
        "DELETE FROM ppfl_labels WHERE id = 4",
        "UPDATE ppfl_store SET version = 1",
    ],
)
def test_an_edited_label_is_found_in_its_period(labelled, script):
    tamper(labelled, script)
    (finding,) = audit_store(labelled).findings
    assert finding.startswith(SECOND_HOUR)


def test_a_planted_label_cannot_pass_for_a_newer_one(labelled):
    tamper(
        labelled,
        "INSERT INTO ppfl_labels SELECT 9, machine, device, source, position, revision, "
        "time + 99999999999, 'fine', added + 1, salt, NULL FROM ppfl_labels WHERE id = 4",
    )
    assert audit_store(labelled).status == 1


def test_an_export_must_show_every_label_as_it_is(labelled, tmp_path):
    export(labelled, path := tmp_path / "out.csv")
    text = path.read_text("utf-8")
    assert text.count(",label added 2") == 4
    for edited in (
        text.replace(",worn,", ",fine,", 1),
        text.replace(",label added 2", ",label added 1", 1),
        "".join(text.splitlines(keepends=True)[:-1]),
    ):
        path.write_text(edited, "utf-8")
        assert audit_export(path).findings[0].startswith(SECOND_HOUR)


def test_a_proof_carries_the_labels_of_its_record_only(labelled, tmp_path):
    prove(labelled, other := tmp_path / "other.json", 6)
    prove(labelled, path := tmp_path / "one.json", 5)
    verdict, proof = audit_proof(path), json.loads(path.read_text())
    assert (verdict.status, verdict.labels) == (0, 2)
    assert "'label': 'worn'" in verdict.notes[-1]
    changed = proof["labels"][0] | {"record": proof["labels"][0]["record"] | {"label": "fine"}}
    for labels in ([changed], json.loads(other.read_text())["labels"], [proof | {"labels": []}]):
        path.write_text(json.dumps(proof | {"labels": labels}))
        assert audit_proof(path).status == 1


@pytest.mark.parametrize("index", [False, True], ids=["plain", "with row numbers"])
def test_pandas_may_save_numeric_labels_again(tmp_path, index):
    log, out = tmp_path / "log.csv", tmp_path / "out.csv"
    rows = ("08:00:00,71.2,0", "08:00:01,95.3,1", "08:00:02,72.0,")
    log.write_text("time,temp,label\n" + "".join(f"2025-03-04 {row}\n" for row in rows))
    assert main(["ingest", str(log)]) == main(["anchor"]) == main(["export", str(out)]) == 0
    pd.read_csv(out).to_csv(out, index=index)
    assert ",0.0,71.2," in out.read_text()
    assert main(["audit", str(out)]) == 0
    out.write_text(out.read_text().replace(",0.0,71.2,", ",1.0,71.2,"))
    assert main(["audit", str(out)]) == 1


def test_pandas_accuses_nobody_whatever_the_labels_and_digits(node, tmp_path):
    values = [math.exp(-n / 20) for n in range(1, 600)]
    with Collector(node) as collector:
        collector.ingest(table(values, first=20_000))
        collector.ingest(Readings(["x"], [[1]] * 3, None, ["None", "NA", "null"], "12"), "7")
    anchor(node)
    export(node, out := tmp_path / "out.csv")
    frame = pd.read_csv(out)
    frame.to_csv(out)
    assert audit_export(out).status in (0, 2)
    # Some versions of pandas read long numbers a bit off.
    long = frame["x"] < 1
    frame.loc[long, "x"] = np.nextafter(frame.loc[long, "x"], 1)
    frame.to_csv(out, index=False)
    assert audit_export(out).status == 2


def test_the_frozen_files_with_labels_still_match_their_anchors(tmp_path):
    proof = json.loads((SAMPLES / "audit/proof-v2.json").read_text())
    start, sizes = int(START.timestamp()), {proof["root"]: 3, proof["labels"][0]["root"]: 2}
    anchors = {
        r[2:]: Anchor(bytes.fromhex(r[2:]), start, start + 3600, n) for r, n in sizes.items()
    }

    def verify(_, root, leaf, index, path):
        verify_inclusion(leaf, index, anchors[root.hex()].count, path, root)

    roots = SimpleNamespace(
        address=proof["registry"], anchors=lambda _: [*anchors.values()], verify=verify
    )
    chain = SimpleNamespace(chain_id=int(proof["chain"]), roots=roots)
    packed = (SAMPLES / "records/store-v2.sqlite.gz").read_bytes()
    (tmp_path / "records.sqlite").write_bytes(gzip.decompress(packed))
    for verdict, counts in (
        (audit_store(tmp_path, organisation=proof["organisation"], chain=chain), (3, 2)),
        (audit_export(SAMPLES / "audit/export-v2.csv", chain=chain), (3, 2)),
        (audit_proof(SAMPLES / "audit/proof-v2.json", chain=chain), (1, 1)),
    ):
        assert (verdict.status, verdict.records, verdict.labels) == (0, *counts)
    assert [record.label for record in stored(tmp_path)] == ["ok", "worn", "worn"]
