"""Public values, as JSON. Wire frames have no negative or infinite numbers."""

import json
from collections.abc import Mapping
from typing import Any

from flower_ppfl.core.protocol.messages import MAX_PUBLIC_BYTES, Outline, RecordKind
from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.errors import DataError, MalformedError

_ALLOWED = {
    RecordKind.ARRAYS: (),
    RecordKind.METRICS: (int, float),
    RecordKind.CONFIG: (int, float, bool, str, bytes),
}


def pack_public(values: Mapping[str, Any]) -> bytes:
    pairs = list(values.items())
    data = json.dumps(pairs, default=lambda value: {"hex": value.hex()}).encode()
    if len(data) > MAX_PUBLIC_BYTES:
        raise DataError(
            f"The public values of a record may take {MAX_PUBLIC_BYTES:,} bytes. "
            "Name fewer in the mod's public option."
        )
    return data


def pack_metrics(metrics: Metrics) -> bytes:
    return json.dumps(dict(metrics)).encode()


def unpack_metrics(data: bytes) -> Metrics:
    """Undo `pack_metrics`, or raise `MalformedError`."""
    try:
        metrics = json.loads(data)
    except (ValueError, RecursionError):
        metrics = None
    if not isinstance(metrics, dict) or not all(
        type(number) in (int, float)
        for value in metrics.values()
        for number in (value if isinstance(value, list) else [value])
    ):
        raise MalformedError("an evaluation is not a set of metrics")
    return metrics


def public_values(record: Outline) -> dict[str, Any]:
    """Return them, or raise `MalformedError` unless such a record can hold them."""
    try:
        values = dict(
            json.loads(record.public or "[]", object_hook=lambda o: bytes.fromhex(o["hex"]))
        )
    except (ValueError, TypeError, KeyError, RecursionError):
        raise MalformedError("a record's public values cannot be parsed") from None
    for name, value in values.items():
        kinds = set(map(type, value)) if isinstance(value, list) else {type(value)}
        if not isinstance(name, str) or len(kinds) > 1 or not kinds <= {*_ALLOWED[record.kind]}:
            raise MalformedError("a record has a public value of the wrong type")
    return values
