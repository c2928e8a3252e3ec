"""Paillier on batches of integers, with ``g = n + 1``.

Whoever encrypts holds the private key, so both directions work mod the squares of the two primes.
Ciphertexts travel as big-endian integers of one width, back to back.
"""

import secrets
import time
from collections.abc import Iterable, Sequence

import gmpy2
from gmpy2 import mpz

from flower_ppfl.core.ciphers.paillier.keys import ORDER_BITS, Factor, PrivateKey, PublicKey
from flower_ppfl.errors import MalformedError

# At 3072 bits this makes a table of 20 MB for each prime; wider ones fall out of any cache.
_MAX_WINDOW_BITS = 11
_PROBES = 16


class _Randomisers:
    """Uniform elements of one factor's subgroup, from a table of its generator's powers."""

    def __init__(self, factor: Factor, count: int) -> None:
        self.square = square = mpz(factor.prime) ** 2
        self._order = factor.order
        # The table lasts for one upload, so building it counts as much as using it.
        self._window = min(
            range(1, _MAX_WINDOW_BITS + 1),
            key=lambda bits: -(-ORDER_BITS // bits) * (2**bits + count),
        )
        self._table = []
        base = mpz(factor.generator)
        for done in range(0, ORDER_BITS, self._window):
            powers = [mpz(1)]
            for _ in range(2 ** min(self._window, ORDER_BITS - done)):
                powers.append(powers[-1] * base % square)
            base = powers.pop()
            self._table.append(powers)

    def randomise(self, value: mpz) -> mpz:
        exponent = secrets.randbelow(self._order)
        window, mask, square = self._window, 2**self._window - 1, self.square
        for powers in self._table:
            value = value * powers[exponent & mask] % square
            exponent >>= window
        return value


class Encryptor:
    """Encrypts about ``count`` plaintexts, in any number of batches."""

    def __init__(self, key: PrivateKey, count: int) -> None:
        self._public = key.public
        self._first, self._second = (_Randomisers(factor, count) for factor in key.factors)
        self._inverse = gmpy2.invert(self._first.square, self._second.square)

    def encrypt(self, plaintexts: Iterable[int]) -> bytes:
        """Encrypt integers of any sign, taken mod ``n``."""
        n, first, second = mpz(self._public.n), self._first, self._second
        ciphertexts = []
        for plaintext in plaintexts:
            bare = plaintext % n * n + 1
            x, y = first.randomise(bare), second.randomise(bare)
            ciphertexts.append(x + (y - x) * self._inverse % second.square * first.square)
        return _serialise(self._public, ciphertexts)


def decrypt(key: PrivateKey, data: bytes | memoryview) -> tuple[list[int], bool]:
    """Return the plaintexts, and whether every ciphertext was one that this key can make.

    The plaintext of any other ciphertext gives the key away, so it must not leave the caller. The
    verdict is returned, not raised, so that callers can finish their work before they fail.
    """
    ciphertexts = _parse(key.public, data)
    n = mpz(key.public.n)
    valid = all(ciphertext < key.public.nsquare for ciphertext in ciphertexts)
    plaintexts = [mpz(0)] * len(ciphertexts)
    for factor in key.factors:
        prime = mpz(factor.prime)
        other = n // prime
        # Each power is 1 + m * order * other * prime. The second `other` here is the CRT's.
        scale = gmpy2.invert(factor.order * other * other, prime)
        for index, power in enumerate(gmpy2.powmod_base_list(ciphertexts, factor.order, prime**2)):
            quotient, remainder = divmod(power, prime)
            valid &= remainder == 1
            plaintexts[index] += quotient * scale % prime * other
    return [int(plaintext % n) for plaintext in plaintexts], valid


class EncryptedSum:
    """The running product of batches of ``count`` ciphertexts, which encrypts their sum."""

    def __init__(self, public: PublicKey, count: int) -> None:
        self._public = public
        self._n, self._square = mpz(public.n), mpz(public.nsquare)
        self._products = [mpz(1)] * count

    def add(self, data: bytes | memoryview) -> None:
        ciphertexts = _parse(self._public, data)
        # A product is a unit only if all its terms are, and one gcd costs many multiplications.
        product = mpz(1)
        for ciphertext in ciphertexts:
            product = product * ciphertext % self._n
        if gmpy2.gcd(product, self._n) != 1 or max(ciphertexts) >= self._square:
            raise MalformedError("The upload holds a number that is no ciphertext under this key.")
        self._products = [
            total * ciphertext % self._square
            for total, ciphertext in zip(self._products, ciphertexts, strict=True)
        ]

    def to_bytes(self) -> bytes:
        return _serialise(self._public, self._products)

    def minus(self, amounts: Sequence[int]) -> bytes:
        """Return ciphertexts of the sums less these amounts."""
        return _serialise(
            self._public,
            (
                total * (-amount % self._n * self._n + 1) % self._square
                for total, amount in zip(self._products, amounts, strict=True)
            ),
        )


def _serialise(public: PublicKey, ciphertexts: Iterable[mpz]) -> bytes:
    size = public.ciphertext_size
    return b"".join(ciphertext.to_bytes(size) for ciphertext in ciphertexts)


def _parse(public: PublicKey, data: bytes | memoryview) -> list[mpz]:
    size = public.ciphertext_size
    return [mpz.from_bytes(bytes(data[at : at + size])) for at in range(0, len(data), size)]


def seconds_per_ciphertext(public: PublicKey) -> float:
    """Time a stand-in for encrypting and decrypting once, which needs no private key."""
    start = time.thread_time()
    gmpy2.powmod_base_list([public.n // 3] * _PROBES, public.n % 2**ORDER_BITS, public.n)
    # Decrypting takes two such powers, and encrypting from the table a third as much again.
    return (time.thread_time() - start) / _PROBES * 2 * 4 / 3
