"""What stands in for the values that the server does not have. Reading one names the remedy."""

import math
from collections import UserDict
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NoReturn, Self, SupportsIndex

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.layout import ArraySpec, Layout
from flower_ppfl.errors import EncryptedModelError, HiddenValueError
from flower_ppfl.strategies.terms import Column, refuse

# A plain Array that is made from a stand-in's fields quotes this type in its error.
_STYPE = "encrypted by flower-ppfl (see reveal)"
_NPY_HEADER_BYTES = 128
_PROMISE = (
    "That is your promise that the code needs only the weighted mean. A false promise gives wrong "
    "numbers and no error, as with an unweighted mean, FedNova, or whatever looks at single nodes."
)
_UPDATE_REMEDY = (
    "The server never gets a node's arrays. Call super()'s aggregation for the mean. Or pass "
    'needs_only_mean=True and reveal="every-round", and every reply holds the mean. ' + _PROMISE
)


@dataclass(eq=False)
class Source:
    """The model that some stand-ins stand for. ``read`` returns it, or raises."""

    read: Callable[[], ArrayRecord]
    round: int | None = None


def _no_update() -> NoReturn:
    refuse(EncryptedModelError(_UPDATE_REMEDY))


NODE_UPDATE = Source(_no_update)


class HiddenData(bytes):
    """An array's bytes. It marks the stand-in, as Flower keeps it when it copies an Array."""

    source: Source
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
    """It has the model's names, shapes and dtypes."""

    def to_torch_state_dict(self, *, keep_input: bool = True) -> Any:
        source = source_of(self)
        if source:
            source.read()  # Before Flower can complain that PyTorch is missing.
        return super().to_torch_state_dict(keep_input=keep_input)


def hidden_arrays(layout: Layout, source: Source) -> HiddenArrays:
    record = HiddenArrays()
    for spec in layout.arrays:
        data = HiddenData()
        data.source, data.spec = source, spec
        record[spec.name] = HiddenArray(spec.dtype, spec.shape, _STYPE, data)
    return record


def source_of(record: ArrayRecord) -> Source | None:
    return next((a.data.source for a in record.values() if isinstance(a.data, HiddenData)), None)


def is_whole(record: ArrayRecord, source: Source) -> bool:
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


class Reading(Enum):
    """What a node's blinded metric reads as."""

    ERROR = auto()
    MEAN = auto()
    TERM = auto()


@dataclass(frozen=True)
class Hidden:
    """A value in one member's reply that the server does not have."""

    key: str
    columns: Column | list[Column] | None = None
    """None unless it is a blinded metric."""
    member: int = 0
    weight: float = 0
    reading: Reading = Reading.ERROR

    @cached_property
    def value(self) -> Any:
        """Made only when it is read, as a list can be long."""
        if self.columns is None:
            refuse(
                HiddenValueError(
                    f"The server does not get a node's {self.key!r}. If it may, name it in the "
                    f"mod: BlindedPaillierMod(public=[{self.key!r}])."
                )
            )
        if isinstance(self.columns, list):
            return [self._read(column) for column in self.columns]
        return self._read(self.columns)

    @property
    def was_read(self) -> bool:
        return "value" in vars(self)

    def _read(self, column: Column) -> Any:
        if self.reading is Reading.TERM:
            return column.term(self.member, self.weight)
        has_mean = column.total is not None and not column.is_count
        if not (self.reading is Reading.MEAN and has_mean):
            text = column.explain()
            if column.total is not None:
                text += " The strategy's metrics function can work with the total."
            if has_mean:
                text += f" Or pass needs_only_mean=True, and every reply holds the mean. {_PROMISE}"
            refuse(HiddenValueError(text))
        return column.total


class Hiding:
    """Makes some of a mapping's values `Hidden`."""

    hidden: dict[str, Hidden]

    @classmethod
    def of(cls, public: Mapping[str, Any], hidden: Mapping[str, Hidden]) -> Self:
        mapping: Any = cls()
        mapping.hidden = {}
        mapping.update(dict.fromkeys(hidden, 0) | dict(public))
        mapping.hidden = dict(hidden)
        return mapping  # type: ignore[no-any-return]

    @property
    def public(self) -> dict[str, Any]:
        mapping: Any = self
        return {key: mapping[key] for key in mapping if key not in self.hidden}

    def with_terms(self) -> Self:
        """Return a copy whose blinded metrics read as terms."""
        hidden = {key: replace(h, reading=Reading.TERM) for key, h in self.hidden.items()}
        return self.of(self.public, hidden)

    def __getitem__(self, key: str) -> Any:
        return self.hidden[key].value if key in self.hidden else super().__getitem__(key)  # type: ignore[misc]

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)  # type: ignore[misc]
        self.hidden.pop(key, None)

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)  # type: ignore[misc]
        self.hidden.pop(key, None)

    def __eq__(self, other: object) -> bool:
        return dict(self.items()) == other

    def __repr__(self) -> str:
        return repr(self.public | dict.fromkeys(self.hidden, "<hidden>"))

    def items(self) -> ItemsView[str, Any]:
        return ItemsView(self)  # type: ignore[arg-type]

    def values(self) -> ValuesView[Any]:
        return ValuesView(self)  # type: ignore[arg-type]

    def copy(self) -> Self:
        return self.of(self.public, self.hidden)

    __copy__ = copy


class HidingMetrics(Hiding, MetricRecord):
    """The metrics of the Message API."""


class HidingDict(Hiding, UserDict[str, Any]):
    """The metrics of the older API."""

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}


class WithheldConfig(ConfigRecord):
    """A ConfigRecord of which the server has only the name."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._hidden = Hidden(name)

    def _read(self, *args: Any) -> Any:
        return self._hidden.value

    __getitem__ = __iter__ = __len__ = __contains__ = keys = values = items = copy = _read

    def __repr__(self) -> str:
        return "<hidden>"


class WithheldArrays(ArrayRecord):
    """An ArrayRecord of which the server has only the name."""

    def _read(self, *args: Any, **kwargs: Any) -> Any:
        return NODE_UPDATE.read()

    __getitem__ = __iter__ = __contains__ = keys = values = items = _read

    def __repr__(self) -> str:
        return "<hidden>"
