"""Secure aggregation for Flower: the server adds updates that it cannot read.

Wrap the strategy in `flower_ppfl.strategies.BlindedPaillierStrategy`, and give the ClientApp a
`flower_ppfl.clients.BlindedPaillierMod`. Keys and models stay in each node's folder, under
``$FLOWER_PPFL_HOME``; every later release opens what this one stores there.

The API is what this module, `strategies`, `clients`, `errors`, `noise`, `records` and `audit`
export. The ciphers and the protocol are internal.
"""

import pkgutil
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flwr.app import ArrayRecord

# From a checkout's root this folder hides the installed one, which holds the two subpackages.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = ["load_model"]


def load_model(path: str | PathLike[str] | None = None) -> "ArrayRecord":
    """Load a training's final model from a node's folder.

    Parameters
    ----------
    path : str or path, optional
        The file that the node logged, which is loaded even if it is not final; or a folder,
        whose newest training is meant. By default, the nodes under ``$FLOWER_PPFL_HOME``.

    Returns
    -------
    ArrayRecord
        Call ``to_torch_state_dict()`` or ``to_numpy_ndarrays()`` on it.

    Raises
    ------
    StorageError
        If the folder's newest training has no final model, as on a node that left early.
    """
    # Importing the package must not load Flower: the ciphers and the commands do without it.
    from flower_ppfl import flower_records
    from flower_ppfl.core import storage
    from flower_ppfl.core.state import models, saved_models

    where = storage.home() / "nodes" if path is None else Path(path).expanduser()
    return flower_records.to_record(models.read_model(saved_models.find_model(where).path))
