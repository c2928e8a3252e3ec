"""Training that needs no federation: the server's starting model, and one holder's own."""

from functools import partial

import torch

from flower_ppfl.clients import edge_training
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.demo.split import Examples
from flower_ppfl.detection.network import FaultClassifier
from flower_ppfl.records import Dataset, Factory


def network_for(factory: Factory) -> partial[FaultClassifier]:
    """Return what builds the model for a factory's records."""
    block_means = factory.device_noise is not None and factory.device_noise.block > 1
    return partial(
        FaultClassifier, len(factory.input_names), len(factory.classes), jitter=block_means
    )


def scaled(factory: Factory, examples: Examples) -> Dataset:
    return Dataset(factory.scale(examples.values), examples.labels, len(examples.labels))


def pretrain(factory: Factory, examples: Examples, seed: int = 0) -> FaultClassifier:
    """Return the server's starting model. It is public, so a fixed seed gives nothing away."""
    records = scaled(factory, examples)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = FaultClassifier(len(factory.input_names), len(factory.classes))
        model.measure_scatter(torch.from_numpy(records.x), torch.from_numpy(records.y))
        edge_training.train(
            model, records.x, records.y, epochs=20, batch_size=32, learning_rate=0.02, momentum=0.9
        )
    return model


def trained(
    start: torch.nn.Module, factory: Factory, records: Dataset, rounds: int = 1
) -> FaultClassifier:
    """Return a copy of a model after some rounds of a factory's schedule, with no averaging."""
    model = network_for(factory)()
    model.load_state_dict(start.state_dict())
    schedule = factory.training.model_dump(exclude={"server_sets_rate"})
    for _ in range(rounds):
        edge_training.train(model, records.x, records.y, **schedule)
    return model


def arrays(model: torch.nn.Module) -> Arrays:
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def accuracy(model: torch.nn.Module, records: Dataset) -> float:
    return float(edge_training.score(model, records.x, records.y)["accuracy"])
