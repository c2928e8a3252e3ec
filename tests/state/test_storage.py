import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flower_ppfl import load_model
from flower_ppfl.core import storage
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.models import write_ending, write_model
from flower_ppfl.errors import StorageError
from tests.apps import assert_same


def test_an_interrupted_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "folder" / "file"
    with storage.atomic_file(path) as file:
        file.write(b"old")
    with pytest.raises(KeyboardInterrupt), storage.atomic_file(path) as file:
        file.write(b"half of the new")
        raise KeyboardInterrupt
    assert {entry.name: entry.read_bytes() for entry in path.parent.iterdir()} == {"file": b"old"}


def test_processes_that_start_together_agree_on_one_identity(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        keys = set(pool.map(lambda _: load_identity(tmp_path / "node").public, range(8)))
    assert len(keys) == 1


@pytest.mark.parametrize("partition", [0, "../../outside", "a/b", ".."])
def test_a_partition_id_stays_one_folder_name(partition, ppfl_home):
    assert storage.node_folder({"partition-id": partition}).resolve().parent == ppfl_home / "nodes"


def test_any_array_name_survives_saving(tmp_path):
    arrays = {name: np.full(2, i) for i, name in enumerate(["about", "file", "../x", "", "ü"])}
    write_model(tmp_path / "model.npz", b"id", arrays)
    assert_same(load_model(str(tmp_path / "model.npz")), arrays)


def test_the_newest_model_is_the_last_round_of_the_last_training(ppfl_home):
    saves = [("a", "old", 9), ("a", "new", 3), ("b", "new", 2)]
    for seconds, (node, training, server_round) in enumerate(saves):
        path = ppfl_home / "nodes" / node / "keys" / training / "model.npz"
        write_model(path, b"id", {"round": np.array([server_round])}, server_round)
        if node == "a":
            write_ending(path.parent, b"id", server_round, {})
        for file in path.parent.iterdir():
            os.utime(file, (seconds, seconds))
    assert_same(load_model(), {"round": np.array([3])})


def test_a_pickle_is_never_loaded(tmp_path):
    about = np.frombuffer(b'{"version": 1, "id": "", "round": 1, "names": ["w"]}', np.uint8)
    np.savez(tmp_path / "model.npz", np.array([{}], object), about=about)
    with pytest.raises(StorageError, match="damaged"):
        load_model(tmp_path)
