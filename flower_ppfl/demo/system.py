"""The whole system from sensor to report, in the folder that ``FLOWER_PPFL_HOME`` names."""

import copy
from pathlib import Path

import torch

from flower_ppfl import load_model
from flower_ppfl.audit import anchor
from flower_ppfl.core import storage
from flower_ppfl.demo import DELTA, learning, oversight, training
from flower_ppfl.demo.factories import equip, factory_folders, store_references
from flower_ppfl.demo.narrator import Narrator
from flower_ppfl.demo.scenario import REFERENCES, Scenario
from flower_ppfl.demo.source import Source
from flower_ppfl.demo.split import Split, pooled
from flower_ppfl.detection.centre import default_roster
from flower_ppfl.records import Dataset, Factory, load_dataset, parse_factory
from flower_ppfl.report.page import render
from flower_ppfl.report.summary import DemoSummary


def run_demo(
    scenario: Scenario, source: Source, data: Split, narrator: Narrator
) -> tuple[DemoSummary, Path]:
    """Run every step, and return the results and the path of the report."""
    torch.set_num_threads(1)  # The model is too small to gain from more.
    factory = parse_factory(scenario.factory_config(source))
    test = learning.scaled(factory, pooled(data.test))
    first = next(iter(factory_folders()))

    with narrator.step("Devices record into five factories' databases"):
        _collect(scenario, source, data, narrator)
    with narrator.step("Each factory anchors its records on the chain"):
        roots = [root for folder in factory_folders().values() for root in anchor(folder)]
        narrator.say(f"{len(roots)} Merkle roots, one a factory and hour, on an embedded chain.")
    with narrator.step("The server makes a starting model, and each factory tries alone"):
        narrator.say(f"The server has {len(data.server.labels)} public reference records.")
        narrator.say(f"Accuracy on all factories' {len(test):,} test records:")
        start = learning.first_model(source, factory, storage.home() / REFERENCES)
        starting_accuracy = learning.accuracy(start, test)
        narrator.accuracy("starting model", starting_accuracy)
        lone = parse_factory(scenario.alone().factory_config(source))
        alone = _train_alone(start, lone, scenario.rounds, test, narrator)
    with narrator.step("The factories train together under blinded Paillier"):
        narrator.say("Starting Flower's simulation engine and making the keys.")
        journal = training.train_together(scenario, start, narrator)
        narrator.say(training.server_received(journal))
    with narrator.step("The contract pays each factory its weight in each round"):
        balances = oversight.show_rewards(narrator)
    with narrator.step("An auditor checks a factory's records against the chain"):
        audited_records, edit_caught = oversight.dispute(first, narrator)
    with narrator.step("A factory looks for faults, and reports to the centre"):
        detected = oversight.detect_fault(first, source, narrator)

    final = copy.deepcopy(start)
    final.load_state_dict(load_model(factory_folders()[first]).to_torch_state_dict())
    noised = scenario.noise != "none"
    summary = DemoSummary(
        run_id=journal.run_id,
        data=source.description,
        noise=scenario.noise,
        epsilon=scenario.epsilon if noised else None,
        delta=DELTA if noised else None,
        protects=scenario.protects(),
        does_not_protect=scenario.does_not_protect(),
        accuracy=learning.accuracy(final, test),
        starting_accuracy=starting_accuracy,
        accuracy_by_round=[training.accuracy_of(one) for one in journal.rounds if one.number],
        accuracy_alone=alone,
        server_received=training.server_received(journal),
        balances=balances,
        audited_records=audited_records,
        edit_caught=edit_caught,
        detected=detected,
    )
    summary.save(storage.home())
    report = storage.home() / "report.html"
    with storage.atomic_file(report) as file:
        file.write(render(journal, roster=default_roster()).encode())
    return summary, report


def training_records(data: Split) -> dict[str, int]:
    return dict(zip(factory_folders(), (len(part.labels) for part in data.train), strict=True))


def _collect(scenario: Scenario, source: Source, data: Split, narrator: Narrator) -> None:
    tables = scenario.factory_config(source)
    store_references(storage.home() / REFERENCES, tables, data.server)
    for folder, train, test in zip(factory_folders().values(), data.train, data.test, strict=True):
        equip(folder, tables, train, test)
    narrator.say(f"Data: {source.description}.")
    counts = ", ".join(f"{count:,}" for count in training_records(data).values())
    narrator.say(
        f"The factories have {counts} training records, of which no two share a sample, and "
        f"{len(test.labels):,} test records each."
    )
    if scenario.noise == "device":
        means = len(load_dataset(folder))
        narrator.say(f"Of the training records, a database gets only {means} noised means.")
    narrator.say(f"Protected: {scenario.protects()}")
    narrator.say(f"Not protected: {scenario.does_not_protect()}")


def _train_alone(
    start: torch.nn.Module, factory: Factory, rounds: int, test: Dataset, narrator: Narrator
) -> dict[str, float]:
    accuracies = {}
    for name, folder in factory_folders().items():
        model = learning.trained(start, factory, load_dataset(folder), rounds)
        accuracies[name] = learning.accuracy(model, test)
        narrator.accuracy(f"{name} alone", accuracies[name])
    return accuracies
