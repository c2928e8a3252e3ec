"""What a node's own train or evaluate function produced, before it is protected."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Metrics = Mapping[str, float | list[float]]


@dataclass(frozen=True)
class Outcome:
    """A node's result for one message."""

    weight: float
    """Its weight in the mean, which the server reads."""
    data_size: int
    """The number of records that it claims a reward for."""
    arrays: Arrays = field(repr=False)
    """The trained model; empty after an evaluation."""
    metrics: Metrics = field(repr=False)
    """Its numeric metrics, without the weight."""
    largest_step: float | None = None
    """Under update noise, a bound on how far any value is from the model that the node got."""
    shares_noise: bool = False
    """Whether its noise is only a share, so that its privacy rests on the whole cohort."""
