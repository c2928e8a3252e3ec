"""One step's gradient under DP-SGD: clip each record's, add them up, and add noise."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.linalg import vector_norm

from flower_ppfl.clients.dp_sgd_mixing import describe
from flower_ppfl.errors import ConfigError
from flower_ppfl.logs import logger
from flower_ppfl.noise.sampling import add_gaussian

LOOP = "For each batch, call backward() once and then optimizer.step() once."


class NoisedStep:
    """Does the work of Opacus's optimizer, whose secure mode needs the abandoned torchcsprng.

    ``mean_over`` divides the noised sum. It is None for a summed loss.
    """

    def __init__(
        self,
        parameters: Mapping[str, Any],
        clip_norm: float,
        multiplier: float,
        *,
        mean_over: float | None,
        proximal_mu: float,
    ) -> None:
        self._names, self.parameters = list(parameters), list(parameters.values())
        self._clip_norm, self._multiplier, self._mean_over = clip_norm, multiplier, mean_over
        self._mu = proximal_mu
        self._starts = [p.detach().clone() for p in self.parameters] if proximal_mu else []
        self._sums: list[torch.Tensor] = []
        self._whole: dict[int, torch.Tensor] = {}
        self._warned = False

    def begin(self) -> None:
        self._sums = [torch.zeros_like(p, dtype=_precise(p)) for p in self.parameters]

    def has_raw_gradient(self) -> bool:
        return any(p.grad_sample is not None for p in self.parameters)

    @torch.no_grad()
    def add(self, size: int, drawn: int) -> None:
        """Take up a batch's gradients. Only the first ``drawn`` count; the others are padding."""
        for name, p in zip(self._names, self.parameters, strict=True):
            if not isinstance(p.grad_sample, torch.Tensor) or len(p.grad_sample) != size:
                raise ConfigError(
                    f"{describe(name.rpartition('.')[0])} did not get one gradient for each "
                    "record. If the loss does not use it, freeze it with requires_grad_(False). "
                    "Otherwise keep it in training mode, and put any run of it that is not for "
                    f"the loss under torch.no_grad(). {LOOP}"
                )
        if self._whole and not self._warned:
            self._warn_of_dropped_terms(size)
        gradients = [p.grad_sample[:drawn].to(_precise(p)) for p in self.parameters]
        for p in self.parameters:
            p.grad_sample = p.grad = None
        if not drawn:
            return
        norms = _norms(gradients)
        if not norms.isfinite().all():
            # One record's NaN would pass the clipping, and show in the model through any noise.
            gradients = [rows.nan_to_num(nan=0, posinf=0, neginf=0) for rows in gradients]
            norms = _norms(gradients)
        factors = (self._clip_norm / norms).clamp(max=1)
        for total, rows in zip(self._sums, gradients, strict=True):
            total += torch.tensordot(factors.to(rows), rows, dims=1)

    @torch.no_grad()
    def release(self) -> None:
        """Put the noised sum in the place of each parameter's gradient."""
        parts = [torch.view_as_real(s) if s.is_complex() else s for s in self._sums]
        flat = torch.cat([part.cpu().double().flatten() for part in parts])
        noised = add_gaussian(flat.numpy(), self._multiplier * self._clip_norm)
        pieces = torch.split(
            torch.from_numpy(noised / (self._mean_over or 1)), [s.numel() for s in parts]
        )
        for part, piece in zip(parts, pieces, strict=True):
            part.copy_(piece.view(part.shape))
        for index, (p, total) in enumerate(zip(self.parameters, self._sums, strict=True)):
            if self._mu:
                total.add_(p - self._starts[index], alpha=self._mu)
            p.grad = total.to(p.dtype)

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Note autograd's own gradient of a batch, for `add` to compare with the records'."""
        with ExitStack() as hooks:
            hooks.callback(self._whole.clear)
            for index, p in enumerate(self.parameters):
                hooks.enter_context(p.register_hook(partial(self._note, index)))
            yield

    def _note(self, index: int, gradient: torch.Tensor) -> None:
        if not gradient.is_sparse:
            self._whole[index] = gradient.detach().clone()

    def _warn_of_dropped_terms(self, size: int) -> None:
        missing = scale = 0.0
        for index, whole in self._whole.items():
            rows = self.parameters[index].grad_sample
            divisor = size if self._mean_over else 1
            missing += float(vector_norm(whole - rows.sum(0) / divisor))
            scale += float(_norms([rows]).sum()) / divisor * torch.finfo(rows.dtype).eps
        if missing > 100 * scale:
            self._warned = True
            logger.warning(
                "The loss seems to have a term that uses the parameters directly, and DP-SGD does "
                "not apply such terms. For FedProx, give private_batches proximal_mu. For weight "
                "decay, set it in the optimizer."
            )


def _precise(parameter: torch.Tensor) -> torch.dtype:
    """Half precision is too coarse to clip in."""
    return torch.promote_types(parameter.dtype, torch.float32)


def _norms(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    device = gradients[0].device
    parts = [vector_norm(rows.reshape(len(rows), -1), dim=1).to(device) for rows in gradients]
    norms: torch.Tensor = vector_norm(torch.stack(parts), dim=0)
    return norms
