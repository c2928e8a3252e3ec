"""Accuracy against epsilon, with the demo's settings. Only the starting model is seeded."""

from collections import deque

import numpy as np
from matplotlib.axes import Axes

from experiments.plain import federate
from experiments.study import Experiment, Results, Study, Table, spread
from flower_ppfl.demo import ROUNDS, learning
from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.split import pooled
from flower_ppfl.records import parse_factory

_EPSILONS = (1, 2, 8)
_RUNS = 3
# The demo's own figures have to hold on a bad draw too, so they get more runs.
_RUNS_AT_DEFAULT = 5
_SINGLE_RECORDS = {"device_noise": {"block": 1}, "training": {"epochs": 2, "learning_rate": 1e-4}}
_MECHANISMS = {
    "DP-SGD": ("dp-sgd", {}),
    "Device, class means": ("device", {}),
    "Device, single records": ("device", _SINGLE_RECORDS),
    "Update": ("update", {}),
}


def _measure(study: Study) -> Results:
    rounds, epsilons = (1, [8]) if study.quick else (ROUNDS, _EPSILONS)
    factory = parse_factory(study.config(Scenario("none", rounds)))
    test = learning.scaled(factory, pooled(study.data.test))
    start = learning.pretrain(factory, study.data.server)

    def accuracies(scenario: Scenario, tables: Results) -> list[float]:
        is_default = tables in [study.config(Scenario(n, ROUNDS)) for n in ("device", "dp-sgd")]
        runs = 1 if study.quick else _RUNS_AT_DEFAULT if is_default else _RUNS
        trainings = (
            federate(study.data, tables, rounds, start, scenario.update_noise())
            for _ in range(runs)
        )
        return [learning.accuracy(deque(models, 1)[0], test) for models in trainings]

    mechanisms = {}
    for name, (noise, changes) in _MECHANISMS.items():
        scenarios = [Scenario(noise, rounds, epsilon) for epsilon in epsilons]
        mechanisms[name] = [accuracies(one, study.config(one, **changes)) for one in scenarios]
    return {
        "epsilons": epsilons,
        "replacing": [Scenario("dp-sgd", rounds, e).replacement_epsilon() for e in epsilons],
        "mechanisms": mechanisms,
        "start": learning.accuracy(start, test),
    }


def _table(results: Results) -> Table:
    columns = results["epsilons"], results["replacing"], *results["mechanisms"].values()
    return [
        ["Epsilon", "DP-SGD's, for replacing", *results["mechanisms"]],
        *(
            [f"{epsilon:g}", f"{replacing:g}", *map(spread, cells)]
            for epsilon, replacing, *cells in zip(*columns, strict=True)
        ),
    ]


def _plot(results: Results, axes: Axes) -> None:
    epsilons = results["epsilons"]
    for name, cells in results["mechanisms"].items():
        low, mean, high = 100 * np.array([[min(c), np.mean(c), max(c)] for c in cells]).T
        replacing = results["replacing"] if name == "DP-SGD" else epsilons
        axes.plot(replacing, mean, "o-", label=name)
        axes.fill_between(replacing, low, high, alpha=0.15)
    axes.axhline(100 * results["start"], color="grey", linestyle="--", label="Starting model")
    axes.set(
        xscale="log",
        xlabel="Epsilon for replacing a record or, for updates, a data set",
        ylabel="Accuracy, %",
        ylim=(0, 101),
    )
    axes.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
    axes.minorticks_off()


EXPERIMENT = Experiment("Accuracy against epsilon", _measure, _table, _plot)
