"""What the report says about training, from the server's journal."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from flower_ppfl.core.state.journal import Journal, Step
from flower_ppfl.quality import Quality, assess, is_class_share
from flower_ppfl.report.chart import Chart, line_chart

_MAX_CHARTS = 6
_METRIC_SOURCES = {
    "evaluate": "evaluated on the nodes",
    "server": "evaluated on the server",
    "train": "in training",
}


@dataclass(frozen=True)
class Attendance:
    """One node's part in a run."""

    identity: str
    contributed: int
    blinded: int
    marks: dict[int, str]
    """By round: "in", "dropped", "failed" or "idle"."""

    def stretches(self) -> list[tuple[str, list[int]]]:
        """Return each mark with the rounds in a row that have it."""
        return [(mark, list(same)) for mark, same in groupby(self.marks, self.marks.__getitem__)]


def last_quality(journal: Journal) -> tuple[int, Quality | None]:
    """Return the last round that has a confusion matrix, and what that says."""
    for entry in reversed(journal.rounds):
        if quality := assess(entry.metrics.get("evaluate", {})):
            return entry.number, quality
    return 0, None


def charts(journal: Journal, starting_accuracy: float | None) -> list[Chart]:
    """Return a chart for each of the first few metrics, accuracy before the others."""
    series: dict[tuple[str, str], dict[int, float]] = {}
    for source, name, number, value in _scalars(journal):
        if not is_class_share(name):
            series.setdefault((source, name), {})[number] = value
    if starting_accuracy is not None and ("evaluate", "accuracy") in series:
        series["evaluate", "accuracy"] = {0: starting_accuracy} | series["evaluate", "accuracy"]
    ordered = sorted(series.items(), key=lambda item: not _is_accuracy(item[0][1]))
    return [
        line_chart(
            f"{name} ({_METRIC_SOURCES[source]})",
            values,
            percent=_is_accuracy(name) and all(0 <= value <= 1 for value in values.values()),
        )
        for (source, name), values in ordered[:_MAX_CHARTS]
    ]


def attendance(journal: Journal) -> list[Attendance]:
    """Return a row for each node that was ever selected or a blinder."""
    rounds = [entry for entry in journal.rounds if entry.number]
    marks: dict[str, dict[int, str]] = {}
    blinded: dict[str, int] = {}
    for entry in rounds:
        for node in entry.blinders:
            blinded[node] = blinded.get(node, 0) + 1
        for node in dict.fromkeys(
            [*entry.selected, *entry.cohort, *entry.dropped, *entry.blinders]
        ):
            if node not in marks:
                marks[node] = {one.number: "idle" for one in rounds}
        outcomes = (
            dict.fromkeys(entry.selected, "failed")
            | dict.fromkeys(() if entry.failure else entry.cohort, "in")
            | dict.fromkeys(entry.dropped, "dropped")
        )
        for node, outcome in outcomes.items():
            marks[node][entry.number] = outcome
    return [
        Attendance(node, [*row.values()].count("in"), blinded.get(node, 0), row)
        for node, row in marks.items()
    ]


def step_totals(journal: Journal) -> list[tuple[int, Step]]:
    """Return the number of trips and their totals for each kind of step."""
    by_name: dict[str, list[Step]] = {}
    for entry in journal.rounds:
        for step in entry.steps:
            by_name.setdefault(step.name, []).append(step)
    return [(len(steps), total(name, steps)) for name, steps in by_name.items()]


def total(name: str, steps: list[Step]) -> Step:
    return Step(
        name,
        sum(step.seconds for step in steps),
        sum(step.bytes_sent for step in steps),
        sum(step.bytes_received for step in steps),
    )


def _is_accuracy(name: str) -> bool:
    return bool(re.search(r"accuracy|(?<![a-z])acc(?![a-z])", name.lower()))


def _scalars(journal: Journal) -> Iterator[tuple[str, str, int, float]]:
    for source in _METRIC_SOURCES:
        for entry in journal.rounds:
            for name, value in entry.metrics.get(source, {}).items():
                if not isinstance(value, list) and math.isfinite(value) and abs(value) < 1e300:
                    yield source, name, entry.number, value
