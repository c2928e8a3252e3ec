import itertools
import math
import os
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.core.protocol import blinding, metrics
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import Member
from flower_ppfl.errors import DataError, MalformedError
from tests.protocol.scene import ATTEMPT, CONDITIONS

SLOT_BYTES = 72
MODULUS = 2 ** (8 * SLOT_BYTES)


def blinded(reports, blinders=2, attempt=ATTEMPT):
    """Return the uploads, the openings and each blinder's masks."""
    uploads, sources = [], [[] for _ in range(blinders)]
    for weight, values in reports:
        member = Member(os.urandom(32), os.urandom(16), weight)
        secrets = [os.urandom(32) for _ in range(blinders)]
        described, data = metrics.blind(values, weight, secrets, attempt, member.nonce)
        uploads.append(m.Upload(m.Ticket(member, CONDITIONS, ()), None, (), described, data, b""))
        for known, secret in zip(sources, secrets, strict=True):
            known.append((secret, member.nonce))
    openings = [m.Opening(one.name, one.length) for one in metrics.common(uploads)]
    return uploads, openings, [metrics.summed_masks(known, attempt, openings) for known in sources]


def totals(reports, blinders=2, answering=2):
    uploads, openings, masks = blinded(reports, blinders)
    opened = metrics.unblind(uploads, openings, masks[:answering], summing=False)
    return {name: total.value for name, total in opened.items()}


def servers_slot(reports):
    """All that the server holds of the one metric, once it is unblinded."""
    uploads, [opening], [masks] = blinded(reports, 1)
    slots = [metrics.parse(upload)[opening.name][0] for upload in uploads]
    return (sum(slots) - blinding.unpack_residues(masks, 1, MODULUS)[0]) % MODULUS


@given(st.lists(st.tuples(st.floats(1e-9, 1e15), st.floats(-1e40, 1e40)), min_size=2, max_size=8))
def test_the_mean_is_that_of_exact_arithmetic_to_eleven_digits(nodes):
    total = sum(Fraction(weight) for weight, _ in nodes)
    exact = float(sum(Fraction(weight) * Fraction(value) for weight, value in nodes) / total)
    size = float(sum(Fraction(weight) * abs(Fraction(value)) for weight, value in nodes) / total)
    with np.errstate(over="ignore"):
        cells = [
            np.spacing(np.float32(abs(v))) for _, v in nodes if float(np.float32(v)) == v != int(v)
        ]
    dither = float(max(cells, default=0)) / 2
    mean = totals([(w, {"one": value, "list": [value, -value], "none": []}) for w, value in nodes])
    for got in (mean["one"], mean["list"][0], -mean["list"][1]):
        assert got == pytest.approx(exact, rel=0, abs=1e-11 * size + dither + 1e-40)
    assert mean["none"] == []


@pytest.mark.parametrize("value", [0.1, 1.0, 0.123, 1e-20, 99.5, 0.5, 0.25, 0.8125, 1234567.0])
def test_equal_values_come_back_as_they_were_written(value):
    assert totals([(weight, {"a": value}) for weight in (1.0, 7.0, 300.0)]) == {"a": value}


@given(st.lists(st.tuples(st.floats(1, 1e6), st.integers(-(2**63), 2**64)), min_size=2, max_size=8))
def test_a_sum_of_integers_is_exact(nodes):
    summed = totals([(weight, {"n": count}) for weight, count in nodes])
    assert summed == {"n": sum(count for _, count in nodes)}


@pytest.mark.parametrize("values", [(math.inf, 1), (math.inf, -math.inf), (math.nan, 1), (1e60, 1)])
def test_a_diverged_value_shows_as_not_a_number(values):
    mean = totals([(1.0, {"loss": value, "other": 2.0}) for value in values], 1)
    assert mean == {"loss": pytest.approx(math.nan, nan_ok=True), "other": 2}


def test_two_nodes_without_a_number_do_not_expose_the_third():
    def reports(others):
        return [(1.0, {"recall": value}) for value in (others, others, 0.8125)]

    # Adding nothing for them, as release 0.1 did, leaves the third node's value.
    assert servers_slot(reports(0.0)) / 2**192 == pytest.approx(0.8125)
    slots = {servers_slot(reports(math.nan)) for _ in range(20)}
    assert len(slots) == 20
    assert all(MODULUS >> 40 < slot < MODULUS - (MODULUS >> 40) for slot in slots)


def test_the_low_bits_of_a_sum_do_not_tell_the_counts():
    sizes, counts = (29, 37, 43), (21, 30, 34)

    def exact(some):
        return sum(Fraction(c / n) * n for c, n in zip(some, sizes, strict=True)) * 2**192

    candidates = [c for c in itertools.product(*map(range, sizes)) if sum(c) == sum(counts)]
    assert len([c for c in candidates if exact(c) == exact(counts)]) < len(candidates) / 20

    reports = [(float(n), {"accuracy": c / n}) for c, n in zip(counts, sizes, strict=True)]
    spread = max(map(exact, candidates)) - min(map(exact, candidates))
    errors = sorted(abs(servers_slot(reports) - exact(counts)) for _ in range(21))
    assert errors[10] > 100 * spread


def test_a_mean_of_float32_ratios_does_not_tell_the_counts():
    sizes, counts = np.array([211, 347, 503]), np.array([170, 301, 444])
    shifts = np.array([(a, b, -a - b) for a in range(-30, 31) for b in range(-30, 31)])
    ratios = ((counts + shifts) / sizes).astype(np.float32).astype(np.float64)
    candidates, truth = ratios @ sizes / sizes.sum(), len(shifts) // 2
    reports = [
        (float(n), {"a": [float(x)] * 200}) for n, x in zip(sizes, ratios[truth], strict=True)
    ]
    # From an exact mean, the true counts are among the nearest hundredth of the candidates.
    misses = np.abs(np.array(totals(reports)["a"])[:, None] - candidates)
    ranks = (misses < misses[:, [truth]]).mean(1)
    assert np.median(ranks) > 0.1


@pytest.mark.parametrize("value", [0.1, -0.123, 1e-20, 0.99999994, 1.0000001, 54321.9])
def test_equal_float32_values_come_back_as_the_same_float32(value):
    value = float(np.float32(value))
    means = totals([(7.0, {"a": [value] * 300})])["a"]
    assert set(np.float32(means).tolist()) == {value} and len(set(means)) > 100


def test_a_secure_sum_of_float32_values_keeps_its_digits():
    value, attempt = float(np.float32(0.1)), replace(ATTEMPT, phase=m.Phase.SUM)
    opened = metrics.unblind(*blinded([(1.0, {"a": value})] * 3, 2, attempt), summing=True)
    assert opened["a"].value == pytest.approx(3 * value, rel=1e-11, abs=0)


def test_a_metric_has_one_slot_and_so_one_total():
    reports = [(3.0, {"ratio": 0.5, "count": 2, "counts": [1, 2]})] * 2
    uploads, _, _ = blinded(reports)
    assert len(uploads[0].blinded_metrics) == 4 * SLOT_BYTES
    assert totals(reports) == {"ratio": 0.5, "count": 4, "counts": [2, 4]}


def test_a_metric_that_only_some_nodes_report_is_not_unblinded():
    reports = [(1.0, {"a": 1.0, "b": 2, "c": [1]}), (1.0, {"c": [1, 2], "a": 3.0})]
    assert totals(reports) == {"a": 2}


def test_without_one_blinders_answer_there_is_no_number():
    reports = [(1.0, {"a": [1.0] * 20}), (1.0, {"a": [3.0] * 20})]
    assert all(map(math.isnan, totals(reports, answering=1)["a"]))


def test_equal_values_are_blinded_differently():
    _, data = metrics.blind({"a": 1, "b": 1, "c": [1, 1]}, 1, [bytes(32)], ATTEMPT, bytes(16))
    assert len({data[at : at + SLOT_BYTES] for at in range(0, len(data), SLOT_BYTES)}) == 4


@pytest.mark.parametrize(
    "report", [{"a": [0] * 65_537}, {str(i): 0 for i in range(1025)}, {"n" * 257: 0}]
)
def test_too_many_metrics_are_refused(report):
    with pytest.raises(DataError, match="Report fewer"):
        metrics.blind(report, 1, [bytes(32)], ATTEMPT, bytes(16))


def test_a_blinder_refuses_an_absurd_length_before_any_work():
    with pytest.raises(MalformedError):
        metrics.summed_masks([(bytes(32), bytes(16))], ATTEMPT, [m.Opening("a", 2**60)])
