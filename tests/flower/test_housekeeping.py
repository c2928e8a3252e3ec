"""Nothing grows without bound, and the folders ask little of their file system."""

import errno
import os
import time

import pytest

from flower_ppfl import load_model
from flower_ppfl.cli import main
from flower_ppfl.core import storage
from flower_ppfl.core.state.journal import Journal, JournalFile, RoundEntry, load_journals
from flower_ppfl.errors import StorageError
from tests.apps import Toy, assert_same, folder_of, journal, no_evaluation, train
from tests.grid import MemoryGrid
from tests.network import crash

pytestmark = pytest.mark.no_shortcuts


def finish(**options):
    with MemoryGrid(Toy().app) as grid:
        train(grid, no_evaluation(), rounds=1, **options)
    return journal().training_id


def leave_unfinished():
    with MemoryGrid(Toy().app) as grid, pytest.raises(KeyboardInterrupt):
        grid.before["train", 2] = crash
        train(grid, no_evaluation())
    return journal().training_id


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.name.endswith(".lock")}


def test_prune_lists_and_then_removes_old_finished_trainings_only(ppfl_home, capsys):
    unfinished, old, new = leave_unfinished(), finish(reveal="never"), finish()
    for name in ("nodes/partition-0/ledger.sqlite", "server/rewards/outbox.sqlite"):
        (ppfl_home / name).parent.mkdir(exist_ok=True)
        (ppfl_home / name).write_text("not the command's to touch")
    before = contents(ppfl_home)

    assert main(["prune", "--keep", "1"]) == 0
    listing = capsys.readouterr().out
    assert (old in listing, new in listing, unfinished in listing) == (True, False, False)
    assert f"only copy. To keep it, copy {ppfl_home}/nodes/partition-0/keys/{old}/" in listing
    assert contents(ppfl_home) == before

    assert main(["prune", "--keep", "1", "--yes"]) == 0
    assert contents(ppfl_home) == {p: data for p, data in before.items() if old not in p.parts}
    assert main(["prune", "--keep", "0", "--yes"]) == 0
    assert {path.name for path in ppfl_home.glob("nodes/*/keys/[!.]*")} == {unfinished}
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        assert_same(train(grid, resume=unfinished).arrays, toy.mean(2))


def test_prune_on_a_node_goes_by_what_that_node_saw(ppfl_home):
    finished, unfinished = finish(reveal="never"), leave_unfinished()
    node = ppfl_home / "nodes" / "partition-1"
    assert main(["prune", "--keep", "0", "--node", str(node), "--yes"]) == 0
    assert [path.name for path in node.glob("keys/[!.]*")] == [unfinished]
    assert load_model(ppfl_home / "nodes" / "partition-0" / "keys" / finished)


def test_prune_spares_a_finished_training_that_is_being_resumed(ppfl_home):
    training, toy = finish(reveal="never"), Toy()
    with MemoryGrid(toy.app) as grid:
        statuses = []
        prune = ["prune", "--keep", "0", "--yes"]
        for step in ("greet", None), ("train", 2):
            grid.before[step] = lambda: statuses.append(main(prune))
        train(grid, reveal="never", resume=training)
    assert statuses == [2, 0]
    assert_same(load_model(), toy.mean(2))


@pytest.mark.parametrize("arguments", [["--keep", "-1"], ["--keep", "1", "--node", "nowhere"]])
def test_prune_refuses_bad_arguments(arguments, capsys):
    assert main(["prune", *arguments]) == 2
    assert arguments[-1] in capsys.readouterr().err


def test_half_written_files_are_swept_up_by_the_next_run(ppfl_home):
    training = leave_unfinished()
    node = "nodes/partition-0"
    folders = ["server/runs", f"server/trainings/{training}", node, f"{node}/keys/{training}"]
    for draft in (ppfl_home / folder / ".draft-killed" for folder in folders):
        draft.touch()
        os.utime(draft, (time.time() - 3600,) * 2)
    in_use = ppfl_home / node / ".draft-in-use"
    in_use.touch()
    with MemoryGrid(Toy().app) as grid:
        train(grid, resume=True)
    assert list(ppfl_home.rglob(".draft-*")) == [in_use]


def test_a_file_system_without_hard_links_will_do(monkeypatch):
    def link(*args, **kwargs):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", link)
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        assert_same(train(grid).arrays, toy.mean(2))


def test_a_late_round_writes_what_an_early_one_does_and_leaves_no_more_files(ppfl_home):
    def note():
        [path] = storage.server_folder().glob("runs/*.jsonl")
        journals.append(path.read_bytes())
        files.append(len(contents(ppfl_home)))
        checkpoints.append(sum(map(len, contents(ppfl_home / "server" / "trainings").values())))

    journals, files, checkpoints = [], [], []
    with MemoryGrid(Toy().app) as grid:
        grid.before = {("train", number): note for number in (4, 5, 11, 12)}
        train(grid, no_evaluation(), rounds=12)
    assert journals[3].startswith(journals[2])
    early, late = len(journals[1]) - len(journals[0]), len(journals[3]) - len(journals[2])
    assert late == pytest.approx(early, rel=0.1)
    assert checkpoints[3] == pytest.approx(checkpoints[0], rel=0.01)
    assert len(set(files)) == 1
    assert not any(list(folder_of(node).glob("sessions/[!.]*")) for node in grid.nodes)


def test_a_journal_outlasts_a_line_that_was_cut_short(tmp_path, monkeypatch):
    def half(path, data, append=storage.append):
        append(path, data[:20])
        raise StorageError("The disk is full.")

    file = JournalFile(tmp_path, Journal(1, "id", 0.0, "final", 3, "paillier", 2048, 1, []))
    file.append([RoundEntry(1)])
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(storage, "append", half)
        file.append([RoundEntry(2)])
    file.append([RoundEntry(3)], "failed")
    [path] = tmp_path.glob("runs/*.jsonl")
    storage.append(path, b'{"rounds": [')
    [loaded] = load_journals(tmp_path)
    assert (loaded.status, [entry.number for entry in loaded.rounds]) == ("failed", [1, 3])
