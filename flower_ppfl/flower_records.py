"""How packets and arrays sit in Flower's records. The strategy and the mod both use it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from flwr.app import Array, ArrayRecord, RecordDict
from numpy.typing import NDArray

from flower_ppfl.core.ciphers import npy
from flower_ppfl.core.ciphers.layout import dtype_name
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol.messages import Body, Packet
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.flower_internals import content_hash

PACKET_RECORD = "flower-ppfl"
# Not NumPy's type, so that no plain strategy can average ciphertext by accident.
_STYPE = "flower-ppfl.packet"
NUMPY_STYPE = "numpy.ndarray"

# On Flower's older API, keeps a metric that is called "loss" apart from the loss itself.
LEGACY_METRIC = "metrics."

# Starts the name of an array that a train reply holds beside the model, in another ArrayRecord.
OTHER_RECORD = "ArrayRecord:"

_Record = TypeVar("_Record")


def records_of(content: RecordDict, kind: type[_Record]) -> dict[str, _Record]:
    """Flower's own views are reference cycles, which keep a model alive after its last use."""
    return {name: record for name, record in content.items() if isinstance(record, kind)}


def opaque_array(data: bytes) -> Array:
    return Array("uint8", (len(data),), _STYPE, data)


def packet_record(packet: Packet, wrap: Callable[[bytes], Array] = opaque_array) -> ArrayRecord:
    """Arrays travel in chunks and are stored by hash, so a body for many nodes is held once."""
    bodies = {name.value: wrap(body) for name, body in packet.bodies.items() if body}
    return ArrayRecord({"head": opaque_array(packet.head), **bodies})


def find_packet(content: RecordDict) -> Packet | None:
    record = content.get(PACKET_RECORD)
    if not isinstance(record, ArrayRecord):
        return None
    head = record["head"].data if "head" in record else b""
    return Packet(head, {name: record[name].data for name in Body if name in record})


def content_digest(message_type: str, records: Mapping[str, Any]) -> bytes:
    """Hash what a node is told."""
    texts = [text for name in sorted(records) for text in (name, content_hash(records[name]))]
    return digest("content", message_type.encode(), *(text.encode() for text in texts))


def summed_name(record: str, key: str) -> str:
    """Name an entry of a secure sum, in which several records may have the same key."""
    return f"{quote(record, safe='')}/{key}"


def split_summed_name(name: str) -> tuple[str, str]:
    record, _, key = name.partition("/")
    return unquote(record), key


def split_records(arrays: Arrays) -> tuple[Arrays, dict[str, Arrays]]:
    """Return the model among a train reply's arrays, and its other ArrayRecords by name."""
    model: Arrays = {}
    others: dict[str, Arrays] = {}
    for name, array in arrays.items():
        if name.startswith(OTHER_RECORD):
            record, key = split_summed_name(name.removeprefix(OTHER_RECORD))
            others.setdefault(record, {})[key] = array
        else:
            model[name] = array
    return model, others


def to_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: _to_array(array) for name, array in arrays.items()})


def to_arrays(record: ArrayRecord) -> Arrays:
    return {name: array.numpy() for name, array in record.items()}


def view_arrays(record: ArrayRecord) -> Arrays:
    """As `to_arrays`, but read-only and without a copy."""
    return {name: _view(array) for name, array in record.items()}


def _to_array(array: NDArray[Any]) -> Array:
    return Array(dtype_name(array.dtype), array.shape, NUMPY_STYPE, b"".join(npy.parts(array)))


def _view(array: Array) -> NDArray[Any]:
    return npy.view(array.data) if array.stype == NUMPY_STYPE else array.numpy()
