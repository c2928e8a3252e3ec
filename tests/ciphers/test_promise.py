"""The promise on precision, over whole trainings, against FedAvg in exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from tests.ciphers.rounds import BareRound, secure_mean, settle

# Two arrays are too large to get room to spare. Each repeats a few values, to keep fractions quick.
SIZES = {"large": 606, "odd": 1203, "small": 3}

scales = st.just(0.0) | st.floats(-12, 12).map(lambda power: 10**power)
weights = st.integers(1, 10**6) | st.floats(-30, 30).map(lambda power: 10**power)


def exact_mean(values, weights):
    weights = [Fraction(weight) for weight in weights]
    return sum(Fraction(x) * w for x, w in zip(values, weights, strict=True)) / sum(weights)


def require_promise(mean, start, last, replies, weights):
    for name, array in mean.items():
        origin = start[name].astype(np.float64)
        if all(reply[name].tobytes() == start[name].tobytes() for reply in replies):
            assert array.tobytes() == start[name].tobytes()
        columns = list(zip(*(reply[name][:3].tolist() for reply in replies), strict=True))
        exact = [exact_mean(column, weights) for column in columns]
        moved = max(abs(x - Fraction(at)) for x, at in zip(exact, origin.tolist(), strict=False))
        moved = max(moved, np.abs((last or start)[name] - origin).max(), 1e-11)
        # Float64 FedAvg itself rounds at the size of the nodes' values.
        largest = max(np.abs(origin).max(), np.abs(columns).max())
        rounding = np.full(3, 4 * np.spacing(largest))
        rows = array.reshape(-1, 3)
        if array.dtype == np.float32:
            rounding += np.spacing(np.abs(columns).max(1).astype(np.float32)) / 2
        else:
            assert (rows == array[:3]).all()
        for row in (rows.min(0), rows.max(0)):
            slacks = rounding + np.spacing(np.abs(row)).astype(np.float64) / 2
            for value, truth, slack in zip(row.tolist(), exact, slacks, strict=True):
                assert abs(Fraction(value) - truth) <= min(1e-7, moved * 2**-14) + slack


@settings(max_examples=150)
@given(
    data=st.data(),
    dtype=st.sampled_from([np.float32, np.float64]),
    size=scales,
    nodes=st.lists(weights, min_size=1, max_size=6),
    seed=st.integers(0, 2**32),
)
def test_no_mean_of_a_wild_training_is_outside_the_promise(data, dtype, size, nodes, seed):
    generator = np.random.default_rng(seed)

    def step(name, scale):
        return np.tile(generator.normal(0, scale, 3), SIZES[name] // 3)

    start = {name: step(name, size).astype(dtype) for name in SIZES}
    last, known, pace = None, [None] * len(nodes), {name: data.draw(scales) for name in SIZES}
    for _ in range(5):
        event = data.draw(st.sampled_from(["steady", "jump", "reweigh", "drop", "go back"]))
        if event == "jump":
            pace[data.draw(st.sampled_from(list(SIZES)))] = data.draw(scales)
        if event == "reweigh":
            nodes[data.draw(st.integers(0, len(nodes) - 1))] = data.draw(weights)
        cohort = range(data.draw(st.integers(1, len(nodes))) if event == "drop" else len(nodes))
        sent = start if event == "go back" else last or start
        replies = [
            {name: (sent[name] + step(name, pace[name])).astype(dtype) for name in SIZES}
            for _ in cohort
        ]
        present = nodes[: len(cohort)]
        mean = secure_mean(BareRound, replies, present, expected=known, start=start, last=last)
        require_promise(mean, start, last, replies, present)
        # The dither can make the repeats differ.
        last = {name: np.resize(array[:3], array.size) for name, array in mean.items()}
        known[: len(cohort)] = present


@pytest.mark.parametrize("nodes", [2, 5, 100, 1024])
@pytest.mark.parametrize("change", [1e-11, 1e-6, 1e-3, 0.05, 1, 1e4, 1e9])
def test_the_worst_rounding_of_the_lightest_cohort_is_within_the_promise(nodes, change):
    last = {"w": np.full(5000, float(change))}
    sizing = choose_sizing(Width.PLANNED, [10] * nodes)
    attempt = BareRound(last, sizing=sizing, last=last)
    # Equal nodes all round the same way, and some of these values are nearly halfway.
    reply = {"w": np.random.default_rng(0).uniform(-change, change, 5000)}
    attempt.join(reply, sizing.least_mean_weight, copies=nodes)
    error = np.abs(attempt.decrypt()["w"] - reply["w"]).max()
    assert error <= min(1e-7, change * 2**-14) + 2 * np.spacing(change)


@pytest.mark.parametrize("nodes", [1, 5, 1024])
@pytest.mark.parametrize("width", Width)
@pytest.mark.parametrize("change", [1e-9, 0.05, 30, 1e12])
def test_the_heaviest_cohort_at_the_limit_does_not_overflow(nodes, width, change):
    last = {"w": np.full(5000, float(change))}
    sizing = choose_sizing(width, [7] * nodes)
    attempt = BareRound(last, sizing=sizing, last=last)
    reply = {"w": np.random.default_rng(0).choice([-1, 0, 1], 5000) * attempt.plan.arrays[0].limit}
    attempt.join(reply, sizing.most_total_weight / nodes, copies=nodes)
    np.testing.assert_allclose(attempt.decrypt()["w"], reply["w"], rtol=2**-10)


@settings(max_examples=150)
@given(data=st.data(), dtype=st.sampled_from(["int8", "uint16", "int32", "int64", "uint64"]))
def test_integers_get_the_nearest_to_their_exact_mean(data, dtype):
    limits = np.iinfo(dtype)
    value = st.integers(limits.min, limits.max) | st.sampled_from([limits.min, limits.max, 0, 1])
    nodes = data.draw(st.lists(st.tuples(value, weights), min_size=1, max_size=4))
    size = data.draw(st.sampled_from([1, 600]))
    start, *replies = (
        {"n": np.full(size, x, dtype)} for x in [data.draw(value), *(x for x, _ in nodes)]
    )
    values, present = zip(*nodes, strict=True)
    last = data.draw(st.sampled_from([None, start, replies[0]]))
    mean = secure_mean(BareRound, replies, present, start=start, last=last)["n"]
    assert mean.dtype == dtype
    assert abs(int(mean[-1]) - exact_mean(values, present)) <= 0.5 + 1e-5


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("size", [100, 70_000])
def test_any_bits_that_no_node_changed_come_back(dtype, size):
    array = np.frombuffer(np.random.default_rng(0).bytes(8 * size), dtype)[:size].copy()
    array[:4] = [1, -0.0, -np.inf, np.inf]
    # One more than infinity's bits is a signalling NaN.
    array.view(f"u{array.itemsize}")[3] += 1
    start, reply, last = {"w": array}, {"w": array.copy()}, None
    reply["w"][0] = 1.5
    for _ in range(2):
        (attempt,) = settle(BareRound, [reply] * 2, [1, 2], start=start, last=last)
        last = attempt.decrypt()
        assert last["w"].tobytes() == reply["w"].tobytes()
