"""What the server may choose, and the plans that nodes derive from it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_ppfl.core.ciphers.lanes import Lane
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.plan import Plan, make_plan
from flower_ppfl.core.ciphers.sizing import Sizing, Width, choose_sizing, weights_fit
from flower_ppfl.errors import DataError, MalformedError
from tests.ciphers.rounds import BareRound

weights = st.floats(1e-30, 1e30) | st.integers(1, 1000)
LAST = {"w": np.full(5000, 0.01, np.float32), "n": np.array(3)}


@given(st.lists(weights | st.none(), min_size=1, max_size=8), st.sampled_from([1, 128]))
def test_a_sizing_holds_the_weights_that_it_was_chosen_for(expected, copies):
    known = [weight for weight in expected if weight is not None] or [1, 1e6]
    sizing = choose_sizing(Width.PLANNED, expected * copies)
    actual = [weight or min(known) for weight in expected] * copies
    assert weights_fit(sizing, actual)


def test_a_sizing_has_room_for_drift_dropouts_and_a_newcomer():
    sizing = choose_sizing(Width.PLANNED, [100, 200, 300, 400, 1000])
    for cohort in ([120, 240, 360, 480, 1200], [100, 200, 300, 400], [100, 200, 300], [1000]):
        assert weights_fit(sizing, cohort)
    for cohort in ([], [100], [1000] * 3, [1000, 0], [float("nan")], [2] * 1025):
        assert not weights_fit(sizing, cohort)
    assert weights_fit(choose_sizing(Width.PLANNED, [100, 100, None]), [100, 100, 400])


def test_what_is_no_sizing_is_refused():
    for bounds in ((0, 1), (2, 1), (1, 2.0**31), (1e300, 1e300), (float("nan"), 1)):
        with pytest.raises(DataError):
            Sizing(Width.WORD, *bounds)
    for expected in ([], [0], [1] * 1025):
        with pytest.raises(DataError):
            choose_sizing(Width.WORD, expected)


def test_the_server_can_choose_among_few_and_distant_limits():
    limits = {
        make_plan(Sizing(width, least, least * ratio), Layout.of(LAST), {}, LAST).arrays[0].limit
        for width in Width
        for least in (1e-9, 0.7, 1234.5)
        for ratio in np.geomspace(1, 2**29.9, 200)
    }
    limits = np.array(sorted(limits))
    assert len(limits) <= 10 and limits[0] >= 0.15
    assert (limits[1:] / limits[:-1]).min() > 2


def test_running_variances_get_room_to_spare_first():
    kinds = ("weight", "bias", "running_mean", "running_var")
    last = {f"bn.{kind}": np.full(400, 0.1, np.float32) for kind in kinds}
    plan = make_plan(choose_sizing(Width.PLANNED, [5] * 3), Layout.of(last), {}, last)
    assert [array.lane for array in plan.arrays] == [Lane.THIRD] * 3 + [Lane.WORD]


def test_a_plans_bytes_have_one_length_and_one_meaning():
    layout = Layout.of(LAST)
    plans = [make_plan(choose_sizing(w, [5]), layout, {}, m) for w in Width for m in (None, LAST)]
    assert len({len(plan.to_bytes()) for plan in plans}) == 1
    assert [Plan.from_bytes(layout, plan.to_bytes()) for plan in plans] == plans
    assert "limit" not in repr(plans[0])
    good = plans[0].to_bytes()
    damaged = [b"", good[:-1], good[:-17], good + good[-17:], b"\2" + good[1:]]
    damaged += [good[:at] + b"\xff" * 8 + good[at + 8 :] for at in (1, 2, 10, 18, 19, 27)]
    for data in damaged:
        with pytest.raises(MalformedError):
            Plan.from_bytes(layout, data)


def test_a_plan_does_not_depend_on_how_arrays_lie_in_memory():
    array = np.random.default_rng(0).normal(size=(100, 90)).astype(np.float32)
    sizing, layout = choose_sizing(Width.PLANNED, [5, 6]), Layout.of({"w": array})
    variants = (array, np.asfortranarray(array), array.astype(">f4"), array.astype(np.float64))
    assert len({make_plan(sizing, layout, {}, {"w": last}).to_bytes() for last in variants}) == 1


@settings(max_examples=150)
@given(
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
    origin=st.sampled_from([0, 1, 2000, 3e7, 1e30, np.inf]),
    moved=st.sampled_from([None, 0, 1e-6, 0.3, 500]),
    step=st.floats(-6, 9).map(lambda power: 10**power),
    size=st.sampled_from([2, 5000]),
    nodes=st.sampled_from([[None] * 1024, [1] * 3, [1] * 100]),
)
def test_under_noise_the_largest_step_always_fits(dtype, origin, moved, step, size, nodes):
    with np.errstate(over="ignore"):
        start = {"w": np.full(size, origin).astype(dtype)}
    last = None if moved is None else {"w": start["w"] + dtype(moved)}
    sent, most = (last or start)["w"].astype(np.float64), float(np.finfo(dtype).max)
    noised = np.clip(sent + np.resize([step, -step], size), -most, most)
    reply = {"w": np.where(np.isfinite(sent), noised, sent).astype(dtype)}
    sizing = choose_sizing(Width.PLANNED, nodes)
    attempt = BareRound(reply, sizing=sizing, start=start, last=last, largest_step=step)
    attempt.join(reply)
    assert abs(attempt.plan.arrays[0].scale) >= 2**23
    rounding = 4 * np.spacing(step + (origin if np.isfinite(origin) else 0))
    np.testing.assert_allclose(attempt.decrypt()["w"], reply["w"], 1e-7, 2**-24 + rounding)


def test_no_sizing_makes_a_node_round_its_noise_away():
    def plan(weight):
        sizing = choose_sizing(Width.PLANNED, [weight] * 3)
        return make_plan(sizing, Layout.of(LAST), {}, LAST, largest_step=1.0)

    assert plan(1).arrays[0].lane is Lane.THIRD
    for weight in (1, 3, 1e3, 1e9, 1e15):
        assert abs(plan(weight).arrays[0].scale) >= 2**23
    with pytest.raises(DataError, match="round the noise away"):
        plan(1e30)
