"""Paillier keys of the fast-decryption kind (Paillier 1999, scheme 3), as ``phe`` objects."""

import math
import secrets
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import gmpy2
from phe import PaillierPrivateKey, PaillierPublicKey

from flower_ppfl.errors import ConfigError, MalformedError

MIN_KEY_BITS = 2048
MAX_KEY_BITS = 8192
ORDER_BITS = 256

# Three letters for the kind, so that neither half parses as the other, then the format's version.
_PUBLIC_HEADER = b"PPK\x01"
_PRIVATE_HEADER = b"PSK\x01"


def require_key_bits(bits: int) -> None:
    """Raise ConfigError unless a key can have this many bits."""
    if not isinstance(bits, Integral) or not MIN_KEY_BITS <= bits <= MAX_KEY_BITS:
        raise ConfigError(
            f"key_bits is {bits!r}. Give a whole number from {MIN_KEY_BITS} to {MAX_KEY_BITS}; "
            "3072 gives 128-bit security."
        )


class PublicKey(PaillierPublicKey):  # type: ignore[misc]
    """The modulus. It is enough to add ciphertexts and to remove their blinding."""

    n: int
    nsquare: int

    @property
    def bits(self) -> int:
        return self.n.bit_length()

    @property
    def ciphertext_size(self) -> int:
        """Bytes of one ciphertext, leading zeros included."""
        return _byte_count(2 * self.bits)

    def to_bytes(self) -> bytes:
        return _PUBLIC_HEADER + self.n.to_bytes(_byte_count(self.bits))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if len(data) <= len(_PUBLIC_HEADER) + _byte_count(MAX_KEY_BITS):
            key = cls(int.from_bytes(data[len(_PUBLIC_HEADER) :]))
            if key.bits >= MIN_KEY_BITS and key.n % 2 and key.to_bytes() == data:
                return key
        raise _unreadable("public")


@dataclass(frozen=True, repr=False)
class Factor:
    """A prime factor of the modulus, and the subgroup mod its square that randomisers are from."""

    prime: int
    order: int
    generator: int


class PrivateKey(PaillierPrivateKey):  # type: ignore[misc]
    """The factors of the modulus. Nodes use it to encrypt as well as to decrypt.

    The methods inherited from ``phe`` do not check their input. Received ciphertexts go through
    ``flower_ppfl.core.ciphers.paillier.encryption`` only.
    """

    def __init__(self, first: Factor, second: Factor) -> None:
        self.factors = (first, second)
        self.public = PublicKey(first.prime * second.prime)
        super().__init__(self.public, first.prime, second.prime)

    def h_function(self, x: int, xsquare: int) -> int:
        """Return ``phe``'s constant for the prime ``x`` by its closed form for ``g = n + 1``.

        ``phe`` would spend a full exponentiation on it, each time that a key is loaded.
        """
        return int(gmpy2.invert(-(self.public.n // x), x))

    def __repr__(self) -> str:
        return f"<PrivateKey of {self.public.bits} bits>"

    def to_bytes(self) -> bytes:
        width = _prime_size(self.public.bits)
        return (
            _PRIVATE_HEADER
            + self.public.bits.to_bytes(2)
            + b"".join(
                factor.prime.to_bytes(width)
                + factor.order.to_bytes(ORDER_BITS // 8)
                + factor.generator.to_bytes(2 * width)
                for factor in self.factors
            )
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Load a key, checking all but primality, for which its maker is trusted."""
        start = len(_PRIVATE_HEADER) + 2
        bits = int.from_bytes(data[start - 2 : start])
        width = _prime_size(bits)
        size = 3 * width + ORDER_BITS // 8
        if MIN_KEY_BITS <= bits <= MAX_KEY_BITS and len(data) == start + 2 * size:
            first, second = (
                Factor(
                    int.from_bytes(part[:width]),
                    int.from_bytes(part[width : -2 * width]),
                    int.from_bytes(part[-2 * width :]),
                )
                for part in (data[start : start + size], data[start + size :])
            )
            if _is_sound(first, second, bits) and (key := cls(first, second)).to_bytes() == data:
                return key
        raise _unreadable("private")


def generate_key(bits: int) -> PrivateKey:
    """Make a key whose modulus has exactly ``bits`` bits."""
    require_key_bits(bits)
    bits = int(bits)
    while True:
        first, second = _generate_factor(bits // 2), _generate_factor(bits - bits // 2)
        if _is_sound(first, second, bits):
            return PrivateKey(first, second)


def _generate_factor(bits: int) -> Factor:
    order = _prime(ORDER_BITS, step=2)
    prime = _prime(bits, step=2 * order)
    square = prime * prime
    generator = gmpy2.powmod(secrets.randbelow(square), prime * (prime - 1) // order, square)
    return Factor(prime, order, int(generator))


def _prime(bits: int, step: int) -> int:
    """Draw a prime that is 1 mod ``step``. Two top bits are set, so products keep their size."""
    lowest, highest = (3 << bits - 2) // step + 1, (1 << bits) // step
    while True:
        candidate = (lowest + secrets.randbelow(highest - lowest)) * step + 1
        if gmpy2.is_prime(candidate, 40):
            return candidate


def _is_sound(first: Factor, second: Factor, bits: int) -> bool:
    n, totient = first.prime * second.prime, (first.prime - 1) * (second.prime - 1)
    return (
        n.bit_length() == bits
        and math.gcd(n, totient) == math.gcd(first.prime, second.prime) == 1
        and all(
            factor.prime.bit_length() >= bits // 2
            and factor.order.bit_length() == ORDER_BITS
            and factor.prime % (2 * factor.order) == 1
            # An order that also divided the other prime's group would show in n - 1.
            and totient % factor.order**2 != 0
            and 1 < factor.generator < factor.prime**2
            and gmpy2.powmod(factor.generator, factor.order, factor.prime**2) == 1
            for factor in (first, second)
        )
    )


def _byte_count(bits: int) -> int:
    return (bits + 7) // 8


def _prime_size(key_bits: int) -> int:
    return _byte_count((key_bits + 1) // 2)


def _unreadable(kind: str) -> MalformedError:
    return MalformedError(
        f"These bytes are not a Paillier {kind} key of {MIN_KEY_BITS} to {MAX_KEY_BITS} bits. "
        "They are damaged, or from another release of flower-ppfl."
    )
