"""Checks on privacy settings. Each one is written so that NaN fails it."""

from numbers import Integral, Real

from flower_ppfl.errors import ConfigError

MAX_COUNT = 10**7
LEAST_EPSILON = 1e-3


def number(name: str, value: object, low: float, high: float) -> float:
    """Return a setting as a float, if it lies from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
        raise ConfigError(f"{name} is {value!r}. Set it to a number from {low:g} to {high:g}.")
    return float(value)


def count(name: str, value: object, low: int = 1, high: int = MAX_COUNT) -> int:
    """Return a setting as an int, if it is a whole number from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ConfigError(f"{name} is {value!r}. Set it to a whole number from {low} to {high:,}.")
    return int(value)


def flag(name: str, value: object) -> bool:
    """Refuse stand-ins for a boolean: the text "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise ConfigError(f"{name} is {value!r}. Set it to true or false, without quotes.")
    return value


def epsilon(value: object, name: str = "epsilon") -> float:
    return number(name, value, LEAST_EPSILON, 1e6)


def delta(value: object, name: str = "delta") -> float:
    return number(name, value, 1e-12, 0.1)


def clip_norm(value: object) -> float:
    return number("clip_norm", value, 1e-9, 1e9)


def public_size(value: object, name: str = "public_size") -> int | None:
    return None if value is None else count(name, value, high=10**10)


def settle(settings: object, **checked: object) -> None:
    """Store checked values in a frozen dataclass, so that NumPy's numbers become Python's."""
    for name, value in checked.items():
        object.__setattr__(settings, name, value)
