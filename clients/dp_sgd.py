"""DP-SGD in a node's own training loop: Opacus's gradients, with secure noise and sampling."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from flower_ppfl.clients.dp_sgd_batches import Batches, Records
from flower_ppfl.clients.dp_sgd_rows import RowProbe
from flower_ppfl.clients.dp_sgd_step import NoisedStep
from flower_ppfl.clients.privacy import dp_sgd_round
from flower_ppfl.errors import ConfigError
from flower_ppfl.noise import checks

# Importing Opacus configures the root logger if it has no handler, which doubles Flower's log.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus.grad_sample import GradSampleHooks
    from opacus.layers.dp_rnn import DPRNNBase, RNNLinear
    from opacus.validators import ModuleValidator
finally:
    logging.root.removeHandler(_placeholder)


@contextmanager
def private_batches(
    model: nn.Module,
    optimizer: Optimizer,
    data: Dataset[Any] | DataLoader[Any],
    *,
    loss_reduction: Literal["mean", "sum"] = "mean",
    batch_first: bool = True,
    max_physical_batch_size: int | None = None,
    proximal_mu: float = 0.0,
) -> Iterator[Batches]:
    """Turn a training loop into DP-SGD, with the settings of the mod's ``noise=DpSgd(...)``.

    Entering charges one round to the node's ledger. Inside, ``optimizer.step()`` uses the clipped
    and noised gradient. On leaving, the model and the optimizer are plain again.

    Parameters
    ----------
    model : torch.nn.Module
        Its frozen layers stay in the mode that they are in.
    optimizer : torch.optim.Optimizer
        It holds all of the model's trainable parameters.
    data : Dataset or DataLoader
        The records. Of a DataLoader, only the data set and ``collate_fn`` are used.
    loss_reduction : {"mean", "sum"} (default: "mean")
        How the loss combines the records' losses. The budget holds even if this is mistaken.
    batch_first : bool (default: True)
        Whether the layers' inputs have the batch as their first dimension, or as their second.
    max_physical_batch_size : int, optional
        The most records in memory at once. A larger draw comes as several batches, and the
        optimizer steps only after the last of them.
    proximal_mu : float (default: 0)
        The weight of FedProx's term, which DP-SGD would drop from the loss.

    Yields
    ------
    batches : iterable
        Takes the DataLoader's place. Each pass is one epoch. All batches have one size: they are
        padded with records whose gradients are dropped.

    Examples
    --------
    >>> with private_batches(model, optimizer, loader) as batches:
    ...     for x, y in batches:
    ...         optimizer.zero_grad()
    ...         criterion(model(x), y).backward()
    ...         optimizer.step()
    """
    current = dp_sgd_round.get()
    if current is None:
        raise ConfigError(
            "private_batches works in a train function, on its own thread, in an app with "
            "BlindedPaillierMod(noise=DpSgd(...)). Add that option to the mod."
        )
    if loss_reduction not in ("mean", "sum"):
        raise ConfigError(f'loss_reduction is {loss_reduction!r}. Set it to "mean" or "sum".')
    checks.flag("batch_first", batch_first)
    checks.number("proximal_mu", proximal_mu, 0, 1e6)
    if max_physical_batch_size is not None:
        checks.count("max_physical_batch_size", max_physical_batch_size)
    parameters, records = _trainable(model, optimizer), Records(data)
    with _per_record_gradients(model, loss_reduction, batch_first) as hooks:
        # The true number of records would scale the noise, and so leak.
        expected = max(1, current.settings.sample_rate * current.charge(len(records)))
        step = NoisedStep(
            parameters,
            current.settings.clip_norm,
            current.multiplier,
            mean_over=expected if loss_reduction == "mean" else None,
            proximal_mu=proximal_mu,
        )
        batches = Batches(current, optimizer, step, records, max_physical_batch_size)
        rows = RowProbe(hooks, _hooked_layers(model, hooks), batches)
        with (
            current.guard.block(model, batches.size, batch_first),
            rows.watching(),
            batches.stepping(rows.end_batch),
        ):
            yield batches


def _hooked_layers(model: nn.Module, hooks: GradSampleHooks) -> dict[str, tuple[nn.Module, int]]:
    """Return the layers whose gradients Opacus splits, each with the axis that it splits."""
    hooked = set(hooks.iterate_submodules(model))
    return {
        name: (layer, 0 if hooks.batch_first or type(layer) is RNNLinear else 1)
        for name, layer in model.named_modules()
        if layer in hooked and not isinstance(layer, DPRNNBase)
    }


def _trainable(model: nn.Module, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    held = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
    if not trainable or set(trainable.values()) != held:
        raise ConfigError(
            "The optimizer must hold exactly the model's trainable parameters. Make it after any "
            "change of layers, and freeze the rest with requires_grad_(False)."
        )
    return trainable


@contextmanager
def _per_record_gradients(
    model: nn.Module, loss_reduction: str, batch_first: bool
) -> Iterator[GradSampleHooks]:
    # PyTorch warns that the first layer's input needs no gradient, which Opacus does not use.
    warnings.filterwarnings("ignore", "Full backward hook is firing", UserWarning)
    with ExitStack() as undo:
        for name, layer in model.named_modules():
            # After an error, what Opacus noted of a batch would be applied to the next round's.
            for note in {"activations", "max_batch_len"} - vars(layer).keys():
                undo.callback(vars(layer).pop, note, None)
            if getattr(layer, "inplace", None) is True:  # Backward hooks forbid it.
                undo.callback(setattr, layer, "inplace", True)
                vars(layer)["inplace"] = False
            if any(p.requires_grad for p in layer.parameters(recurse=False)):
                undo.callback(setattr, layer, "training", layer.training)
                layer.training = True  # Opacus skips it otherwise. Its children keep their modes.
                _require_support(name, layer)
        hooks = GradSampleHooks(
            model, batch_first=batch_first, loss_reduction=loss_reduction, strict=False
        )
        undo.callback(hooks.cleanup)
        yield hooks


def _require_support(name: str, layer: nn.Module) -> None:
    validate = ModuleValidator.VALIDATORS.get(type(layer))
    if problems := validate and validate(layer):
        raise ConfigError(
            f"Opacus cannot train the layer {name!r}. {' '.join(map(str, problems))} Freeze it in "
            "eval mode, or replace it on the server and the nodes alike, before you make the "
            "optimizer: opacus.validators.ModuleValidator.fix(model) does that."
        )
