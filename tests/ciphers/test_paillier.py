import random

import phe
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS
from flower_ppfl.core.ciphers.paillier import encryption
from flower_ppfl.core.ciphers.paillier.packing import Packing
from flower_ppfl.core.ciphers.sizing import MAX_NODES
from tests.ciphers.rounds import from_numbers, shared_key, to_numbers


def phe_key(key):
    return phe.PaillierPrivateKey(phe.PaillierPublicKey(key.public.n), key.p, key.q)


@pytest.mark.parametrize(("bits", "count"), [(2048, 0), (2049, 30), (3072, 700), (2048, 10**6)])
def test_phe_decrypts_our_ciphertexts_whatever_the_table(bits, count):
    key = shared_key(bits)
    n = key.public.n
    plaintexts = [0, 1, -1, n - 1, n + 5, random.Random(0).randrange(n)]
    data = encryption.Encryptor(key, count).encrypt(plaintexts)
    expected = [plaintext % n for plaintext in plaintexts]
    assert list(map(phe_key(key).raw_decrypt, to_numbers(key, data))) == expected
    assert encryption.decrypt(key, data) == (expected, True)


def test_each_randomiser_is_a_fresh_power_for_each_prime(monkeypatch):
    key, drawn = shared_key(), []

    def randbelow(limit):
        drawn.append((limit, limit - 1 - 12345 * len(drawn)))
        return drawn[-1][1]

    monkeypatch.setattr(encryption.secrets, "randbelow", randbelow)
    ciphertexts = to_numbers(key, encryption.Encryptor(key, 700).encrypt([0, 0]))
    uses = [(ciphertext, factor) for ciphertext in ciphertexts for factor in key.factors]
    for (ciphertext, factor), (limit, exponent) in zip(uses, drawn, strict=True):
        assert limit == factor.order
        assert ciphertext % factor.prime**2 == pow(factor.generator, exponent, factor.prime**2)


def test_sums_and_unblinding_match_phe():
    key = shared_key()
    encryptor, total = encryption.Encryptor(key, 4), encryption.EncryptedSum(key.public, 2)
    total.add(encryptor.encrypt([5, -9]))
    total.add(encryptor.encrypt([100, 3]))
    sums = map(phe_key(key).raw_decrypt, to_numbers(key, total.minus([4, 1])))
    assert list(sums) == [101, key.public.n - 7]


def test_numbers_outside_the_subgroup_are_flagged():
    key = shared_key(2049)
    (good,) = to_numbers(key, encryption.Encryptor(key, 1).encrypt([7]))
    square, p2, q2 = key.public.nsquare, key.p**2, key.q**2
    # Each of these is 1 mod one prime's square, so only the other prime's check can catch it.
    one_sided = [1 + p2, 1 + q2]
    bad = [0, key.p, square - good, good + square, key.public.raw_encrypt(7)]
    for number in bad + [good * factor % square for factor in one_sided]:
        assert not encryption.decrypt(key, from_numbers(key, [good, number]))[1]


def test_small_ciphertexts_keep_their_width():
    public = shared_key().public
    assert encryption.EncryptedSum(public, 2).minus([0, 0]) == (bytes(511) + b"\x01") * 2


@pytest.mark.parametrize("width", [17, 84])
@given(data=st.data())
def test_packed_values_add_slot_by_slot(width, data):
    public = shared_key().public
    half = 2 ** (width - 2)
    value = st.integers(-half, half - 1) | st.sampled_from([-half, half - 1, -1])
    pairs = data.draw(st.lists(st.tuples(value, value), min_size=1, max_size=10))
    pairs *= data.draw(st.integers(1, 30))
    packing = Packing(public, width, len(pairs))
    first, second = (packing.pack(values) for values in zip(*pairs, strict=True))
    sums = [(x + y) % public.n for x, y in zip(first, second, strict=True)]
    assert packing.unpack(sums, range(len(pairs))) == ([x + y for x, y in pairs], True)


@pytest.mark.parametrize("width", [17, 84])
def test_a_full_cohorts_check_values_fit_their_slots(width):
    packing = Packing(shared_key().public, width, 0)
    (plaintext,) = packing.pack(packing.to_digits(CHECK_MODULUS - 1))
    digits, tidy = packing.unpack([plaintext * MAX_NODES], range(packing.used_slots))
    assert tidy and packing.from_digits(digits) == (CHECK_MODULUS - 1) * MAX_NODES


def test_bits_outside_the_used_slots_are_flagged():
    packing = Packing(shared_key(3072).public, 84, 1)
    assert packing.slots == 36
    for stray in (1 << 3 * 84, 1 << 35 * 84, 1 << 36 * 84, -(1 << 36 * 84), 1 << 3070):
        assert not packing.unpack([5 + stray], range(1))[1]
