import math
from pathlib import Path

import gmpy2
import numpy as np
import phe
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.core.ciphers.paillier.keys import (
    PrivateKey,
    PublicKey,
    generate_key,
    require_key_bits,
)
from flower_ppfl.errors import ConfigError, MalformedError
from tests.ciphers.rounds import shared_key

SAMPLES = Path(__file__).parents[1] / "samples" / "ciphers"


@pytest.mark.parametrize("bits", [2048, 2049, 3072])
def test_a_key_has_the_fast_decryption_form(bits):
    key = shared_key(bits)
    p, q = (factor.prime for factor in key.factors)
    assert key.public.n == p * q
    assert key.public.bits == bits
    assert math.gcd(p * q, (p - 1) * (q - 1)) == 1
    for factor, other in zip(key.factors, (q, p), strict=True):
        assert gmpy2.is_prime(factor.prime) and gmpy2.is_prime(factor.order)
        assert factor.order.bit_length() == 256
        cofactor, remainder = divmod(factor.prime - 1, 2 * factor.order)
        assert remainder == 0 and cofactor % factor.order and (other - 1) % factor.order
        assert factor.generator != 1 == pow(factor.generator, factor.order, factor.prime**2)
    assert PrivateKey.from_bytes(key.to_bytes()).factors == key.factors
    assert PublicKey.from_bytes(key.public.to_bytes()) == key.public


def test_keys_are_phe_keys():
    key = shared_key()
    theirs = phe.PaillierPrivateKey(phe.PaillierPublicKey(key.public.n), key.p, key.q)
    assert (key.hp, key.hq) == (theirs.hp, theirs.hq)
    assert key.decrypt(key.public.encrypt(2.5) + theirs.public_key.encrypt(-1)) == 1.5


def test_no_secret_shows_in_a_repr_or_the_public_half():
    key = shared_key()
    shown = " ".join(map(repr, [key, key.public, key.factors, vars(key.public)])) + str(key)
    for factor in key.factors:
        for secret in (factor.prime, factor.order, factor.generator):
            assert str(secret)[:20] not in shown and f"{secret:x}"[:20] not in shown
            assert f"{secret:x}"[:20] not in key.public.to_bytes().hex()


def test_neither_half_loads_as_the_other():
    with pytest.raises(MalformedError, match="public key"):
        PublicKey.from_bytes(shared_key().to_bytes())
    with pytest.raises(MalformedError, match="private key"):
        PrivateKey.from_bytes(shared_key().public.to_bytes())


@pytest.mark.parametrize("bits", [1024, 2047, 8193, 0, -3072, 3072.0, "3072", None, True])
def test_unusable_sizes_are_refused(bits):
    with pytest.raises(ConfigError, match="2048 to 8192"):
        generate_key(bits)


def test_the_limits_themselves_are_served():
    require_key_bits(8192)
    assert generate_key(np.int64(2048)).public.bits == 2048


def test_any_damage_to_a_private_key_is_noticed():
    data = (SAMPLES / "private-key-v1.bin").read_bytes()
    damaged = [b"", data[:-1], data + b"\0", data[:6] + bytes(len(data) - 6)]
    for at in [*range(6), *range(6, len(data), 7)]:
        damaged.append(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    for copy in damaged:
        with pytest.raises(MalformedError):
            PrivateKey.from_bytes(copy)


@pytest.mark.parametrize(
    "n",
    [b"", b"\xff" * 255, b"\xff" * 1025, b"\xfe" * 256, b"\0" + b"\xff" * 256],
    ids=["empty", "small", "huge", "even", "padded"],
)
def test_unusable_public_keys_are_refused(n):
    with pytest.raises(MalformedError):
        PublicKey.from_bytes(b"PPK\x01" + n)


@given(st.sampled_from([b"PPK\x01", b"PPK\x02", b""]), st.binary(min_size=254, max_size=260))
def test_whatever_loads_has_one_encoding(header, body):
    try:
        key = PublicKey.from_bytes(header + body)
    except MalformedError:
        return
    assert key.to_bytes() == header + body


def test_the_frozen_keys_still_load():
    key = PrivateKey.from_bytes((SAMPLES / "private-key-v1.bin").read_bytes())
    assert key.public == PublicKey.from_bytes((SAMPLES / "public-key-v1.bin").read_bytes())
    assert key.public.bits == 2048
