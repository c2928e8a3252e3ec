"""Calling a user's function on made-up values without leaving a trace of them."""

import io
import logging
import site
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DEPTH = 8
# Longer containers hold data, not thresholds or other containers worth following.
_LONGEST_FOLLOWED = 64
_LARGEST_ARRAY = 2**17
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LARGEST_NUMBER = 1e100
_ABSENT = object()


class Reach:
    """The numbers that a function mentions, and the variables and containers that it can change.

    It follows closures, globals, containers and the user's own functions and objects.
    Libraries are left alone, as their threads may be using them.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.numbers: list[float] = []
        """The nearest first."""
        own = function.func if isinstance(function, partial) else function
        self._package = _package_of(getattr(own, "__module__", None))
        self._seen: set[int] = set()
        self._variables: list[tuple[MutableMapping[str, Any], str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._arrays: list[tuple[NDArray[Any], NDArray[Any]]] = []
        self._follow([function])

    def restore(self) -> list[Any]:
        """Undo the changes since this was made, and return what had been stored."""
        stored = []
        for namespace, name, before in self._variables:
            if (now := namespace.get(name, _ABSENT)) is not before:
                stored.append(now)
                if before is _ABSENT:
                    del namespace[name]
                else:
                    namespace[name] = before
        for cell, before in self._cells:
            if cell.cell_contents is not before:
                stored.append(cell.cell_contents)
                cell.cell_contents = before
        for container, before in self._containers:
            now = _items(container)
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
                stored.append(
                    [a for i, a in enumerate(now) if i >= len(before) or a is not before[i]]
                )
                _refill(container, before)
        for array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                stored.append(array.copy())
                array[...] = before
        return stored

    def _follow(self, things: list[Any]) -> None:
        """Go level by level, so that each thing is reached by its shortest path."""
        for _ in range(_DEPTH):
            fresh = {id(thing): thing for thing in things if id(thing) not in self._seen}
            self._seen.update(fresh)
            things = [part for thing in fresh.values() for part in self._parts(thing)]

    def _parts(self, thing: Any) -> list[Any]:
        if isinstance(thing, int | float):
            if abs(thing) < _LARGEST_NUMBER and thing not in self.numbers:
                self.numbers.append(float(thing))
        elif isinstance(thing, list | dict | set | deque):
            self._containers.append((thing, items := _items(thing)))
            return items[-_LONGEST_FOLLOWED:]
        elif isinstance(thing, tuple | frozenset):
            return list(thing)[:_LONGEST_FOLLOWED]
        elif isinstance(thing, partial):
            return [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, MethodType):
            return [thing.__func__, thing.__self__]
        elif isinstance(thing, SimpleNamespace):
            return [vars(thing)]
        elif isinstance(thing, np.ndarray) and thing.size <= _LARGEST_ARRAY:
            self._arrays.append((thing, thing.copy()))
        elif isinstance(thing, FunctionType) and self._is_users(thing.__module__):
            return self._parts_of_function(thing)
        elif isinstance(thing, type):
            kinds = [kind for kind in thing.__mro__ if self._is_users(kind.__module__)]
            return [member for kind in kinds for member in vars(kind).values()]
        elif self._is_users(type(thing).__module__):
            return [getattr(thing, "__dict__", None), type(thing)]
        return []

    def _is_users(self, module: str | None) -> bool:
        """It is if it is in the function's own package, or is not an installed library."""
        package, path = (
            _package_of(module),
            getattr(sys.modules.get(module or ""), "__file__", None),
        )
        installed = path is None or path.startswith(_LIBRARIES) or package == "flower_ppfl"
        return package == self._package or not installed

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        codes = list(_codes(function.__code__))
        names = dict.fromkeys(name for code in codes for name in code.co_names)
        namespaces = [function.__globals__]
        modules = [m for name in names if isinstance(m := namespaces[0].get(name), ModuleType)]
        namespaces += [vars(module) for module in modules if self._is_users(module.__name__)]
        variables = [(space, n, space.get(n, _ABSENT)) for space in namespaces for n in names]
        self._variables += variables
        parts = [vars(function), function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is not bound yet.
                self._cells.append((cell, cell.cell_contents))
                parts.append(cell.cell_contents)
        constants = [constant for code in codes for constant in code.co_consts]
        return [*constants, *parts, *(value for _, _, value in variables)]


@contextmanager
def captured_output() -> Iterator[io.StringIO]:
    """Collect what is printed, and what this thread logs, in place of showing it."""
    output, thread, handle = io.StringIO(), threading.get_ident(), logging.Logger.handle

    def capture(logger: logging.Logger, record: logging.LogRecord) -> None:
        if threading.get_ident() == thread:
            output.write(record.getMessage())
        else:
            handle(logger, record)

    logging.Logger.handle = capture  # type: ignore[method-assign, assignment]
    try:
        with redirect_stdout(output):
            yield output
    finally:
        logging.Logger.handle = handle  # type: ignore[method-assign]


def _package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
