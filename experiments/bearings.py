"""The demo's accuracy under each noise, on the bearings that it trains on and on others."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from experiments.plain import accuracies, spread
from flower_ppfl.demo import ROUNDS, learning
from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.source import Source
from flower_ppfl.demo.split import split
from flower_ppfl.errors import DataError
from flower_ppfl.records import Readings

_EPSILONS = (1, 8)
_NOISES = {"DP-SGD": "dp-sgd", "Device noise": "device", "Update noise": "update"}


def known(source: Source, draws: int) -> Iterator[list[str]]:
    yield ["Noise", *(f"Epsilon {epsilon}" for epsilon in _EPSILONS)]
    for name, rounds in (("None: the starting model", 0), ("None", ROUNDS)):
        yield [name, *[_measure(source, source, Scenario("none", rounds), 1)] * len(_EPSILONS)]
    for name, noise in _NOISES.items():
        scenarios = (Scenario(noise, ROUNDS, epsilon) for epsilon in _EPSILONS)
        yield [name, *(_measure(source, source, scenario, draws) for scenario in scenarios)]


def unknown(source: Source, draws: int) -> Iterator[list[str]]:
    """Leave each fault size out of the references and the training, and test on it alone."""
    sizes = sorted({_size(one) for found in source.recordings.values() for one in found} - {""})
    if len(sizes) < 2:
        raise DataError("This needs CWRU recordings of two fault sizes or more. Pass --data.")
    scenarios = {"No noise": Scenario("none", ROUNDS)}
    scenarios |= {f"{n}, epsilon 1": Scenario(_NOISES[n], ROUNDS, 1) for n in list(_NOISES)[:2]}
    yield ["Fault size left out", *scenarios]
    for size in sizes:
        others, own = _only(source, {*sizes} - {size}), _only(source, {size})
        yield [f"0.{size} in", *(_measure(others, own, one, draws) for one in scenarios.values())]


def _measure(trained_on: Source, tested_on: Source, scenario: Scenario, draws: int) -> str:
    source, tests = (one.under(scenario.noise, scenario.epsilon) for one in (trained_on, tested_on))
    data = replace(split(source), test=split(tests).test)
    start, draws = partial(learning.first_model, source), 1 if scenario.noise == "none" else draws
    return spread(accuracies(data, scenario.factory_config(source), scenario, start, draws))


def _size(recording: Readings) -> str:
    """Return thousandths of an inch, as a file's name has them. A healthy bearing has none."""
    found = re.match(r"[A-Za-z]+(\d{3})", Path(recording.source or "").name)
    return found[1] if found else ""


def _only(source: Source, sizes: set[str]) -> Source:
    recordings = {
        name: [one for one in found if _size(one) in {"", *sizes}]
        for name, found in source.recordings.items()
    }
    if not all(recordings.values()):
        raise DataError("This needs a recording of each fault in each size. Add those missing.")
    return replace(source, recordings=recordings)
