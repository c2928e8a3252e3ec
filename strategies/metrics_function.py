"""Calling the user's metrics function, once, on terms."""

import builtins
import dis
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any, cast

import numpy as np
from flwr.app import MetricRecord

from flower_ppfl.errors import HiddenValueError
from flower_ppfl.strategies.hidden_metrics import Hiding
from flower_ppfl.strategies.terms import Term, refusals_raised

# All that a self-contained function may name. None of these acts on anything outside the call.
_PURE = (
    *(abs, all, any, bool, dict, enumerate, filter, float, frozenset, int, isinstance, iter, len),
    *(list, map, max, min, next, range, reversed, round, set, sorted, str, sum, tuple, zip),
    *(MetricRecord, cast),
)
_REACHING_OUT = {
    *("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS"),
    *("STORE_ATTR", "DELETE_ATTR"),
}


def call(function: Callable[..., Any], arguments: Sequence[Any], records: Sequence[Hiding]) -> Any:
    """Return what the function would for the nodes' true values, or raise `HiddenValueError`.

    ``records`` are those in its arguments whose blinded metrics read as terms.
    """
    with refusals_raised():
        try:
            result = _runnable(function)(*arguments)
        except (TypeError, AttributeError) as error:
            if not (keys := _keys_read(records)):
                raise
            raise HiddenValueError(
                f"The metrics function raised {error!r}. It gets {keys} as terms, not as numbers, "
                "and NumPy keeps terms and their sums in arrays of objects. If that is the cause, "
                "convert the sum over all nodes with numpy.asarray(total, float), or pass "
                f"BlindedPaillierMod(public={keys})."
            ) from error
        for term in _terms_in(result):
            term.refuse("a result")
    if "type" in _globals_named(function) and (keys := _keys_read(records)):
        raise HiddenValueError(
            f"The metrics function calls type(), which cannot tell that {keys} are numbers. Use "
            f"isinstance(), or pass BlindedPaillierMod(public={keys})."
        )
    return result


def is_self_contained(function: object) -> bool:
    """Tell whether a function can affect nothing but its result, so that it may run late."""
    if type(function) is not FunctionType:
        return False
    if function.__defaults__ or function.__kwdefaults__ or function.__closure__:
        return False
    codes = list(_codes(function.__code__))
    return (
        all(any(value is pure for pure in _PURE) for value in _globals_named(function).values())
        and not any(i.opname in _REACHING_OUT for c in codes for i in dis.get_instructions(c))
        # Attributes such as __class__ lead out of the function too.
        and not any(name.startswith("_") for code in codes for name in code.co_names)
    )


class _Conversion(type):
    """The class of a `float` or an `int` that lets a term through."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        builtin = cls.__mro__[1]
        if len(args) == 1 and isinstance(args[0], Term):
            if builtin is float:
                return args[0] * 1.0
            if isinstance(args[0], int):
                return args[0]
        return builtin(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


_CONVERSIONS = {kind: _Conversion(kind.__name__, (kind,), {}) for kind in (float, int)}


def _runnable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Copy a self-contained function, with conversions that let a term through."""
    if not is_self_contained(function):
        return function
    names = {name: _CONVERSIONS.get(v, v) for name, v in _globals_named(function).items()}
    return FunctionType(function.__code__, names)


def _globals_named(function: Any) -> dict[str, Any]:
    """Return the globals and builtins that a function's or a method's own code reads."""
    if not isinstance(code := getattr(function, "__code__", None), CodeType):
        return {}
    steps = (step for nested in _codes(code) for step in dis.get_instructions(nested))
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    return {name: function.__globals__.get(name, getattr(builtins, name, None)) for name in names}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _keys_read(records: Sequence[Hiding]) -> list[str]:
    return sorted({key for r in records for key, hidden in r.hidden.items() if hidden.was_read})


def _terms_in(value: Any) -> Iterator[Term]:
    if isinstance(value, Term):
        yield value
    elif isinstance(value, np.ndarray):
        yield from _terms_in(value.tolist())
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _terms_in(part)
