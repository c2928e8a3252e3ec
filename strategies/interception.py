"""Standing between a strategy and its callers, for the length of a run.

The strategy gets a subclass of its own class, and none of its variables is written.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, SupportsIndex

from flower_ppfl.flower_internals import is_flowers

Hooks = Mapping[str, Callable[..., Any]]
"""By the name of a method of Flower's. Each gets that method, then its arguments by position."""
Views = Mapping[str, Callable[[Any], Any]]
"""By the name of an attribute. Each gets the strategy's value, and returns the one to be read."""


@contextmanager
def intercepted(strategy: Any, hooks: Hooks, views: Views) -> Iterator[None]:
    """Put hooks before Flower's methods, and views before the strategy's attributes.

    A copy of the strategy, or its pickle, is of its own class and has neither.
    """
    original: Any = type(strategy)
    own_class = strategy.__class__

    def read(self: Any, name: str) -> Any:
        if name == "__class__":
            return own_class
        value = original.__getattribute__(self, name)
        return views[name](value) if self is strategy and name in views else value

    def reduce(self: Any, protocol: SupportsIndex) -> Any:
        plain = object.__new__(own_class)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)

    bases: tuple[type, ...] = (original,)
    if hooks:
        flowers = next(kind for kind in original.__mro__ if is_flowers(kind))
        hooked = _hooked(flowers, strategy, hooks)
        # It comes after the user's classes, and so gets their super() calls.
        bases = (hooked,) if original is flowers else (original, hooked)
    members = {"__module__": original.__module__, "__getattribute__": read, "__reduce_ex__": reduce}
    strategy.__class__ = type(original.__name__, bases, members)
    try:
        yield
    finally:
        strategy.__class__ = original


def _hooked(flowers: type, strategy: Any, hooks: Hooks) -> type:
    def method(name: str) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            own = getattr(super(hooked, self), name)
            args = inspect.signature(own).bind(*args, **kwargs).args
            return hooks[name](own, *args) if self is strategy else own(*args)

        return call

    hooked: Any = type(flowers.__name__, (flowers,), {name: method(name) for name in hooks})
    return hooked  # type: ignore[no-any-return]
