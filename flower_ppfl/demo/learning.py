"""Training that needs no federation: the server's starting model, and one holder's own."""

import copy
from pathlib import Path

import torch

from flower_ppfl.clients import edge_training, starting_model
from flower_ppfl.clients.edge import train_round
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.demo.source import Source
from flower_ppfl.demo.split import FACTORIES, Examples
from flower_ppfl.detection.network import FaultClassifier
from flower_ppfl.linear import LinearClassifier
from flower_ppfl.records import Dataset, Factory
from flower_ppfl.records.dataset import load_references


def network_for(factory: Factory) -> FaultClassifier:
    block_means = factory.device_noise is not None and factory.device_noise.block > 1
    return FaultClassifier(len(factory.input_names), len(factory.classes), jitter=block_means)


def scaled(factory: Factory, examples: Examples) -> Dataset:
    return Dataset(factory.scale(examples.values), examples.labels, len(examples.labels))


def first_model(source: Source, factory: Factory, references: Path) -> torch.nn.Module:
    """Return the server's starting model, of the kind that suits the source's records."""
    return (
        linear(factory, references, FACTORIES) if source.bands else _pretrained(factory, references)
    )


def linear(factory: Factory, references: Path, nodes: int) -> LinearClassifier:
    state = starting_model(factory, references, nodes=nodes).to_torch_state_dict()
    return LinearClassifier.of(state, len(factory.input_names), len(factory.classes))


def _pretrained(factory: Factory, references: Path) -> FaultClassifier:
    """The model is public, so a fixed seed gives nothing away."""
    records = load_references(references, factory)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = FaultClassifier(len(factory.input_names), len(factory.classes))
        model.measure_scatter(torch.from_numpy(records.x), torch.from_numpy(records.y))
        edge_training.train(
            model, records.x, records.y, epochs=20, batch_size=32, learning_rate=0.02, momentum=0.9
        )
        start = network_for(factory)
    start.load_state_dict(model.state_dict())
    return start


def trained(
    start: torch.nn.Module, factory: Factory, records: Dataset, rounds: int = 1
) -> torch.nn.Module:
    """Return a copy of a model after some rounds of a factory's schedule, with no averaging."""
    model = copy.deepcopy(start)
    for _ in range(rounds):
        train_round(model, factory, records)
    return model


def arrays(model: torch.nn.Module) -> Arrays:
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def accuracy(model: torch.nn.Module, records: Dataset) -> float:
    return float(edge_training.score(model, records.x, records.y)["accuracy"])
