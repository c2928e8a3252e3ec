"""FedAvg in one process, without Flower or encryption, for what encryption does not affect.

The devices, the store, the training, the ledger and the samplers are the product's own.
"""

import copy
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from flwr.app import Context, RecordDict

from flower_ppfl.clients.linear_training import one_full_step
from flower_ppfl.clients.privacy import Noise, protect
from flower_ppfl.core.protocol.outcome import Outcome
from flower_ppfl.demo import learning
from flower_ppfl.demo.factories import equip, store_references
from flower_ppfl.demo.scenario import REFERENCES, Scenario
from flower_ppfl.demo.split import Split, pooled
from flower_ppfl.linear import LinearClassifier
from flower_ppfl.noise import DpSgd
from flower_ppfl.records import Dataset, Factory, load_dataset, load_factory, parse_factory

Start = Callable[[Factory, Path], torch.nn.Module]
"""Makes the starting model from a config and a folder of reference records."""


def accuracies(
    data: Split, tables: Mapping[str, Any], scenario: Scenario, start: Start, draws: int
) -> list[float]:
    """Train so many times with fresh noise, and score each final model on all test records."""
    factory, found = parse_factory(tables), []
    test = learning.scaled(factory, pooled(data.test))
    with tempfile.TemporaryDirectory() as scratch:
        store_references(Path(scratch, REFERENCES), tables, data.server)
        first = start(factory, Path(scratch, REFERENCES))
        for draw in range(draws):
            if not draw or factory.device_noise:
                folders = [Path(scratch, str(draw), str(n)) for n in range(len(data.train))]
                for folder, train in zip(folders, data.train, strict=True):
                    equip(folder, tables, train)
            found.append(learning.accuracy(_federate(folders, first, scenario, str(draw)), test))
    return found


def spread(runs: Sequence[float]) -> str:
    """Return the mean in percent, with the range of several runs."""
    mean = f"{100 * fmean(runs):.1f}"
    return f"{mean} ({100 * min(runs):.1f} to {100 * max(runs):.1f})" if runs[1:] else mean


def _federate(
    folders: Sequence[Path], start: torch.nn.Module, scenario: Scenario, training_id: str
) -> torch.nn.Module:
    model, nodes = copy.deepcopy(start), []
    for index, folder in enumerate(folders):
        factory = load_factory(folder)
        noise: Noise = scenario.update_noise()
        if factory.dp_sgd:
            noise = DpSgd(epochs=factory.training.epochs, **factory.dp_sgd.model_dump())
            noise = one_full_step(noise) if isinstance(model, LinearClassifier) else noise
        context = Context(1, index, {"ppfl-home": str(folder)}, RecordDict(), {})
        nodes.append((partial(_train, model, factory, load_dataset(folder)), noise, context))
    for _ in range(scenario.rounds):
        outcomes = [
            protect(
                train,
                noise=noise,
                context=context,
                training=True,
                received=learning.arrays(model),
                min_cohort=len(nodes),
                training_id=training_id,
            )
            for train, noise, context in nodes
        ]
        model.load_state_dict(_mean(outcomes))
    return model


def _train(start: torch.nn.Module, factory: Factory, records: Dataset) -> Outcome:
    model = learning.trained(start, factory, records)
    return Outcome(records.records, records.records, learning.arrays(model), {})


def _mean(outcomes: list[Outcome]) -> dict[str, torch.Tensor]:
    weights, mean = [outcome.weight for outcome in outcomes], {}
    for name, first in outcomes[0].arrays.items():
        average = np.average([outcome.arrays[name] for outcome in outcomes], 0, weights)
        mean[name] = torch.from_numpy(average if first.dtype.kind == "f" else np.rint(average))
    return mean
