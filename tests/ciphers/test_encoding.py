"""Words, lanes and the check, against Python's exact integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS, ROW, Checksum
from flower_ppfl.core.ciphers.decoding import Decoder
from flower_ppfl.core.ciphers.encoding import Encoder
from flower_ppfl.core.ciphers.lanes import Lane
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.plan import ArrayPlan, Plan
from flower_ppfl.core.ciphers.streams import Stream, derive
from flower_ppfl.core.ciphers.words import add_lane, from_integers, split_lanes, to_integers
from flower_ppfl.errors import DataError


def encode(model, weight=1):
    plan = Plan.of_release_1(Layout.of(model))
    limbs = np.empty((3, plan.words))
    Encoder(plan, {}, model, weight).read(0, limbs)
    return to_integers(limbs)


@pytest.mark.parametrize("lanes", [2, 3, 4])
@given(data=st.data())
def test_lanes_go_into_a_word_and_come_out_exactly(lanes, data):
    bits = 84 // lanes
    most = 2 ** (bits - 1) - 2 ** (bits - 12)
    value = st.integers(-most, most) | st.sampled_from([-most, most, 0, -1])
    values = data.draw(st.lists(value, min_size=lanes, max_size=lanes))
    limbs = np.zeros((3, 1))
    for lane, number in enumerate(values):
        add_lane(limbs, np.array([float(number)]), lane, lanes)
    word = sum(number << lane * bits for lane, number in enumerate(values))
    assert to_integers(limbs) == [word] and np.abs(limbs).max() <= 2**35
    for lane, found, place in split_lanes(from_integers([word]), lanes):
        assert (found / place).tobytes() == np.float64(values[lane]).tobytes()


@given(st.lists(st.tuples(st.sampled_from(Lane), st.integers(0, 9)), max_size=9), st.integers(1, 5))
def test_words_may_be_read_and_written_in_any_windows(specs, quads):
    model = {
        str(index): (np.arange(size) + 10.0 * index) * (lane is not Lane.FROZEN)
        for index, (lane, size) in enumerate(specs)
    }
    plan = Plan(Layout.of(model), tuple(ArrayPlan(lane, -2.0, 99) for lane, _ in specs), 1, 9)
    encoder, decoder = Encoder(plan, {}, model, 3), Decoder(plan, {}, [3])
    limbs = np.full((3, 4 * quads), np.nan)
    for first in range(0, plan.words, 4 * quads):
        encoder.read(first, limbs)
        decoder.write(first, from_integers(to_integers(limbs)))
        assert not limbs[:, plan.words - first :].any()
    np.testing.assert_equal(decoder.arrays, model)


def test_memory_order_and_byte_order_do_not_matter():
    array = np.arange(12.0).reshape(3, 4)
    for variant in (np.asfortranarray(array), array.astype(">f8"), array.repeat(2, 1)[:, ::2]):
        assert encode({"w": variant}) == encode({"w": array})
    # These values' cells are narrower than a step, so they are not dithered.
    assert encode({"w": (array / 16).astype(">f4")}) == encode({"w": array / 16})
    assert encode({"w": np.array([0.25 + 0.5j], ">c8")}) == encode({"w": np.array([0.25, 0.5])})


@pytest.mark.parametrize("kind", [np.int32, np.int64, np.uint32, np.float32, np.float64])
def test_numpy_weights_encode_as_python_ones(kind):
    model = {"w": np.array([0.1, -9e6])}
    assert encode(model, kind(1_000_001)) == encode(model, 1_000_001)


@pytest.mark.parametrize("weight", [0, 1e-31, -1, 1e31, float("nan"), float("inf"), 10**400])
def test_weights_out_of_range_are_refused(weight):
    with pytest.raises(DataError, match=r"from 1e-30 to 1e\+30"):
        encode({"w": np.zeros(1)}, weight)


def test_a_plan_serves_only_its_own_layout():
    plan = Plan.of_release_1(Layout.of({"w": np.zeros(2)}))
    for model in ({}, {"v": np.zeros(2)}, {"w": np.zeros(3)}, {"w": np.zeros(2, np.float32)}):
        with pytest.raises(ValueError, match="another layout"):
            Encoder(plan, {}, model, 1)


def test_the_checksum_is_the_exact_inner_product_at_the_extremes():
    key, stream = bytes(32), Stream(derive(bytes(32), "checksum"))
    digits = np.frombuffer(stream.read(8 * ROW), np.int8).reshape(ROW, 8).tolist()
    u = [sum(digit << 8 * place for place, digit in enumerate(entry)) for entry in digits]
    coefficients = stream.integers(2, CHECK_MODULUS)
    # The first row has full limbs wherever they push one of the partial sums the same way.
    rows = [
        [2**83 - 1 if entry[0] > 0 else -(2**83) for entry in digits],
        [(-3) ** (index % 53) for index in range(ROW)],
    ]
    limbs = from_integers(rows[0] + rows[1])
    # A lane can fill a limb to 35 bits.
    limbs[1, :ROW] = [2**35 - 1 if entry[0] > 0 else 1 - 2**35 for entry in digits]
    rows[0] = to_integers(limbs[:, :ROW])
    shares = [
        coefficient * sum(x * y for x, y in zip(row, u, strict=True))
        for coefficient, row in zip(coefficients, rows, strict=True)
    ]
    assert Checksum(key, 2 * ROW).of(0, limbs) == sum(shares)
    assert Checksum(key, 2 * ROW).of(ROW, limbs[:, ROW:]) == shares[1]
