"""Vibration signals made from a bearing's fault frequencies, for a demo that needs no data."""

from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.signal import oaconvolve

from flower_ppfl.records import Readings

_SAMPLE_RATE = 12_000
# Long enough to give each factory all its training records from windows that do not overlap.
_SECONDS, _HEALTHY_SECONDS = 48, 240
_SHAFT_HZ = (29.95, 29.53)
# Impacts per turn of the shaft in a 6205 deep-groove bearing, and how fast the load modulates
# them: an inner fault turns with the shaft, a ball with the cage, and an outer fault stands still.
_FAULTS = {"inner": (5.415, 1.0), "outer": (3.585, 0.0), "ball": (4.714, 0.398)}
# For three sizes of each fault: the impacts' strength in g, and the resonance in Hz that they ring.
_RINGING = {
    "inner": ((1.0, 2700), (0.9, 3500), (2.2, 3100)),
    "outer": ((3.0, 3500), (0.5, 2500), (1.6, 4100)),
    "ball": ((0.45, 3500), (0.6, 1900), (0.9, 4300)),
}


@cache
def simulate_recordings() -> Sequence[Readings]:
    """Return one healthy bearing, and each fault in three sizes at two motor loads."""
    generator = np.random.default_rng(0)  # These signals are public, and the same in every demo.
    recordings = [_recording("normal", _background(generator, _SHAFT_HZ[0], _HEALTHY_SECONDS))]
    for fault, sizes in _RINGING.items():
        for (strength, resonance), shaft in product(sizes, _SHAFT_HZ):
            impacts = strength * _impacts(generator, fault, shaft)
            # The far sensor hears the impacts through the housing: weaker, and at a lower pitch.
            heard = np.column_stack(
                [_ring(impacts, resonance), _ring(impacts, 0.7 * resonance) / 3]
            )
            recordings.append(_recording(fault, heard + _background(generator, shaft, _SECONDS)))
    return recordings


def _recording(label: str, values: NDArray[np.float64]) -> Readings:
    return Readings(("DE", "FE"), values, labels=label, sample_rate=_SAMPLE_RATE)


def _background(generator: np.random.Generator, shaft: float, length: int) -> NDArray[np.float64]:
    seconds = np.arange(length * _SAMPLE_RATE)[:, None] / _SAMPLE_RATE
    hum = sum(0.02 * np.sin(2 * np.pi * order * shaft * seconds) for order in (1, 2, 12))
    return np.asarray(hum + generator.normal(0, 0.07, (len(seconds), 2)))


def _impacts(generator: np.random.Generator, fault: str, shaft: float) -> NDArray[np.float64]:
    per_turn, modulation = _FAULTS[fault]
    # The balls slip, so the gaps vary by about a per cent.
    gaps = generator.normal(1, 0.01, int(2 * _SECONDS * shaft * per_turn)) / (shaft * per_turn)
    seconds = gaps.cumsum()
    seconds = seconds[seconds < _SECONDS]
    load = 1 + 0.6 * np.cos(2 * np.pi * modulation * shaft * seconds)
    train = np.zeros(_SECONDS * _SAMPLE_RATE)
    train[(seconds * _SAMPLE_RATE).astype(int)] = load * generator.lognormal(0, 0.25, len(seconds))
    return train


def _ring(impacts: NDArray[np.float64], resonance: float) -> NDArray[np.float64]:
    seconds = np.arange(120) / _SAMPLE_RATE
    response = np.exp(-700 * seconds) * np.sin(2 * np.pi * resonance * seconds)
    return np.asarray(oaconvolve(impacts, response)[: len(impacts)])
