"""Faults as a Flower app meets them: in `Result`, the journal, the log and the folders.

tests/session has many more, without Flower and files.
"""

import errno
import os
import random
import shutil
from types import SimpleNamespace

import pytest
from flwr.serverapp.strategy import FedAvg

from flower_ppfl import load_model
from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.core import storage
from flower_ppfl.core.state.node import KEY_FILE
from flower_ppfl.core.state.table import open_table
from flower_ppfl.errors import StorageError, TrainingError
from flower_ppfl.flower_records import PACKET_RECORD, packet_record
from tests.apps import (
    BLINDER,
    INITIAL,
    Toy,
    assert_same,
    bodies_in,
    cohort,
    folder_of,
    identity_of,
    journal,
    no_evaluation,
    nudge,
    reply_in,
    resigned,
    step_of,
    train,
)
from tests.faults import Faults
from tests.grid import MemoryGrid, parsed, serialised
from tests.session.nodes import flip_a_bit


def test_data_that_fails_from_round_3_stops_the_run_and_it_resumes(caplog):
    def failing(partition, server_round, model):
        assert server_round < 3
        return nudge(partition, server_round, model)

    first, second = Toy(failing), Toy()
    with MemoryGrid(first.app) as grid, pytest.raises(TrainingError, match="ClientApp failed"):
        train(grid, rounds=200)
    assert journal().status == "failed"
    assert [entry.number for entry in journal().rounds if entry.failure] == [3, 4, 5]
    assert "The model of round 2 is kept" in caplog.text
    with MemoryGrid(second.app) as grid:
        result = train(grid, rounds=3, resume=True)
    assert_same(second.calls[0].received, first.mean(2))
    assert_same(result.arrays, second.mean(3))


@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
def test_a_round_that_was_undone_leaves_no_metrics(reveal):
    class Spoiling(MemoryGrid):
        def handle(self, node, message):
            reply = super().handle(node, message)
            if node is self.nodes[0] and step_of(message) == ("train", 2):
                resigned(node, reply, *flip_a_bit(reply_in(reply).result, dict(bodies_in(reply))))
            return reply

    toy = Toy()
    with Spoiling(toy.app) as grid:
        result = train(grid, rounds=3, reveal=reveal)
    assert list(result.train_metrics_clientapp) == [1, 3]
    assert list(result.evaluate_metrics_clientapp) == [1, 3]
    undone = journal().rounds[2]
    assert ("spoiled" in undone.failure, undone.cohort, undone.metrics) == (True, {}, {})
    assert_same(toy.calls[-1].received, toy.mean(1))
    assert_same(load_model() if reveal == "never" else result.arrays, toy.mean(3))


def misspell_a_key(node):
    node.config["ppfl-min-cohrot"] = 3


def put_a_file_where_the_folder_is(node):
    shutil.rmtree(folder_of(node), ignore_errors=True)
    folder_of(node).parent.mkdir(parents=True, exist_ok=True)
    folder_of(node).touch()


@pytest.mark.parametrize("when", [("greet", None), ("train", 2)], ids=["at the start", "later"])
@pytest.mark.parametrize(
    ("begin", "words"),
    [(misspell_a_key, "node config"), (put_a_file_where_the_folder_is, "its folder is")],
)
def test_a_node_with_a_bad_config_or_folder_is_left_out_for_that(begin, words, when, caplog):
    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        grid.before[when] = lambda: begin(grid.nodes[0])
        result = train(grid, no_evaluation())
    assert_same(result.arrays, toy.mean(2, [1, 2, 3]))
    [listed] = [line for line in caplog.messages if line.startswith("Left out to the end")]
    assert f"node {grid.nodes[0].id}" in listed
    assert words in listed


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("disk", ["full", "read-only"])
def test_a_server_disk_that_cannot_be_written_is_named_before_training(disk, resume, monkeypatch):
    def read_only(path, flags, *args, real=os.open, **kwargs):
        if flags & (os.O_WRONLY | os.O_RDWR) and str(path).startswith(str(storage.server_folder())):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, flags, *args, **kwargs)

    with MemoryGrid(Toy().app) as grid:
        train(grid, no_evaluation(), rounds=1, reveal="never")
    if disk == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    else:
        monkeypatch.setattr(os, "open", read_only)
    cause = "bytes that are needed" if disk == "full" else "Read-only"
    with MemoryGrid(Toy().app) as grid, pytest.raises(StorageError, match=f"server.*{cause}"):
        train(grid, reveal="never", resume=resume and journal().training_id)
    assert grid.sent == []


def test_a_pod_for_each_message_stops_the_run_with_the_remedy():
    class Pods(MemoryGrid):
        def handle(self, node, message):
            shutil.rmtree(folder_of(node), ignore_errors=True)
            return super().handle(node, message)

    toy = Toy()
    with Pods(toy.app) as grid, pytest.raises(TrainingError, match="shared volume"):
        train(grid)
    assert toy.calls == []


class Unreliable(Faults, MemoryGrid):
    def __init__(self, app, configs, generator):
        rate = generator.choice([0.02, 0.05, 0.1, 0.25])
        super().__init__(app, configs, generator=generator, rate=rate)
        self.partitions = {}

    def handle(self, node, message):
        self.partitions[identity_of(node).public.hex()] = node.config["partition-id"]
        return super().handle(node, message)

    def with_packet(self, message, packet):
        message = parsed(serialised(message))  # Flower reuses a message's config record.
        message.content[PACKET_RECORD] = packet_record(packet)
        return message

    def lose_secrets(self, node):
        shutil.rmtree(folder_of(node) / "sessions", ignore_errors=True)

    def lose_folder(self, node):
        shutil.rmtree(folder_of(node), ignore_errors=True)


def holds_the_key(node):
    with open_table(folder_of(node) / "keys" / journal().training_id / KEY_FILE) as table:
        return table.get("private-key") is not None


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 6)) for seed in range(100)]
)
def test_the_result_and_the_journal_are_true_whatever_befalls_the_messages(seed):
    generator, rounds = random.Random(seed), 3
    options = {
        "reveal": generator.choice(["never", "final", "every-round"]),
        "cipher": generator.choice(["paillier"] * 4 + ["hybrid"]),
        "min_cohort": generator.choice([2, 3]),
    }
    configs = [{}] * generator.randint(3, 5) + [BLINDER] * generator.choice([0, 0, 1, 2])
    inner = FedAvg(generator.choice([1, 1, 0.7]), generator.choice([0, 1]))
    toy, result = Toy(), None
    with Unreliable(toy.app, configs, generator) as grid:
        try:
            result = train(grid, inner, rounds=rounds, **options)
        except TrainingError as error:
            assert len(str(error).split()) > 5

    assert all(len(questions) == 1 for questions in grid.answered.values())
    models = {0: INITIAL}
    for entry in journal().rounds if toy.calls else ():
        if members := [grid.partitions[identity] for identity in entry.cohort]:
            assert len(members) >= options["min_cohort"]
            models[entry.number] = toy.mean(entry.number, members)
    for call in toy.calls:
        assert_same(call.received, models[max(n for n in models if n < call.round)])
    for server_round, model in toy.evaluated:
        assert_same(model, models[server_round])
    if result is not None:
        assert result.train_metrics_clientapp.keys() == models.keys() - {0}
        assert result.evaluate_metrics_clientapp.keys() <= models.keys()
    elif rounds := max(models):
        # The checkpoint has the last good model, and a calm run hands it over.
        with MemoryGrid(Toy().app, configs) as grid:
            trainers = [node for node in grid.nodes if "ppfl-role" not in node.config]
            holders = sum(map(holds_the_key, trainers))
            try:
                result = train(grid, rounds=rounds, resume=journal().training_id, **options)
            except TrainingError as error:
                # Revealing takes two holders of the closed key. The error's remedy must work.
                assert (holders, options["reveal"]) == (1, "final")
                assert "load_model" in str(error)
                assert_same(load_model(), models[rounds])
    if result is not None:
        assert_same(load_model() if options["reveal"] == "never" else result.arrays, models[rounds])


@pytest.mark.parametrize("reveal", ["final", "every-round"])
def test_a_node_beyond_its_own_max_change_stays_out_of_that_round(reveal, caplog):
    def update(partition, number, model):
        scale = 1000 if (partition, number) == (3, 2) else 1
        return {name: array * scale for name, array in nudge(partition, number, model).items()}

    toy = Toy(update, mods=[BlindedPaillierMod(max_change=50)])
    with MemoryGrid(toy.app, 4) as grid:
        result = train(grid, no_evaluation(), rounds=3, reveal=reveal)
    assert [cohort(grid, n) for n in (1, 2, 3)] == [[0, 1, 2, 3], [0, 1, 2], [0, 1, 2, 3]]
    assert_same(toy.calls[-1].received, toy.mean(2, [0, 1, 2]))
    assert_same(result.arrays, toy.mean(3))
    assert f"(node {grid.nodes[3].id}) at 'train': its update is beyond" in caplog.text
