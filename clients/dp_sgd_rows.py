"""Check that each row of a layer's gradient is one record's, since DP-SGD clips by row."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flower_ppfl.clients.dp_sgd_batches import Batches
from flower_ppfl.clients.dp_sgd_mixing import describe, tensors_in
from flower_ppfl.errors import ConfigError

_SUMS = (torch.sum, torch.mean, Tensor.sum, Tensor.mean)
_REMEDY = (
    "Give it the records in their order, as the first dimension of its input, or as the second "
    "with batch_first=False. Repeat an input that all records share for each of them, as in "
    "positions.expand(len(x), -1), and pad sequences instead of packing them. Or freeze the layer."
)


class _Call(NamedTuple):
    layer: str
    output: Tensor
    axis: int
    """Where Opacus takes the records to be."""


class RowProbe(TorchFunctionMode):
    """Sends some records' terms of the loss back alone, and requires the other rows to stay zero.

    A term is a tensor that is reduced to one number on the way to the loss. Starting there, and
    not at the model's output, covers what the loop does between the two. The probe uses the
    loop's own graph, so it runs no layer again and writes no gradient.
    """

    def __init__(
        self, hooks: Any, layers: dict[str, tuple[nn.Module, int]], batches: Batches
    ) -> None:
        super().__init__()
        self._hooks, self._layers, self._batches = hooks, layers, batches
        self._size = batches.size
        self._unproven = set(layers) if self._size > 1 else set()
        """The layers that no probe's gradient has reached. Each batch is probed until none is."""
        self._calls: list[_Call] = []
        self._summed: dict[Tensor, Tensor] = {}
        self._of_losses: set[Tensor] = set()
        """Tensors made of single numbers, such as a stack of losses. They are no terms."""
        self._reached: set[str] = set()
        self._probed = self._busy = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Go around the body of `private_batches`."""
        with ExitStack() as undo:
            undo.callback(self._forget)
            for name, (layer, axis) in self._layers.items():
                undo.enter_context(layer.register_forward_hook(partial(self._note, name, axis)))
            with self:
                yield

    def end_batch(self) -> None:
        """Refuse a batch that needed the probe and went around it."""
        if self._unproven and not self._probed:
            raise ConfigError(
                "DP-SGD found no loss that is a mean or a sum over the batch. Compute one for each "
                "record, take .mean() or .sum(), and call backward(), on the loop's own thread."
            )
        self._unproven -= self._reached
        self._forget()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Opacus reruns a layer that it has no rule for under vmap, with a loss of its own.
        if not self._calls or self._busy or torch._C._are_functorch_transforms_active():
            return func(*args, **(kwargs or {}))
        if func in (Tensor.backward, torch.autograd.backward):  # It may start from the terms.
            self._probe([t for t in tensors_in(args[0]) if t.numel() > 1])
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.grad_fn:
            terms = [
                t
                for t in tensors_in([args, kwargs])
                if t.requires_grad and t.numel() > 1 and t not in self._of_losses
            ]
            if not terms and result.numel() > 1 and result.numel() % self._size:
                self._of_losses.add(result)  # It has no room for a row for each record.
            if func in _SUMS and terms:  # A sum of sums has the inner one's terms.
                terms = [self._summed.get(terms[0], terms[0])]
                self._summed[result] = terms[0]
            if terms and result.numel() == 1:
                result.register_hook(lambda _: self._probe(terms))  # type: ignore[no-untyped-call]
        return result

    def _forget(self) -> None:
        self._calls, self._summed, self._reached, self._probed = [], {}, set(), False
        self._of_losses = set()

    def _note(self, name: str, axis: int, _: nn.Module, __: Any, outputs: Any) -> None:
        output = next(tensors_in(outputs), None)
        if self._busy or not self._batches.is_out or output is None or not output.requires_grad:
            return
        if output.shape[axis : axis + 1] != (self._size,):
            # Only in a backward pass, as the loop may also run the model on other data.
            output.register_hook(partial(self._refuse_length, name))  # type: ignore[no-untyped-call]
        elif self._unproven:
            self._calls.append(_Call(name, output, axis))

    def _refuse_length(self, name: str, _: Tensor) -> None:
        raise ConfigError(
            f"{describe(name)} ran on an input that does not have one row for each record, so it "
            f"cannot get one gradient for each record. {_REMEDY}"
        )

    def _probe(self, terms: list[Tensor]) -> None:
        if self._busy or not self._calls:
            return
        self._busy = True
        self._hooks.disable_hooks()
        try:
            for term in terms:
                self._check(term)
        finally:
            self._hooks.enable_hooks()
            self._busy = False

    def _check(self, term: Tensor) -> None:
        layouts = _layouts(term, self._size)
        strays = []
        for owners in layouts:
            strays.append(self._stray(term, owners, self._calls, self._reached))
            if strays[-1] is None:
                break
        else:
            raise ConfigError(
                f"{describe(strays[0] or '')} has one record's gradient in another's row, so "
                "clipping would not bound a record's effect. If a later layer or the loss mixes "
                "records, remove that. The loss needs a row for each record until its last mean or "
                "sum, so multiply by a mask instead of indexing with it. Otherwise the layer's "
                f"input is at fault. {_REMEDY}"
            )
        # Where steps do not interact either, they would pass for records.
        swapped = [
            call._replace(axis=1 - call.axis)
            for call in self._calls
            if call.output.shape[:-1][:2] == (self._size, self._size)
        ]
        reached: set[str] = set()
        for owners in layouts if swapped else []:
            self._stray(term, owners, swapped, reached)
        if reached:
            raise ConfigError(
                f"{describe(swapped[0].layer)} has two dimensions as long as the batch, and either "
                "could hold the records. Give private_batches a max_physical_batch_size below "
                "that length."
            )

    def _stray(
        self, term: Tensor, owners: Tensor, calls: list[_Call], reached: set[str]
    ) -> str | None:
        """Return the first layer that has a record's gradient outside that record's row.

        If there is none, add the layers that got any gradient to ``reached``.
        """
        generator = torch.Generator().manual_seed(0)  # The loop's random numbers stay as they are.
        # Equal weights would cancel in a softmax or a LayerNorm.
        weights = (torch.rand(term.shape, generator=generator) + 0.5).to(term)
        even = torch.arange(self._size) % 2 == 0
        half = torch.randperm(self._size, generator=generator) < self._size // 2
        found = set()
        for sent in (even, ~even, half):
            gradients = torch.autograd.grad(
                term,
                [call.output for call in calls],
                weights * sent[owners].to(term.device),
                retain_graph=True,
                allow_unused=True,
            )
            for call, gradient in zip(calls, gradients, strict=True):
                if gradient is None:
                    continue
                self._probed = True
                # A record's NaN stays in its row even if nothing is sent, and is not above zero.
                rows = (gradient.abs() > 0).movedim(call.axis, 0).reshape(self._size, -1)
                nonzero = rows.any(dim=1).cpu()
                if (nonzero & ~sent).any():
                    return call.layer
                if nonzero.any():
                    found.add(call.layer)
        reached.update(found)
        return None


def _layouts(term: Tensor, size: int) -> list[Tensor]:
    """Return each way in which a term could hold the records, as the record of each value."""
    layouts = []
    for axis, length in sorted(enumerate(term.shape), key=lambda pair: pair[1] != size):
        shape = [-1 if other == axis else 1 for other in range(term.dim())]
        index = torch.arange(length).view(shape)
        if length == size:
            layouts.append(index)
        elif length and length % size == 0:  # Flattened with the steps, in either order.
            layouts += [index // (length // size), index % size]
    # A term without the records passes only if it reaches no layer, as a weight penalty does.
    return layouts or [torch.tensor(0)]
