"""Stand-ins for the nodes' metrics and ConfigRecords. Reading one names the remedy."""

from collections import UserDict
from collections.abc import ItemsView, Mapping, ValuesView
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Self

from flwr.app import ConfigRecord, MetricRecord

from flower_ppfl.errors import HiddenValueError
from flower_ppfl.strategies.terms import Column, refuse

PROMISE = (
    "That is your promise that the code needs only the weighted mean. A false promise gives wrong "
    "numbers and no error, as with an unweighted mean, or whatever looks at single nodes."
)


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
                text += f" Or pass needs_only_mean=True, and every reply holds the mean. {PROMISE}"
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
