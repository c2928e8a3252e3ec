"""Arrays and weights that plain FedAvg takes, and that a fixed-point encoding easily fails."""

import numpy as np
import pytest

from flower_ppfl.core.ciphers.encoding import DoesNotFit
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from flower_ppfl.errors import DataError
from tests.ciphers.rounds import CIPHERS, BareRound, Round, plain_mean, secure_mean, settle

# Small arrays get room to spare, so each case is tried with a large one too.
both_sizes = pytest.mark.parametrize("size", [4, 5000])
WEIGHTS = [10, 20, 50]


def train(start, update, weights=WEIGHTS, rounds=4):
    """Check each round against FedAvg. Return the last model, and each round's attempts."""
    last, counts = None, []
    for number in range(rounds):
        replies = [update(last or start, node, number) for node in range(len(weights))]
        expected = weights if number else None
        attempts = settle(BareRound, replies, weights, expected=expected, start=start, last=last)
        last = attempts[-1].decrypt()
        assert list(last) == list(replies[0])
        for name, mean in plain_mean(replies, weights).items():
            assert last[name].dtype == replies[0][name].dtype
            if last[name].dtype.kind in "fc":
                scale = np.abs(mean[np.isfinite(mean)]).max(initial=0)
                largest = np.abs([reply[name] for reply in replies]).max(0).astype(np.float64)
                is_dithered = last[name].real.dtype == np.float32
                dither = np.where(np.isfinite(largest), largest, 0) * 2**-24 * is_dithered
                slack = min(1e-7, scale * 2**-13) + dither
                assert np.isclose(last[name], mean, 1e-7, slack, equal_nan=True).all()
            else:
                np.testing.assert_array_equal(last[name], np.rint(mean))
        counts.append(len(attempts))
    return last, counts


def nudge(array, node):
    return array + array.dtype.type(0.01 * (node + 1))


@both_sizes
@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, np.nan])
def test_a_mask_beside_trained_values_comes_back(size, fill):
    start = {"mask": np.tile(np.array([0, fill], np.float32), size)}
    last, counts = train(start, lambda model, node, _: {"mask": nudge(model["mask"], node)})
    assert last["mask"][1::2].tobytes() == start["mask"][1::2].tobytes()
    assert counts == [1] * 4


@both_sizes
def test_a_seed_is_kept_and_a_counter_passes_1e7(size):
    start = {"seed": np.full(size, 873_204_511, np.uint32), "tokens": np.array(0)}
    last, counts = train(start, lambda m, node, _: m | {"tokens": m["tokens"] + 10**9 * node})
    assert last["seed"].tobytes() == start["seed"].tobytes() and last["tokens"] == 6 * 10**9
    assert counts == [1] * 4


@both_sizes
@pytest.mark.parametrize("value", [4e8, 1e15])
def test_a_huge_variance_is_sent_again_in_the_first_round_at_most(size, value):
    def update(model, node, _):
        return {"var": model["var"] * np.float32(0.5) + np.float32(value / (node + 1))}

    _, counts = train({"var": np.ones(size, np.float32)}, update)
    assert counts[1:] == [1] * 3 and (size > 4 or counts[0] == 1)


@both_sizes
def test_tiny_moments_and_constants_are_not_flushed_to_zero(size):
    def update(model, node, _):
        return {"v": model["v"] + np.float32(1e-11 * (node + 1)), "eps": np.full(size, 1e-8)}

    assert train({"v": np.zeros(size, np.float32)}, update, [1, 1, 1])[1] == [1] * 4
    moments = [{"v": np.full(size, 4e-12, np.float32)}] * 3
    np.testing.assert_allclose(secure_mean(BareRound, moments, [1] * 3)["v"], 4e-12, rtol=1e-4)


@both_sizes
def test_complex_arrays(size):
    start = {"z": np.full(size, 1 - 1j, np.complex64)}
    assert train(start, lambda m, node, _: {"z": m["z"] * (1 + 0.01j * node)})[1] == [1] * 4


@pytest.mark.parametrize(
    ("weights", "first"),
    [([0.2, 0.3, 0.5], 2), ([1, 1, 1], 1), ([1e6] * 3, 1), ([1e-30, 1, 1e30], 2)],
)
def test_any_positive_weights(weights, first):
    _, counts = train({"w": np.zeros(5000)}, lambda m, n, _: {"w": nudge(m["w"], n)}, weights)
    assert counts == [first, 1, 1, 1]


@both_sizes
@pytest.mark.parametrize("sent", ["whole model", "nothing", "other dtypes"])
def test_the_replies_decide_the_layout(size, sent):
    start = {
        "whole model": {"base": np.ones(size), "adapter": np.ones((size, 2), np.float32)},
        "nothing": {},
        "other dtypes": {"adapter": np.ones((size, 2), np.complex128), "n": np.array(np.nan)},
    }[sent]

    def update(_, node, number):
        rank = 2 if number < 2 else 4
        return {"n": np.array(node), "adapter": np.full((size, rank), 1 + node / 8, np.float32)}

    last, counts = train(start, update)
    assert last["adapter"].shape == (size, 4) and counts == [1] * 4


@both_sizes
def test_an_array_that_thaws_is_sent_again_once_at_most(size):
    def update(model, node, number):
        return {"w": nudge(model["w"], node) if number == 2 else model["w"]}

    _, counts = train({"w": np.ones(size, np.float32)}, update, rounds=5)
    assert counts == [1, 1, 1 + (size > 4), 1, 1]


@both_sizes
@pytest.mark.parametrize("extreme", [np.inf, 1e30, np.nan])
def test_an_extreme_starting_value_that_all_or_some_nodes_replace(size, extreme):
    def update(model, node, _):
        array = model["least"].copy()
        array[0] = 0.001 * (node + 1)
        array[1] = 5 if node else extreme
        return {"least": array}

    last, counts = train({"least": np.full(size, extreme, np.float32)}, update)
    assert last["least"][0] == pytest.approx(0.0025, abs=2.0**-31)
    assert counts == [1 + (size > 4), 1, 1, 1]


def test_a_node_says_which_arrays_must_go_from_zero_and_whether_others_need_more_room():
    start = {"a": np.full(5000, np.inf), "b": np.zeros(5000)}
    attempt = Round("hybrid", start, start=start)
    for a, b, said in [
        (1, 0, (("a",), False)),
        (1, 1e9, (("a",), True)),
        (np.inf, 1e9, ((), True)),
    ]:
        with pytest.raises(DoesNotFit) as raised:
            attempt.encrypt({"a": np.full(5000, float(a)), "b": np.full(5000, float(b))})
        assert (raised.value.from_zero, raised.value.wider) == said


@pytest.mark.parametrize("width", Width)
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "NaN"), (1e23, "1.9e")])
@pytest.mark.parametrize("origin", [0, -np.inf])
def test_a_node_that_diverged_fails_alone_even_if_other_arrays_do_not_fit(
    width, value, cause, origin
):
    start = {"wide": np.zeros(5000), "fc.bias": np.full(70_000, origin, np.float32)}
    reply = {"wide": np.full(5000, 1e15), "fc.bias": np.zeros(70_000, np.float32)}
    reply["fc.bias"][5] = value
    attempt = BareRound(reply, sizing=choose_sizing(width, [1]), start=start, last=start)
    with pytest.raises(DataError, match=f"'fc.bias'.*{cause}"):
        attempt.join(reply)


@pytest.mark.parametrize("name", CIPHERS)
def test_a_wholly_frozen_model_takes_no_words(name):
    start = {"w": np.arange(5000.0)}
    (attempt,) = settle(name, [start] * 2, [1, 2], start=start, last=start)
    assert attempt.plan.words == 0
    np.testing.assert_equal(attempt.decrypt(), start)


def total(kind, *replies):
    ones = [1] * len(replies)
    return secure_mean(kind, replies, ones, expected=ones, summing=True)


@both_sizes
def test_sums_are_exact(size):
    def reply(*values):
        dtypes = ["bool", "int8", "int64", "uint64", "float64", "float32"]
        return {d: np.full(size, value, d) for d, value in zip(dtypes, values, strict=True)}

    first = reply(True, -128, 2**62 + 1, 2**63 + 5, 1e22, 2**-40)
    result = total(BareRound, first, reply(True, -127, 2**62 - 2, 2**63 - 6, 1e22, 2**-41))
    assert [(array.dtype.name, array[-1].item()) for array in result.values()] == [
        ("int64", 2),
        ("int64", -255),
        ("int64", 2**63 - 1),
        ("uint64", 2**64 - 1),
        ("float64", 2e22),
        ("float32", 3 * 2**-41),
    ]
    tiny = {"x": np.full(size, 1e-8 / 3)}
    np.testing.assert_allclose(total(BareRound, tiny, tiny)["x"], 2e-8 / 3, rtol=1e-15)


@pytest.mark.parametrize(
    "array", [np.array(2**62), np.array(2**63, np.uint64), np.array(40_000, np.float16)]
)
def test_a_total_beyond_its_dtype_is_refused(array):
    with pytest.raises(DataError, match="total of array 'n'"):
        total("paillier", {"n": array}, {"n": array})
