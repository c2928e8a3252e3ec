"""A sum tells no more than a mean in the model's dtype, and equal values still come back."""

import math
from dataclasses import replace

import numpy as np
import pytest

from flower_ppfl.core.ciphers.encoding import DoesNotFit, Encoder
from flower_ppfl.core.ciphers.lanes import HIGH_SHIFT, VALUES_PER_WORD, Lane
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.plan import ArrayPlan, Plan
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from flower_ppfl.core.ciphers.words import split_lanes, to_integers
from tests.ciphers.rounds import BareRound, plain_mean, secure_mean
from tests.ciphers.searches import (
    LUCK,
    WEIGHTS,
    in_float64,
    separated,
    sparse_step,
    table,
    traced,
)

# For each lane, about as many steps to a cell of the lightest node as 40 cells leave room for.
STEPS = {
    Lane.QUARTER: 2**12,
    Lane.THIRD: 2**19,
    Lane.HALF: 2**32,
    Lane.WORD: 2**60,
    Lane.DOUBLE: 2**70,
    Lane.FROM_ZERO: 2**70,
}
each_lane = pytest.mark.parametrize("lane", STEPS)
each_dtype = pytest.mark.parametrize("dtype", [np.float16, np.float32])


def cell(dtype):
    return float(np.spacing(dtype(0.75)))


def plan_for(array, lane, scale, limit=1e9):
    return Plan(Layout.of({"w": array}), (ArrayPlan(lane, -scale, limit),), 1, 1e4)


def add_up(start, replies, lane, steps):
    attempt = BareRound({"w": start}, sizing=choose_sizing(Width.PLANNED, WEIGHTS))
    attempt.start = {"w": start}
    attempt.plan = plan_for(start, lane, steps / cell(start.real.dtype.type) / WEIGHTS[0])
    attempt.limbs = np.zeros((3, attempt.plan.words), np.int64)
    for reply, weight in zip(replies, WEIGHTS, strict=False):
        attempt.join({"w": reply}, weight)
    return attempt


def unrounded(attempt):
    attempt.plan, attempt.start = in_float64(attempt.plan, attempt.start)
    return attempt.decrypt()["w"]


def fedavg(replies):
    return plain_mean([{"w": reply} for reply in replies], WEIGHTS)["w"].astype(replies[0].dtype)


def words(plan, array, weight=1):
    limbs = np.empty((3, plan.words))
    Encoder(plan, {}, {"w": array}, weight).read(0, limbs)
    return to_integers(limbs)


@each_lane
@each_dtype
@pytest.mark.parametrize("is_coarse", [False, True])
def test_rows_cannot_be_traced_to_their_nodes(lane, dtype, is_coarse):
    start = table(dtype)
    replies = [sparse_step(start, node, 20 * cell(dtype)) for node in range(3)]
    mean = unrounded(add_up(start, replies, lane, 5.3 if is_coarse else STEPS[lane]))
    assert traced(mean, start, dtype) < min(traced(fedavg(replies), start, dtype), 0.4) + LUCK


@each_lane
@each_dtype
def test_a_node_cannot_separate_the_other_two(lane, dtype):
    start = table(dtype)
    steps = np.random.default_rng(1).uniform(-20, 20, (3, *start.shape)) * cell(dtype)
    replies = list((start + steps).astype(dtype))
    mean = unrounded(add_up(start, replies, lane, STEPS[lane]))
    assert separated(mean, replies) < separated(fedavg(replies), replies) + 0.05 < 0.1


@pytest.mark.parametrize("steps", [3, 7, 200, 1000, 2**23, 2**30])
def test_each_integer_of_a_cell_is_as_likely(steps):
    array = np.full(40_000, 0.75, np.float32)
    plan = plan_for(array, Lane.WORD, steps / cell(np.float32))
    moves = np.array(words(plan, array)) - round(0.75 * plan.arrays[0].scale)
    assert np.abs(moves).max() < steps / 2
    shares = np.histogram(moves, min(steps, 7), (-steps / 2, steps / 2))[0] / moves.size
    assert np.abs(shares - 1 / shares.size).max() < 0.025


@each_dtype
@pytest.mark.parametrize("power", [10, 25, 40, 55, 70])
def test_the_dither_leaves_no_finer_grid(dtype, power):
    array = np.full(3000, 0.75, dtype)
    found = words(plan_for(array, Lane.DOUBLE, 2.0**power / cell(dtype)), array, 7)
    sent = [low + (high << HIGH_SHIFT) for low, high in zip(found[::2], found[1::2], strict=True)]
    for modulus in (7, 8):
        shares = np.bincount([number % modulus for number in sent], minlength=modulus) / 3000
        assert np.abs(shares - 1 / modulus).max() < 0.07


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex64])
@pytest.mark.parametrize("steps", [2.1, 3.7, 100, 1e4, 1e9, 2.0**55])
@pytest.mark.parametrize("nodes", [1, 3])
def test_equal_values_come_back_exactly(dtype, steps, nodes):
    real = dtype(0).real.dtype
    values = np.random.default_rng(0).uniform(0.5, 4, 4000).astype(real)
    values[:1500] = np.resize([0.5, 1, -2, np.nextafter(real.type(1), 0, dtype=real), 0], 1500)
    if dtype is np.float16 and steps > 1e4:
        values[1500:2000] = np.resize([6e-8, -3e-6, 2.0**-14, 65504], 500)
    reply = values.view(dtype)
    attempt = add_up(np.zeros_like(reply), [reply] * nodes, Lane.DOUBLE, steps)
    assert attempt.decrypt()["w"].tobytes() == reply.tobytes()


def test_a_complex_value_moves_in_both_parts():
    array = np.full(100, 0.75 + 0.75j, np.complex64)
    found = words(plan_for(array, Lane.WORD, 2.0**50), array)
    assert len(set(found[::2])) > 50 < len(set(found[1::2]))


def test_a_huge_neighbour_takes_no_dither_away():
    array = np.array([1e9, *[0.001] * 100], np.float32)
    assert len(set(words(plan_for(array, Lane.DOUBLE, 2.0**60), array)[2::2])) > 50


@each_dtype
def test_rows_that_nodes_leave_alone_do_not_drift(dtype):
    # At this size, each node's step is finer than the grid.
    start, last = {"w": table(dtype) * 8}, None
    replies = [{"w": sparse_step(start["w"], 0, 0.01)}] * 3
    for _ in range(10):
        last = secure_mean(BareRound, replies, WEIGHTS, expected=WEIGHTS, start=start, last=last)
        assert last["w"].tobytes() == replies[0]["w"].tobytes()


def test_unchanged_values_totals_and_other_dtypes_do_not_move():
    for array in (np.zeros(50, np.float16), np.full(50, 0.75), np.arange(50, dtype=np.int16)):
        assert words(plan_for(array, Lane.WORD, 2.0**60), array) == [
            -int(x * 2.0**60) for x in array.tolist()
        ]
    array = np.full(50, 0.75, np.float32)
    summing = replace(plan_for(array, Lane.WORD, 2.0**60), summing=True)
    assert words(summing, array) == [-3 * 2**58] * 50


def test_values_fit_only_if_every_draw_would():
    start = {"w": np.array([1024, 60_000], np.float16)}
    reply = {"w": np.array([1026, 60_000], np.float16)}
    Encoder(plan_for(start["w"], Lane.THIRD, 1e3, 2.51), start, reply, 1)
    with pytest.raises(DoesNotFit):
        Encoder(plan_for(start["w"], Lane.THIRD, 1e3, 2.49), start, reply, 1)


def test_under_noise_the_limit_has_room_for_the_dither():
    start, last = ({"w": np.full(5000, value, np.float16)} for value in (1024, 1025))
    for nodes in (5, 10, 300):
        sizing = choose_sizing(Width.PLANNED, [1] * nodes)
        attempt = BareRound(last, sizing=sizing, start=start, last=last, largest_step=1e-3)
        attempt.join(last)
        assert attempt.plan.arrays[0].limit >= 1.5


@pytest.mark.parametrize("lane", [Lane.THIRD, Lane.WORD])
def test_neighbouring_arrays_each_fill_their_own_cells(lane):
    # The dtype, the value, and the steps to its cell. The value 0 is unchanged.
    cases = [("f4", 0.75, 4), ("f4", 0.75, 2**-3), ("f4", 0, 8), ("f4", 3, 2), ("f2", 0.75, 6)]
    arrays, plans = {}, []
    for index, (dtype, value, steps) in enumerate(cases):
        arrays[str(index)] = np.full(900, value, dtype)
        scale = steps / float(np.spacing(np.dtype(dtype).type(value or 1)))
        plans.append(ArrayPlan(lane, -scale, 1e9))
    plan = Plan(Layout.of(arrays), tuple(plans), 1, 1e4)
    limbs = np.empty((3, plan.words))
    Encoder(plan, {}, arrays, 1).read(0, limbs)
    lanes = {n: sums / unit for n, sums, unit in split_lanes(limbs, VALUES_PER_WORD[lane])}
    sent = np.concatenate([lanes[n] for n in sorted(lanes)]).reshape(len(cases), -1)
    for row, array, (_, value, steps) in zip(sent, plans, cases, strict=True):
        reach = math.ceil(steps / 2) - 1 if value else 0
        assert set(row - value * array.scale) == set(range(-reach, reach + 1))
