"""FedAvg in one process, without Flower or encryption, for what encryption does not affect.

The devices, the store, the training loop and the noise mechanisms are the product's own.
"""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Context, RecordDict

from flower_ppfl.clients.privacy import Noise, protect
from flower_ppfl.core.protocol.outcome import Outcome
from flower_ppfl.demo import learning
from flower_ppfl.demo.factories import equip
from flower_ppfl.demo.split import Split
from flower_ppfl.noise import DpSgd
from flower_ppfl.records import Dataset, Factory, load_dataset, load_factory, parse_factory


def federate(
    data: Split, tables: Mapping[str, Any], rounds: int, start: torch.nn.Module, noise: Noise = None
) -> Iterator[torch.nn.Module]:
    """Yield each round's global model, for factories that all have the config ``tables``."""
    factory = parse_factory(tables)
    model = copy.deepcopy(start)
    with tempfile.TemporaryDirectory() as scratch:
        nodes = []
        for index, train in enumerate(data.train):
            folder = Path(scratch, str(index))
            equip(folder, tables, train)
            context = Context(1, index, {"ppfl-home": str(folder)}, RecordDict(), {})
            if table := load_factory(folder).dp_sgd:
                noise = DpSgd(epochs=factory.training.epochs, **table.model_dump())
            nodes.append((context, noise, load_dataset(folder)))
        for _ in range(rounds):
            outcomes = [
                protect(
                    partial(_train, model, factory, records),
                    noise=own_noise,
                    context=context,
                    training=True,
                    received=learning.arrays(model),
                    min_cohort=len(nodes),
                    training_id="experiment",
                )
                for context, own_noise, records in nodes
            ]
            model.load_state_dict(_mean(outcomes))
            yield model


def _train(start: torch.nn.Module, factory: Factory, records: Dataset) -> Outcome:
    model = learning.trained(start, factory, records)
    return Outcome(records.records, records.records, learning.arrays(model), {})


def _mean(outcomes: list[Outcome]) -> dict[str, torch.Tensor]:
    weights = [outcome.weight for outcome in outcomes]
    return {
        name: torch.from_numpy(np.average([o.arrays[name] for o in outcomes], 0, weights))
        for name in outcomes[0].arrays
    }
