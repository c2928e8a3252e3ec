"""How packets and arrays sit in Flower's records. The strategy and the mod both use it."""

from collections.abc import Callable
from typing import TypeVar

from flwr.app import Array, ArrayRecord, RecordDict

from flower_ppfl.core.protocol.messages import Packet
from flower_ppfl.core.protocol.outcome import Arrays

PACKET_RECORD = "flower-ppfl"
# Not NumPy's type, so that no plain strategy can average ciphertext by accident.
_STYPE = "flower-ppfl.packet"

# Record names of Flower's older API.
LEGACY_FIT = "fitins.parameters"
LEGACY_EVALUATE = "evaluateins.parameters"
# Keeps a metric that is called "loss" apart from the loss itself.
LEGACY_METRIC = "metrics."

_Record = TypeVar("_Record")


def records_of(content: RecordDict, kind: type[_Record]) -> dict[str, _Record]:
    """Flower's own views are reference cycles, which keep a model alive after its last use."""
    return {name: record for name, record in content.items() if isinstance(record, kind)}


def opaque_array(data: bytes) -> Array:
    return Array("uint8", (len(data),), _STYPE, data)


def packet_record(packet: Packet, wrap: Callable[[bytes], Array] = opaque_array) -> ArrayRecord:
    """Arrays travel in chunks and are stored by hash, so a body for many nodes is held once."""
    record = ArrayRecord()
    record["head"] = opaque_array(packet.head)
    if packet.body:
        record["body"] = wrap(packet.body)
    return record


def find_packet(content: RecordDict) -> Packet | None:
    record = content.get(PACKET_RECORD)
    if not isinstance(record, ArrayRecord):
        return None
    head, body = (record[name].data if name in record else b"" for name in ("head", "body"))
    return Packet(head, body)


def to_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def to_arrays(record: ArrayRecord) -> Arrays:
    return {name: array.numpy() for name, array in record.items()}
