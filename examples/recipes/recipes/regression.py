"""A linear regression whose sites disagree, for SCAFFOLD and QFedAvg."""

import numpy as np
from flwr.app import Context
from numpy.typing import NDArray

Vector = NDArray[np.float64]

FEATURES, STEPS, LEARNING_RATE = 3, 10, 0.05


def fit(context: Context, weights: Vector, correction: Vector | float = 0) -> tuple[Vector, float]:
    """Return the weights after some steps on the site's data, and the loss before them."""
    site = int(context.node_config["partition-id"])
    x = np.random.default_rng(site).normal(0, 1 + site / 2, (100, FEATURES))
    y = x @ (np.array([2, -3, 0.5]) + site)
    loss = float(np.mean((x @ weights - y) ** 2) / 2)
    for _ in range(STEPS):
        weights = weights - LEARNING_RATE * (x.T @ (x @ weights - y) / len(y) + correction)
    return weights, loss
