"""Strategies and metrics functions drawn at random: a result is plain Flower's, or refused."""

import math
import statistics
from contextlib import suppress

import numpy as np
import pytest
from flwr.server import strategy as older
from flwr.serverapp import strategy as flower
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flower_ppfl.errors import ConfigError, HiddenValueError
from tests.flower.plain import APIS, App, assert_same_model
from tests.flower.test_terms import on_terms

TARGET = 0.875


def mean(w, x):
    return sum(a * b for a, b in zip(w, x, strict=True)) / sum(w)


# Each gets the weights, and the nodes' values of two metrics.
LINEAR = {
    "mean": lambda w, x, y: mean(w, x),
    "numpy mean": lambda w, x, y: float(np.average(x, weights=w)),
    "difference": lambda w, x, y: mean(w, x) - 2 * mean(w, y),
    "shares": lambda w, x, y: sum(
        a / sum(w) * (b + c - 1) for a, b, c in zip(w, x, y, strict=True)
    ),
    # An infinite mean reads as NaN, so this comparison is one that treats the two alike.
    "mean on target": lambda w, x, y: int(mean(w, x) < 0.8123),
    "nodes": lambda w, x, y: len(x),
    "weight": lambda w, x, y: sum(w),
}
OTHERS = {
    "sum": lambda w, x, y: sum(x),
    "unweighted": lambda w, x, y: statistics.fmean(x),
    "ratio": lambda w, x, y: sum(x) / (sum(y) + 0.3),
    "perplexity": lambda w, x, y: math.exp(min(mean(w, x), 20)),
    "max": lambda w, x, y: max(x),
    "min": lambda w, x, y: min(x),
    "median": lambda w, x, y: statistics.median(x),
    "spread": lambda w, x, y: float(np.std(x)),
    "product": lambda w, x, y: mean(w, [a * b for a, b in zip(x, y, strict=True)]),
    "absolute": lambda w, x, y: mean(w, map(abs, x)),
    "clipped": lambda w, x, y: mean(w, [min(a, 1e5) for a in x]),
    "rounded": lambda w, x, y: mean(w, [round(a, 1) if math.isfinite(a) else a for a in x]),
    "root": lambda w, x, y: mean(w, map(math.sqrt, x)),
    "finite only": lambda w, x, y: sum(a * b for a, b in zip(w, x, strict=True) if b == b),
    "perfect": lambda w, x, y: sum(a == 1 for a in x),
    "on target": lambda w, x, y: int(np.sum(np.array(x) == TARGET)),
    "in a band": lambda w, x, y: sum(0.87 < a < 0.88 for a in x),
    "diverged": lambda w, x, y: int(any(a > 1e6 for a in x)),
    "negative": lambda w, x, y: int(any(a < 0 for a in x)),
    "non-zero": lambda w, x, y: sum(map(bool, x)),
    "distinct": lambda w, x, y: len(set(x)),
    "tied": lambda w, x, y: sum(a == b for a, b in zip(x, y, strict=True)),
    "infinite": lambda w, x, y: sum(map(math.isinf, x)),
    "first": lambda w, x, y: x[0],
    "all but one": lambda w, x, y: mean(w[1:], x[1:]),
    "exact sum": lambda w, x, y: math.fsum(a * b for a, b in zip(w, x, strict=True)),
    "times zero": lambda w, x, y: mean(w, y) + 0 * x[0],
    "by type": lambda w, x, y: mean(w, [a if isinstance(a, int | float) else 0 for a in x]),
    "heaviest": lambda w, x, y: max(zip(w, x, strict=True))[1],
}
FUNCTIONS = LINEAR | OTHERS
FLOATS = st.sampled_from([0.0, 1.0, 0.5, TARGET, 0.1, 1e-9, -2.5, 3e6, -3e6, 41.7])
COUNTS = st.sampled_from([0, 0, 1, 1, 5, 7, 1000, -3])
ODD = st.sampled_from([0.5, 1.0, 0, math.nan, math.inf])


@st.composite
def cohorts(draw, lists=False):
    size = draw(st.integers(3, 5))

    def several(values):
        return draw(
            st.lists(values, min_size=size, max_size=size) | values.map(lambda v: [v] * size)
        )

    weights = several(st.sampled_from([10, 10, 20, 35, 100]))
    x, y = (several(draw(st.sampled_from([FLOATS, FLOATS, COUNTS, COUNTS, ODD]))) for _ in "xy")
    rows = [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]
    if lists and draw(st.booleans()):
        rows = [row | {"x": [type(row["x"])(2), row["x"]]} for row in rows]
    if draw(st.integers(0, 5)) == 0:
        del rows[0]["x"]
    integers = [name for name, values in (("x", x), ("y", y)) if {*map(type, values)} == {int}]
    counts = [name for name in integers if draw(st.booleans())]
    names = st.sampled_from(list(LINEAR)) | st.sampled_from(list(FUNCTIONS))
    return weights, rows, counts, draw(st.lists(names, min_size=1, max_size=2)), draw(st.booleans())


def function_of(names, catches, calls):
    """Its side effects are an entry in ``calls``, and the results that it puts there."""

    def function(rows):
        calls.append(results := {"call": len(calls)})
        rows = [(weight, row) for weight, row in rows if "x" in row]
        x = [row["x"][1] if isinstance(row["x"], list) else row["x"] for _, row in rows]
        columns = [weight for weight, _ in rows], x, [row["y"] for _, row in rows]
        for name in names:
            with suppress(*[HiddenValueError] * catches):
                results[name] = FUNCTIONS[name](*columns)
        return results

    return function


def assert_true(results, expected):
    assert results.keys() == expected.keys()
    for name, value in results.items():
        if math.isfinite(expected[name]):
            # A total has twelve digits, and a difference of totals fewer.
            assert value == pytest.approx(expected[name], rel=1e-6, abs=1e-5), name
        else:
            assert not math.isfinite(value), name


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("examples", [300, pytest.param(3000, marks=pytest.mark.long)])
def test_no_function_gives_a_wrong_number_from_the_totals(examples):
    @settings(max_examples=examples)
    @given(cohorts(lists=True))
    def check(cohort):
        weights, rows, counts, names, catches = cohort
        try:
            expected = function_of(names, catches, [])(list(zip(weights, rows, strict=True)))
        except (ValueError, ZeroDivisionError):
            return
        calls = []
        try:
            results = on_terms(function_of(names, catches, calls), weights, rows, counts)
        except HiddenValueError as error:
            assert "public=" in str(error)
            assert counts or "x" not in rows[0] or not LINEAR.keys() >= set(names)
        else:
            assert_true(results, expected)
        assert len(calls) == 1

    check()


USUAL = [10, 20, 35], [{"x": n / 3, "y": n} for n in range(3)], [], ["mean on target"], True
STRATEGIES = ["FedAvg", "FedProx", "FedAvgM", "FedAdam", "FedYogi", "FedMedian"]


def strategy_of(app, name, habit, function):
    base = getattr(older if app.api == "older" else flower, name)
    method = "aggregate_fit" if app.api == "older" else "aggregate_train"

    def weight(reply):
        return (
            reply[1].num_examples
            if app.api == "older"
            else reply.content["metrics"]["num-examples"]
        )

    def aggregate(self, server_round, replies, *failures):
        replies = sorted(replies, key=weight)
        if habit == "drops the light":
            replies = [reply for reply in replies if weight(reply) >= min(20, weight(replies[-1]))]
        elif habit == "doubles":
            replies += replies[:1]
        return getattr(super(kind, self), method)(server_round, replies, *failures)

    kind = type("Drawn", (base,), {method: aggregate} if habit else {})
    return app.strategy(
        kind, function=function, **{"proximal_mu": 0.1} if name == "FedProx" else {}
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("examples", [12, pytest.param(40, marks=pytest.mark.long)])
def test_no_app_gives_a_wrong_number(examples):
    finished = []

    @settings(max_examples=examples)
    @given(
        cohorts(),
        st.sampled_from(APIS),
        st.sampled_from(STRATEGIES[:2]) | st.sampled_from(STRATEGIES),
        st.sampled_from([None, "sorts", "drops the light", "doubles"]),
        st.sampled_from(["every-round", "final"]),
        st.sampled_from([(), (), ("x",), ("x", "y")]),
    )
    @example(USUAL, "message", "FedAvg", None, "final", ())
    @example(USUAL, "older", "FedAdam", "sorts", "every-round", ())
    def check(cohort, api, name, habit, reveal, public):
        weights, rows, counts, names, catches = cohort
        app, calls, our_calls = App(weights, rows, public=public, counts=counts, api=api), [], []
        try:
            plain = app.plain(strategy_of(app, name, habit, function_of(names, catches, calls)))
        except Exception:
            return
        wrappable = name in STRATEGIES[:2] or (name != "FedMedian" and reveal == "every-round")
        linear = LINEAR.keys() >= set(names) and not counts and "x" in rows[0]
        must_work = wrappable and habit in (None, "sorts") and (linear or len(public) == 2)
        with suppress(*() if must_work else (ConfigError, HiddenValueError)):
            function = function_of(names, catches, our_calls)
            ours = app.ours(strategy_of(app, name, habit, function), reveal=reveal)
            assert_same_model(ours.model, plain.model, atol=1e-5)
            assert len(our_calls) == len(calls) == 4
            for actual, expected in ((ours.train, plain.train), (ours.evaluate, plain.evaluate)):
                assert actual.keys() == expected.keys()
                for number, results in actual.items():
                    assert_true(results, expected[number])
            finished.append(name)

    check()
    assert len(finished) >= 2
