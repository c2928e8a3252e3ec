"""`flower-ppfl identity` and `flower-ppfl roster`."""

import codecs

import pytest

from flower_ppfl.cli import main
from flower_ppfl.core import storage
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.roster import read_roster

NORTH, SOUTH = "ab" * 32, "cd" * 32


@pytest.fixture
def roster(tmp_path):
    path = tmp_path / "roster.json"
    assert main(["roster", str(path), f"north=0x{NORTH.upper()}", f"south={SOUTH}\n"]) == 0
    return path


def test_identity_prints_the_key_that_the_node_will_use(tmp_path, capsys):
    for arguments, config in [
        ([], {}),
        (["--node", "3"], {"partition-id": 3}),
        (["--node", str(tmp_path / "own")], {"ppfl-home": str(tmp_path / "own")}),
    ]:
        assert main(["identity", *arguments]) == 0
        key = load_identity(storage.node_folder(config), create=False).public
        assert capsys.readouterr().out == key.hex() + "\n"


def test_a_roster_is_shown_extended_and_cut(roster, capsys):
    capsys.readouterr()
    assert main(["roster", str(roster)]) == 0
    assert capsys.readouterr().out == f"{NORTH} north\n{SOUTH} south\n"
    assert main(["roster", str(roster), f"north={'ef' * 32}", "--remove", "north"]) == 0
    assert read_roster(roster) == {b"\xcd" * 32: "south", b"\xef" * 32: "north"}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([f"north={'ef' * 32}"], "--remove north"),
        ([f"west={SOUTH}"], "--remove south"),
        ([f"west={'ef' * 32}", "east=1234"], "64 hex digits"),
        (["ef" * 32], "NAME=KEY"),
        (["--remove", "west"], "no node 'west'"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(roster, arguments, said, capsys):
    before = roster.read_bytes()
    assert main(["roster", str(roster), *arguments]) == 2
    assert said in capsys.readouterr().err
    assert roster.read_bytes() == before


def test_a_roster_saved_again_on_windows_is_the_same(roster):
    expected = read_roster(roster)
    roster.write_bytes(codecs.BOM_UTF8 + roster.read_bytes().replace(b"\n", b"\r\n"))
    assert read_roster(roster) == expected
