"""The batches of DP-SGD, and the optimizer's step on each."""

import math
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import wraps
from itertools import repeat
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils import data as torch_data

from flower_ppfl.clients.dp_sgd_mixing import same, tensors_in
from flower_ppfl.clients.dp_sgd_step import LOOP, NoisedStep
from flower_ppfl.clients.privacy import DpSgdRound
from flower_ppfl.errors import BudgetError, ConfigError, DataError
from flower_ppfl.noise.sampling import poisson_sample


class Records:
    """A data set, and the way to make a batch of it."""

    def __init__(self, data: torch_data.Dataset[Any] | torch_data.DataLoader[Any]) -> None:
        self._collate: Callable[[list[Any]], Any] = torch_data.default_collate
        if isinstance(data, torch_data.DataLoader):
            whole = type(data.sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
            if not whole or data.batch_size is None:
                raise ConfigError(
                    "DP-SGD draws its own batches, so it cannot follow this DataLoader's sampler. "
                    "Pass a data set instead, such as a Subset of the records to train on."
                )
            self._collate = data.collate_fn
            data = data.dataset
        if isinstance(data, torch_data.IterableDataset) or not isinstance(data, Sized):
            raise ConfigError("DP-SGD samples records by index. Pass a data set with a length.")
        if not len(data):
            raise DataError("The data set is empty. Give this node some records to train on.")
        self._dataset: Any = data
        if self._collate is not torch_data.default_collate:
            self._require_order()

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, indices: list[int], size: int) -> Any:
        """Return these records, padded with the first of the data set."""
        padding = size - len(indices)
        if (
            type(self._dataset) is torch_data.TensorDataset
            and self._collate is torch_data.default_collate
        ):
            return [tensor[indices + [0] * padding] for tensor in self._dataset.tensors]
        return self._collate([self._dataset[index] for index in indices + [0] * padding])

    def _require_order(self) -> None:
        """Padding is dropped by its place, so in a sorted batch it would count as records."""

        def alike(one: list[Any], other: list[Any]) -> bool:
            ones, others = (list(tensors_in(self._collate(deepcopy(r)))) for r in (one, other))
            return len(ones) == len(others) and all(map(same, ones, others, repeat(0)))

        with torch.random.fork_rng([]):
            first = self._dataset[0]
            for index in range(1, len(self), math.ceil(len(self) / 16)):
                other = self._dataset[index]
                if alike([first, other], [other, first]) and not alike([first] * 2, [other] * 2):
                    raise ConfigError(
                        "The DataLoader's collate_fn sorts the records, so DP-SGD could not tell "
                        "them from its padding. Keep them in the order in which they are given."
                    )


class Batches:
    """One round's Poisson samples, each as a public number of batches of a public size.

    A loss may divide by the size of its batch, and a scheduler counts batches. If either followed
    the draw, one record would change what all the others contribute.
    """

    def __init__(
        self,
        current: DpSgdRound,
        optimizer: Optimizer,
        step: NoisedStep,
        records: Records,
        max_size: int | None,
    ) -> None:
        self._current, self._settings = current, current.settings
        self._optimizer, self._step, self._records = optimizer, step, records
        rate = self._settings.sample_rate
        expected = rate * current.largest_size
        room = math.ceil(expected + 5 * math.sqrt(expected * (1 - rate)) + 4 * (1 - rate))
        self._parts = math.ceil(room / (max_size or room))
        self.size = math.ceil(room / self._parts)
        self._steps_left = self._settings.epochs * self._settings.steps_per_epoch
        self._waiting: tuple[int, bool] | None = None
        """Of the batch that is out: how many records were drawn, and whether it ends its draw."""
        self._versions: list[int] = []

    def __len__(self) -> int:
        return self._settings.steps_per_epoch * self._parts

    @property
    def is_out(self) -> bool:
        """Whether the loop has a batch that has not had its step."""
        return self._waiting is not None

    def __iter__(self) -> Iterator[Any]:
        for draws_left in reversed(range(self._settings.steps_per_epoch)):
            drawn = poisson_sample(len(self._records), self._settings.sample_rate).tolist()
            self._step.begin()
            self._versions = self._parameter_versions()
            # No record may be cut off, as its presence would then push out another.
            parts = max(self._parts, math.ceil(len(drawn) / self.size))
            for part in range(parts):
                self._require_no_raw_gradient()
                indices = drawn[part * self.size : (part + 1) * self.size]
                self._waiting, rates = (len(indices), part == parts - 1), self._rates()
                with nullcontext() if draws_left or part else self._step.comparing():
                    yield self._records.batch(indices, self.size)
                if parts > self._parts:
                    self._require_no_schedule(rates)

    @contextmanager
    def stepping(self, end_batch: Callable[[], None]) -> Iterator[None]:
        """Stand in for the optimizer's ``step``, which a subclass may enter more than once."""
        optimizer, plain = self._optimizer, self._optimizer.step
        own = vars(optimizer).get("step")

        @wraps(plain)
        def step(_: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            # The optimizer never gets the closure, which would replace the noised gradient.
            with torch.enable_grad():
                loss = closure() if closure else None
            complete = self._take_up()
            end_batch()
            if complete:
                self._step.release()
                with self._current.guard.noised_step():
                    plain(**options)
            return loss

        vars(optimizer)["step"] = MethodType(step, optimizer)
        try:
            yield
        finally:
            del vars(optimizer)["step"]
            if own:
                vars(optimizer)["step"] = own
        self._require_no_raw_gradient()

    def _take_up(self) -> bool:
        """Add the batch's gradients to its draw's, and return whether that is now complete."""
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            raise ConfigError(f"Take each step on a new batch from private_batches. {LOOP}")
        if not self._steps_left:
            raise BudgetError(
                f"The budget covers {self._settings.epochs} epochs a round, and the loop asks for "
                "more. Raise `epochs` in DpSgd."
            )
        if self._versions != self._parameter_versions():
            raise ConfigError(
                "A parameter changed between drawing a batch and its step, with no noise. Remove "
                "what changes it, such as an Embedding's max_norm."
            )
        drawn, complete = waiting
        self._step.add(self.size, drawn)
        self._steps_left -= complete
        self._versions = self._parameter_versions()
        return complete

    def _require_no_raw_gradient(self) -> None:
        """A gradient that no noised step took up may have reached the model in another way."""
        if self._step.has_raw_gradient():
            raise ConfigError(
                "A backward pass had no step of the optimizer that private_batches was given. "
                "DP-SGD cannot add up gradients over batches, or use another optimizer. To save "
                f"memory, give private_batches max_physical_batch_size. {LOOP}"
            )

    def _require_no_schedule(self, rates: list[float]) -> None:
        groups = self._optimizer.param_groups
        if rates != self._rates() or any("initial_lr" in group for group in groups):
            raise ConfigError(
                "The node has more records than its public size, so a draw took extra batches, "
                "which a learning rate schedule could give away. Raise public_size or "
                "ppfl-data-size to at least the number of records, or leave it out."
            )

    def _rates(self) -> list[float]:
        return [float(group.get("lr", 0)) for group in self._optimizer.param_groups]

    def _parameter_versions(self) -> list[int]:
        return [p._version for p in self._step.parameters]
