"""Stand-ins for the arrays that the server does not have. Reading one names the remedy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Self, SupportsIndex

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.layout import ArraySpec, Layout
from flower_ppfl.errors import EncryptedModelError
from flower_ppfl.strategies.hidden_metrics import PROMISE
from flower_ppfl.strategies.terms import refuse

# A plain Array that is made from a stand-in's fields quotes this type in its error.
_STYPE = "encrypted by flower-ppfl (see reveal)"
_NPY_HEADER_BYTES = 128
_UPDATE_REMEDY = (
    "The server never gets a node's arrays. Call super()'s aggregation for the mean. Or pass "
    'needs_only_mean=True and reveal="every-round", and every reply holds the mean. ' + PROMISE
)


@dataclass(eq=False)
class HiddenModel:
    """The model that some stand-ins stand for. ``read`` returns it, or raises."""

    read: Callable[[], ArrayRecord]
    round: int | None = None


def _no_update() -> NoReturn:
    refuse(EncryptedModelError(_UPDATE_REMEDY))


NODE_UPDATE = HiddenModel(_no_update)


class HiddenData(bytes):
    """A stand-in's bytes. They carry its source, as they survive Flower's copy of an Array."""

    source: HiddenModel
    spec: ArraySpec

    def read(self) -> Array:
        return self.source.read()[self.spec.name]

    def __len__(self) -> int:
        """Strategies count their traffic by this."""
        return _NPY_HEADER_BYTES + math.prod(self.spec.shape) * np.dtype(self.spec.dtype).itemsize

    def __eq__(self, other: object) -> bool:
        if isinstance(other, HiddenData) and other.source is self.source:
            return other.spec == self.spec
        return other == self.read().data

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return bytes, (self.read().data,)


class HiddenArray(Array):
    """An array with a true dtype and shape, whose values are read from its source."""

    data: HiddenData

    def numpy(self) -> NDArray[Any]:
        return self.data.read().numpy()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Array) and self.data == other.data

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return Array, (self.numpy(),)


class HiddenArrays(ArrayRecord):
    """A model of which the server has only the names, shapes and dtypes."""

    def to_torch_state_dict(self, *, keep_input: bool = True) -> Any:
        source = source_of(self)
        if source:
            source.read()  # Before Flower can complain that PyTorch is missing.
        return super().to_torch_state_dict(keep_input=keep_input)


def hidden_arrays(layout: Layout, source: HiddenModel) -> HiddenArrays:
    record = HiddenArrays()
    for spec in layout.arrays:
        data = HiddenData()
        data.source, data.spec = source, spec
        record[spec.name] = HiddenArray(spec.dtype, spec.shape, _STYPE, data)
    return record


def source_of(record: ArrayRecord) -> HiddenModel | None:
    return next((a.data.source for a in record.values() if isinstance(a.data, HiddenData)), None)


def is_whole(record: ArrayRecord, source: HiddenModel) -> bool:
    """Tell whether each array is a stand-in from this source, under its own name."""
    return all(
        isinstance(a.data, HiddenData) and a.data.source is source and a.data.spec.name == name
        for name, a in record.items()
    )


class HiddenTensors(list[bytes]):
    """The tensors of the older API's ``Parameters``."""

    def __init__(self, record: ArrayRecord) -> None:
        super().__init__([b""] * len(record))
        self.record = record

    def __iter__(self) -> Iterator[bytes]:
        source = source_of(self.record)
        return iter([array.data for array in (source.read() if source else self.record).values()])

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        return list(iter(self))[index]

    def __deepcopy__(self, memo: object) -> Self:
        return self


class WithheldArrays(ArrayRecord):
    """An ArrayRecord of which the server has only the name."""

    def _read(self, *args: Any, **kwargs: Any) -> Any:
        return NODE_UPDATE.read()

    __getitem__ = __iter__ = __contains__ = keys = values = items = _read

    def __repr__(self) -> str:
        return "<hidden>"
