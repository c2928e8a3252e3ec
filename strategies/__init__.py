"""The server side: a wrapper for strategies, a workflow for the older API, and rewards."""

from typing import TYPE_CHECKING, Any

from flower_ppfl.core.protocol.incentives import Contribution, Incentives, Participant
from flower_ppfl.strategies.strategy import BlindedPaillierStrategy
from flower_ppfl.strategies.workflow import BlindedPaillierWorkflow

if TYPE_CHECKING:
    from flower_ppfl.strategies.rewards import ContractRewards

__all__ = [
    "BlindedPaillierStrategy",
    "BlindedPaillierWorkflow",
    "ContractRewards",
    "Contribution",
    "Incentives",
    "Participant",
]


def __getattr__(name: str) -> Any:
    if name != "ContractRewards":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from flower_ppfl.strategies import rewards  # It needs the chain extra.

    return rewards.ContractRewards
