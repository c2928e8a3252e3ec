"""What a release stored opens in every later one. Never write these samples again; add others.

The sample is the folder of a server and three nodes, whose run of the toy app stopped as round 3
began. Its keys protect nothing.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from flower_ppfl import load_model
from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.core.protocol.node.blinder import Issuer
from flower_ppfl.core.protocol.node.policy import Policy
from flower_ppfl.core.state.checkpoint import CheckpointFolder
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.journal import load_journals
from flower_ppfl.core.state.node import NodeStore
from flower_ppfl.core.state.roster import read_roster
from flower_ppfl.core.state.shelf import open_shelf
from flower_ppfl.errors import StorageError
from tests.apps import INITIAL, Toy, assert_same, nudge, train
from tests.grid import MemoryGrid


@pytest.fixture
def home(ppfl_home):
    return shutil.copytree(Path(__file__).parents[1] / "samples" / "state" / "v1", ppfl_home)


def fedavg(rounds):
    model = INITIAL
    for number in range(1, rounds + 1):
        updates = [nudge(partition, number, model) for partition in range(3)]
        model = {name: np.average([u[name] for u in updates], 0, [1, 2, 3]) for name in model}
    return model


def checkpoint(home):
    [path] = home.glob("server/trainings/*")
    folder = CheckpointFolder(home / "server", path.name)
    try:
        return folder.load()
    finally:
        folder.release()


def test_the_training_resumes_with_its_keys_identities_and_roster(home):
    toy = Toy()
    with MemoryGrid(toy.app, [{"ppfl-roster": str(home / "roster.json")}] * 3) as grid:
        result = train(grid, rounds=3, resume=True)
    assert [call.round for call in toy.calls] == [3] * 3
    assert_same(result.arrays, fedavg(3))


def test_the_model_loads(home):
    assert_same(load_model(home / "nodes" / "partition-1"), fedavg(1))


def test_the_journal_names_the_rosters_nodes(home):
    [journal] = load_journals(home / "server")
    roster = read_roster(home / "roster.json")
    weights = {roster[bytes.fromhex(key)]: w for key, w in journal.rounds[2].cohort.items()}
    assert weights == {"factory-0": 10, "factory-1": 20, "factory-2": 30}
    assert [step.name for step in journal.rounds[2].steps] == ["train", "unblind"]


def test_the_blinder_keeps_its_secret_and_its_answers(home):
    attempt = checkpoint(home).candidate.model.header.origin.attempt
    store = NodeStore(home / "nodes" / "partition-0")
    assert Issuer(Identity.generate(), Policy(), store, attempt.terms).epoch() in [
        blinder.epoch for blinder in attempt.blinders
    ]
    with store.blinder_shelf(attempt.terms.session) as shelf:
        assert [bool(shelf.get(f"answered/{n}/train")) for n in (1, 2, 3)] == [True, True, False]


def read_shelf(path):
    with open_shelf(path, "key") as shelf:
        return shelf.get("anything")


READERS = {
    "roster.json": read_roster,
    "nodes/partition-0/identity.json": lambda path: load_identity(path.parent),
    "nodes/partition-0/keys/*/key.sqlite": read_shelf,
    "nodes/partition-0/keys/*/model.npz": load_model,
    "nodes/partition-0/blinder/*/blinder.sqlite": read_shelf,
    "server/runs/*.json": lambda path: load_journals(path.parents[1]),
    "server/trainings/*/checkpoint.json": lambda path: checkpoint(path.parents[3]),
}


@pytest.mark.parametrize("pattern", READERS)
def test_a_newer_format_is_refused(home, pattern):
    [path] = home.glob(pattern)
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    elif path.suffix == ".npz":
        np.savez(path, about=np.frombuffer(b'{"version": 99}', np.uint8))
    else:
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match=r"version 99.*Upgrade"):
        READERS[pattern](path)


@pytest.mark.parametrize("pattern", READERS)
def test_a_damaged_file_is_named_and_left_as_it_is(home, pattern):
    [path] = home.glob(pattern)
    path.write_bytes(damaged := path.read_bytes()[40:])
    with pytest.raises(StorageError, match=f"{path.name} is damaged"):
        READERS[pattern](path)
    assert path.read_bytes() == damaged
