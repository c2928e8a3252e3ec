from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS, ROW, Checksum
from flower_ppfl.core.ciphers.encoding import (
    Decoder,
    Encoder,
    from_integers,
    require_encodable,
    to_integers,
)
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.streams import Stream, derive
from flower_ppfl.errors import DataError

values = st.floats(-1e7, 1e7) | st.floats(-1, 1) | st.sampled_from([1e7, -1e7, 2.0**-24])
weights = st.floats(1, 2e9) | st.floats(1, 3) | st.integers(1, 10**6)


def encode(model, weight, start=0, count=None):
    layout = Layout.of(model)
    limbs = np.empty((3, count or layout.size))
    Encoder(layout, model, weight).read(start, limbs)
    assert np.abs(limbs).max() <= 2**32
    return to_integers(limbs)


@settings(max_examples=300)
@given(st.lists(st.tuples(values, weights), min_size=1, max_size=5))
def test_the_mean_is_within_1e_7_of_the_exact_one(nodes):
    integers = [encode({"w": np.array(value)}, weight)[0] for value, weight in nodes]
    assert integers == [round(value * weight * 2**23) for value, weight in nodes]
    decoder = Decoder(Layout.of({"w": np.array(0.0)}), [weight for _, weight in nodes])
    limbs = np.empty((3, 1))
    from_integers([sum(integers)], limbs)
    decoder.write(0, limbs)
    total = sum(Fraction(weight) for _, weight in nodes)
    exact = sum(Fraction(value) * Fraction(weight) for value, weight in nodes) / total
    assert decoder.in_range
    assert abs(Fraction(float(decoder.arrays["w"])) - exact) <= 1e-7


@given(st.lists(st.integers(0, 6), max_size=8), st.integers(0, 40), st.integers(1, 40))
def test_any_window_reads_across_arrays(sizes, start, count):
    flat = np.arange(1, sum(sizes) + 1)
    model = {str(i): part for i, part in enumerate(np.split(flat, np.cumsum(sizes, dtype=int)))}
    expected = [*(flat * 2**23).tolist(), *[0] * 80][start : start + count]
    assert encode(model, 1, start, count) == expected


def test_memory_order_and_byte_order_do_not_matter():
    array = np.arange(12.0).reshape(3, 4)
    for variant in (np.asfortranarray(array), array.astype(">f4"), array.repeat(2, 1)[:, ::2]):
        assert encode({"w": variant}, 3) == encode({"w": array}, 3)


@pytest.mark.parametrize("kind", [np.int32, np.int64, np.uint32, np.float32, np.float64])
def test_numpy_weights_encode_as_python_ones(kind):
    model = {"w": np.array([0.1, -9e6], np.float32)}
    assert encode(model, kind(1_000_001)) == encode(model, 1_000_001)


@pytest.mark.parametrize("weight", [0, 0.999, -1, 1e10 + 1, float("nan"), float("inf"), 10**400])
def test_weights_out_of_range_are_refused(weight):
    with pytest.raises(DataError, match="from 1 to 10,000,000,000"):
        encode({"w": np.zeros(1)}, weight)


@pytest.mark.parametrize(
    ("dtype", "array", "message"),
    [
        ("float32", np.array([0, np.nan]), "NaN or infinity"),
        ("float16", np.array([0, -np.inf], np.float16), "NaN or infinity"),
        ("float64", np.array([0, np.nextafter(1e7, 2e7)]), "-10,000,000 to 10,000,000"),
        ("float32", np.array([0, -10_000_001], np.float32), "-10,000,000 to 10,000,000"),
        ("int64", np.array([0, -(2**63)]), "-10,000,000 to 10,000,000"),
        ("uint64", np.array([0, 2**64 - 1], np.uint64), "0 to 10,000,000"),
        ("float16", np.array([0, 70_000.0]), "-65,504 to 65,504"),
        ("int8", np.array([0, 128]), "-128 to 127"),
        ("uint8", np.array([0, -1]), "0 to 255"),
        ("bool", np.array([0, 2]), "0 to 1"),
        ("int64", np.array([0, 1.0]), "is float64, but the global model's is int64"),
        ("bool", np.array([0, 1.0]), "is float64, but the global model's is bool"),
        ("float32", np.array([0, 1j]), "is complex128"),
        ("float32", np.array(["0", "1"]), "is str"),
    ],
)
def test_a_refusal_names_the_array_and_the_limit(dtype, array, message):
    with pytest.raises(DataError, match=f"'fc.bias'.*{message}"):
        require_encodable(Layout.of({"fc.bias": np.zeros(2, dtype)}), {"fc.bias": array})


def test_differing_names_and_shapes_are_listed():
    layout = Layout.of({"bn.running_var": np.ones(2), "fc": np.ones((2, 3))})
    with pytest.raises(DataError) as raised:
        require_encodable(layout, {"gn.weight": np.ones(2), "fc": np.ones((3, 2))})
    for part in ("missing: 'bn.running_var'", "model: 'gn.weight'", "'fc' is (3, 2), not (2, 3)"):
        assert part in str(raised.value)
    with pytest.raises(DataError, match="'9' and 490 more"):
        require_encodable(layout, {str(index): np.ones(1) for index in range(500)})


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
    limbs = np.empty((3, 2 * ROW))
    from_integers(rows[0] + rows[1], limbs)
    shares = [
        coefficient * sum(x * y for x, y in zip(row, u, strict=True))
        for coefficient, row in zip(coefficients, rows, strict=True)
    ]
    assert Checksum(key, 2 * ROW).of(0, limbs) == sum(shares)
    assert Checksum(key, 2 * ROW).of(ROW, limbs[:, ROW:]) == shares[1]
