"""The server's starting model for nodes that run `EdgeClient` with no model of their own."""

from os import PathLike

import numpy as np
from flwr.app import ArrayRecord

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.linear import MAX_NODES, MAX_REFERENCES, LinearClassifier
from flower_ppfl.noise import checks
from flower_ppfl.records import Factory, load_factory
from flower_ppfl.records.dataset import load_references


def starting_model(
    factory: Factory | str | PathLike[str],
    references: str | PathLike[str] | None = None,
    *,
    nodes: int = 3,
) -> ArrayRecord:
    """Return the built-in classifier, ready for a strategy's ``start``.

    Parameters
    ----------
    factory : Factory or path
        The config that the factories agreed on.
    references : path, optional
        A folder with a store of labelled records. They travel in the model, so every node reads
        them, and no epsilon covers them. Without them, the config's bounds scale the inputs.
    nodes : int (default: 3)
        About how many nodes train in a round. It sets DP-SGD's rate, and never its noise.

    Examples
    --------
    >>> strategy.start(grid, starting_model("factory.toml", "references", nodes=5), num_rounds=20)
    """
    nodes = checks.count("nodes", nodes, high=MAX_NODES)
    factory = factory if isinstance(factory, Factory) else load_factory(factory)
    if not factory.devices or len(factory.classes) < 2:
        raise ConfigError("List the devices and two or more [labels] classes in the config.")
    if references is not None:
        records = load_references(references, factory)
        x, y = records.x, records.y
    elif all(device.bounds for device in factory.devices):
        x, y = np.empty((0, len(factory.input_names)), np.float32), np.empty(0, np.int64)
    else:
        raise ConfigError(
            "Nothing says how to scale the inputs. Give starting_model reference records, or give "
            "each device its bounds in the factory config."
        )
    if len(y) > MAX_REFERENCES:
        raise DataError(
            f"{references} has {len(y):,} reference records, and a model carries at most "
            f"{MAX_REFERENCES:,}. Store fewer: ten of each class will do."
        )
    return ArrayRecord(LinearClassifier(x, y, len(factory.classes), nodes).state_dict())
