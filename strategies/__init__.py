"""The server side: wrappers for both of Flower's APIs, secure sums, and rewards."""

from typing import TYPE_CHECKING, Any

from flower_ppfl.strategies.incentives import Contribution, Incentives, Participant
from flower_ppfl.strategies.strategy import BlindedPaillierStrategy
from flower_ppfl.strategies.sums import secure_sum
from flower_ppfl.strategies.workflow import BlindedPaillierServerApp, BlindedPaillierWorkflow

if TYPE_CHECKING:
    from flower_ppfl.strategies.rewards import ContractRewards

__all__ = [
    "BlindedPaillierServerApp",
    "BlindedPaillierStrategy",
    "BlindedPaillierWorkflow",
    "ContractRewards",
    "Contribution",
    "Incentives",
    "Participant",
    "secure_sum",
]


def __getattr__(name: str) -> Any:
    if name != "ContractRewards":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from flower_ppfl.strategies import rewards  # It needs the chain extra.

    return rewards.ContractRewards
