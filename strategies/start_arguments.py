"""The arguments of a wrapped strategy's ``start``, whose signature may be its own."""

import inspect
import math
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

_FLOWERS = list(inspect.signature(Strategy.start).parameters.values())[1:]


class StartArguments:
    """The arguments of ``start`` after the arrays, which are passed on as they came."""

    def __init__(self, strategy: Strategy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._start, self._args, self._kwargs = strategy.start, list(args), dict(kwargs)
        own = list(inspect.signature(strategy.start).parameters.values())
        kinds = {parameter.kind for parameter in own}
        named = [p for p in own if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        # What a subclass takes as *args or **kwargs, it passes on to Flower.
        inherited = _FLOWERS[len(named) :]
        self._by_keyword = (
            not args and len(named) < 2 and inspect.Parameter.VAR_POSITIONAL not in kinds
        )
        self._names = [parameter.name for parameter in [*named, *inherited][2:]][: len(args)]
        passes_on = kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
        self._defaults = {
            p.name: p.default
            for p in [*(_FLOWERS if passes_on else ()), *own]
            if p.default is not p.empty
        }

    @property
    def num_rounds(self) -> float:
        """Infinite if the loop has no such argument."""
        number = self.get("num_rounds")
        return math.inf if number is None else int(number)

    def get(self, name: str) -> Any:
        positional = dict(zip(self._names, self._args, strict=False))
        return (self._defaults | positional | self._kwargs).get(name)

    def set(self, name: str, value: Any) -> None:
        if name in self._names:
            self._args[self._names.index(name)] = value
        else:
            self._kwargs[name] = value

    def call(self, grid: Grid, arrays: ArrayRecord) -> Any:
        if self._by_keyword:
            return self._start(grid=grid, initial_arrays=arrays, **self._kwargs)
        return self._start(grid, arrays, *self._args, **self._kwargs)
