"""Plain data and arrays as named arrays, so that a strategy's state is stored without pickle."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import Parameters

from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_records import NUMPY_STYPE, to_arrays, to_record

_TREE = "tree"
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (ConfigRecord, MetricRecord)}


def pack(value: Any) -> Arrays:
    """Return the arrays in a value, and one more with all the rest as JSON."""
    arrays: Arrays = {}

    def stored(kind: str, array: Any) -> dict[str, Any]:
        arrays[name := str(len(arrays))] = np.asarray(array)
        return {kind: name}

    def encode(part: Any) -> Any:
        if isinstance(part, np.ndarray | np.generic):
            return stored("array" if isinstance(part, np.ndarray) else "scalar", part)
        if part is None or isinstance(part, bool | int | float | str):
            return part
        if isinstance(part, bytes):
            return stored("bytes", np.frombuffer(part, np.uint8))
        if (torch := sys.modules.get("torch")) and isinstance(part, torch.Tensor):
            return stored("tensor", part.numpy(force=True))
        if isinstance(part, list | tuple):
            items = [encode(item) for item in part]
            return items if isinstance(part, list) else {"tuple": items}
        if isinstance(part, ArrayRecord):
            return {"ArrayRecord": encode(to_arrays(part))}
        if isinstance(part, Parameters):
            return {"Parameters": encode(list(part.tensors))}
        if isinstance(part, Mapping):
            kind = next((name for name, k in _MAPPINGS.items() if isinstance(part, k)), "dict")
            return {kind: [[encode(key), encode(item)] for key, item in part.items()]}
        raise ConfigError(
            f"A strategy's state_dict() holds a {type(part).__name__}, which cannot be stored "
            "without pickle. Return only numbers, text, bytes, None, lists, tuples, dicts, NumPy "
            "arrays, tensors and Flower's records."
        )

    tree = json.dumps(encode(value)).encode()
    return arrays | {_TREE: np.frombuffer(tree, np.uint8)}


def unpack(arrays: Arrays) -> Any:
    """Undo `pack`. The arrays in the result are copies, which may be written to."""

    def decode(part: Any) -> Any:
        if isinstance(part, list):
            return [decode(item) for item in part]
        if not isinstance(part, dict):
            return part
        [(kind, content)] = part.items()
        match kind:
            case "array":
                return arrays[content].copy()
            case "scalar":
                return arrays[content][()]
            case "bytes":
                return arrays[content].tobytes()
            case "tensor":
                if not (torch := sys.modules.get("torch")):
                    raise ConfigError("The strategy's stored state has tensors. Import torch.")
                return torch.from_numpy(arrays[content].copy())
            case "tuple":
                return tuple(decode(content))
            case "ArrayRecord":
                return to_record(decode(content))
            case "Parameters":
                return Parameters(decode(content), NUMPY_STYPE)
        return _MAPPINGS.get(kind, dict)(dict(decode(content)))

    return decode(json.loads(arrays[_TREE].tobytes()))
