"""What comes out of either cipher, against FedAvg in float64."""

import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_ppfl.core.ciphers import hybrid, threads
from flower_ppfl.core.ciphers.cipher import blinded_count, choose_cipher, make_cipher
from flower_ppfl.core.ciphers.keys import PrivateKey
from flower_ppfl.core.ciphers.layout import DTYPES, ArraySpec, Layout
from flower_ppfl.errors import ConfigError, DataError
from tests.ciphers.rounds import CIPHERS, Round, plain_mean, secure_mean, shared_key

SAMPLES = Path(__file__).parents[1] / "samples" / "ciphers"
both_ciphers = pytest.mark.parametrize("name", CIPHERS)


def random_array(generator, dtype, shape, scale):
    if dtype == "bool":
        return np.asarray(generator.random(shape) < 0.5)
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    low, high = max(-scale, float(limits.min)), min(scale, float(limits.max))
    return np.asarray(generator.uniform(low, high, shape)).astype(dtype)


@settings(max_examples=25)
@given(
    specs=st.lists(
        st.tuples(st.sampled_from(sorted(DTYPES)), st.lists(st.integers(0, 6), max_size=3)),
        max_size=5,
    ),
    weights=st.lists(st.floats(1, 3e9) | st.integers(1, 9), min_size=1, max_size=3),
    scale=st.sampled_from([1e-6, 1, 300, 1e7]),
    seed=st.integers(0, 2**32),
)
def test_both_ciphers_give_the_same_bits_and_match_fedavg(specs, weights, scale, seed):
    generator = np.random.default_rng(seed)
    models = [
        {f"{-index}": random_array(generator, *spec, scale) for index, spec in enumerate(specs)}
        for _ in weights
    ]
    packed, padded = (secure_mean(name, models, weights) for name in CIPHERS)
    assert Layout.of(packed) == Layout.of(padded) == Layout.of(models[0])
    for name, expected in plain_mean(models, weights).items():
        assert packed[name].tobytes() == padded[name].tobytes()
        rounding = np.spacing(abs(packed[name])) if packed[name].dtype.kind == "f" else 1
        assert np.all(abs(packed[name] - expected) <= 1e-7 + np.float64(rounding) / 2)


@both_ciphers
def test_cases_that_secure_aggregation_often_gets_wrong(name):
    def model(shift):
        return {
            "large": np.array([-300, 9, 50], np.float32),
            "ones": np.ones(2, np.float32),
            "running_var": np.array([50, 0.001, 0], np.float32),
            "counter": np.array(7, np.int64),
            "steps": np.array([1, -1, 10], np.int64) * shift,
            "mask": np.array([shift > 0, shift > 1, True]),
            "half": np.array([shift, 65504], np.float16),
            "empty": np.zeros((0, 3), np.float32),
        }

    mean = secure_mean(name, [model(0), model(1), model(4)], [60_000] * 3)
    expected = model(0) | {
        "steps": np.array([2, -2, 17]),
        "mask": np.array([True, False, True]),
        "half": np.array([5 / 3, 65504], np.float16),
    }
    assert list(mean) == list(expected)
    for key, array in expected.items():
        np.testing.assert_array_equal(mean[key], array, strict=True)
        assert mean[key].flags.writeable


@both_ciphers
def test_integer_ties_round_to_even(name):
    models = [{"n": np.array([0, 1, -1, 2])}, {"n": np.array([1, 2, -2, 3])}]
    assert secure_mean(name, models, [49, 49])["n"].tolist() == [0, 2, -2, 2]


@both_ciphers
def test_another_order_or_float_width_gives_the_layouts(name):
    model = {"a": np.array([1.5], np.float32), "b": np.array([2.5], np.float16)}
    attempt = Round(name, model)
    attempt.join({"b": np.array([2.5]), "a": np.array([1.5], np.float16)})
    mean = attempt.decrypt()
    assert Layout.of(mean) == Layout.of(model)
    assert mean == model


@both_ciphers
def test_fifty_unequal_nodes_at_both_limits(name):
    generator = np.random.default_rng(0)
    weights = np.geomspace(10, 1e6, 50).astype(np.int32)
    limits = [1e7, -1e7, 0, -1e7, 1e7, 1e-7]
    models = [{"w": np.array([*limits, *generator.choice([1e7, -1e7], 30)])} for _ in weights]
    mean = secure_mean(name, models, weights)["w"]
    np.testing.assert_allclose(mean, plain_mean(models, weights)["w"], rtol=0, atol=1e-7)


@both_ciphers
def test_1024_separate_uploads_at_the_extremes_decode_exactly(name, monkeypatch):
    # Randomisers are most of a small upload's cost, and have no bearing on its plaintext.
    monkeypatch.setattr("flower_ppfl.core.ciphers.paillier._Randomisers.randomise", lambda _, x: x)
    monkeypatch.setattr("flower_ppfl.core.ciphers.paillier.ORDER_BITS", 1)
    model = {"w": np.tile([1e7, -1e7, 0, -1e7, 2.0**-23], 820 if name == "hybrid" else 10)}
    attempt = Round(name, model)
    for _ in range(1024):
        upload = attempt.join(model, 1e10 / 1024)
    with pytest.raises(DataError, match="1,024 uploads"):
        attempt.total.add(upload)
    np.testing.assert_array_equal(attempt.decrypt()["w"], model["w"])


@pytest.mark.parametrize(
    ("name", "size"),
    [("paillier", size) for size in (22, 23, 24, 1535, 1536, 4097)]
    + [("hybrid", size) for size in (4095, 4096, 4097, 2**20 + 1)],
)
def test_sizes_at_the_edges_of_plaintexts_batches_and_blocks(name, size):
    model = {"w": np.random.default_rng(size).integers(-(10**7), 10**7, size)}
    attempt = Round(name, model)
    upload = attempt.join(model, 3)
    aggregate = attempt.aggregate()
    assert type(upload) is type(aggregate) is bytes
    assert len(upload) == len(aggregate) == attempt.cipher.size
    np.testing.assert_array_equal(attempt.decrypt(aggregate)["w"], model["w"])


@pytest.mark.parametrize(("name", "size"), [("paillier", 3100), ("hybrid", 40_000)])
def test_threads_change_nothing_and_progress_stays_on_the_caller(name, size, monkeypatch):
    monkeypatch.setattr(hybrid, "_PIECE", 16384)
    model = {"w": np.arange(size)}
    attempt, seen = Round(name, model), []

    def progress(done):
        seen.append((done, threading.get_ident()))

    for encrypting, decrypting in ((3, 1), (1, 3)):
        monkeypatch.setattr(threads, "thread_count", lambda count=encrypting: count)
        upload = attempt.encrypt(model, progress=progress)
        monkeypatch.setattr(threads, "thread_count", lambda count=decrypting: count)
        mean = attempt.decrypt(upload, weights=[1], progress=progress)
        np.testing.assert_array_equal(mean["w"], model["w"])
    assert seen == [(done, threading.get_ident()) for done in (1 / 3, 2 / 3, 1)] * 4


@pytest.mark.parametrize(("share", "count"), [("1", 1), ("0", 1), ("3", 3), ("64", 4), ("", 4)])
def test_a_node_keeps_to_its_share_of_the_cores(share, count, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", share)
    assert threads.thread_count() == count


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_cohort():
    model = {"conv": np.ones((128, 64, 3, 3), np.float32)}
    name = choose_cipher("auto", model["conv"].size)
    np.testing.assert_array_equal(secure_mean(name, [model], [1])["conv"], model["conv"])
    few, many = (peak_bytes(lambda n=n: secure_mean(name, [model] * n, [1] * n)) for n in (3, 10))
    assert many < 1.05 * few < 10_000_000


def test_a_large_models_traffic():
    public = shared_key(3072).public
    cipher = make_cipher("hybrid", Layout((ArraySpec("w", "float32", (11_700_000,)),)), public)
    assert cipher.size <= 12.1 * 11_700_000
    assert cipher.blinded_count == blinded_count("hybrid", 1, public) == 23
    assert blinded_count("paillier", 24_604, public) == 684
    assert cipher.expected_seconds() > 0


def test_choosing_a_cipher():
    assert choose_cipher("auto", 65_536) == choose_cipher("paillier", 10**8) == "paillier"
    assert choose_cipher("auto", 65_537) == choose_cipher("hybrid", 1) == "hybrid"
    with pytest.raises(ConfigError, match='Choose "auto", "paillier" or "hybrid"'):
        choose_cipher("ckks", 1)


@both_ciphers
def test_a_frozen_aggregate_still_opens(name):
    key = PrivateKey.from_bytes((SAMPLES / "private-key-v1.bin").read_bytes())
    cipher = make_cipher(name, Layout((ArraySpec("w", "float32", (3,)),)), key.public)
    aggregate = (SAMPLES / f"{name}-aggregate-v1.bin").read_bytes()
    mean = cipher.decrypt(key, aggregate, [1, 3], context=b"c" * 32, check_key=b"k" * 32, pad=11)
    assert mean["w"].tolist() == [-300, 0.75, 1e7]
