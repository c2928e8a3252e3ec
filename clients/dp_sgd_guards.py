"""Watch a train function for ways in which records could reach its reply around DP-SGD's noise."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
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

from flower_ppfl.errors import ConfigError
from flower_ppfl.noise.reply import Model

_FREEZE = (
    "Freeze such a layer and put it in eval mode, or replace it on the server and the nodes "
    "alike: opacus.validators.ModuleValidator.fix(model) turns BatchNorm into GroupNorm."
)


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
        self._parameters.update(model.parameters())
        self._noised.update(p for p in model.parameters() if p.requires_grad)
        probe, buffers = _Probe(batch_size, batch_first), _copies(model)
        self._in_block = True
        try:
            with model.register_forward_hook(probe, with_kwargs=True), _SeparateLosses():
                yield
        finally:
            self._in_block = False
        for name, buffer in model.named_buffers():
            if not (probe.passed or (name in buffers and _same(buffer, buffers[name], 0))):
                raise ConfigError(
                    f"Training changed the buffer {name!r}, through which one record could act "
                    f"on others. {_FREEZE}"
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
            if any(_same(replied, t.to(replied), 0) for t in unnoised[array.shape]):
                raise ConfigError(
                    f"The array {name!r} has changed on the node, and not by DP-SGD's noised "
                    "steps, so the model stays here. Leave the array as it was sent, or out of the "
                    f"reply. If it holds a layer's running statistics: {_FREEZE}"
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
                "A BatchNorm layer is using the statistics of its batch, which mixes records. "
                f"{_FREEZE} Note that model.train() takes frozen layers out of eval mode too."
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


class _Probe:
    """A forward hook that tries once whether a record's output depends on the other records."""

    def __init__(self, batch_size: int, batch_first: bool) -> None:
        self._size, self._axes = batch_size, (0,) if batch_first else (0, 1)
        self._tries_left = 10
        self.passed = False

    def __call__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any
    ) -> None:
        inputs = [*args, *kwargs.values()]
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        # With two axes of the batch's size, there is no telling which holds the records.
        if not self._tries_left or any(t.shape.count(self._size) > 1 for t in tensors):
            return
        batched = [t for t in tensors if self._axis(t) is not None]
        if not batched:
            return
        self._tries_left, tries_left = 0, self._tries_left - 1  # The trials call this hook too.
        if all(_same(t, self._first_only(t), 0) for t in batched):
            self._tries_left = tries_left
            return

        def first_outputs(change: Callable[[Any], Any]) -> list[Tensor]:
            """Run the changed batch and then, if the model could remember it, the true one."""
            buffers = _copies(model)
            with torch.no_grad(), torch.random.fork_rng(_gpus(batched[0])):
                outputs = [
                    torch.func.functional_call(
                        model, buffers, tuple(map(f, args)), {k: f(v) for k, v in kwargs.items()}
                    )
                    for f in ([change, _copy] if buffers else [change])
                ]
            return [
                t.select(t.shape.index(self._size), 0)
                for t in _tensors(outputs)
                if t.shape.count(self._size) == 1
            ]

        true, again, changed = map(first_outputs, (_copy, _copy, self._first_only))
        if true and _all_close(true, again):  # Otherwise the model has randomness of its own.
            if not _all_close(true, changed):
                raise ConfigError(
                    "The model's output for one record depends on the other records of its batch, "
                    f"or of an earlier one, so clipping would not bound its effect. {_FREEZE}"
                )
            self.passed = True

    def _axis(self, value: Any) -> int | None:
        shape = value.shape if isinstance(value, Tensor) else ()
        return next((a for a in self._axes if shape[a : a + 1] == (self._size,)), None)

    def _first_only(self, value: Any) -> Any:
        """Return an input with its first record in the place of every other."""
        axis = self._axis(value)
        return _copy(value if axis is None else value.narrow(axis, 0, 1).expand_as(value))


def _gpus(tensor: Tensor) -> list[torch.device]:
    return [tensor.device] if tensor.is_cuda else []


def _copy(value: Any) -> Any:
    return value.detach().contiguous().clone() if isinstance(value, Tensor) else value


def _copies(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _all_close(ones: list[Tensor], others: list[Tensor]) -> bool:
    def tolerance(tensor: Tensor) -> float:
        if not (tensor.is_floating_point() and tensor.numel()):
            return 0
        largest = float(tensor.nan_to_num(0, 0, 0).abs().max())
        return largest * max(1e-5, 4 * torch.finfo(tensor.dtype).eps)

    return len(ones) == len(others) and all(
        _same(one, other, tolerance(one)) for one, other in zip(ones, others, strict=True)
    )


def _same(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return one.shape == other.shape and bool(
        torch.isclose(one, other.to(one), rtol=0, atol=tolerance, equal_nan=True).all()
    )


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
