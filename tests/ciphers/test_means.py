"""What comes out of either cipher, against FedAvg in float64."""

import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_ppfl.core.ciphers import threads
from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.ciphers.lanes import Lane
from flower_ppfl.core.ciphers.layout import DTYPES, ArraySpec, Layout
from flower_ppfl.core.ciphers.paillier.keys import PrivateKey
from flower_ppfl.core.ciphers.plan import Plan
from flower_ppfl.core.ciphers.ring_lwe import cipher as hybrid
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from flower_ppfl.errors import DataError
from tests.ciphers.rounds import CIPHERS, BareRound, Round, plain_mean, secure_mean, settle

SAMPLES = Path(__file__).parents[1] / "samples" / "ciphers"
both_ciphers = pytest.mark.parametrize("name", CIPHERS)


def random_array(generator, dtype, shape, scale):
    if dtype == "bool":
        return np.asarray(generator.random(shape) < 0.5)
    if "complex" in dtype:
        parts = generator.uniform(-scale, scale, (2, *shape))
        return np.asarray(parts[0] + 1j * parts[1], dtype)
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    low, high = max(-scale, float(limits.min)), min(scale, float(limits.max))
    return np.asarray(generator.uniform(low, high, shape)).astype(dtype)


@settings(max_examples=12)
@given(
    specs=st.lists(
        st.tuples(st.sampled_from(sorted(DTYPES)), st.lists(st.integers(0, 6), max_size=3)),
        max_size=5,
    ),
    weights=st.lists(st.floats(1, 3e9) | st.integers(1, 9), min_size=1, max_size=3),
    scale=st.sampled_from([1e-6, 1, 300, 1e7]),
    seed=st.integers(0, 2**32),
)
def test_both_ciphers_match_fedavg_and_differ_only_by_the_dither(specs, weights, scale, seed):
    generator = np.random.default_rng(seed)
    models = [
        {f"{-index}": random_array(generator, *spec, scale) for index, spec in enumerate(specs)}
        for _ in weights
    ]
    packed, padded = (secure_mean(name, models, weights) for name in CIPHERS)
    assert Layout.of(packed) == Layout.of(padded) == Layout.of(models[0])
    for name, expected in plain_mean(models, weights).items():
        is_dithered = packed[name].dtype in ("float16", "float32", "complex64")
        assert is_dithered or packed[name].tobytes() == padded[name].tobytes()
        for part, result in itertools.product((np.real, np.imag), (packed, padded)):
            mean = part(result[name])
            largest = np.max([abs(part(model[name])) for model in models], 0)
            with np.errstate(over="ignore"):
                rounding = np.spacing(abs(mean)) if mean.dtype.kind == "f" else 1
                rounding = np.float64(rounding) + (np.spacing(largest) if is_dithered else 0)
            assert np.all(abs(mean - part(expected)) <= 1e-7 + np.float64(rounding) / 2)


def test_every_kind_of_lane_gives_the_same_bits_under_both_ciphers_and_none():
    generator = np.random.default_rng(0)
    scales = {"frozen": 0, "quarter": 1e-6, "third": 0.02, "half": 10, "word": 1e9, "double": 1e19}
    start = {name: generator.normal(size=601) for name in scales} | {"from_zero": np.array(np.inf)}

    def trained():
        model = {name: start[name] + generator.uniform(-s, s, 601) for name, s in scales.items()}
        return model | {"from_zero": np.array(generator.random())}

    last, models, weights = trained(), [trained(), trained()], [3, 4]
    means = set()
    for kind in (*CIPHERS, BareRound):
        (attempt,) = settle(kind, models, weights, expected=weights, start=start, last=last)
        assert [array.lane for array in attempt.plan.arrays] == list(Lane)
        means.add(b"".join(array.tobytes() for array in attempt.decrypt().values()))
    assert len(means) == 1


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
    # The dither of 0, 1 and 4 can take their mean to the next float16.
    assert mean["half"][0] == pytest.approx(5 / 3, abs=2.0**-10)
    expected["half"][0] = mean["half"][0]
    for key, array in expected.items():
        np.testing.assert_array_equal(mean[key], array, strict=True)
        assert mean[key].flags.writeable


@both_ciphers
def test_integer_ties_round_to_even(name):
    models = [{"n": np.array([0, 1, -1, 2])}, {"n": np.array([1, 2, -2, 3])}]
    assert secure_mean(name, models, [49, 49])["n"].tolist() == [0, 2, -2, 2]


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
    module = "flower_ppfl.core.ciphers.paillier.encryption"
    monkeypatch.setattr(f"{module}._Randomisers.randomise", lambda _, x: x)
    monkeypatch.setattr(f"{module}.ORDER_BITS", 1)
    sizing = choose_sizing(Width.PLANNED, [8] * 1024)
    last = {"w": np.full(600, 2.0**-4)}
    attempt = Round(name, last, sizing=sizing, last=last)
    ((lane, _, limit),) = attempt.plan.arrays
    model = {"w": np.tile([limit, -limit, 0, -limit, 2.0**-23, limit, limit, 0], 75)}
    for _ in range(1024):
        upload = attempt.join(model, sizing.most_total_weight / 1024)
    with pytest.raises(DataError, match="1,024 uploads"):
        attempt.total.add(upload)
    assert lane is Lane.HALF
    np.testing.assert_allclose(attempt.decrypt()["w"], model["w"], rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "size"),
    [("paillier", size) for size in (0, 11, 12, 1535, 1536, 4097)]
    + [("hybrid", size) for size in (0, 4095, 4096, 4097, 2**20 + 1)],
)
def test_sizes_at_the_edges_of_plaintexts_batches_and_blocks(name, size):
    model = {"w": np.random.default_rng(size).integers(-1000, 1000, size)}
    attempt = Round(name, model)
    upload = attempt.join(model, 3)
    aggregate = attempt.aggregate()
    assert type(upload) is type(aggregate) is bytes
    assert len(upload) == len(aggregate) == attempt.cipher.size
    np.testing.assert_array_equal(attempt.decrypt(aggregate)["w"], model["w"])


@pytest.mark.parametrize(("name", "size"), [("paillier", 3100), ("hybrid", 40_000)])
def test_threads_change_nothing_and_progress_stays_on_the_caller(name, size, monkeypatch):
    monkeypatch.setattr(hybrid, "_PIECE", 16384)
    model = {"w": np.arange(size) % 1000}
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


def open_sample(name, sample, plan, start):
    key = PrivateKey.from_bytes((SAMPLES / "private-key-v1.bin").read_bytes())
    aggregate = (SAMPLES / f"{name}-{sample}.bin").read_bytes()
    secrets = {"context": b"c" * 32, "check_key": b"k" * 32, "check_mask": 11}
    cipher = make_cipher(name, plan.words, key.public)
    return cipher.decrypt(key, plan, start, aggregate, [1, 3], **secrets)


@both_ciphers
def test_an_aggregate_of_release_1_still_opens(name):
    layout = Layout((ArraySpec("w", "float32", (3,)),))
    plan = Plan.from_bytes(layout, Plan.of_release_1(layout).to_bytes())
    assert open_sample(name, "aggregate-v1", plan, {})["w"].tolist() == [-300, 0.75, 1e7]


@both_ciphers
def test_a_stored_plan_and_its_aggregate_still_open(name):
    start = {lane.name: np.arange(5, dtype=np.float32) for lane in Lane}
    start["FROM_ZERO"][:2] = -np.inf
    plan = Plan.from_bytes(Layout.of(start), (SAMPLES / "plan-v1.bin").read_bytes())
    mean = open_sample(name, "aggregate-v2", plan, start)
    assert [array.lane for array in plan.arrays] == list(Lane)
    assert mean.pop("FROZEN").tolist() == [0, 1, 2, 3, 4]
    assert mean.pop("FROM_ZERO").tolist() == [-np.inf, 0.75, 1.5, 2.25, 3]
    assert [array.tolist() for array in mean.values()] == [[0, 0.75, 1.5, 2.25, 3]] * 5
