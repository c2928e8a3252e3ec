"""Choosing and making a cipher."""

from flower_ppfl.core.ciphers.base import Cipher, RunningSum
from flower_ppfl.core.ciphers.hybrid import HybridCipher
from flower_ppfl.core.ciphers.keys import PublicKey
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.packed import PackedCipher
from flower_ppfl.errors import ConfigError

__all__ = ["Cipher", "RunningSum", "blinded_count", "choose_cipher", "make_cipher"]

_AUTO_PAILLIER_LIMIT = 65_536
_CIPHERS: tuple[type[Cipher], ...] = (PackedCipher, HybridCipher)


def choose_cipher(choice: str, parameters: int) -> str:
    """Return the name of the cipher that ``choice`` means for a model of this size."""
    if choice == "auto":
        return PackedCipher.name if parameters <= _AUTO_PAILLIER_LIMIT else HybridCipher.name
    return _named(choice).name


def make_cipher(name: str, layout: Layout, public_key: PublicKey) -> Cipher:
    return _named(name)(layout, public_key)


def blinded_count(name: str, parameters: int, public_key: PublicKey) -> int:
    """Count the blinding factors of one upload, for a blinder, which never sees the layout."""
    return _named(name).packing(parameters, public_key).plaintexts


def _named(name: str) -> type[Cipher]:
    for cipher in _CIPHERS:
        if cipher.name == name:
            return cipher
    raise ConfigError(f'There is no cipher {name!r}. Choose "auto", "paillier" or "hybrid".')
