import math
import os
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import metrics
from flower_ppfl.errors import DataError, MalformedError

TERMS = m.Terms(bytes(16), 1, m.Reveal.NEVER, 2, "paillier", 2048, 1, bytes(32))
ATTEMPT = m.Attempt(TERMS, bytes(16), 1, m.Phase.EVALUATE, 0, bytes(32), 1, (), 0)


def blinded_mean(reports, blinders=2, answering=2):
    uploads, sources = [], [[] for _ in range(blinders)]
    for weight, values in reports:
        share = m.Share(os.urandom(32), os.urandom(16), weight)
        secrets = [os.urandom(32) for _ in range(blinders)]
        shapes, data = metrics.blind(values, weight, secrets, ATTEMPT, share.nonce)
        uploads.append(m.Upload(m.Ticket(share, 1.0, ()), shapes, data, b""))
        for known, secret in zip(sources, secrets, strict=True):
            known.append((secret, share.nonce))
    shapes = metrics.common(uploads)
    masks = [metrics.summed_masks(known, ATTEMPT, shapes) for known in sources[:answering]]
    return metrics.unblind(uploads, shapes, masks)


@given(st.lists(st.tuples(st.floats(1, 1e9), st.floats(-1e40, 1e40)), min_size=2, max_size=8))
def test_the_mean_is_that_of_exact_arithmetic(nodes):
    total = sum(Fraction(weight) for weight, _ in nodes)
    exact = float(sum(Fraction(weight) * Fraction(value) for weight, value in nodes) / total)
    mean = blinded_mean(
        [(w, {"one": value, "list": [value, -value], "none": []}) for w, value in nodes]
    )
    assert mean["one"] == pytest.approx(exact, rel=1e-15, abs=1e-38)
    assert mean["list"] == [mean["one"], -mean["one"]]
    assert mean["none"] == []


@pytest.mark.parametrize(
    "values",
    [(math.inf, 1), (-math.inf, -1), (math.inf, -math.inf), (math.nan, 1), (math.inf,) * 1024],
)
def test_a_diverged_value_shows_as_with_fedavg(values):
    mean = blinded_mean([(1.0, {"loss": value, "other": 2}) for value in values], 1)
    assert mean == {"loss": pytest.approx(sum(values), nan_ok=True), "other": 2}


def test_a_metric_that_only_some_nodes_report_is_not_unblinded():
    reports = [(1.0, {"a": 1, "b": 2, "c": [1]}), (1.0, {"c": [1, 2], "a": 3})]
    assert blinded_mean(reports) == {"a": 2}


def test_without_one_blinders_answer_the_mean_is_noise():
    reports = [(1.0, {"a": [1.0] * 20}), (1.0, {"a": [3.0] * 20})]
    assert 2 not in blinded_mean(reports, answering=1)["a"]


def test_equal_values_are_blinded_differently():
    _, data = metrics.blind({"a": 1, "b": 1, "c": [1, 1]}, 1, [bytes(32)], ATTEMPT, bytes(16))
    assert len({data[start : start + 44] for start in range(0, len(data), 44)}) == 4


@pytest.mark.parametrize(
    "report", [{"a": [0] * 65_537}, {str(i): 0 for i in range(1025)}, {"n" * 257: 0}]
)
def test_too_many_metrics_are_refused(report):
    with pytest.raises(DataError, match="Report fewer"):
        metrics.blind(report, 1, [bytes(32)], ATTEMPT, bytes(16))


@pytest.mark.parametrize("shapes", [[m.Metric("a", 2**60)], [m.Metric("a", None)] * 2])
def test_a_blinder_refuses_absurd_shapes_before_any_work(shapes):
    with pytest.raises(MalformedError):
        metrics.summed_masks([(bytes(32), bytes(16))], ATTEMPT, shapes)
