"""The edge client's classifier training and scoring, on arrays."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from flower_ppfl.clients.privacy import dp_sgd_round
from flower_ppfl.errors import ConfigError
from flower_ppfl.quality import confusion_metrics

_Batch = tuple[torch.Tensor, torch.Tensor]
_SCORING_BATCH = 4096


def train(
    model: nn.Module,
    x: NDArray[Any],
    y: NDArray[Any],
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    momentum: float,
    proximal_mu: float = 0.0,
    class_weights: NDArray[Any] | None = None,
) -> float:
    """Train by mini-batch SGD, and return the last epoch's mean loss.

    Under a mod that is set to DP-SGD, its settings replace ``epochs`` and ``batch_size``. Without
    ``class_weights`` all classes weigh the same in total, and under DP-SGD all records do.
    """
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate, momentum=momentum)
    records = TensorDataset(*_tensors(model, x, y))
    source: AbstractContextManager[Iterable[_Batch]] = nullcontext(_Shuffled(records, batch_size))
    if private := dp_sgd_round.get():
        from flower_ppfl.clients.dp_sgd import private_batches  # It loads Opacus.

        source = private_batches(
            model, optimizer, records, max_physical_batch_size=256, proximal_mu=proximal_mu
        )
        epochs = private.settings.epochs
    elif proximal_mu:
        _pull_towards_start(optimizer, model, proximal_mu)
    weights = torch.tensor(_class_weights(y, class_weights, private=bool(private)))
    _train_mode(model)
    with source as batches:
        losses: list[float] = []
        for _ in range(epochs):
            losses.clear()
            for inputs, labels in batches:
                optimizer.zero_grad()
                each = cross_entropy(model(inputs), labels, reduction="none")
                loss = (each * weights.to(each)[labels]).mean()
                torch.autograd.backward(loss)
                optimizer.step()
                losses.append(loss.item())
    return sum(losses) / len(losses)


@torch.no_grad()
def score(
    model: nn.Module, x: NDArray[Any], y: NDArray[Any], classes: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the model's mean loss and its accuracy, and with ``classes`` its confusion matrix."""
    inputs, labels = _tensors(model.eval(), x, y)
    logits = torch.cat([model(batch) for batch in torch.split(inputs, _SCORING_BATCH)])
    guesses = logits.argmax(dim=1)
    scores = {
        "loss": cross_entropy(logits, labels).item(),
        "accuracy": int((guesses == labels).sum()) / len(labels),
    }
    if not (size := len(classes)):
        return scores
    if logits.shape[1] != size:
        raise ConfigError(
            f"The model has {logits.shape[1]} outputs, and the factory config {size} classes. "
            "Give the model one output for each class."
        )
    counts = torch.bincount(labels * size + guesses, minlength=size * size).reshape(size, size)
    return {**scores, **confusion_metrics(classes, counts.tolist())}


def _class_weights(y: NDArray[Any], given: NDArray[Any] | None, *, private: bool) -> NDArray[Any]:
    counts = np.bincount(y)
    if private:
        # A weight from the records would let one rescale the others. One above 1 would be clipped.
        return np.ones(len(counts)) if given is None else np.asarray(given / given.max())
    weights = 1 / np.maximum(counts, 1) if given is None else given
    return np.asarray(weights / weights[y].mean())


class _Shuffled:
    """Batches of nearly equal size, as a last batch of one record would break BatchNorm."""

    def __init__(self, records: TensorDataset, batch_size: int) -> None:
        self._inputs, self._labels = records.tensors
        self._batches = -(-len(records) // batch_size)

    def __iter__(self) -> Iterator[_Batch]:
        for rows in torch.randperm(len(self._labels)).tensor_split(self._batches):
            yield self._inputs[rows], self._labels[rows]


def _train_mode(module: nn.Module) -> None:
    """Switch to training, but leave a frozen part, such as a pretrained backbone, in its mode."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    if any(trainable) or not trainable:
        module.training = True
        for child in module.children():
            _train_mode(child)


def _tensors(model: nn.Module, x: NDArray[Any], y: NDArray[Any]) -> _Batch:
    like = next(model.parameters())
    return torch.tensor(x).to(like), torch.tensor(y, dtype=torch.int64, device=like.device)


def _pull_towards_start(optimizer: torch.optim.Optimizer, model: nn.Module, mu: float) -> None:
    """Add FedProx's term to the gradient, so that the reported loss is without it."""
    starts = {p: p.detach().clone() for p in model.parameters()}

    def add_term(*_: object) -> None:
        for p, start in starts.items():
            if p.grad is not None:
                p.grad.add_(p.detach() - start, alpha=mu)

    optimizer.register_step_pre_hook(add_term)
