"""Watch a train function for ways in which records could reach its reply around DP-SGD's noise."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from threading import get_ident
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from flower_ppfl.clients.dp_sgd_mixing import FREEZE, MixingProbe, buffer_copies, describe, same
from flower_ppfl.errors import ConfigError
from flower_ppfl.noise.reply import Model


class Guard:
    """Judges one round by what runs, changes and leaves. It keeps no copy of the model."""

    def __init__(self, received: Model) -> None:
        self._sent = {name: _digests(array) for name, array in received.items()}
        self._thread = get_ident()
        self._layers: set[nn.Module] = set()
        """All that ran, as a backbone need not be part of the model that is trained."""
        self._parameters: set[Tensor] = set()
        """Those of each model that entered `private_batches`."""
        self._noised: set[Tensor] = set()
        self._stepped_plainly: set[Tensor] = set()
        self._names: dict[nn.Module, str] = {}
        self._in_block = self._in_step = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Go around the whole train function."""
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_module_forward_pre_hook(self._before_layer),
        ):
            yield
        if self._stepped_plainly & self._parameters:
            raise ConfigError(
                "The model took an optimizer step without noise, so it stays on the node. Take "
                "every step inside private_batches, with the optimizer that you gave to it."
            )

    @contextmanager
    def block(self, model: nn.Module, batch_size: int, batch_first: bool) -> Iterator[None]:
        """Go around the body of `private_batches`."""
        self._layers.update(model.modules())
        self._names = {layer: name for name, layer in model.named_modules()}
        self._parameters.update(model.parameters())
        self._noised.update(p for p in model.parameters() if p.requires_grad)
        probe, buffers = MixingProbe(batch_size, batch_first), buffer_copies(model)
        self._in_block = True
        try:
            with model.register_forward_hook(probe, with_kwargs=True), _SeparateLosses():
                yield
        finally:
            self._in_block = False
        for name, buffer in model.named_buffers():
            if not (probe.passed or (name in buffers and same(buffer, buffers[name], 0))):
                raise ConfigError(
                    f"Training changed the buffer {name!r}, through which one record could act "
                    f"on others. {FREEZE}"
                )

    @contextmanager
    def noised_step(self) -> Iterator[None]:
        self._in_step = True
        try:
            yield
        finally:
            self._in_step = False

    def check_reply(self, reply: Model) -> None:
        """Refuse an array that has changed, if it is a tensor that no noised step wrote."""
        unnoised = defaultdict(list)
        buffers = (buffer for layer in self._layers for buffer in layer.buffers(recurse=False))
        for tensor in chain(buffers, self._parameters - self._noised, self._stepped_plainly):
            if tensor.layout is torch.strided and not tensor.is_meta:
                unnoised[tuple(tensor.shape)].append(tensor.detach())
        for name, array in reply.items():
            if array.shape not in unnoised or _digest(array) in self._sent[name]:
                continue
            replied = torch.tensor(array)
            if any(same(replied, t.to(replied), 0) for t in unnoised[array.shape]):
                raise ConfigError(
                    f"The array {name!r} has changed on the node, and not by DP-SGD's noised "
                    "steps, so the model stays here. Leave the array as it was sent, or out of the "
                    f"reply. If it holds a layer's running statistics: {FREEZE}"
                )

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        held = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        if not self._in_step:
            self._stepped_plainly |= held

    def _before_layer(self, layer: nn.Module, _: Any) -> None:
        if get_ident() != self._thread:  # PyTorch has one set of hooks for all threads.
            return
        self._layers.add(layer)
        if (
            self._in_block
            and isinstance(layer, _BatchNorm)
            and (layer.training or layer.running_mean is None)
        ):
            raise ConfigError(
                f"{describe(self._names.get(layer, type(layer).__name__))} is using the "
                f"statistics of its batch, which mixes records. {FREEZE} Note that model.train() "
                "takes frozen layers out of eval mode too."
            )


class _SeparateLosses(TorchFunctionMode):
    """Refuses PyTorch's losses where their mean divides by a figure from the batch's labels."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        result = func(*args, **options)
        if func in (cross_entropy, nll_loss) and options["reduction"] == "mean":
            labels = args[1]
            uneven = options["weight"] is not None or (labels == options["ignore_index"]).any()
            if uneven and result.requires_grad and not labels.is_floating_point():
                raise ConfigError(
                    "With class weights or ignored labels, this loss divides by a sum over the "
                    "batch's labels, so one record would rescale the others. Give it "
                    'reduction="none", and take .mean() of the result.'
                )
        return result


def _digest(array: NDArray[Any]) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def _digests(array: NDArray[Any]) -> set[bytes]:
    """Those of an array as it was sent, and as a model of lower precision would return it."""
    digests = {_digest(array)}
    if array.dtype.kind == "f":
        sent = torch.tensor(array)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            if dtype.itemsize < array.itemsize or dtype is torch.bfloat16:
                digests.add(_digest(sent.to(dtype).to(sent.dtype).numpy()))
    return digests
