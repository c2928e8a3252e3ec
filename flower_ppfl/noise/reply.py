"""What a reply under noise may hold: arrays that the node was sent, and no others."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import DataError

Model = Mapping[str, NDArray[Any]]
Forms = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]
"""Each array's shape and dtype."""

_KINDS_THAT_FIT = {"c": "biufc", "f": "biuf"}
_NAMES_LISTED = 5


def forms_of(model: Model) -> Forms:
    return {name: (array.shape, array.dtype) for name, array in model.items()}


def as_sent(sent: Forms, reply: Model) -> dict[str, NDArray[Any]]:
    """Return the reply's arrays in the order and the dtypes that they were sent in.

    Names and shapes leave the node without noise, so the data must have no say in them.
    """
    problems = [] if reply else ["there are none"]
    for name, array in reply.items():
        if name not in sent:
            problems.append(f"{name!r} was not sent")
            continue
        shape, dtype = sent[name]
        if array.shape != shape:
            problems.append(f"{name!r} is {array.shape}, not {shape}")
        elif array.dtype.kind not in _KINDS_THAT_FIT.get(dtype.kind, "biu"):
            problems.append(f"{name!r} is {array.dtype.name}, not {dtype.name}")
    if problems:
        raise DataError(
            "The trained arrays differ from the global model's "
            f"({'; '.join(problems[:_NAMES_LISTED])}). Under noise, reply with some or all of the "
            "arrays that the server sent, in their shapes and dtypes."
        )
    with np.errstate(over="ignore"):
        return {
            name: reply[name].astype(dtype, copy=False)
            for name, (_, dtype) in sent.items()
            if name in reply
        }
