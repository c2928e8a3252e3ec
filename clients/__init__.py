"""The node side: the mod, its noise options, and a ready-made PyTorch client."""

import importlib
from typing import TYPE_CHECKING, Any

from flower_ppfl.clients.mod import BlindedPaillierMod
from flower_ppfl.clients.privacy import DpSgd, UpdateNoise

if TYPE_CHECKING:
    from flower_ppfl.clients.dp_sgd import private_batches
    from flower_ppfl.clients.edge import EdgeClient
    from flower_ppfl.clients.starting import starting_model

__all__ = [
    "BlindedPaillierMod",
    "DpSgd",
    "EdgeClient",
    "UpdateNoise",
    "private_batches",
    "starting_model",
]

# These load torch, which a deployed node would otherwise pay for with every message.
_LAZY = {"EdgeClient": "edge", "private_batches": "dp_sgd", "starting_model": "starting"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
