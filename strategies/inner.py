"""The wrapped strategy as a run sees it, on either of Flower's APIs."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.encoding import require_encodable
from flower_ppfl.core.ciphers.layout import ArraySpec, Layout
from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.outcome import Arrays, Metrics
from flower_ppfl.core.protocol.server.rounds import Tally, Task
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.strategies.compatibility import Needs

Nodes = Callable[[int], list[int]]
"""Returns the training nodes, once there are at least so many."""


class Inner(Protocol):
    needs: Needs
    weight_key: str

    def configure(
        self, phase: Phase, server_round: int, model: ArrayRecord, nodes: Nodes
    ) -> dict[int, Task]:
        """Have the strategy sample nodes and write their messages."""

    def aggregate_train(self, server_round: int, tally: Tally, mean: Arrays) -> Arrays | None:
        """Show it the cohort, each member with the mean. None means that it declines the round.

        ``mean`` is empty unless the strategy computes on it.
        """

    def aggregate_evaluate(self, server_round: int, tally: Tally) -> None: ...

    def evaluate_centrally(self, server_round: int, model: ArrayRecord) -> Metrics: ...


def altered_model(strategy: object, method: str) -> ConfigError:
    return ConfigError(
        f"{type(strategy).__name__}.{method} must send each node one message, with the global "
        "model as it was given. Put what differs between nodes in their config."
    )


def widened(mean: Arrays) -> Arrays:
    """Strategies multiply in place, which integer and half-precision arrays do not survive."""
    return {name: array.astype(np.float64) for name, array in mean.items()}


def conformed(result: Arrays, mean: Arrays, needs: Needs) -> Arrays:
    """Give a strategy's result the model's dtypes, and keep its buffers meaningful."""
    layout = Layout.of(mean)
    if {name: array.shape for name, array in result.items()} != {
        spec.name: spec.shape for spec in layout.arrays
    }:
        raise DataError(
            "The wrapped strategy must keep the names and shapes of the model's arrays."
        )
    running_means, variances = layout.running_statistics()
    # An optimiser's step suits parameters only. Noise must stay on every array, however.
    restore = needs.optimises and not needs.exact_cohort
    model = {}
    for spec in layout.arrays:
        is_buffer = spec.name in running_means | variances or np.dtype(spec.dtype).kind != "f"
        values = mean[spec.name] if restore and is_buffer else result[spec.name]
        model[spec.name] = _cast(np.maximum(values, 0) if spec.name in variances else values, spec)
    require_encodable(layout, model)
    return model


def _cast(values: NDArray[Any], spec: ArraySpec) -> NDArray[Any]:
    dtype = np.dtype(spec.dtype)
    if dtype.kind != "f" and values.dtype != dtype:
        limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.clip(np.rint(values), *limits)
    return np.asarray(values).astype(dtype)
