"""What a node's own function produced, before it is blinded and encrypted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from flower_ppfl.core.protocol.messages import Outline

Arrays = dict[str, NDArray[Any]]
Metrics = Mapping[str, float | list[float]]


@dataclass(frozen=True)
class Outcome:
    weight: float
    """Its weight in the mean, which the server reads. With 0, the node abstains."""
    data_size: int
    """The number of records that others may know it to have."""
    arrays: Arrays = field(repr=False)
    """The trained model; empty after an evaluation."""
    metrics: Metrics = field(repr=False)
    """The numeric metrics that leave only inside a sum."""
    largest_step: float | None = None
    """Under update noise, a bound on how far any value is from the model that the node got."""
    noise: float = 0
    """The standard deviation of its update noise."""
    shares_noise: bool = False
    """Whether its noise is only a share, so that its privacy rests on the whole cohort."""
    records: tuple[Outline, ...] = field(default=(), repr=False)
    attachment: bytes = field(default=b"", repr=False)
    order: bytes = field(default=b"", repr=False)
    """A hash of what the app was asked, so that a kept update answers nothing else."""
