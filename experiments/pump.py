"""The demo's recipe, not tuned, on the water pump of the Skoltech Anomaly Benchmark (SKAB)."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from experiments.plain import federate
from experiments.study import Experiment, Results, Study, Table, spread
from flower_ppfl.demo import ROUNDS, learning
from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.source import Source
from flower_ppfl.demo.split import Examples, Split, pooled
from flower_ppfl.records import parse_factory

_CLASSES = ("normal", "anomaly")
_SIGNALS, _LABEL = range(1, 9), 9
_SERVER = ("valve1", (7, 15))
_TRAIN = (("valve1", range(6)), ("valve1", range(8, 14)), ("valve2", range(3)))
_TEST = (("valve1", [6]), ("valve1", [14]), ("valve2", [3]))
_SERVER_RECORDS_PER_CLASS = 10
_NOISES = {"No noise": "none", "DP-SGD": "dp-sgd", "Device noise": "device"}
_RUNS = 3
# There are 30 times the records, so this gives draws of about the demo's size.
_CHANGES = {"dp-sgd": {"dp_sgd": {"sample_rate": 0.02}, "training": {"epochs": 1}}}


def _read(folder: Path, valve: str, numbers: Iterable[int]) -> Examples:
    files = (folder / valve / f"{number}.csv" for number in numbers)
    columns = [*_SIGNALS, _LABEL]
    rows = np.vstack([np.loadtxt(f, delimiter=";", skiprows=1, usecols=columns) for f in files])
    return Examples(rows[:, :-1], rows[:, -1].astype(np.int64))


def _source(own: Examples) -> Source:
    """Take the bounds from the server's files: their range, and as much again on each side."""
    low, high = own.values.min(axis=0), own.values.max(axis=0)
    pairs = np.column_stack([2 * low - high, 2 * high - low]).tolist()
    bounds = {f"signal{column}": pair for column, pair in zip(_SIGNALS, pairs, strict=True)}
    devices = {"pump": {"signals": list(bounds), "bounds": bounds}}
    return Source("", {name: [] for name in _CLASSES}, devices, window=1)


def _few(own: Examples) -> Examples:
    by_class = [np.flatnonzero(own.labels == label) for label in range(len(_CLASSES))]
    spaced = np.linspace(0, 1, _SERVER_RECORDS_PER_CLASS, endpoint=False)
    rows = np.concatenate([found[(spaced * len(found)).astype(int)] for found in by_class])
    return Examples(own.values[rows], own.labels[rows])


def _measure(study: Study) -> Results:
    assert study.skab
    own = _read(study.skab, *_SERVER)
    train, test = ([_read(study.skab, *files) for files in part] for part in (_TRAIN, _TEST))
    source, data = _source(own), Split(_few(own), train, test)
    rounds, runs = (1, 1) if study.quick else (ROUNDS, _RUNS)
    factory = parse_factory(Scenario("none", rounds).factory_config(source))
    records = learning.scaled(factory, pooled(test))
    start = learning.pretrain(factory, data.server)
    results = {
        'Always "normal"': [float(np.mean(records.y == 0))],
        "Starting model": [learning.accuracy(start, records)],
    }
    for name, noise in _NOISES.items():
        tables = replace(study, source=source).config(
            Scenario(noise, rounds), **_CHANGES.get(noise, {})
        )
        finals = (deque(federate(data, tables, rounds, start), 1)[0] for _ in range(runs))
        results[name] = [learning.accuracy(model, records) for model in finals]
    return results


def _table(results: Results) -> Table:
    return [["Model", "Accuracy, %"], *([name, spread(runs)] for name, runs in results.items())]


def _plot(results: Results, axes: Axes) -> None:
    means = [100 * np.mean(runs) for runs in results.values()]
    axes.bar(list(results), means, label="Mean of the runs")
    axes.set(ylabel="Accuracy, %", ylim=(0, 101))


EXPERIMENT = Experiment(
    "Noise at epsilon 8 on a water pump",
    _measure,
    _table,
    _plot,
    data="the Skoltech Anomaly Benchmark, by Iurii Katser and Vyacheslav Kozitsin",
)
