"""Whether a classifier is any good: its confusion matrix, beside always guessing one class.

A node reports its matrix as shares of its test records. Weighted by the number of those records,
the mean of the shares is the matrix of all the nodes' records, and the server needs nothing else.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Metrics = Mapping[str, float | list[float]]

MAX_CLASSES = 255  # A reply's metrics hold 65,536 numbers in all.
_MATRIX = "confusion"
_SHARE = re.compile(r"share/([0-9]{1,3})/(.+)", re.DOTALL)
_MAX_NAME_BYTES = 200
_ROUNDING = 1e-9
_CLASSES_LOGGED = 20


@dataclass(frozen=True)
class ClassQuality:
    """How one class fares. A rate is None if no test record could show it."""

    name: str
    share: float
    recall: float | None
    """The share of this class's records that the model finds."""
    false_alarms: float | None
    """The share of the other records that the model takes for this class."""
    guessed: list[float]
    """The share of all records that are of this class and are taken for each class."""


@dataclass(frozen=True)
class Quality:
    """A model's results on the pooled test records."""

    classes: list[ClassQuality]

    @property
    def accuracy(self) -> float:
        return sum(one.guessed[index] for index, one in enumerate(self.classes))

    @property
    def commonest(self) -> ClassQuality:
        return max(self.classes, key=lambda one: one.share)

    def warning(self) -> str | None:
        """Say what is wrong with the model, if anything plainly is."""
        tested = {one.name: one.recall for one in self.classes if one.recall is not None}
        guessing = f'always guessing "{self.commonest.name}"'
        gain = self.accuracy - self.commonest.share
        if len(tested) == 1:
            return f"The test records are all of one class, so no model can beat {guessing}."
        if gain <= _ROUNDING:
            # Where faults are rare, a useful model may still lose on accuracy.
            if sum(tested.values()) >= 1.5:
                return f"In accuracy the model is no better than {guessing}. Judge it by class."
            return f"The model is no better than {guessing}."
        if gain < 0.1 * (1 - self.commonest.share):
            return f"The model is little or no better than {guessing}."
        if missed := [f'"{name}"' for name, recall in tested.items() if recall < _ROUNDING]:
            return f"The model never finds {', '.join(missed[:_CLASSES_LOGGED])}."
        return None


def confusion_metrics(classes: Sequence[str], counts: Sequence[Sequence[int]]) -> Metrics:
    """Return a node's metrics for ``counts[true class][guessed class]``."""
    if len(classes) > MAX_CLASSES:
        return {}
    total = sum(map(sum, counts))
    # The names travel apart from the matrix, which thus survives if nodes spell them differently.
    shares = {
        f"share/{index}/{name.encode()[:_MAX_NAME_BYTES].decode(errors='ignore')}": sum(row) / total
        for index, (name, row) in enumerate(zip(classes, counts, strict=True))
    }
    return {_MATRIX: [count / total for row in counts for count in row], **shares}


def is_class_share(metric: str) -> bool:
    """Return whether a metric is one of those that carry the classes' names."""
    return bool(_SHARE.fullmatch(metric))


def assess(metrics: Metrics) -> Quality | None:
    """Read the means of `confusion_metrics`. Return None for any other app's metrics."""
    cells = metrics.get(_MATRIX)
    if not isinstance(cells, list):
        return None
    size = math.isqrt(len(cells))
    names = {int(found[1]): found[2] for name in metrics if (found := _SHARE.fullmatch(name))}
    if (
        not 2 <= size <= MAX_CLASSES
        or size * size != len(cells)
        or not all(-_ROUNDING <= cell <= 1 + _ROUNDING for cell in cells)
        or abs(sum(cells) - 1) > 1e-6
    ):
        return None
    cells = [cell if cell > _ROUNDING else 0.0 for cell in cells]
    rows = [cells[start : start + size] for start in range(0, len(cells), size)]
    shares = [sum(row) for row in rows]
    classes = []
    for index, row in enumerate(rows):
        others = sum(shares[:index] + shares[index + 1 :])
        mistaken = sum(other[index] for other in rows if other is not row)
        classes.append(
            ClassQuality(
                _printable(names.get(index, f"class {index}")),
                shares[index],
                row[index] / shares[index] if shares[index] else None,
                mistaken / others if others else None,
                row,
            )
        )
    return Quality(classes)


def describe(metrics: Metrics) -> list[str]:
    """Return lines for the log about an evaluation's mean metrics, or none for another app's."""
    if (quality := assess(metrics)) is None:
        return []
    commonest = quality.commonest
    lines = [
        f'Accuracy {quality.accuracy:.1%}. Always guessing "{commonest.name}", the commonest '
        f"class, gives {commonest.share:.1%}."
    ]
    for one in quality.classes[:_CLASSES_LOGGED]:
        guessing = f"(guessing: {one is commonest:.0%})"
        recall = "no test records" if one.recall is None else f"recall {one.recall:.1%} {guessing}"
        alarms = (
            "" if one.false_alarms is None else f", false alarms {one.false_alarms:.1%} {guessing}"
        )
        lines.append(f'  "{one.name}": {recall}{alarms}')
    if more := len(quality.classes[_CLASSES_LOGGED:]):
        lines.append(f"  `flower-ppfl report` shows the other {more}.")
    return [*lines, warning] if (warning := quality.warning()) else lines


def _printable(name: str) -> str:
    """Keep a node's control characters out of the server's log. Some scripts need the joiners."""
    kept = name[:_MAX_NAME_BYTES]
    return "".join(c if c.isprintable() or c in "\u200c\u200d" else "\ufffd" for c in kept)
