"""Check that no record changes another's output, which gradients alone cannot show.

Records can be mixed before the first trainable layer, or through a detached value or a buffer.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flower_ppfl.errors import ConfigError

FREEZE = (
    "Freeze such a layer and put it in eval mode, or replace it on the server and the nodes "
    "alike: opacus.validators.ModuleValidator.fix(model) turns BatchNorm into GroupNorm."
)

_Change = dict[Tensor, Tensor]
"""What a trial puts in the place of some inputs."""


class MixingProbe:
    """A forward hook that tries once whether a record's output depends on the other records."""

    def __init__(self, batch_size: int, batch_first: bool) -> None:
        self._size, self._axes = batch_size, (0,) if batch_first else (0, 1)
        # A late record shows mixing that only looks back, as a running sum does.
        self._kept = torch.tensor([0, batch_size - 2] if batch_size > 3 else [0])
        self._tries_left = 10
        self.passed = False

    def __call__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any
    ) -> None:
        if not self._tries_left or not (changes := self._changes(model, [*args, *kwargs.values()])):
            return
        self._tries_left, tries_left = 0, self._tries_left - 1  # The trials call this hook too.
        if any(all(same(old, new, 0) for old, new in change.items()) for change in changes):
            self._tries_left = tries_left
            return

        def run(change: _Change, layer: nn.Module = model) -> list[Tensor]:
            """Run the changed batch and then, if the model could remember it, the true one."""
            buffers = buffer_copies(model)
            outputs: list[Tensor] = []

            def note(_: nn.Module, __: Any, output: Any) -> None:
                outputs.extend(t.clone() for t in tensors_in(output) if self._size in t.shape)

            gpus = [t.device for t in changes[0] if t.is_cuda][:1]
            with torch.no_grad(), torch.random.fork_rng(gpus), layer.register_forward_hook(note):
                for each in [change, {}] if buffers else [change]:
                    torch.func.functional_call(
                        model,
                        buffers,
                        tuple(_copy(value, each) for value in args),
                        {key: _copy(value, each) for key, value in kwargs.items()},
                    )
            return outputs

        def mixes(layer: nn.Module, true: list[Tensor] | None = None) -> bool:
            true = true or run({}, layer)
            return not any(self._agree(true, run(change, layer)) for change in changes)

        true = run({})
        if true and not mixes(model, true):
            self.passed = True
        elif true and self._agree(true, run({})):  # Otherwise the model has randomness of its own.
            raise ConfigError(
                f"{describe(_innermost(model, mixes))} has an output for one record that depends "
                "on the other records of its batch, or of an earlier one, so clipping would not "
                f"bound a record's effect. The cause is in it, or just before it. {FREEZE}"
            )

    def _changes(self, model: nn.Module, inputs: list[Any]) -> list[_Change]:
        """Return a change of the other records for each way in which the inputs could hold them."""
        bags = any(isinstance(layer, nn.EmbeddingBag) for layer in model.modules())
        axes = {
            t: found[0]
            for t in inputs
            if isinstance(t, Tensor)
            and (found := [a for a in self._axes if t.shape[a : a + 1] == (self._size,)])
            # An EmbeddingBag's offsets are as long as the batch, and are no records.
            and not (bags and t.dim() == 1 and not t.is_floating_point())
        }
        if not axes:
            return []
        if all(t.shape.count(self._size) == 1 for t in axes):
            return [{t: self._replaced(t, axis) for t, axis in axes.items()}]
        # The window is as long as the batch, so later inputs may be masks that all records share.
        first = next(iter(axes))
        return [
            {first: self._replaced(first, axis)}
            for axis, length in enumerate(first.shape[:2])
            if length == self._size
        ]

    def _replaced(self, tensor: Tensor, axis: int) -> Tensor:
        """Return an input with its first record in the place of each that is not kept."""
        index = torch.zeros(self._size, dtype=torch.long)
        index[self._kept] = self._kept
        return tensor.detach().index_select(axis, index.to(tensor.device))

    def _agree(self, ones: list[Tensor], others: list[Tensor]) -> bool:
        """Whether the kept records have the same outputs, on an axis that could hold them."""
        return len(ones) == len(others) and all(
            any(
                _close(*(t.index_select(axis, self._kept.to(t.device)) for t in (one, other)))
                for axis, lengths in enumerate(zip(one.shape, other.shape, strict=False))
                if lengths == (self._size, self._size)
            )
            for one, other in zip(ones, others, strict=True)
        )


def describe(name: str) -> str:
    """Begin a sentence about a layer, whose name is empty if it is the whole model."""
    return f"The layer {name!r}" if name else "The model"


def _innermost(model: nn.Module, at_fault: Callable[[nn.Module], bool]) -> str:
    for name, child in model.named_children():
        if type(child).forward is nn.Module.forward or at_fault(child):  # A list never runs.
            inner = _innermost(child, at_fault)
            if inner or at_fault(child):
                return f"{name}.{inner}".rstrip(".")
    return ""


def _copy(value: Any, change: _Change) -> Any:
    if not isinstance(value, Tensor):
        return value
    return change.get(value, value).detach().contiguous().clone()


def buffer_copies(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


def _close(one: Tensor, other: Tensor) -> bool:
    if not (one.is_floating_point() and one.numel()):
        return same(one, other, 0)
    largest = float(one.nan_to_num(0, 0, 0).abs().max())
    return same(one, other, largest * max(1e-5, 4 * torch.finfo(one.dtype).eps))


def same(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return one.shape == other.shape and bool(
        torch.isclose(one, other.to(one), rtol=0, atol=tolerance, equal_nan=True).all()
    )
