"""Run a node's saved global model on fresh readings, none of which is stored."""

import hashlib
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord

import flower_ppfl
from flower_ppfl.detection.network import FaultClassifier
from flower_ppfl.detection.sealed import MAX_CLASSES, MAX_RECORDS, Findings
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import Factory, ReadOptions, model_inputs


def detect(
    readings: Path,
    factory: Factory,
    model: Path,
    network: torch.nn.Module | None = None,
    options: ReadOptions | None = None,
) -> Findings:
    """Classify each record of a file.

    Parameters
    ----------
    readings : Path
        A file that ``flower-ppfl ingest`` would take. It goes through the same steps, unnoised.
    factory : Factory
        The factory's config, which names the signals, the steps and the classes.
    model : Path
        A saved model, or a node's folder for its newest one.
    network : torch.nn.Module, optional
        The module that the model's arrays belong to; by default the demo's fault classifier.
    options : ReadOptions, optional
        What the file does not say about itself.
    """
    if not 2 <= len(factory.classes) <= MAX_CLASSES:
        raise ConfigError(
            f"Detection needs 2 to {MAX_CLASSES} classes. List them under [labels] in the "
            "factory's config, in the order of the model's outputs."
        )
    if network is None:
        network = FaultClassifier(len(factory.input_names), len(factory.classes))
    arrays = flower_ppfl.load_model(model)
    _load(network, arrays)
    places: list[str] = []
    verdicts: list[int] = []
    for inputs in model_inputs(factory, readings, options):
        verdicts += _classify(network, torch.from_numpy(inputs.x), len(factory.classes))
        if inputs.times is None:
            places += [f"sample {position}" for position in inputs.positions]
        else:
            places += np.datetime_as_string(inputs.times, timezone="UTC").tolist()
        if len(verdicts) > MAX_RECORDS:
            raise DataError(f"A report holds {MAX_RECORDS:,} records at most. Split {readings}.")
    if not verdicts:
        raise DataError(f"{readings} is too short for one record. Collect at least one window.")
    return Findings(int(time.time()), _digest(arrays), list(factory.classes), places, verdicts)


def _load(network: torch.nn.Module, arrays: ArrayRecord) -> None:
    try:
        network.load_state_dict(arrays.to_torch_state_dict())
    except RuntimeError as error:
        raise ConfigError(
            f"The saved model does not fit {type(network).__name__}. Name the module that it was "
            f"trained in with --network MODULE:NAME. {error}"
        ) from None
    network.eval()


@torch.no_grad()
def _classify(network: torch.nn.Module, records: torch.Tensor, classes: int) -> list[int]:
    try:
        scores = network(records)
    except RuntimeError as error:
        raise ConfigError(
            f"The network cannot take the {records.shape[1]} inputs that the factory's config "
            f"gives. Use the config that it was trained with. {error}"
        ) from None
    if scores.shape != (len(records), classes) or not scores.isfinite().all():
        raise ConfigError(
            f"The network does not give one finite score for each of the config's {classes} "
            "classes. Use the config that it was trained with."
        )
    verdicts: list[int] = scores.argmax(1).tolist()
    return verdicts


def _digest(arrays: ArrayRecord) -> str:
    return hashlib.sha256(b"".join(array.data for array in arrays.values())).hexdigest()
