"""The demo's federated training, as seen from outside the simulation."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict

import torch
from rich.filesize import decimal

from flower_ppfl.core import storage
from flower_ppfl.core.state.journal import Journal, RoundEntry, load_journals
from flower_ppfl.core.state.models import write_model
from flower_ppfl.demo import learning
from flower_ppfl.demo.narrator import Narrator
from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.split import FACTORIES
from flower_ppfl.demo.superlink import command_for
from flower_ppfl.demo.supervisor import LOG_NAME, require_success, supervised
from flower_ppfl.errors import TrainingError
from flower_ppfl.linear import LinearClassifier


def train_together(scenario: Scenario, start: torch.nn.Module, narrator: Narrator) -> Journal:
    """Run the simulation, tell of each round as it ends, and return the server's journal."""
    model = storage.server_folder() / "starting-model.npz"
    write_model(model, b"", learning.arrays(start))
    run_config = asdict(scenario) | {"starting-model": str(model)}
    client = "client" if isinstance(start, LinearClassifier) else "network_client"
    command = command_for("flower_ppfl.demo.federation", FACTORIES, run_config, client)
    with supervised(command, storage.home()) as child:
        for entry in _finished_rounds(child):
            label = f"round {entry.number}/{scenario.rounds}"
            if (share := accuracy_of(entry)) is None:
                narrator.say(f"{label} failed: {entry.failure or 'nobody evaluated it'}")
            else:
                narrator.accuracy(label, share, f"{len(entry.cohort)} factories")
        require_success(child, storage.home())
    [journal] = load_journals(storage.server_folder())
    if any(entry.number and len(entry.cohort) < FACTORIES for entry in journal.rounds):
        raise TrainingError(
            "A factory missed a round, which should not happen on one machine. "
            f"The reason is in {storage.home() / LOG_NAME}."
        )
    return journal


def accuracy_of(entry: RoundEntry) -> float | None:
    share = entry.metrics.get("evaluate", {}).get("accuracy")
    return share if isinstance(share, float) else None


def server_received(journal: Journal) -> str:
    steps = [step for entry in journal.rounds for step in entry.steps]
    uploads = sum(len(entry.cohort) for entry in journal.rounds)
    return (
        f"The server received {decimal(sum(step.bytes_received for step in steps))}: {uploads} "
        f"blinded uploads of {journal.parameters:,} parameters under a {journal.key_bits}-bit "
        "Paillier key, with their weights, and the blinded metrics. It could read only the "
        "weights and the mean of the metrics, and it holds the model as ciphertext."
    )


def _finished_rounds(child: subprocess.Popen[bytes]) -> Iterator[RoundEntry]:
    told = 0
    while True:
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.5)
        for journal in load_journals(storage.server_folder()):
            for entry in journal.rounds:
                if entry.number > told and (entry.failure or "evaluate" in entry.metrics):
                    told = entry.number
                    yield entry
        if child.returncode is not None:
            return
