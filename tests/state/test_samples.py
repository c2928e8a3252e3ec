"""What a release stored opens in every later one. Never write these samples again; add others.

Each sample is the folder of a server and three nodes, whose run of the toy app stopped as round 3
began, or ended after round 2 where the name says "revealed". Their keys protect nothing.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAdam

from flower_ppfl import load_model
from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.core.state.array_file import read_arrays
from flower_ppfl.core.state.checkpoint import CheckpointStore
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.journal import load_journals
from flower_ppfl.core.state.roster import read_roster
from flower_ppfl.core.state.table import open_table
from flower_ppfl.errors import StorageError
from flower_ppfl.flower_records import to_arrays, to_record
from tests.apps import INITIAL, Toy, assert_same, nudge, train
from tests.grid import MemoryGrid

SAMPLES = Path(__file__).parents[1] / "samples" / "state"


@pytest.fixture(params=["v1", "v1-hybrid", "v2", "v2-hybrid", "v3"])
def home(request, ppfl_home):
    return shutil.copytree(SAMPLES / request.param, ppfl_home)


@pytest.fixture
def newest(ppfl_home):
    return shutil.copytree(SAMPLES / "v3", ppfl_home)


def fedavg(rounds):
    model = INITIAL
    for number in range(1, rounds + 1):
        updates = [nudge(partition, number, model) for partition in range(3)]
        model = {name: np.average([u[name] for u in updates], 0, [1, 2, 3]) for name in model}
    return model


def toy_with_inputs():
    return Toy(mods=[BlindedPaillierMod(inputs=lambda context: {"signals": "heat, flow"})])


def checkpoint(home):
    [path] = home.glob("server/trainings/*")
    store = CheckpointStore(home / "server", "")
    try:
        return store.load(path.name)
    finally:
        store.release()


@pytest.mark.parametrize(("reveal", "rounds"), [("final", 2), ("final", 4), ("every-round", 4)])
def test_the_training_resumes_with_its_keys_identities_and_roster(home, reveal, rounds):
    toy = toy_with_inputs()
    config = {"ppfl-roster": str(home / "roster.json"), "ppfl-allow-loosening": True}
    with MemoryGrid(toy.app, [config] * 3) as grid:
        result = train(grid, rounds=rounds, resume=True, reveal=reveal)
    assert [call.round for call in toy.calls] == sorted([*range(3, rounds + 1)] * 3)
    assert_same(result.arrays, fedavg(rounds), 2e-7)


def test_a_training_whose_models_the_server_read_resumes(ppfl_home):
    shutil.copytree(SAMPLES / "v2-every-round", ppfl_home)
    with MemoryGrid(Toy().app) as grid:
        result = train(grid, rounds=4, resume=True, reveal="every-round")
    assert_same(result.arrays, fedavg(4), 2e-7)


def test_an_optimisers_state_resumes(ppfl_home):
    shutil.copytree(SAMPLES / "v3-optimiser", ppfl_home)
    with MemoryGrid(Toy(mods=[]).app) as grid:
        plain = FedAdam(fraction_evaluate=0).start(grid, to_record(INITIAL), 3)
    with MemoryGrid(toy_with_inputs().app) as grid:
        result = train(
            grid, FedAdam(fraction_evaluate=0), rounds=3, resume=True, reveal="every-round"
        )
    assert_same(result.arrays, to_arrays(plain.arrays), 1e-6)


@pytest.mark.parametrize("name", ["v2-revealed", "v3-revealed"])
def test_a_revealed_training_gives_its_model_again(ppfl_home, name):
    shutil.copytree(SAMPLES / name, ppfl_home)
    [training] = ppfl_home.glob("server/trainings/*")
    assert_same(load_model(), fedavg(2), 2e-7)
    with MemoryGrid(Toy().app) as grid:
        assert_same(train(grid, resume=training.name).arrays, fedavg(2), 2e-7)


def test_the_model_loads(home):
    """Releases before 0.3 did not say whether a model was final, so their folders will do."""
    [path] = home.glob("nodes/partition-1/keys/*/model.npz")
    with np.load(path) as archive:
        is_old = json.loads(archive["about"].tobytes())["version"] == 1
    assert_same(load_model(path.parents[2] if is_old else path), fedavg(1))


def test_the_journal_names_the_rosters_nodes(home):
    [journal] = load_journals(home / "server")
    roster = read_roster(home / "roster.json")
    weights = {roster[bytes.fromhex(key)]: w for key, w in journal.rounds[2].cohort.items()}
    assert weights == {"factory-0": 10, "factory-1": 20, "factory-2": 30}
    assert [step.name for step in journal.rounds[2].steps] == ["train", "unblind"]


def read_table(path):
    with open_table(path) as table:
        return table.get("anything")


READERS = {
    "roster.json": read_roster,
    "nodes/partition-0/identity.json": lambda path: load_identity(path.parent),
    "nodes/partition-0/keys/*/key.sqlite": read_table,
    "nodes/partition-0/keys/*/model.npz": load_model,
    "nodes/partition-0/keys/*/start.arrays": lambda path: read_arrays(path, "starting-model"),
    "nodes/partition-0/sessions/*/session.sqlite": read_table,
    "nodes/partition-0/sessions/*/train.arrays": lambda path: read_arrays(path, "update"),
    "server/runs/*.jsonl": lambda path: load_journals(path.parents[1]),
    "server/trainings/*/checkpoint.json": lambda path: checkpoint(path.parents[3]),
}


@pytest.mark.parametrize("pattern", READERS)
def test_a_newer_format_is_refused(newest, pattern):
    [path] = newest.glob(pattern)
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    elif path.suffix in (".jsonl", ".arrays"):
        path.write_bytes(re.sub(rb'"version": \d', b'"version": 99', path.read_bytes(), count=1))
    elif path.suffix == ".npz":
        np.savez(path, about=np.frombuffer(b'{"version": 99}', np.uint8))
    else:
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match=r"version 99.*Upgrade"):
        READERS[pattern](path)


@pytest.mark.parametrize("pattern", READERS)
def test_a_damaged_file_is_named_and_left_as_it_is(newest, pattern):
    [path] = newest.glob(pattern)
    path.write_bytes(damaged := path.read_bytes()[70:])
    with pytest.raises(StorageError, match=f"{path.name}.*restore"):
        READERS[pattern](path)
    assert path.read_bytes() == damaged
