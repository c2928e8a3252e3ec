"""What the checks on single signals share."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.detection.alarms import Alarm, AlarmOptions, Kind, Places, Problem
from flower_ppfl.detection.lasting import Lasting
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import Factory, Inputs, Readings
from flower_ppfl.records.factory import DeviceSettings
from flower_ppfl.records.names import folded, listed
from flower_ppfl.records.steps import Window

#: An alarm, after the position of the row that settled it.
Placed = tuple[int, Alarm]


def signal_names(factory: Factory) -> list[str]:
    """Name each signal, with its device's name if another device has one like it."""
    return _told_apart([(device, name) for device in factory.devices for name in device.signals])


def value_names(factory: Factory) -> list[str]:
    """Do the same for each value of a record."""
    return _told_apart([(device, name) for device in factory.devices for name in device.outputs])


def window_overlap(factory: Factory) -> int:
    """Return how many later records share a reading with each."""
    windows = [s for device in factory.devices for s in device.steps if isinstance(s, Window)]
    return max(((w.size - 1) // (w.hop or w.size) for w in windows), default=0)


def steady_signals(factory: Factory, options: AlarmOptions) -> NDArray[np.bool_]:
    """Tell for each signal whether the options call it steady."""
    known = [name for device in factory.devices for name in device.signals]
    if unknown := [name for name in options.steady if folded(name) not in map(folded, known)]:
        raise ConfigError(f"--steady names {listed(unknown)}. The signals are {listed(known)}.")
    return np.array([folded(name) in map(folded, options.steady) for name in known])


def lasting_alarms(
    kind: Kind,
    problem: Problem,
    names: Sequence[str],
    states: Sequence[Lasting],
    flags: NDArray[np.bool_],
    rows: Readings | Inputs,
) -> Iterator[Placed]:
    """Follow a column of ``flags`` for each signal, and yield the changes that last."""
    if not flags.any() and all(state.at_rest for state in states):
        return
    places = Places.of(rows)
    for name, state, flagged in zip(names, states, flags.T, strict=True):
        for change in state.follow(flagged, places.keys)[0]:
            alarm = Alarm(kind, bool(change.after), *places.span(change), name, problem)
            yield int(rows.positions[change.row]), alarm


def _told_apart(named: Sequence[tuple[DeviceSettings, str]]) -> list[str]:
    uses = Counter(folded(name) for _, name in named)
    return [name if uses[folded(name)] == 1 else f"{d.name}.{name}" for d, name in named]
