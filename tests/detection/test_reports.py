"""From a factory's readings to the centre, through the two commands."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from flower_ppfl.cli import main
from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol.identity import Identity, seal
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.models import write_model
from flower_ppfl.core.state.roster import write_roster
from flower_ppfl.detection import detector, sealed
from flower_ppfl.detection.centre import Centre, centre_folder
from flower_ppfl.detection.sealed import Findings, seal_report, unseal_report
from flower_ppfl.errors import PpflError, VerificationError

SAMPLES = Path(__file__).parents[1] / "samples" / "detection"
HEADER, LABEL = b"flower-ppfl/detection\n\x01", "detection-report/1"
FINDINGS = Findings(1_700_000_000, "ab" * 32, ["cool", "hot"], ["sample 0", "sample 1"], [0, 1])
CONFIG = """
[devices.oven]
signals = ["heat"]
bounds = { heat = [0, 100] }
[labels]
classes = ["cool", "hot"]
public = true
[device_noise]
epsilon = 0.01
"""
READINGS = "time,heat\n2025-01-31T08:00,20.25\n2025-01-31T08:01,49\n2025-01-31T08:02,51\n"


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node whose model calls everything above 50 hot, and a centre that knows it as north."""
    folder = storage.private_folder(storage.node_folder({}))
    (folder / "factory.toml").write_text(CONFIG)
    write_model(folder / "model.npz", b"", {"weight": np.array([[-1], [1]], np.float32)})
    write_roster(Centre(centre_folder()).roster, {load_identity(folder).public: "north"})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("oven_app.py").write_text("import torch\nNet = lambda: torch.nn.Linear(1, 2, False)\n")
    Path("fresh.csv").write_text(READINGS)
    return folder


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        assert main([*map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out.strip()

    return run


@pytest.fixture
def detect(node, cli):
    return lambda *more, **kw: cli("detect", "fresh.csv", "--network", "oven_app:Net", *more, **kw)


def report_of(findings, signer):
    Path("report").write_bytes(seal_report(findings, signer, Centre(centre_folder()).key))
    return "report"


def test_the_centre_reads_each_verdict_and_nobody_else_does(detect, cli, node):
    before = set(node.rglob("*"))
    report = Path(detect("--centre", cli("centre", "key")))
    assert set(node.rglob("*")) - before == {report.parent, report}, "readings are not stored"
    for secret in (b"cool", b"2025-01-31", load_identity(node).public):
        assert secret not in report.read_bytes()
    [opened] = json.loads(cli("centre", "open", report, "--json"))["reports"]
    assert opened["factory"] == "north"
    assert opened["records"] == [
        {"at": f"2025-01-31T08:0{minute}:00.000000Z", "class": name}
        for minute, name in enumerate(["cool", "cool", "hot"])
    ]
    assert "3 records: 2 cool, 1 hot." in cli("centre", "list")


def test_a_replay_is_refused_and_a_new_report_of_the_same_readings_is_not(detect, cli):
    first, second = detect(), detect()
    cli("centre", "open", first)
    shutil.copy(first, "renamed")
    assert "replay" in cli("centre", "open", "renamed", status=1)
    assert "replay" in cli("centre", "open", second, second, status=1)
    assert len(Centre(centre_folder()).accepted()) == 2


def test_of_simultaneous_openings_one_is_accepted(detect):
    report = Path(detect())
    with ThreadPoolExecutor(8) as pool:
        attempts = [pool.submit(Centre(centre_folder()).accept, report) for _ in range(8)]
    assert sum(attempt.exception() is None for attempt in attempts) == 1


def test_sealing_the_same_signed_findings_again_is_still_a_replay(detect, cli):
    report, centre = Path(detect()), load_identity(centre_folder())
    signed = centre.unseal(LABEL, report.read_bytes().removeprefix(HEADER))
    Path("again").write_bytes(HEADER + seal(centre.exchange_public, LABEL, signed))
    assert "replay" in cli("centre", "open", report, "again", status=1)


@pytest.mark.parametrize("findings", [FINDINGS, replace(FINDINGS, machine="p1")])
def test_every_altered_byte_and_every_cut_is_refused(findings):
    centre = Identity.generate()
    report = seal_report(findings, Identity.generate(), centre.exchange_public)
    assert unseal_report(report, centre).findings == findings
    other_version = bytearray(report)
    other_version[len(HEADER) - 1] ^= 3
    with pytest.raises(VerificationError):
        unseal_report(bytes(other_version), centre)
    for at, byte in enumerate(report):
        for changed in (report[:at] + bytes([byte ^ 0x80]) + report[at + 1 :], report[:at]):
            with pytest.raises(PpflError):
                unseal_report(changed, centre)
    with pytest.raises(VerificationError):
        unseal_report(report + b"\0", centre)


def test_a_stranger_is_refused_under_their_own_key_and_under_a_factorys(node, cli):
    stranger = Identity.generate()
    assert "not in" in cli("centre", "open", report_of(FINDINGS, stranger), status=1)
    stranger.public = load_identity(node).public
    assert "forged" in cli("centre", "open", report_of(FINDINGS, stranger), status=1)
    assert cli("centre", "list") == "No report has been accepted yet."


def test_another_centre_cannot_pass_a_report_on(detect, cli):
    other = Identity.generate()
    report = Path(detect("--centre", other.exchange_public.hex()))
    assert "another centre" in cli("centre", "open", report, status=1)
    signed = other.unseal(LABEL, report.read_bytes().removeprefix(HEADER))
    report.write_bytes(HEADER + seal(Centre(centre_folder()).key, LABEL, signed))
    assert "forged" in cli("centre", "open", report, status=1)


@pytest.mark.parametrize(
    "change",
    [
        {"classes": ["cool", "\x1b[2Jhot"]},
        {"classes": ["cool", "cool"]},
        {"places": ["sample 0", "x\nnorth: all is well"]},
        {"places": ["sample 0"]},
        {"places": [], "verdicts": []},
        {"verdicts": [0, 2]},
        {"created": 10**30},
        {"model": None},
        {"machine": "\x1b[2J"},
        {"machine": 7},
    ],
)
def test_a_factory_cannot_sign_nonsense_onto_the_centres_screen(node, cli, change):
    report = report_of(replace(FINDINGS, **change), load_identity(node))
    assert "malformed" in cli("centre", "open", report, status=1)


def test_class_names_may_be_in_any_script(node, cli):
    findings = replace(FINDINGS, classes=["正常", "کم\u200cمصرف"])
    assert "1 کم\u200cمصرف" in cli("centre", "open", report_of(findings, load_identity(node)))


def test_the_size_does_not_depend_on_the_verdicts():
    many, key = replace(FINDINGS, classes=list("abcdefghijklmnopq")), Identity.generate()
    reports = [replace(many, verdicts=verdicts) for verdicts in ([0, 0], [16, 3])]
    for others in (*zip(sealed.OTHER_CLASSES, strict=True), sealed.OTHER_CLASSES):
        reports.append(replace(many, classes=[*many.classes, *others], verdicts=[0, 17]))
    assert len({len(seal_report(one, key, key.exchange_public)) for one in reports}) == 1


def test_bad_files_do_not_stop_the_good_one(detect, cli, capsys, monkeypatch):
    monkeypatch.setattr(sealed, "MAX_BYTES", 1000)
    Path("huge").write_bytes(HEADER + bytes(1000))
    assert main(["centre", "open", "--json", "absent", ".", "fresh.csv", "huge", detect()]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert [one["file"] for one in printed["refused"]] == ["absent", ".", "fresh.csv", "huge"]
    assert len(printed["reports"]) == 1


def test_without_a_roster_a_report_is_not_used_up(detect, cli):
    report = detect()
    Centre(centre_folder()).roster.rename("elsewhere")
    assert "flower-ppfl roster" in cli("centre", "open", report, status=2)
    assert "north" in cli("centre", "open", report, "--roster", "elsewhere")


def test_a_damaged_copy_is_named(detect, cli):
    cli("centre", "open", detect())
    [copy] = (centre_folder() / "reports").iterdir()
    copy.write_bytes(copy.read_bytes()[:-1])
    assert f"{copy} is damaged" in cli("centre", "list", status=2)


@pytest.mark.parametrize(
    ("text", "options", "first"),
    [
        ("heat\n20\n49\n51\n", [], "sample 0"),
        (
            "Oven 3\n\nTime;HEAT\n"
            "01/02/2025 08:00;20,25\n01/02/2025 08:01;49\n01/02/2025 08:02;51\n",
            ["--date-order", "dmy"],
            "2025-02-01T08:00",
        ),
    ],
)
def test_files_are_read_as_ingest_reads_them(detect, cli, text, options, first):
    Path("fresh.csv").write_text(text)
    assert f"2 cool, 1 hot.\n  from {first}" in cli("centre", "open", detect(*options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--network", "oven_app:Missing"], "cannot be built"),
        (["--network", "builtins:dict"], "must return a torch.nn.Module"),
        (["--network", "torch.nn:Identity"], "does not fit Identity"),
        (["--model", "fresh.csv"], "not a flower-ppfl model"),
        (["--node", "7"], "no factory config"),
        (["--out", "fresh.csv"], "exists already"),
        (["--centre", "00" * 32], "key is not valid"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(detect, node, options, message):
    assert message in detect(*options, status=2)
    assert not list(node.rglob("*.sealed"))
    assert Path("fresh.csv").read_text() == READINGS


def test_a_model_that_does_not_match_gives_no_verdicts(detect, cli, node):
    assert "--network" in cli("detect", "fresh.csv", status=2)
    (node / "factory.toml").write_text(CONFIG.replace('"hot"', '"hot", "burnt"'))
    assert "3 classes" in detect(status=2)
    (node / "factory.toml").write_text(CONFIG)
    write_model(node / "model.npz", b"", {"weight": np.full((2, 1), np.nan, np.float32)})
    assert "finite score" in detect(status=2)


def test_too_many_records_are_refused(detect, monkeypatch):
    monkeypatch.setattr(detector, "MAX_RECORDS", 2)
    assert "Split fresh.csv" in detect(status=2)


def test_without_a_centre_neither_command_makes_one(detect, cli, node):
    shutil.rmtree(centre_folder())
    assert detect().startswith("3 records: 2 cool, 1 hot.")
    assert "centre key" in detect("--out", "report", status=2)
    assert "no centre" in cli("centre", "list", status=2)
    assert not centre_folder().exists()
    assert not list(node.rglob("*.sealed"))


def test_the_centre_shows_the_stretches_that_last(node, cli):
    verdicts = [0] * 40 + [1, 0] * 20 + [0] * 20 + [1, 1, 1, 0] * 25 + [0] * 50
    findings = replace(FINDINGS, verdicts=verdicts, places=[f"sample {n}" for n in range(250)])
    assert cli("centre", "open", report_of(findings, load_identity(node))).splitlines()[2:] == [
        "  from sample 0: 80 cool, 20 hot",
        "  from sample 100: 75 hot, 24 cool",
        "  from sample 199: 51 cool",
    ]


def test_a_frozen_centre_knows_its_report_and_opens_a_frozen_new_one(cli):
    shutil.copytree(SAMPLES / "centre-v1", centre_folder())
    assert "replay" in cli("centre", "open", SAMPLES / "opened-v1.sealed", status=1)
    cli("centre", "open", SAMPLES / "new-v1.sealed")
    assert [one.findings for one in Centre(centre_folder()).accepted()] == [FINDINGS] * 2


def test_the_frozen_report_has_the_documented_layout():
    centre = load_identity(SAMPLES / "centre-v1", create=False)
    box = centre.unseal(LABEL, (SAMPLES / "new-v1.sealed").read_bytes().removeprefix(HEADER))
    signed = digest(f"signature/{LABEL}", centre.exchange_public + box[96:])
    Ed25519PublicKey.from_public_bytes(box[:32]).verify(box[32:96], signed)
    assert json.loads(box[112:])["verdicts"] == "0001"


def test_a_centre_and_reports_of_0_2_0_open_beside_one_with_a_machine(cli):
    shutil.copytree(SAMPLES / "centre-0.2.0", centre_folder())
    roster = "--roster", SAMPLES / "roster-v2.json"
    cli("centre", "open", SAMPLES / "new-0.2.0.sealed")
    cli("centre", "open", SAMPLES / "new-v2.sealed", *roster)
    reports = json.loads(cli("centre", "list", "--json", *roster))["reports"]
    assert [(one["factory"], one["machine"], one["counts"]) for one in reports] == [
        ("south", None, {"cool": 1, "hot": 0, "sensor fault": 1}),
        ("south", None, {"cool": 1, "hot": 1}),
        ("west", "pump 2", {"normal": 1, "unusual": 1}),
    ]


def test_each_machine_has_its_own_report(detect, cli):
    lines = [f"2025-01-31T08:0{n},{m}" for n in range(3) for m in ("A,20", "B,80")]
    Path("fresh.csv").write_text("\n".join(["time,oven,heat", *lines, ""]))
    paths = detect("--machine-column", "oven", "--out", "outbox").splitlines()
    assert sorted(map(Path, paths)) == sorted(Path("outbox").iterdir())
    reports = json.loads(cli("centre", "open", *paths, "--json"))["reports"]
    assert [(one["machine"], one["counts"]["hot"]) for one in reports] == [("A", 0), ("B", 3)]
    assert "north, machine 'B', " in cli("centre", "list")
