"""What the server chooses about an attempt's encoding: a width, and room for the weights."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from flower_ppfl.errors import DataError

MAX_NODES = 1024
MIN_WEIGHT = 1e-30
MAX_WEIGHT = 1e30

# The weights that a cohort is assumed to have until one is known.
_USUAL_WEIGHTS = (1.0, 1e6)
# The largest ratio of total to mean weight for which two words keep the promised precision.
_MAX_RATIO = 2.0**30
# Weights may grow or shrink by this factor from one round to the next.
_DRIFT = 1.25
# A node of unknown weight may be this many times as heavy as the mean of the others.
_NEWCOMER = 4


class Width(Enum):
    """The least room that each value gets. The server widens in this order, and no other way."""

    PLANNED = "planned"
    WORD = "word"
    DOUBLE = "double"


class WeightBounds(Protocol):
    """A sizing, or a plan that was made from one."""

    @property
    def least_mean_weight(self) -> float: ...

    @property
    def most_total_weight(self) -> float: ...


@dataclass(frozen=True)
class Sizing:
    """The server's public choice for one attempt.

    Attributes
    ----------
    least_mean_weight : float
        A lighter cohort would magnify the rounding errors beyond the promise.
    most_total_weight : float
        A heavier cohort could overflow a lane.
    from_zero : tuple of str
        Arrays in which a node replaced a non-finite or huge starting value.
    """

    width: Width
    least_mean_weight: float
    most_total_weight: float
    from_zero: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        least, most = self.least_mean_weight, self.most_total_weight
        if not MIN_WEIGHT / _MAX_RATIO <= least <= most <= min(least, MAX_WEIGHT) * _MAX_RATIO:
            raise DataError("No encoding has room for weights between these bounds.")


def choose_sizing(
    width: Width, expected: Sequence[float | None], from_zero: Iterable[str] = ()
) -> Sizing:
    """Size an attempt for nodes with these last known weights, None where there is none."""
    known = [float(weight) for weight in expected if weight is not None]
    if not 1 <= len(expected) <= MAX_NODES or not all(map(_is_weight, known)):
        raise DataError(
            f"A cohort has 1 to {MAX_NODES:,} nodes, each with a weight from {MIN_WEIGHT:g} to "
            f"{MAX_WEIGHT:g}. Sample fewer nodes, or rescale their weights."
        )
    names = tuple(sorted(set(from_zero)))
    if not known:
        return Sizing(width, _USUAL_WEIGHTS[0], _USUAL_WEIGHTS[1] * len(expected), names)
    total = math.fsum(known)
    most = total + (len(expected) - len(known)) * _NEWCOMER * total / len(known)
    # Dropouts can halve the mean weight, but cannot take it below the lightest node's.
    least = max(min(known), total / len(known) / 2) * len(known) / len(expected)
    return Sizing(width, least / _DRIFT, most * _DRIFT, names)


def weights_fit(sizing: WeightBounds, weights: Sequence[float]) -> bool:
    """Tell whether this cohort's sum stays within its lanes, and its mean within the promise."""
    return (
        1 <= len(weights) <= MAX_NODES
        and all(map(_is_weight, weights))
        and sizing.least_mean_weight * len(weights)
        <= math.fsum(weights)
        <= sizing.most_total_weight
    )


def require_weight(weight: float) -> None:
    if not _is_weight(weight):
        raise DataError(
            f"A node's weight must be from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}. Report the number of "
            "examples that it trained on."
        )


def _is_weight(weight: float) -> bool:
    return MIN_WEIGHT <= weight <= MAX_WEIGHT
