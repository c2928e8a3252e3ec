"""A metrics function on terms gives what it gives on the true values, or names the remedy."""

import copy
import json
import math
import pickle
import random
from fractions import Fraction
from functools import cache, partial
from typing import cast

import numpy as np
import pytest
from flwr.app import MetricRecord

from flower_ppfl.errors import HiddenValueError
from flower_ppfl.strategies.hidden_metrics import Hidden, HidingDict, Reading
from flower_ppfl.strategies.metrics_function import call, is_self_contained
from flower_ppfl.strategies.terms import Column

WEIGHTS = [7, 300, 41, 12, 9, 100]
COUNTS = ["tp", "fp", "classes"]
ROWS = [
    {"x": 0.3 * i - 0.7, "tp": 3 * i, "fp": 11 - i, "classes": [i, 2], "recall": [i / 9, 0.5]}
    for i in range(6)
]
ROWS[1]["rare"] = ROWS[2]["rare"] = 0.5


def on_terms(function, weights=WEIGHTS, rows=ROWS, counts=COUNTS):
    def column(key, values):
        if not all(map(math.isfinite, values)):
            total = math.nan
        elif key in counts:
            total = sum(values)
        else:
            products = [Fraction(w) * Fraction(v) for w, v in zip(weights, values, strict=False)]
            total = float(sum(products) / sum(map(Fraction, weights)))
        total = total if len(values) == len(rows) else None
        return Column(key, key in counts, total, len(rows), sum(weights))

    @cache
    def columns(key):
        values = [row[key] for row in rows if key in row]
        if isinstance(values[0], list):
            return [column(key, place) for place in zip(*values, strict=True)]
        return column(key, values)

    records = [
        HidingDict.of({}, {key: Hidden(key, columns(key), i, w, Reading.TERM) for key in row})
        for i, (w, row) in enumerate(zip(weights, rows, strict=True))
    ]
    return call(function, [list(zip(weights, records, strict=True))], records)


def total(rows):
    return sum(n for n, _ in rows)


def running_mean(rows):
    mean = seen = 0
    for n, m in rows:
        seen += n
        mean += (m["x"] - mean) * n / seen
    return mean


def in_a_record(rows):
    record = MetricRecord({"x": 0.0, "recall": [0.0, 0.0]})
    for n, m in rows:
        record["x"] += n * m["x"]
        record["recall"] = [a + n * b for a, b in zip(record["recall"], m["recall"], strict=True)]
    return [record["x"], *record["recall"]]


def in_place(rows):
    first, *others = (copy.deepcopy(m) for _, m in rows)
    for m in others:
        first["classes"][0] += m["classes"][0]
    return first["classes"][0]


def by_halves(rows):
    halves = rows[:2], rows[2:]
    means = [sum(n * m["x"] for n, m in half) / total(half) for half in halves]
    return sum(mean * total(half) for mean, half in zip(means, halves, strict=True))


TRUE = [
    *(running_mean, in_a_record, in_place, by_halves),
    lambda r: sum(n * float(m["x"]) for n, m in r) / sum(n for n, _ in r),
    lambda r: sum(map(float, [m["tp"] for _, m in r])) + float("1.5"),
    lambda r: sum(int(m["tp"]) for _, m in r if isinstance(m["tp"], int)),
    lambda r: sum(n * v for n, m in r for k, v in m.items() if k == "x" and isinstance(v, float)),
    lambda r: sum(isinstance(m["x"], int | float) + isinstance(m["tp"], float) for _, m in r),
    lambda r: sum(n / total(r) * (1 - m["x"]) for n, m in reversed(r)),
    lambda r: sum(m["tp"] for _, m in r) / sum(m["tp"] + m["fp"] for _, m in r),
    lambda r: sum(m["tp"] - n * m["x"] + 2 for n, m in r),
    lambda r: sum(m["tp"] / len(r) for _, m in r),
    lambda r: sum(sum(m["classes"]) for _, m in r),
    lambda r: sum(np.float64(n) * m["x"] - np.int64(1) * m["tp"] for n, m in r),
    lambda r: sum(m["x"] * np.array([n, 2 * n]) for n, m in r).tolist(),
    lambda r: np.average([m["recall"] for _, m in r], 0, [n for n, _ in r]).tolist(),
    lambda r: np.dot([n for n, _ in r], [m["x"] for _, m in r]),
    lambda r: np.mean([m["tp"] for _, m in r]),
    lambda r: math.exp(sum(n * m["x"] for n, m in r) / total(r)),
    lambda r: 0 * r[0][1]["x"] + r[1][1]["tp"] - r[1][1]["tp"],
]


@pytest.mark.parametrize("function", TRUE)
def test_what_follows_from_the_totals_is_true(function):
    ours, plain = on_terms(function), function(list(zip(WEIGHTS, ROWS, strict=True)))
    assert ours == pytest.approx(plain, rel=1e-12)
    assert isinstance(ours, int) == isinstance(plain, int)


REFUSED = [
    (r"counts=\['x'\]", lambda r: sum(m["x"] for _, m in r)),
    ("out of the mod's counts", lambda r: sum(n * m["tp"] for n, m in r)),
    ("Remove float", lambda r: sum(n * float(m["x"]) for n, m in r) / total(r)),
    ("Remove float", lambda r: math.fsum(n * m["x"] for n, m in r)),
    ("Remove float", lambda r: np.array([m["x"] for _, m in r], float)),
    ("Remove int", lambda r: sum(n * int(m["x"]) for n, m in r)),
    ("no total of 'rare'", lambda r: sum(n * m.get("rare", 0) for n, m in r)),
    ("no total of 'rare'", lambda r: 0 * r[1][1]["rare"]),
    ("a result", lambda r: {"x": [sum(n * m["x"] for n, m in r[1:])]}),
    ("a result", lambda r: r[0][1]),
    ("a result", lambda r: np.array([m["x"] for _, m in r])),
    ("a result", lambda r: sum(n * m["x"] for n, m in [r[1], *r[1:]])),
    ("a result", lambda r: sum(n * m["x"] for n, m in r) + 1e-30 * r[0][1]["x"]),
    ("a result", lambda r: sum(n * (1 + 1e-12 * (n == 7)) * m["x"] for n, m in r)),
    ("a result", lambda r: sum((10**20 + (n == 7)) * m["tp"] for n, m in r)),
    ("another such", lambda r: sum(n * m["x"] * m["x"] for n, m in r)),
    ("another such", lambda r: sum(m["tp"] / (m["tp"] + m["fp"]) for _, m in r)),
    ("by inf", lambda r: sum(math.inf * m["tp"] for _, m in r)),
    ("numpy.isnan", lambda r: np.isnan(r[0][1]["x"])),
    ("numpy.asarray", lambda r: np.sqrt(np.sum([m["classes"] for _, m in r], 0))),
    ("as terms", lambda r: json.dumps(r[0][1]["x"])),
    ("compared", lambda r: np.nanmean([m["tp"] for _, m in r])),
    ("compared", lambda r: sum(n * (m["x"] or 1) for n, m in r)),
    ("saved", lambda r: pickle.dumps(r[0][1]["x"])),
    ("printed", lambda r: f"{r[0][1]['x']:.2f}"),
    ("is_integer", lambda r: hasattr(r[0][1]["x"], "is_integer")),
    ("isinstance", lambda r: sum(n * m["x"] for n, m in r if type(m["x"]) is float)),
]


@pytest.mark.parametrize(("remedy", "function"), REFUSED)
def test_anything_else_names_the_metric_and_the_remedy(remedy, function):
    with pytest.raises(HiddenValueError, match=remedy) as refusal:
        on_terms(function)
    assert "public=['" in str(refusal.value)


def test_a_functions_own_error_stays_its_own():
    with pytest.raises(KeyError):
        on_terms(lambda r: r[0][1]["x"] + r[0][1]["missing"])
    with pytest.raises(TypeError):
        on_terms(lambda r: r + 1)


def test_terms_of_two_rounds_do_not_complete_each_other():
    earlier = []
    on_terms(lambda r: earlier.extend(r))
    with pytest.raises(HiddenValueError, match="a result"):
        on_terms(lambda r: sum(m["tp"] for _, m in earlier[:3] + r[3:]))


def test_zero_times_a_value_that_may_not_be_finite_is_not_zero():
    with pytest.raises(HiddenValueError):
        on_terms(lambda r: 0 * r[0][1]["x"], [1, 2], [{"x": math.inf}, {"x": 1.0}])


def test_perfect_nodes_give_exactly_one():
    for first in range(1, 60):
        rows, weights = [{"x": 1.0}] * 3, [first, 49, 7]
        assert on_terms(lambda r: sum(n * m["x"] for n, m in r) / total(r), weights, rows) == 1


@pytest.mark.parametrize(
    "function",
    [
        running_mean,
        lambda r: np.dot([n for n, _ in r] / np.sum([n for n, _ in r]), [m["x"] for _, m in r]),
    ],
)
def test_rounded_shares_of_the_largest_cohort(function):
    generator = random.Random(0)
    weights = [generator.randint(1, 10**4) for _ in range(1024)]
    rows = [{"x": generator.random()} for _ in weights]
    plain = function(list(zip(weights, rows, strict=True)))
    assert on_terms(function, weights, rows) == pytest.approx(plain, rel=1e-12)


def importing(rows):
    import os

    return {"pid": os.getpid()}


def assigning(rows):
    global LAST
    LAST = len(rows)


def enclosing(seen):
    return lambda rows: seen.append(1)


def test_a_function_is_self_contained_only_if_it_can_reach_nothing_outside():
    assert is_self_contained(running_mean)
    assert is_self_contained(lambda r, key: MetricRecord({key: cast(float, len(r))}))
    reaching = [
        *(importing, assigning, enclosing([]), by_halves, partial(running_mean), [].append),
        lambda r, seen=ROWS: seen.append(1),
        lambda r: [print(n) for n, _ in r],
        lambda r: np.save("file", r),
        lambda r: r.__class__,
        eval("lambda r: sum(r)", {"sum": print}),
    ]
    assert [f for f in reaching if is_self_contained(f)] == []
