"""One flipped bit in a stored file gives the true model, or an error that names the file."""

import random

import pytest

from flower_ppfl import load_model
from flower_ppfl.core import storage
from flower_ppfl.core.state.array_file import read_arrays
from flower_ppfl.core.state.checkpoint import read_manifest
from flower_ppfl.errors import StorageError, TrainingError
from flower_ppfl.flower_records import to_arrays
from tests.apps import Toy, assert_same, folder_of, no_evaluation, step_of, train
from tests.grid import MemoryGrid

pytestmark = pytest.mark.no_shortcuts


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.unlink()  # A process may have the old file mapped.
    path.write_bytes(data)


def flip_a_value(folder, pattern):
    [path] = folder.glob(pattern)
    flip(path, 8 * (path.stat().st_size - 34) + 4)
    return path


def test_a_damaged_starting_model_is_replaced_by_the_servers(caplog):
    toy, damaged = Toy(), []
    with MemoryGrid(toy.app) as grid:
        folder = folder_of(grid.nodes[1])
        grid.before["train", 2] = lambda: damaged.append(flip_a_value(folder, "keys/*/start.*"))
        result = train(grid, no_evaluation())
    assert_same(result.arrays, toy.mean(2, [0, 1, 2]))
    assert_same(toy.calls[-1].received, toy.mean(1))
    assert f"{damaged[0]} is damaged" in caplog.text


@pytest.mark.parametrize("nodes", [3, 4])
def test_a_damaged_update_is_not_sent_again(nodes, caplog):
    class Damaging(MemoryGrid):
        def replies(self, node, request, reply):
            if step_of(request) == ("train", 1) and node is self.nodes[-1] and not damaged:
                damaged.append(flip_a_value(folder_of(node), "sessions/*/train.arrays"))
            return [(0, reply)]

    # These weights are beyond the first attempt's lanes, so every node must send again.
    toy, damaged = Toy(weight=lambda partition: 1e9), []
    with Damaging(toy.app, nodes) as grid:
        if nodes == 3:
            with pytest.raises(TrainingError, match="damaged"):
                train(grid, no_evaluation(), rounds=1)
        else:
            assert_same(train(grid, no_evaluation(), rounds=1).arrays, toy.mean(1, [0, 1, 2]))
    assert f"{damaged[0]} is damaged" in caplog.text


def listed(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def read_start(path):
    saved = read_arrays(path, "starting-model")
    return saved and listed(saved[0])


READERS = {
    "server/trainings/*/checkpoint.json": lambda path: read_manifest(path) | {"version": None},
    "nodes/partition-0/keys/*/start.arrays": read_start,
    "nodes/partition-0/keys/*/model.npz": lambda path: listed(to_arrays(load_model(path))),
}


def test_no_flipped_bit_is_read_as_other_content():
    with MemoryGrid(Toy().app) as grid:
        train(grid, no_evaluation(), rounds=1, reveal="never")
    for pattern, read in READERS.items():
        [path] = storage.home().glob(pattern)
        true, bits = read(path), 8 * path.stat().st_size
        for bit in random.Random(0).sample(range(bits), 1500):
            flip(path, bit)
            try:
                assert read(path) == true, (pattern, bit)
            except StorageError as error:
                assert str(path) in str(error)
            flip(path, bit)
