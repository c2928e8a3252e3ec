"""The kind of release that the accounting counts."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Gaussian:
    """``count`` releases with Gaussian noise, each on a Poisson sample of the records."""

    multiplier: float
    """The noise's standard deviation over the release's L2 sensitivity."""
    count: int = 1
    sample_rate: float = 1.0
    removed: int = 1
    """How many records one data set has that its neighbour lacks."""
    added: int = 0
    """How many the neighbour has in their place."""

    def times(self, repeats: int) -> Self:
        return replace(self, count=self.count * repeats)
