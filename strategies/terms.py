"""Terms: what a metrics function gets in place of each node's blinded values.

A term can be added, and multiplied or divided by a number. Once a metric's terms cover the cohort
in the proportions of its total, they turn into that total. Any other use raises, so no value is
ever made up.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from flower_ppfl.errors import HiddenValueError

# Proportions such as n / total are rounded, so they count as equal within this. A node's is taken
# for another's at most ten times among 1,024 nodes, which stays below a mean's twelfth digit.
_TOLERANCE = 2**-44
# A sum may hold nodes in so many different proportions for a while, as a running mean does.
_MOST_PARTS = 4
_LINEAR_UFUNCS = (np.add, np.subtract, np.multiply, np.divide, np.negative, np.positive)

_refusals: ContextVar[list[HiddenValueError] | None] = ContextVar("refusals", default=None)


def refuse(error: HiddenValueError) -> NoReturn:
    """Raise an error that a metrics function cannot swallow."""
    if (refusals := _refusals.get()) is not None:
        refusals.append(error)
    raise error


@contextmanager
def refusals_raised() -> Iterator[None]:
    """Raise the block's first refusal, even if it was caught: what followed it may be wrong."""
    refusals: list[HiddenValueError] = []
    token = _refusals.set(refusals)
    try:
        yield
    finally:
        _refusals.reset(token)
        if refusals:
            raise refusals[0]


@dataclass(frozen=True, eq=False)
class Column:
    """One number that a cohort's members report: a metric, or one place in a list."""

    key: str
    is_count: bool
    total: float | None
    """The sum of a count, or else the weighted mean. None unless every member reports it."""
    members: int
    weight: float
    """That of the whole cohort."""

    def term(self, member: int, weight: float) -> "Term":
        """Return the term for one member's value."""
        part = _Part(1 << member, 1, 1 if self.is_count else weight)
        return Term({self: (part,)}, 0 if self.is_count else 0.0)

    def __deepcopy__(self, memo: object) -> Self:
        """Terms are of one column only if it is the same object."""
        return self

    def explain(self) -> str:
        """Say what the server has of this metric, and how to get more."""
        key = self.key
        if self.total is None:
            known = f"The server has no total of {key!r}, as the nodes do not all report it alike."
        elif self.is_count:
            known = (
                f"The server has only the sum of {key!r} over all nodes. For its weighted mean, "
                "take it out of the mod's counts."
            )
        else:
            known = (
                f"The server has only the weighted mean of {key!r} over all nodes. For the sum of "
                f"an integer, pass BlindedPaillierMod(counts=[{key!r}])."
            )
        return (
            f"{known} If the server may read each node's value, pass "
            f"BlindedPaillierMod(public=[{key!r}])."
        )


class _Part(NamedTuple):
    """Some members' values, each times ``factor * its weight / weight``. Counts weigh 1."""

    members: int
    """A bit for each, so that adding terms takes no longer as their sum grows."""
    factor: float
    weight: float


def _refusing(use: str, advice: str = "") -> Callable[..., NoReturn]:
    def method(self: "Term", *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse(use, advice)

    return method


class Term:
    """A constant plus multiples of values that the server does not have.

    It is no subclass of float or int, which `math.fsum` and `json` would read as 0.
    """

    __slots__ = ("_constant", "_parts")

    def __init__(self, parts: dict[Column, tuple[_Part, ...]], constant: float) -> None:
        self._parts, self._constant = parts, constant

    def refuse(self, use: str, advice: str = "") -> NoReturn:
        """``use`` completes the sentence "A value cannot be"."""
        column = next(iter(self._parts))
        refuse(
            HiddenValueError(
                f"A value that depends on single nodes' {column.key!r} cannot be {use}. "
                f"{advice}{column.explain()}"
            )
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Let `isinstance` see int or float, as a MetricRecord demands."""
        return type(self._constant)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Term):
            number = _number(other)
            return NotImplemented if number is None else Term(self._parts, self._constant + number)
        fewer, more = sorted((self._parts, other._parts), key=len)
        columns, constant = more.copy(), self._constant + other._constant
        for column, added in fewer.items():
            parts = list(columns.pop(column, ()))
            for part in added:
                _insert(parts, part)
            if len(parts) > _MOST_PARTS:
                Term({column: added}, 0).refuse("added up in these proportions")
            constant += _settle(column, parts)
            if parts:
                columns[column] = tuple(parts)
        return Term(columns, constant) if columns else constant

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, Term) and (other := _number(other)) is None:
            return NotImplemented
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return (-self).__add__(other)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Self:
        return self

    def __mul__(self, other: Any) -> Any:
        return self._scaled(operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._scaled(operator.truediv, other)

    def _scaled(self, operation: Callable[[float, float], float], other: Any) -> Any:
        if isinstance(other, Term):
            self.refuse("multiplied or divided by another such value")
        if (number := _number(other)) is None:
            return NotImplemented
        if not math.isfinite(number):
            self.refuse(f"multiplied or divided by {number}")
        columns, constant = {}, operation(self._constant, number)
        for column, before in self._parts.items():
            parts = [_Part(p.members, operation(p.factor, number), p.weight) for p in before]
            constant += _settle(column, parts)
            if parts:
                columns[column] = tuple(parts)
        return Term(columns, constant) if columns else constant

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc not in _LINEAR_UFUNCS:
            self.refuse(f"given to numpy.{ufunc.__name__}")
        operands = (np.array(x.item() if isinstance(x, np.generic) else x, object) for x in inputs)
        return getattr(ufunc, method)(*operands, **options)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not (hasattr(int, name) or hasattr(float, name)):
            raise AttributeError(name)
        self.refuse(f"asked for its {name}")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    __float__ = _refusing(
        "turned into a float",
        "Remove float(), or whatever calls it, such as math.fsum or an array of floats: add the "
        "values as they are. ",
    )
    __int__ = _refusing("turned into an int", "Remove int(): add the values as they are. ")
    __index__ = __complex__ = _refusing("turned into a number")
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refusing("compared")
    __bool__ = __hash__ = _refusing("compared")
    __repr__ = __str__ = __format__ = __reduce_ex__ = _refusing("printed or saved")
    __round__ = __trunc__ = __floor__ = __ceil__ = _refusing("rounded")
    __abs__ = __pow__ = __rpow__ = __rtruediv__ = _refusing("used in anything but a sum")
    __floordiv__ = __rfloordiv__ = _refusing("divided with a remainder")
    __mod__ = __rmod__ = __divmod__ = __rdivmod__ = _refusing("divided with a remainder")
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _refusing("read bit by bit")
    __invert__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refusing("read bit by bit")


def _number(value: Any) -> float | None:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float) else None


def _insert(parts: list[_Part], new: _Part) -> None:
    """Add a part, joined with any that has the same members, or others in the same proportion."""
    for old in parts:
        if old.members == new.members:
            factor = new.factor * (1 if old.weight == new.weight else old.weight / new.weight)
            parts.remove(old)
            return _insert(parts, _Part(old.members, old.factor + factor, old.weight))
    for old in parts:
        if not old.members & new.members and _in_proportion(old, new):
            # The larger part's proportion stands for both, so that rounding cannot build up.
            larger = old if old.members.bit_count() >= new.members.bit_count() else new
            parts.remove(old)
            return _insert(parts, _Part(old.members | new.members, larger.factor, larger.weight))
    return parts.append(new)


def _in_proportion(first: _Part, second: _Part) -> bool:
    a, b = first.factor * second.weight, second.factor * first.weight
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return 0 < abs(a) < math.inf and math.isclose(a, b, rel_tol=_TOLERANCE)


def _settle(column: Column, parts: list[_Part]) -> float:
    """Take out the parts whose value follows from the column's total, and return that value."""
    value: float = 0
    if (total := column.total) is None:
        return value
    for part in tuple(parts):
        # Zero times a value is zero only if the value is finite, which a finite total shows.
        if part.members.bit_count() == column.members or (not part.factor and math.isfinite(total)):
            parts.remove(part)
            scale = part.factor if column.is_count else part.factor / part.weight * column.weight
            value += scale * total
    return value
