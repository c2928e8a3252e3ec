import csv
import gzip
import json
import re
import unicodedata
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from eth_account import Account
from eth_account.messages import encode_defunct

from flower_ppfl.audit import anchor, audit_export, audit_proof, export, prove
from flower_ppfl.audit.anchoring import own_account
from flower_ppfl.audit.export_format import parse_proof, proof_cell
from flower_ppfl.audit.leaves import Leaf
from flower_ppfl.audit.merkle import verify_inclusion
from flower_ppfl.audit.resaved import compare_number
from flower_ppfl.audit.store_audit import audit_store
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.roots import Anchor, RootRegistry
from flower_ppfl.cli import main
from flower_ppfl.errors import ConfigError, DataError, StorageError, VerificationError
from flower_ppfl.records import Collector, Readings
from tests.records.support import START

SAMPLES = Path(__file__).parents[1] / "samples"
SECOND_HOUR = "period 2025-03-01T09:00:00Z to 2025-03-01T10:00:00Z"
TIME, LABEL, TEMP, WEAR, PROOF = 0, 2, 3, 4, -1


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def rows(history):
    return read(history / "all.csv")


@pytest.fixture
def audit(tmp_path, chain):
    def audit(rows, encoding="utf-8", delimiter=",", **options):
        with (tmp_path / "saved.csv").open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
        return audit_export(tmp_path / "saved.csv", chain=chain, encoding=encoding, **options)

    return audit


def respell(rows, column, spell):
    for row in rows[1:]:
        row[column] = spell(row[column])


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        (TEMP, "24.6"),
        (TEMP, "24.500000000000004"),
        (TEMP, "25"),
        (TEMP, "2.45"),
        (TEMP, ""),
        (TEMP, "nan"),
        (WEAR, "0.714285714285714"),
        (LABEL, "fine"),
        (TIME, "2025-03-01T09:20:06Z"),
        (1, "lathe"),
        (5, "test"),
        (7, "2"),
        (9, "0"),
        (PROOF, ""),
    ],
)
def test_an_edited_cell_is_found_by_period_and_line(audit, rows, column, cell):
    rows[5][column] = cell
    verdict = audit(rows)
    assert verdict.status == 1
    assert all(finding.startswith(SECOND_HOUR) for finding in verdict.findings)
    assert "line 6" in verdict.findings[-1]


def test_an_edit_with_a_matching_proof_is_found(audit, rows):
    batch, data = parse_proof(rows[5][PROOF])
    rows[5][LABEL] = "fine"
    rows[5][PROOF] = proof_cell(batch, Leaf.decode(data)._replace(label="fine").encode())
    assert audit(rows).findings == [f"{SECOND_HOUR}: records were changed (3 anchored, 3 found)"]


def test_added_and_removed_rows_periods_and_columns_are_found(audit, rows):
    def findings(rows):
        return [finding.removeprefix(f"{SECOND_HOUR}: ") for finding in audit(rows).findings]

    assert findings([*rows, rows[5]]) == ["records were added (3 anchored, 4 found)"]
    assert findings([rows[5], *rows]) == ["records were added (3 anchored, 4 found)"]
    assert findings(rows[:5] + rows[6:]) == ["records were removed (3 anchored, 2 found)"]
    assert findings(rows[:4] + rows[7:]) == ["records were removed (3 anchored, 0 found)"]
    twins = [[*row[:-1], row[-1].replace("batch2", "batch9")] for row in rows[4:7]]
    assert findings(rows + twins) == ["3 records added"]
    assert "T10:00:00Z to 2025-03-01T11" in findings(rows[:7])[0]
    assert len(findings(rows[:1])) == 3
    assert len(findings([row[:TEMP] + row[TEMP + 1 :] for row in rows])) == 3
    assert len(findings([[*row, "passed"] for row in rows])) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_saving_it_again_without_loss_leaves_it_intact(audit, rows, encoding):
    respell(rows, TEMP, lambda cell: f"{float(cell):.3f}".replace(".", ","))
    respell(rows, TIME, lambda cell: f"{datetime.fromisoformat(cell):%d.%m.%Y %H:%M:%S,%f}")
    rows[0] = [name.upper() for name in rows[0]]
    rows = [["For the auditor"], [], rows[0], *sorted(rows[1:], reverse=True), [""] * 11]
    verdict = audit([row[::-1] for row in rows], encoding, ";")
    assert (verdict.status, verdict.records) == (0, 9)


def test_another_spelling_of_the_same_text_is_the_same(audit, rows):
    respell(rows, LABEL, lambda cell: unicodedata.normalize("NFD", cell))
    assert audit(rows).status == 0


@pytest.mark.parametrize(
    ("cell", "exact", "likeness"),
    [
        ("1,250.25", 1250.25, "SAME"),
        ("\u22121.250,25", -1250.25, "SAME"),
        ("1,250", 1250.0, "BLURRED"),
        ("1.250", 1250.0, "CHANGED"),
    ],
)
def test_grouped_thousands_are_the_same_only_if_read_in_one_way(cell, exact, likeness):
    assert compare_number(cell, exact, ",").name == likeness


def test_another_encoding_is_asked_for_and_accuses_nobody(node, capsys):
    path = node.parents[1] / "all.csv"
    path.write_bytes(path.read_text("utf-8").encode("cp1252"))
    assert main(["audit", str(path)]) == 2
    assert "--encoding" in capsys.readouterr().err
    assert main(["audit", str(path), "--encoding", "cp1252"]) == 0


@pytest.mark.parametrize(
    ("column", "spell"),
    [
        (WEAR, lambda cell: f"{float(cell):.15g}"),
        (WEAR, lambda cell: f"{float(cell):.9f}"),
        (WEAR, lambda cell: f"{float(cell):.2E}"),
        (TIME, lambda cell: f"{datetime.fromisoformat(cell):%m/%d/%Y %H:%M}"),
    ],
)
def test_lost_precision_is_neither_intact_nor_tampered_and_hides_no_edit(
    audit, rows, column, spell
):
    respell(rows, column, spell)
    verdict = audit(rows)
    assert verdict.status == 2
    assert "spreadsheet" in verdict.doubts[0]
    rows[5][TEMP] = "24.4"
    assert audit(rows).status == 1


def test_a_file_cannot_choose_its_chain_and_can_be_held_to_an_organisation(audit, rows, history):
    assert (
        audit(rows, organisation=own_account(history / "nodes/default").address.lower()).status == 0
    )
    with pytest.raises(ConfigError, match="Ask for theirs"):
        audit(rows, organisation="0x" + "11" * 20)
    title = rows[0][PROOF]
    for old, new, error in (
        ("chain=", "chain=1", ConfigError),
        ("version=1", "version=4", StorageError),
        ("registry=", "x=", DataError),
    ):
        rows[0][PROOF] = title.replace(old, new)
        with pytest.raises(error):
            audit(rows)


@pytest.mark.parametrize(
    "edit",
    [
        lambda title: title.replace("anchors=3", "anchors=2"),
        lambda title: title.replace("anchors=3", "anchors=3 until=2025-03-01T10:00:00Z"),
        lambda title: re.sub(r"anchors=3.*", "anchors=2)", title),
        lambda title: re.sub(r"anchors=3.*", f"anchors=2 signature={'00' * 64}1b)", title),
        lambda title: re.sub(r"anchors=3.*", "anchors=2 signature=1b)", title),
        lambda title: re.sub(r"anchors=3.*", f"anchors=2 signature={'ff' * 65})", title),
        lambda title: re.sub(r"anchors=3.*", f"anchors=2 signature={'00' * 65})", title),
    ],
)
def test_narrowing_what_the_file_states_hides_no_removed_period(audit, rows, edit):
    rows[0][PROOF] = edit(rows[0][PROOF])
    removed, renamed = audit(rows[:7]).findings
    assert "T11:00:00Z: records were removed" in removed
    assert "name was changed" in renamed


def test_a_wallet_library_accepts_the_signature(history, rows):
    statement, signature = re.fullmatch(r"proof \((.*) signature=(.*)\)", rows[0][PROOF]).groups()
    signer = Account.recover_message(encode_defunct(text=statement.lower()), signature=signature)
    assert signer == own_account(history / "nodes/default").address


def test_a_chain_node_that_lags_accuses_nobody(audit, rows, chain, monkeypatch):
    real = chain.roots.anchors
    monkeypatch.setattr(chain.roots, "anchors", lambda address: real(address)[:-1])
    with pytest.raises(DataError, match="catch up"):
        audit(rows)


def test_a_range_is_exported_in_whole_periods(history, chain, tmp_path, audit):
    start, end = START + timedelta(minutes=70), START + timedelta(hours=2)
    result = export(
        history / "nodes/default", tmp_path / "a.csv", start=start, end=end, chain=chain
    )
    assert (result.records, f"period {result.span}") == (3, SECOND_HOUR)
    rows = read(tmp_path / "a.csv")
    assert audit(rows).status == audit(rows, start=start, end=end).status == 0
    assert audit(rows, start=START).status == 2
    assert audit(rows[:-1]).status == 1


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=cmd|'/c calc'!A1", "+1", "-2+3", "@SUM(A1)", "a;=1+1", "007", "Mar-1", "TRUE", "'q"]
    signals = [*names, "time", "signal: time"]
    times = [START + timedelta(seconds=n) for n in range(len(names))]
    with Collector(tmp_path) as collector:
        collector.ingest(Readings(signals, [range(11)] * len(names), times, names), "=A1")
        collector.ingest(Readings(["Time"], [[1]], source="=B1"), "other")
    anchor(tmp_path)
    export(tmp_path, path := tmp_path / "out.csv")
    assert not re.search(r'(^|[,;\t])"*[-=+@]', path.read_text(), re.MULTILINE)
    assert [row[LABEL] for row in read(path)[6:10]] == ["'007", "'Mar-1", "'TRUE", "''q"]
    assert audit_export(path).status == 0


def test_one_record_is_proved_alone_and_by_the_contract(node, tmp_path, monkeypatch, capsys):
    path = tmp_path / "one.json"
    assert main(["export", str(path), "--prove", "2025-03-01T09:20:05Z"]) == 0
    assert main(["audit", str(path)]) == 0
    assert re.findall(r"2\d\.5", path.read_text()) == ["24.5"]
    assert "'temp': 24.5" in capsys.readouterr().out

    def refuse(*_):
        raise VerificationError("The contract says no.")

    monkeypatch.setattr(RootRegistry, "verify", refuse)
    assert main(["audit", str(path)]) == 1


def test_an_altered_proof_fails(history, chain, tmp_path):
    prove(history / "nodes/default", path := tmp_path / "one.json", 5, chain=chain)
    proof = json.loads(path.read_text())
    for change in (
        {"record": proof["record"] | {"label": "fine"}},
        {"index": (proof["index"] + 1) % 3},
        {"path": proof["path"][:-1]},
        {"root": "00" * 32},
    ):
        path.write_text(json.dumps(proof | change))
        assert audit_proof(path, chain=chain).findings[0].startswith(SECOND_HOUR)
    path.write_text(json.dumps(proof | {"record": []}))
    with pytest.raises(StorageError, match="damaged"):
        audit_proof(path, chain=chain)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_the_contract_accepts_our_trees(node, tmp_path, size):
    with Collector(node) as collector:
        collector.ingest(Readings(["x"], [[n] for n in range(size)], source="run"))
    anchor(node)
    for record in range(10, 10 + size):
        prove(node, tmp_path / "one.json", record)
        assert audit_proof(tmp_path / "one.json", chain=open_chain()).status == 0


def test_the_frozen_files_still_match_their_anchors(tmp_path):
    proof = json.loads((SAMPLES / "audit/proof-v1.json").read_text())
    start = int(START.timestamp())
    anchors = [Anchor(bytes.fromhex(proof["root"][2:]), start, start + 3600, 3)]
    roots = SimpleNamespace(
        address=proof["registry"],
        anchors=lambda _: anchors,
        verify=lambda _, root, leaf, index, path: verify_inclusion(leaf, index, 3, path, root),
    )
    chain = SimpleNamespace(chain_id=int(proof["chain"]), roots=roots)
    with gzip.open(SAMPLES / "records/store-v1.sqlite.gz") as frozen:
        (tmp_path / "records.sqlite").write_bytes(frozen.read())
    for verdict, records in (
        (audit_store(tmp_path, organisation=proof["organisation"], chain=chain), 3),
        (audit_export(SAMPLES / "audit/export-v1.csv", chain=chain), 3),
        (audit_proof(SAMPLES / "audit/proof-v1.json", chain=chain), 1),
    ):
        assert (verdict.status, verdict.records) == (0, records)
