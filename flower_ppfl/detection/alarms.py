"""What a detector reports, and the options that say when."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.detection.lasting import PERSIST, Transition
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import Factory, Inputs, Readings
from flower_ppfl.records.names import folded, listed

Kind = Literal["fault", "unusual", "sensor"]
_NORMAL_NAMES = ("normal", "healthy", "ok", "good", "none", "0", "false")


@dataclass(frozen=True, kw_only=True)
class AlarmOptions:
    """When to raise an alarm. ``detect --help`` explains each option."""

    normal: Sequence[str] = ()
    persist: int = PERSIST
    stuck: int = 60
    steady: Sequence[str] = ()


def normal_classes(factory: Factory, options: AlarmOptions) -> list[str]:
    """Return the config's classes that are no fault."""
    classes = {folded(name): name for name in factory.classes}
    if unknown := [name for name in options.normal if folded(name) not in classes]:
        raise ConfigError(
            f"--normal names {listed(unknown)}, but the classes are "
            f"{listed(factory.classes) or 'not listed'}."
        )
    named = [folded(name) for name in options.normal] or _NORMAL_NAMES
    return [name for key, name in classes.items() if key in named] or [*factory.classes[:1]]


class Problem(StrEnum):
    """What can be wrong with a signal, or with the log that its readings come in."""

    MISSING = "missing"
    STUCK = "stuck"
    OUT_OF_RANGE = "out-of-range"
    SILENT = "silent"


@dataclass(frozen=True)
class Score:
    """How far a machine is from its baseline."""

    value: float
    limit: float
    moved: dict[str, float]
    """The signals that moved most, and by how many times their usual change, up or down."""


@dataclass(frozen=True)
class Alarm:
    """The start or the end of a machine's fault or unusual state, or of a sensor's problem."""

    kind: Kind
    raised: bool
    since: str
    """The time, or else the position, from which it has been so."""
    at: str
    """The time or position of the record that settled it."""
    name: str | None = None
    """With a problem, its signal or log. Otherwise the model's class for the fault, if any."""
    problem: Problem | None = None
    score: Score | None = None
    filled: tuple[str, ...] = ()
    """Signals that a step filled in for some of the records that settled it."""

    @property
    def event(self) -> str:
        return self.kind + ("" if self.raised else "-cleared")


@dataclass(frozen=True)
class Places:
    """Where some rows or records are: their times, or else their positions."""

    keys: NDArray[np.int64]
    timed: bool

    @classmethod
    def of(cls, rows: Readings | Inputs) -> "Places":
        if rows.times is None:
            return cls(rows.positions, timed=False)
        return cls(rows.times.view(np.int64), timed=True)

    def names(self) -> list[str]:
        if not self.timed:
            return [f"sample {position}" for position in self.keys.tolist()]
        times = self.keys.view("datetime64[us]")
        named: list[str] = np.datetime_as_string(times, timezone="UTC").tolist()
        return named

    def span(self, change: Transition) -> tuple[str, str]:
        """Return an alarm's ``since`` and ``at``."""
        since, at = Places(np.array([change.since, self.keys[change.row]]), self.timed).names()
        return since, at
