"""Choosing and making a cipher."""

from flower_ppfl.core.ciphers.base import Cipher, RunningSum, decrypt_ciphertexts
from flower_ppfl.core.ciphers.paillier.cipher import PaillierCipher
from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.ciphers.ring_lwe.cipher import HybridCipher
from flower_ppfl.core.ciphers.units import estimate_text, size_text
from flower_ppfl.core.ciphers.words import MAX_WORDS
from flower_ppfl.errors import ConfigError, MalformedError

__all__ = [
    "MAX_WORDS",
    "Cipher",
    "RunningSum",
    "choose_cipher",
    "decrypt_ciphertexts",
    "describe_cipher",
    "make_cipher",
]

_AUTO_PAILLIER_LIMIT = 32_768
_SLOW_SECONDS = 10
_CIPHERS: tuple[type[Cipher], ...] = (PaillierCipher, HybridCipher)


def choose_cipher(choice: str, parameters: int) -> str:
    """Return the name of the cipher that ``choice`` means for a model of this size."""
    if choice == "auto":
        return PaillierCipher.name if parameters <= _AUTO_PAILLIER_LIMIT else HybridCipher.name
    return _named(choice).name


def make_cipher(name: str, words: int, public_key: PublicKey) -> Cipher:
    if not 0 <= words <= MAX_WORDS:
        raise MalformedError(f"An upload has up to {MAX_WORDS:,} words, not {words:,}.")
    return _named(name)(words, public_key)


def describe_cipher(name: str, parameters: int, public_key: PublicKey) -> str:
    """Say what a round will cost a node like this machine, with three parameters to a word."""
    first, later = (make_cipher(name, -(-parameters // share), public_key) for share in (1, 3))
    seconds = later.expected_seconds()
    slow = name == PaillierCipher.name and seconds > _SLOW_SECONDS
    return (
        f"{name}, {public_key.bits}-bit key. In a typical round, {parameters:,} parameters cost a "
        f"node {size_text(later.size)} each way and {estimate_text(seconds)} of CPU. The first "
        f"upload takes about {size_text(first.size)}."
        + (' cipher="hybrid" is far faster.' if slow else "")
    )


def _named(name: str) -> type[Cipher]:
    for cipher in _CIPHERS:
        if cipher.name == name:
            return cipher
    raise ConfigError(f'There is no cipher {name!r}. Choose "auto", "paillier" or "hybrid".')
