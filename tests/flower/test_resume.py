"""A new run goes on from the server's checkpoint."""

import shutil

import numpy as np
import pytest

from flower_ppfl import load_model
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError, StorageError, TrainingError
from flower_ppfl.flower_records import to_arrays, to_record
from tests import network
from tests.apps import (
    CIPHERS,
    INITIAL,
    Toy,
    assert_same,
    folder_of,
    journal,
    no_evaluation,
    train,
)
from tests.grid import MemoryGrid


def crash(toy, step=("unblind-train", 2), **options):
    with MemoryGrid(toy.app) as grid, pytest.raises(KeyboardInterrupt):
        grid.before[step] = network.crash
        train(grid, rounds=3, **options)
    return grid


def uninterrupted(rounds):
    """Every update is the model plus a fixed step, so no other line of models ends here."""
    toy = Toy(mods=[])
    with MemoryGrid(toy.app) as grid:
        return to_arrays(no_evaluation().start(grid, to_record(INITIAL), rounds).arrays)


@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
@pytest.mark.parametrize(
    ("step", "redone"),
    [
        (("evaluate", 1), [2, 3]),
        (("train", 2), [2, 3]),
        (("unblind-train", 2), [2, 3]),
        (("evaluate", 2), [3]),
        (("end", None), []),
    ],
    ids=str,
)
def test_a_crash_loses_at_most_the_round_in_hand(step, redone, reveal, caplog):
    crash(Toy(), step, reveal=reveal)
    assert [entry.number for entry in journal().rounds if entry.cohort] == [1, 2, 3][
        : 3 - len(redone)
    ]
    assert f'resume="{journal().training_id}"' in caplog.text
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        result = train(grid, rounds=3, reveal=reveal, resume=True)
    assert sorted({call.round for call in toy.calls}) == redone
    assert_same(load_model() if reveal == "never" else result.arrays, uninterrupted(3))


@pytest.mark.parametrize("step", ["close", "end"])
def test_a_crash_while_revealing_loses_nothing(step):
    crash(Toy(), (step, None))
    with MemoryGrid(Toy().app) as grid:
        assert_same(train(grid, rounds=3, resume=True).arrays, uninterrupted(3))


@pytest.mark.parametrize("cipher", CIPHERS)
def test_a_finished_training_goes_on_by_its_id_with_new_nodes_and_either_cipher(cipher):
    with MemoryGrid(Toy().app) as grid:
        train(grid, reveal="never", cipher="hybrid")
    toy = Toy()
    with MemoryGrid(toy.app, [{}, {"partition-id": 8}, {"partition-id": 9}]) as grid:
        train(grid, rounds=3, reveal="never", cipher=cipher, resume=journal().training_id)
    assert [call.round for call in toy.calls] == [3] * 3
    assert_same(toy.calls[-1].received, uninterrupted(2))
    assert_same(load_model(), toy.mean(3))


def test_without_resume_and_after_a_finished_training_a_run_starts_afresh(caplog):
    crash(Toy())
    hint = f'To finish the last training, pass resume="{journal().training_id}"'
    for resume in (False, True):
        toy = Toy()
        with MemoryGrid(toy.app) as grid:
            train(grid, rounds=1, resume=resume)
        assert_same(toy.calls[0].received, INITIAL)
    assert caplog.text.count(hint) == 1


def test_a_resumed_run_may_loosen_reveal_only_where_operators_allow():
    crash(Toy(), reveal="never")
    toy = Toy()
    with MemoryGrid(toy.app) as grid, pytest.raises(TrainingError, match="ppfl-allow-loosening"):
        train(grid, rounds=3, reveal="final", resume=True)
    assert toy.calls == []
    with MemoryGrid(toy.app, [{"ppfl-allow-loosening": True}] * 3) as grid:
        assert_same(train(grid, rounds=3, reveal="final", resume=True).arrays, uninterrupted(3))


def test_a_key_whose_final_model_was_revealed_trains_no_more():
    with MemoryGrid(Toy().app) as grid:
        train(grid, rounds=1)
    toy = Toy()
    with MemoryGrid(toy.app) as grid, pytest.raises(TrainingError, match="key is closed"):
        train(grid, rounds=2, resume=journal().training_id)
    assert toy.calls == []


def test_a_missing_key_file_is_named_before_training_and_one_backup_restores_it(tmp_path):
    nodes = crash(Toy()).nodes
    key_file = f"keys/{journal().training_id}/key.sqlite"
    shutil.copy(folder_of(nodes[0]) / key_file, tmp_path / "backup")
    for node in nodes:
        shutil.rmtree(folder_of(node))
    toy = Toy()
    with MemoryGrid(toy.app) as grid, pytest.raises(TrainingError, match=key_file):
        train(grid, rounds=3, resume=True)
    assert toy.calls == []

    (folder_of(nodes[2]) / key_file).parent.mkdir(parents=True)
    shutil.copy(tmp_path / "backup", folder_of(nodes[2]) / key_file)
    with MemoryGrid(toy.app) as grid:
        assert_same(train(grid, rounds=3, resume=True).arrays, uninterrupted(3))


def test_a_checkpoint_that_does_not_fit_is_refused():
    crash(Toy())
    training = journal().training_id
    with MemoryGrid(Toy().app) as grid:
        with pytest.raises(ConfigError, match="no checkpoint"):
            train(grid, resume="../" + training)
        with pytest.raises(ConfigError, match="other array names"):
            train(grid, resume=training, initial={"w": np.zeros(3)})
        for body in storage.server_folder().rglob("*.body"):
            body.write_bytes(body.read_bytes()[::-1])
        with pytest.raises(StorageError, match=r"\.body is damaged"):
            train(grid, resume=training)
    assert grid.sent == []


def test_a_cut_checkpoint_blocks_only_its_own_training():
    manifests = []
    for _ in range(2):
        crash(Toy())
        folder = storage.server_folder() / "trainings" / journal().training_id
        manifests.append(folder / "checkpoint.json")
    manifests[0].write_bytes(manifests[0].read_bytes()[:100])
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        train(grid, rounds=2, reveal="never", resume=True)
        assert {call.round for call in toy.calls} == {2}
        manifests[1].write_bytes(b"")
        with pytest.raises(StorageError, match=f"{manifests[1]} is damaged"):
            train(grid, resume=True)
        train(grid, rounds=1, resume=True, initial={"another app's": np.zeros(3)})


def test_two_runs_cannot_work_on_one_training():
    def second_run():
        with pytest.raises(StorageError, match="Another run"):
            train(grid, resume=True)

    with MemoryGrid(Toy().app) as grid:
        grid.before["train", 2] = second_run
        assert_same(train(grid).arrays, uninterrupted(2))
    assert not grid.before
