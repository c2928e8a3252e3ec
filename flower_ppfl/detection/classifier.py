"""A saved global model, run only on the inputs that it was trained on."""

import hashlib
from collections.abc import Mapping
from os.path import commonprefix
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from flower_ppfl.core.ciphers import npy
from flower_ppfl.core.state.models import read_model
from flower_ppfl.core.state.saved_models import find_model
from flower_ppfl.detection.network import FaultClassifier
from flower_ppfl.detection.sealed import MAX_CLASSES, OTHER_CLASSES
from flower_ppfl.errors import ConfigError
from flower_ppfl.linear import LinearClassifier
from flower_ppfl.records import Factory

_EXCERPT = 60
_MOST_CLASSES = MAX_CLASSES - len(OTHER_CLASSES)


class Classifier:
    """Loads a model into its network, and refuses a factory config other than its own.

    Parameters
    ----------
    factory : Factory
        The factory's config, which names the signals, the steps and the classes.
    model : Path
        A saved model, or a node's folder for its newest one.
    network : torch.nn.Module, optional
        The module that the model's arrays belong to; by default one of our own.
    """

    def __init__(self, factory: Factory, model: Path, network: torch.nn.Module | None) -> None:
        if not 2 <= len(factory.classes) <= _MOST_CLASSES:
            raise ConfigError(
                f"Detection needs 2 to {_MOST_CLASSES} classes. List them under [labels] in the "
                "factory's config, in the order of the model's outputs."
            )
        self.factory = factory
        found = find_model(model.expanduser())
        _require_same(found.inputs, factory.inputs(), found.path)
        arrays = read_model(found.path)  # `load_model` would spend half a second importing Flower.
        parts = (part for array in arrays.values() for part in npy.parts(array))
        self.digest = hashlib.sha256(b"".join(parts)).hexdigest()
        state = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
        self._network = _loaded(network, state, factory).eval()

    def unseen_classes(self) -> list[str]:
        """Return the classes that the model is known never to have been trained on."""
        if not isinstance(self._network, LinearClassifier):
            return []
        return [self.factory.classes[index] for index in self._network.unseen_classes()]

    @torch.no_grad()
    def classify(self, records: NDArray[np.float32]) -> list[int]:
        """Return each record's index into the config's classes."""
        classes = len(self.factory.classes)
        try:
            scores = self._network(torch.from_numpy(records))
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


def _loaded(
    network: torch.nn.Module | None, state: Mapping[str, torch.Tensor], factory: Factory
) -> torch.nn.Module:
    if network is None:
        widths = len(factory.input_names), len(factory.classes)
        if LinearClassifier.holds(state):
            return LinearClassifier.of(state, *widths)
        network = FaultClassifier(*widths)
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise ConfigError(
            f"The saved model does not fit {type(network).__name__}. Name the module that it "
            f"was trained in with --network MODULE:NAME. {error}"
        ) from None
    return network


def _require_same(saved: Mapping[str, str], given: Mapping[str, str], path: Path) -> None:
    for key in ("classes", "signals", "steps", "bounds"):
        if key in saved and saved[key] != given[key]:
            at = len(commonprefix([saved[key], given[key]]))  # noqa: RUF071 (not paths)
            raise ConfigError(
                f"The {key} of the factory config are not those that {path} was trained with. "
                f"The model has {_excerpt(saved[key], at)}, and the config "
                f"{_excerpt(given[key], at)}. Restore the config, or train again."
            )


def _excerpt(text: str, at: int) -> str:
    start, end = max(0, at - _EXCERPT), at + _EXCERPT
    return repr("..." * (start > 0) + text[start:end] + "..." * (end < len(text)))
