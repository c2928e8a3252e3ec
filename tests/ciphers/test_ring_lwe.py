"""The hybrid cipher against its definition, in Python's exact integers."""

import random

import gmpy2
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from flower_ppfl.core.ciphers.paillier import encryption
from flower_ppfl.core.ciphers.ring_lwe import cipher as hybrid
from flower_ppfl.core.ciphers.ring_lwe import ring
from flower_ppfl.core.ciphers.ring_lwe.gaussian import DiscreteGaussian
from flower_ppfl.core.ciphers.ring_lwe.pad import draw_key
from flower_ppfl.core.ciphers.ring_lwe.ring import DEGREE, Multiplier
from flower_ppfl.core.ciphers.streams import Stream, digest
from flower_ppfl.errors import VerificationError
from tests.ciphers.rounds import Round, shared_key


def exact_product(a, s):
    """Multiply mod X**4096 + 1 and 2**96 by one product of huge integers."""
    a, s = (gmpy2.pack([int(x) % 2**96 for x in polynomial], 208) for polynomial in (a, s))
    full = [*gmpy2.unpack(a * s, 208), *[0] * 2 * DEGREE]
    return [centred(int(full[i] - full[i + DEGREE])) for i in range(DEGREE)]


def centred(number):
    return (number + 2**95) % 2**96 - 2**95


def fft_product(a, s):
    out = np.empty((1, DEGREE))
    Multiplier(s).times(a.astype(np.float64)[None], out)
    return out[0]


def assert_gaussian(samples, sigma):
    support = np.arange(-64, 65)
    masses = np.exp(-(support**2) / (2 * sigma**2))
    expected = masses / masses.sum() * len(samples)
    edge = support[expected > 10].max()
    observed = np.bincount(np.clip(samples, -edge, edge).astype(int) + edge, minlength=2 * edge + 1)
    pooled = np.bincount(np.clip(support, -edge, edge) + edge, expected)
    assert stats.chisquare(observed, pooled).pvalue > 1e-9


@pytest.mark.parametrize("nodes", [1, 1024])
@pytest.mark.parametrize("extreme", [False, True])
def test_the_ring_product_is_exact_with_room_to_spare(nodes, extreme):
    generator = np.random.default_rng(nodes)
    s = np.rint(generator.normal(0, 4.5 * nodes**0.5, DEGREE)).astype(np.int64)
    a = generator.integers(-(2**31), 2**31, DEGREE)
    if extreme:
        a = np.where(a < 0, -(2**31), 2**31 - 1)
    assert np.abs(fft_product(a, s) - exact_product(a, s)).max() < 0.1


def test_an_inexact_or_wrong_product_stops_an_upload(monkeypatch):
    model = {"w": np.zeros(10)}
    times = Multiplier.times
    for spoil in (lambda out: out.fill(0), lambda out: np.add.at(out, (0, 5), 0.4)):
        monkeypatch.setattr(
            ring.Multiplier, "times", lambda *call, spoil=spoil: (times(*call), spoil(call[2]))
        )
        with pytest.raises(VerificationError, match="not exact enough"):
            Round("hybrid", model).encrypt(model)


@pytest.mark.parametrize("sigma", [4.5, 6.4])
def test_the_sampler_is_a_discrete_gaussian(sigma):
    samples = DiscreteGaussian(sigma).draw(Stream(bytes(32)), 4_000_000)
    assert_gaussian(samples, sigma)
    assert abs(np.corrcoef(samples[1:], samples[:-1])[0, 1]) < 0.003


@pytest.mark.parametrize("sigma", ["4.5", "6.4"])
def test_the_sampler_is_right_far_into_its_tails(sigma):
    class Fixed:
        def __init__(self, uniform):
            self.parts = [(uniform >> 48).to_bytes(2, "little")]
            self.parts.append((uniform % 2**48 << 16).to_bytes(8, "little"))

        def read(self, size):
            return self.parts.pop(0)[:size]

    sampler = DiscreteGaussian(float(sigma))
    with gmpy2.context(precision=200):
        masses = {k: gmpy2.exp(-k * k / (2 * gmpy2.mpfr(sigma) ** 2)) for k in range(-99, 100)}
        reach = int(8.5 * float(sigma))
        for k in range(-reach, reach):
            step = int(sum(masses[j] for j in range(-99, k + 1)) / sum(masses.values()) * 2**64)
            assert sampler.draw(Fixed(step - 2), 1)[0] == k
            assert sampler.draw(Fixed(step + 2), 1)[0] == k + 1
    assert sampler.draw(Fixed(2**64 - 1), 1)[0] <= sampler.bound


def test_ring_keys_follow_their_distribution_and_fit_their_slots():
    assert_gaussian(np.concatenate([draw_key() for _ in range(50)]), 4.5)
    assert DiscreteGaussian(4.5).bound * 1024 < 2**16


def open_upload(attempt, upload, values):
    """Return an unblinded upload's ring key, and each block's y - a * s - 2**12 * m."""
    count = len(values)
    plaintexts, _ = encryption.decrypt(attempt.key, upload[12 * count :])
    s, _ = attempt.cipher.packing.unpack(plaintexts, range(DEGREE))
    high = np.frombuffer(upload, "<u8", count).astype(object)
    y = (high << 32) + np.frombuffer(upload, "<u4", count, 8 * count).astype(object)
    seed = digest("hybrid/a", attempt.shared["context"])
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    errors = []
    for start in range(0, count, DEGREE):
        limbs = (
            np.frombuffer(stream.update(bytes(12 * DEGREE)), "<i4").reshape(3, -1).astype(object)
        )
        pad = exact_product(limbs[0] + (limbs[1] << 32) + (limbs[2] << 64), s)
        block = zip(y[start:], pad, values[start:].tolist(), strict=False)
        errors.append(
            [centred(y - p - (round(x * attempt.plan.arrays[0].scale) << 12)) for y, p, x in block]
        )
    return s, errors


def test_errors_are_in_the_low_bits_and_fresh_for_each_block_and_upload(monkeypatch):
    monkeypatch.setattr(hybrid, "_PIECE", 2 * DEGREE)
    values = np.random.default_rng(0).uniform(-1e3, 1e3, 4 * DEGREE)
    attempt = Round("hybrid", {"w": values})
    keys, blocks = [], []
    for _ in range(2):
        np.random.seed(0)
        random.seed(0)
        s, errors = open_upload(attempt, attempt.encrypt({"w": values}), values)
        keys.append(s)
        blocks += errors
    assert np.abs(blocks).max() <= 64
    assert_gaussian(np.concatenate(blocks), 6.4)
    assert_gaussian(np.concatenate(keys), 4.5)
    correlations = np.corrcoef(blocks + keys) - np.eye(10)
    assert np.abs(correlations).max() < 0.11


def test_chunks_of_many_blocks_follow_the_definition_too():
    values = np.random.default_rng(1).normal(size=32 * DEGREE + 5)
    attempt = Round("hybrid", {"w": values})
    _, errors = open_upload(attempt, attempt.encrypt({"w": values}), values)
    assert_gaussian(np.concatenate(errors), 6.4)
    assert np.abs(np.concatenate(errors)).max() <= 64
    assert len({tuple(block) for block in errors}) == 33


def test_an_upload_of_zeros_looks_uniform():
    model = {"w": np.zeros(5 * DEGREE)}
    upload = Round("hybrid", model, shared_key()).encrypt(model)
    words = np.frombuffer(upload, "<u4", 15 * DEGREE)
    for shift in (0, 8, 16, 24):
        assert stats.chisquare(np.bincount(words >> shift & 255, minlength=256)).pvalue > 1e-9
