"""`flower-ppfl approve`, and what it stores."""

import hashlib
import shutil
import zipfile
from pathlib import Path

import pytest
from flwr.cli.build import build

from flower_ppfl.cli import main
from flower_ppfl.core import storage
from flower_ppfl.errors import DataError
from flower_ppfl.supernode.approvals import MAX_KEPT, Approval, Approvals
from flower_ppfl.supernode.fab import MAX_BYTES, hash_of, read_app
from tests.supernode.fabs import CONFIG, fab

ROOT = Path(__file__).parents[2]


@pytest.fixture
def approvals():
    return Approvals(storage.node_folder({}))


def test_a_folder_is_approved_under_the_hash_of_flowers_own_fab(tmp_path, monkeypatch, capsys):
    app = shutil.copytree(ROOT / "examples/deployment/app", tmp_path / "app")
    monkeypatch.chdir(tmp_path)
    build(app)
    [built] = tmp_path.glob("*.fab")
    assert main(["approve", str(app), "--node", "3"]) == 0
    approvals = Approvals(storage.node_folder({"partition-id": 3}))
    assert list(approvals.read()) == [hashlib.sha256(built.read_bytes()).hexdigest()]
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("regression/task.py", "rounds = 2", "client_app:app"))
    assert main(["approve", "--revoke", str(built), "--node", "3"]) == 0
    assert approvals.read() == {}


def test_a_refused_app_is_shown_approved_listed_and_revoked_by_its_hash(approvals, capsys):
    approvals.keep(fab())
    fab_hash = hash_of(fab())

    def listed():
        capsys.readouterr()
        assert main(["approve", "--list"]) == 0
        return [fab_hash in part for part in capsys.readouterr().out.split("Refused:")]

    assert main(["approve", fab_hash, "--show"]) == 0
    assert "noise.epsilon = 1.0" in capsys.readouterr().out
    assert listed() == [False, True]
    assert main(["approve", fab_hash]) == 0
    assert listed() == [True, False]
    assert main(["approve", "--revoke", fab_hash]) == 0
    assert listed() == [False, True]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([], "either an app"),
        (["--list", "."], "either an app"),
        (["0" * 64], "keeps no refused app"),
        (["1" * 64], "is damaged"),
        (["--revoke", "0" * 64], "has not approved"),
        (["0" * 8], "all 64 digits"),
        ([str(ROOT / "tests/supernode")], "cannot build"),
        ([__file__], "not a zip file"),
    ],
)
def test_bad_input_approves_nothing(arguments, problem, approvals, capsys):
    approvals.keep(fab())
    approvals.kept()[0].rename(approvals.kept_path("1" * 64))
    assert main(["approve", *arguments]) == 2
    assert problem in capsys.readouterr().err
    assert approvals.read() == {}


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: fab(("toy.py", "other code")), "two files of one name"),
        (lambda: fab(("TOY.py", "other code")), "two files of one name"),
        (lambda: fab(("./toy.py", "other code")), "unsafe name"),
        (lambda: fab(("../toy.py", "")), "unsafe name"),
        (lambda: fab(("a\nb.py", "")), "unsafe name"),
        (lambda: fab(("__pycache__/toy.cpython-311.pyc", "")), "compiled code"),
        (lambda: fab(config=CONFIG.replace('"1.0"', '"1/../../x"')), "unfit for a folder"),
        (lambda: fab(config=CONFIG.replace('"us"', r'"\u001b[2J"')), "unfit for a folder"),
        (lambda: fab(config=CONFIG + "#" * 2**18), "too long"),
        (lambda: fab(config="a = " + "[" * 10_000), "not a zip file with"),
        (lambda: fab(config=CONFIG.replace('"1.0"', "1")), "not a zip file with"),
        (lambda: fab(method=zipfile.ZIP_BZIP2), "unusual compression"),
        (lambda: fab(code=bytes(10 * MAX_BYTES)), "unpacks to over"),
        (lambda: bytes(MAX_BYTES + 1), "is over"),
    ],
)
def test_a_fab_that_could_hide_what_it_installs_is_refused(make, problem):
    with pytest.raises(DataError, match=problem) as raised:
        read_app(make())
    assert str(raised.value).isprintable()


def test_an_apps_text_cannot_forge_a_line(tmp_path, capsys):
    forged = r'"x\nHash: 0\u001b[2J\u202e"'
    config = CONFIG.replace('"numpy"', forged).replace("epsilon", forged)
    (tmp_path / "a.fab").write_bytes(fab(config=config.replace('"toy:app"', forged)))
    assert main(["approve", str(tmp_path / "a.fab")]) == 0
    lines = capsys.readouterr().out.split("\n")
    assert all(line.isprintable() for line in lines)
    assert sum(line.startswith("Hash") for line in lines) == 1


def test_only_a_few_refused_apps_are_kept(approvals):
    for number in range(MAX_KEPT + 3):
        approvals.keep(last := fab(code=str(number)))
    assert len(list((approvals.node / "refused-apps").iterdir())) == MAX_KEPT
    assert approvals.kept_path(hash_of(last)).read_bytes() == last


def test_approvals_of_version_1_open():
    assert Approvals(ROOT / "tests/samples/supernode/node-v1").read() == {
        "2fbb6c4e8998ce77fcd41e88979dfbcb83e6e8096823c3ed1bfa22660e711caa": Approval(
            "flower-ppfl/regression", "1.0.0", "2027-01-02T12:11:41+00:00"
        )
    }
