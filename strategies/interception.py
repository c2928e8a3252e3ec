"""Standing between a strategy and its callers, for the length of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from flower_ppfl.flower_internals import is_flowers
from flower_ppfl.strategies.compatibility import Needs

Hooks = Mapping[str, Callable[..., Any]]
"""By method name. Each is called with the method that it stands before, then the arguments."""


@contextmanager
def served_from_below(needs: Needs, averaging: Hooks, noising: Hooks) -> Iterator[None]:
    """Stand before Flower's FedAvg and its noise wrapper, where the strategy has them."""
    with ExitStack() as stack:
        if needs.averages:
            stack.enter_context(_before_flower(needs.core, averaging))
        if needs.noising:
            stack.enter_context(_before_flower(needs.noising, noising))
        yield


@contextmanager
def _before_flower(strategy: Any, hooks: Hooks) -> Iterator[None]:
    """Put a class between the user's subclasses and Flower's, to get their ``super()`` calls."""
    original = type(strategy)
    base = next(kind for kind in original.__mro__ if is_flowers(kind))

    def method(name: str) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return hooks[name](getattr(super(between, self), name), *args, **kwargs)

        return call

    make_class: Any = type(original)
    between: Any = make_class(base.__name__, (base,), {name: method(name) for name in hooks})
    names = {"__module__": original.__module__}
    strategy.__class__ = (
        between if original is base else make_class(original.__name__, (original, between), names)
    )
    try:
        yield
    finally:
        strategy.__class__ = original


@contextmanager
def replaced(strategy: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: value for name, value in vars(strategy).items() if name in attributes}
    vars(strategy).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(strategy).pop(name, None)
        vars(strategy).update(before)
