"""Any message may be lost, late, doubled, cut short or corrupted, and any node may restart.

A seed fixes each run's options and its sequence of faults. Keys and nonces still come from the OS.
"""

import random
import shutil
from collections import Counter, defaultdict

import pytest
from flwr.serverapp.strategy import FedAvg

from flower_ppfl import load_model
from flower_ppfl.core import storage
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.state.checkpoint import CheckpointFolder
from flower_ppfl.core.state.journal import load_journals
from flower_ppfl.errors import TrainingError
from flower_ppfl.flower_records import PACKET_RECORD, find_packet, packet_record
from tests.apps import (
    BLINDER,
    INITIAL,
    Eventful,
    Toy,
    assert_same,
    folder_of,
    identity_of,
    reply_in,
    request_in,
    train,
)
from tests.grid import MemoryGrid, parsed, serialised

ROUNDS = 3
FAULTS = [
    *(f"{what} {way}" for what in ("lose", "cut", "corrupt") for way in ("request", "reply")),
    *("late", "very late", "double", "replay", "restart", "reconnect", "lose secrets", "lose all"),
]


class Unreliable(Eventful):
    def __init__(self, app, configs, generator):
        super().__init__(app, configs)
        self.generator, self.rate = generator, generator.choice([0.02, 0.05, 0.1, 0.25])
        self.faults, self.delivered = Counter(), defaultdict(list)
        self.partitions, self.answered = {}, defaultdict(set)

    def handle(self, node, message):
        """Note, from the nodes' side, each question that was answered."""
        self.partitions[identity_of(node).public.hex()] = node.config["partition-id"]
        reply = super().handle(node, message)
        if isinstance(reply_in(reply).result, m.Answer):
            question = request_in(message).order
            self.answered[question.attempt.round, question.attempt.phase].add(question.tickets)
        return reply

    def damaged(self, message, fault):
        message = parsed(serialised(message))
        packet = find_packet(message.content)
        parts = [bytearray(packet.head), bytearray(packet.body)]
        part = self.generator.choice([part for part in parts if part])
        position = self.generator.randrange(len(part))
        if fault.startswith("cut"):
            del part[position:]
        else:
            part[position] ^= 1 << self.generator.randrange(8)
        message.content[PACKET_RECORD] = packet_record(m.Packet(*map(bytes, parts)))
        return message

    def deliver(self, node, message):
        generator, earlier = self.generator, self.delivered[node.config["partition-id"]]
        earlier.append(parsed(serialised(message)))  # Flower reuses a message's config record.
        fault = generator.choice(FAULTS) if generator.random() < self.rate else "none"
        self.faults[fault] += 1
        if fault == "lose request":
            return []
        if fault in ("cut request", "corrupt request"):
            message = self.damaged(message, fault)
        if fault == "replay":
            self.handle(node, generator.choice(earlier))
        if fault in ("lose secrets", "lose all"):
            shutil.rmtree(folder_of(node) / ("blinder" if fault == "lose secrets" else ""), True)
        replies = [self.handle(node, message) for _ in range(1 + (fault == "double"))]
        if fault in ("restart", "reconnect"):
            node.online = False
            back = node.restart if fault == "restart" else lambda: setattr(node, "online", True)
            self.after(generator.uniform(0, 30), back)
        if fault in ("lose reply", "restart", "reconnect"):
            return []
        if fault in ("cut reply", "corrupt reply"):
            replies = [self.damaged(replies[0], fault)]
        delay = {"late": 30, "very late": 200}.get(fault, 0) * generator.random()
        return [(delay, reply) for reply in replies]


def good_models(toy, grid):
    """Return float64 FedAvg, for each round, of the cohort that the server reports."""
    models = {0: INITIAL}
    for journal in load_journals(storage.server_folder()):
        for entry in journal.rounds:
            if entry.cohort:
                members = [grid.partitions[identity] for identity in entry.cohort]
                assert len(members) >= journal.min_cohort
                models[entry.number] = toy.mean(entry.number, members)
    return models


def play(seed):
    generator = random.Random(seed)
    random.seed(seed)  # Flower samples nodes with it.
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
            result = train(grid, inner, rounds=ROUNDS, **options)
        except TrainingError as error:
            assert len(str(error).split()) > 5

    assert all(len(cohorts) == 1 for cohorts in grid.answered.values())
    models = good_models(toy, grid)
    for call in toy.calls:
        assert_same(call.received, models[max(n for n in models if n < call.round)])
    for server_round, model in toy.evaluated:
        assert_same(model, models[max(n for n in models if n <= server_round)])
    last = max(models)
    if result is not None:
        assert last > 0
        assert_same(load_model() if options["reveal"] == "never" else result.arrays, models[last])
    elif last:
        assert_recoverable(configs, options, last, models[last])
    return grid.faults, "error" if result is None else f"{len(models) - 1} rounds"


def assert_recoverable(configs, options, last, model):
    """After an error the checkpoint has the last good model, and a calm run hands it over."""
    [journal] = load_journals(storage.server_folder())
    folder = CheckpointFolder(storage.server_folder(), journal.training_id)
    saved = folder.load()
    folder.release()
    assert (saved.candidate or saved.good).round == last
    with MemoryGrid(Toy().app, configs) as grid:
        result = train(grid, rounds=last, resume=journal.training_id, **options)
    assert_same(load_model() if options["reveal"] == "never" else result.arrays, model)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 40)) for seed in range(1000)]
)
def test_a_run_ends_with_the_exact_mean_or_a_clear_error(seed, record_property):
    faults, ending = play(seed)
    record_property("ending", ending)
    record_property("faults", faults.total() - faults["none"])
