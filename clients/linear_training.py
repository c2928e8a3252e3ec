"""One round of the built-in classifier's training. Nothing in it is left to tune."""

import math
import secrets
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax
from torch import nn
from torch.utils.data import TensorDataset

from flower_ppfl.clients.privacy import DpSgdRound, dp_sgd_round
from flower_ppfl.linear import LinearClassifier
from flower_ppfl.noise import Account, DpSgd
from flower_ppfl.records import Dataset

_Floats = NDArray[np.float64]

_STEPS, _RATE, _MOMENTUM = 50, 4.0, 0.9
# Under DP-SGD, an error of this length already gives a record its whole say.
_ERROR_CLIP = 0.1
# How far all of a training's noise may move a weight.
_NOISE_IN_WEIGHT = 4.0
# The largest rate on the mean gradient, and the momentum where the noise would allow more.
_PRIVATE_RATE, _PRIVATE_MOMENTUM = 50.0, 0.8
_PHYSICAL_BATCH = 4096


def one_full_step(settings: DpSgd) -> DpSgd:
    """Spend a budget as this classifier does: each round is one step on all records."""
    return replace(settings, epochs=1, sample_rate=1.0, clip_norm=1.0)


def train(model: LinearClassifier, records: Dataset, class_weights: _Floats | None) -> float:
    """Train for a round, and return the mean loss. DP-SGD has none to report."""
    x = model.unit_records(records.x)
    if private := dp_sgd_round.get():
        weights = np.ones(len(model.weight)) if class_weights is None else class_weights
        _private_step(model, x, records.y, weights / weights.max(), private)
        return math.nan
    # A row may be the mean of a block, and then stands for as many records.
    counts = np.repeat([records.records / len(x), 1], [len(x), len(model.references)])
    x = np.vstack([x, model.references])
    y = np.concatenate([records.y, model.reference_labels.numpy()])
    shares = (
        counts / np.bincount(y, counts)[y] if class_weights is None else counts * class_weights[y]
    )
    shares /= shares.sum()
    weight = _array(model.weight)
    velocity = np.zeros_like(weight)
    for step in range(_STEPS):
        velocity = _MOMENTUM * velocity + _errors(weight, x, y).T * shares @ x
        weight -= _RATE * (1 - step / _STEPS) * velocity
    model.weight.data.copy_(torch.from_numpy(weight))
    return float(-log_softmax(x @ weight.T, axis=1)[np.arange(len(y)), y] @ shares)


def mark_seen(model: LinearClassifier, labels: NDArray[np.int64]) -> None:
    """Note in the model which classes this node has. It has no noise, so not under any."""
    for label in np.unique(labels).tolist():
        if not model.seen[label]:
            # With a fixed mark, the mean and the public weights would tell which nodes made it.
            model.seen[label] = secrets.SystemRandom().uniform(0.01, 1)
    model.seen[-1] = 1


def _private_step(
    model: LinearClassifier,
    x: _Floats,
    y: NDArray[np.int64],
    class_weights: _Floats,
    private: DpSgdRound,
) -> None:
    """Take the step that all nodes' noised sums would give, if all were like this node's.

    Only `_noised_gradient` sees the records. The rest uses public figures, so the server's number
    of nodes and its reference records can spoil the model, but not the privacy.
    """
    start, nodes = _array(model.weight), int(model.nodes)
    gradient = nodes * _noised_gradient(start, x, y, class_weights)
    assert private.size
    steps = private.settings.rounds
    [done] = (
        statement.rounds_used - 1
        for statement in private.ledger.statements(private.run)
        if statement.account is Account.DP_SGD
    )
    # The deviation of the nodes' sum, if they spent their budgets on one step.
    noise = private.multiplier * math.sqrt(nodes / steps)
    # The references have no noise, and keep it from wiping out a rare class.
    labels = model.reference_labels.numpy()
    counts = np.bincount(labels)
    weights = (1 + noise) * len(labels) / (np.count_nonzero(counts) * counts[labels])
    errors = _errors(start, model.references, labels)
    errors /= np.maximum(np.linalg.norm(errors, axis=1, keepdims=True), _ERROR_CLIP)
    gradient += errors.T * weights @ model.references

    # Class weights are taken to be the inverses of the classes' shares.
    total = nodes * private.size / np.mean(1 / class_weights) + weights.sum()
    noise_allows, records_allow = _NOISE_IN_WEIGHT / (noise * steps), _PRIVATE_RATE / total
    rate = min(noise_allows, records_allow * (1 - done / steps))
    momentum = min(_PRIVATE_MOMENTUM, max(0, 1 - records_allow / noise_allows))
    moved = start - rate * gradient + momentum * (start - _array(model.previous_weight))
    model.previous_weight.copy_(model.weight.data)
    model.weight.data.copy_(torch.from_numpy(moved))


def _noised_gradient(
    weight: _Floats, x: _Floats, y: NDArray[np.int64], class_weights: _Floats
) -> _Floats:
    """Return the noised sum of the records' gradients, each of length 1 at most."""
    from flower_ppfl.clients.dp_sgd import private_batches  # It loads Opacus.

    layer = nn.Linear(x.shape[1], len(weight), bias=False, dtype=torch.float64)
    layer.weight.data.copy_(torch.from_numpy(weight))
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    records = TensorDataset(*map(torch.tensor, (x, np.eye(len(weight))[y], class_weights[y])))
    with private_batches(
        layer, optimizer, records, loss_reduction="sum", max_physical_batch_size=_PHYSICAL_BATCH
    ) as batches:
        for inputs, targets, weights in batches:
            optimizer.zero_grad()
            logits = layer(inputs)
            errors = logits.detach().softmax(dim=1) - targets
            clipped = errors / errors.norm(dim=1, keepdim=True).clamp(min=_ERROR_CLIP)
            (logits * clipped * weights[:, None]).sum().backward()
            optimizer.step()
    return weight - _array(layer.weight)


def _errors(weight: _Floats, x: _Floats, y: NDArray[Any]) -> _Floats:
    errors: _Floats = softmax(x @ weight.T, axis=1)
    errors[np.arange(len(y)), y] -= 1
    return errors


def _array(tensor: torch.Tensor) -> _Floats:
    return tensor.detach().numpy().astype(np.float64)
