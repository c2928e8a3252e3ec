"""A saved global model, run only on the inputs that it was trained on."""

import hashlib
from collections.abc import Mapping
from os.path import commonprefix
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

import flower_ppfl
from flower_ppfl.core.state.saved_models import find_model
from flower_ppfl.detection.network import FaultClassifier
from flower_ppfl.detection.sealed import MAX_CLASSES
from flower_ppfl.errors import ConfigError
from flower_ppfl.linear import LinearClassifier
from flower_ppfl.records import Factory

_EXCERPT = 60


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
        # A report needs one more class, for the records of a broken sensor.
        if not 2 <= len(factory.classes) < MAX_CLASSES:
            raise ConfigError(
                f"Detection needs 2 to {MAX_CLASSES - 1} classes. List them under [labels] in the "
                "factory's config, in the order of the model's outputs."
            )
        self.factory = factory
        found = find_model(model.expanduser())
        path, saved = found.path, found.inputs
        _require_same(saved, factory.inputs(), path)
        #: Whether the model says what its inputs are, so that the config could be checked.
        self.checked = saved.keys() >= factory.inputs().keys()
        arrays = flower_ppfl.load_model(path)
        self.digest = hashlib.sha256(b"".join(a.data for a in arrays.values())).hexdigest()
        self._network = _loaded(network, arrays.to_torch_state_dict(), factory).eval()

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
