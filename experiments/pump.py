"""The built-in classifier on the water pump of the Skoltech Anomaly Benchmark (SKAB)."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments.plain import accuracies, spread
from flower_ppfl.demo import DELTA, ROUNDS, learning
from flower_ppfl.demo.scenario import REFERENCES, Scenario
from flower_ppfl.demo.split import Examples, Split, pooled

_CLASSES = ("normal", "anomaly")
_SIGNALS, _LABEL = range(1, 9), 9
_SERVER = ("valve1", (7, 15))
_TRAIN = (("valve1", range(6)), ("valve1", range(8, 14)), ("valve2", range(3)))
_TEST = (("valve1", [6]), ("valve1", [14]), ("valve2", [3]))
_SERVER_RECORDS_PER_CLASS = 10
_BUDGET = {"epsilon": 1, "delta": DELTA}
_NOISES: dict[str, dict[str, Any]] = {
    "DP-SGD at epsilon 1": {"dp_sgd": _BUDGET | {"rounds": ROUNDS, "replacing": True}},
    "Device noise at epsilon 1, on means of 250": {
        "device_noise": _BUDGET | {"block": 250, "references": f"../../{REFERENCES}"}
    },
}


def _read(folder: Path, valve: str, numbers: Iterable[int]) -> Examples:
    files = (folder / valve / f"{number}.csv" for number in numbers)
    columns = [*_SIGNALS, _LABEL]
    rows = np.vstack([np.loadtxt(f, delimiter=";", skiprows=1, usecols=columns) for f in files])
    return Examples(rows[:, :-1], rows[:, -1].astype(np.int64))


def _config(own: Examples) -> dict[str, Any]:
    """Take the bounds from the server's files: their range, and as much again on each side."""
    low, high = own.values.min(axis=0), own.values.max(axis=0)
    pairs = np.column_stack([2 * low - high, 2 * high - low]).tolist()
    bounds = {f"signal{column}": pair for column, pair in zip(_SIGNALS, pairs, strict=True)}
    devices = {"pump": {"signals": list(bounds), "bounds": bounds}}
    return {"labels": {"classes": list(_CLASSES), "public": True}, "devices": devices}


def _few(own: Examples) -> Examples:
    by_class = [np.flatnonzero(own.labels == label) for label in range(len(_CLASSES))]
    spaced = np.linspace(0, 1, _SERVER_RECORDS_PER_CLASS, endpoint=False)
    rows = np.concatenate([found[(spaced * len(found)).astype(int)] for found in by_class])
    return Examples(own.values[rows], own.labels[rows])


def table(folder: Path, draws: int) -> Iterator[list[str]]:
    own = _read(folder, *_SERVER)
    train, test = ([_read(folder, *files) for files in part] for part in (_TRAIN, _TEST))
    data, start = Split(_few(own), train, test), partial(learning.linear, nodes=len(train))

    def measure(noise: dict[str, Any], rounds: int, draws: int) -> str:
        # The config says what noise there is.
        scenario = Scenario("none", rounds)
        return spread(accuracies(data, _config(own) | noise, scenario, start, draws))

    yield ["Model", "Accuracy, %"]
    yield ['Always "normal"', spread([float(np.mean(pooled(test).labels == 0))])]
    yield ["The starting model", measure({}, 0, 1)]
    yield ["No noise", measure({}, ROUNDS, 1)]
    for name, noise in _NOISES.items():
        yield [name, measure(noise, ROUNDS, draws)]
