"""What a detector reports, and the options that say when."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.detection.lasting import PERSIST


@dataclass(frozen=True, kw_only=True)
class AlarmOptions:
    """When to raise an alarm. docs/detection.md explains each option."""

    normal: Sequence[str] = ()
    persist: int = PERSIST
    stuck: int = 60
    steady: Sequence[str] = ()


class Problem(StrEnum):
    """What can be wrong with a sensor, or with the log that its readings come in."""

    MISSING = "missing"
    STUCK = "stuck"
    OUT_OF_RANGE = "out-of-range"
    SILENT = "silent"


@dataclass(frozen=True)
class Alarm:
    """The start or the end of a machine's fault or a sensor's problem."""

    name: str
    """The fault's class, or the sensor's signal, or the log's path."""
    problem: Problem | None
    """None for a machine's fault."""
    raised: bool
    since: str
    """The time, or else the position, from which it has been so."""
    at: str
    """The time or position of the record that settled it."""

    @property
    def event(self) -> str:
        return ("sensor" if self.problem else "fault") + ("" if self.raised else "-cleared")


def places(times: NDArray[np.datetime64] | None, positions: NDArray[np.int64]) -> list[str]:
    """Name rows or records by their times, or else by their positions."""
    if times is None:
        return [f"sample {position}" for position in positions.tolist()]
    named: list[str] = np.datetime_as_string(times, timezone="UTC").tolist()
    return named
