"""Key derivation and keyed pseudo-random bytes."""

import functools
import hashlib
from collections.abc import Iterable
from typing import Any

from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


def digest(label: str, *parts: bytes | memoryview) -> bytes:
    """Hash the parts under a versioned label. Lengths go in too, so no two inputs collide."""
    return _labelled(hashlib.sha256(), label, parts)


def bulk_digest(label: str, *parts: bytes | memoryview) -> bytes:
    """As `digest`, with BLAKE3, which is several times as fast on a model's bytes."""
    return _labelled(blake3(), label, parts)


def _labelled(state: Any, label: str, parts: Iterable[bytes | memoryview]) -> bytes:
    for part in (f"flower-ppfl/v1/{label}".encode(), *parts):
        state.update(len(part).to_bytes(8))
        state.update(part)
    return bytes(state.digest())


def derive(secret: bytes, label: str, *parts: bytes) -> bytes:
    """Derive the 32-byte key for one purpose."""
    return HKDF(SHA256(), 32, salt=None, info=digest(label, *parts)).derive(secret)


class Stream:
    """The AES-256-CTR key stream of a 32-byte key, from its 16-byte block number ``start``."""

    def __init__(self, key: bytes, start: int = 0) -> None:
        self._encryptor = Cipher(algorithms.AES256(key), modes.CTR(start.to_bytes(16))).encryptor()

    def read(self, size: int) -> bytes:
        return self._encryptor.update(bytes(size))

    def integers(self, count: int, modulus: int) -> list[int]:
        """Draw integers below ``modulus``. 128 spare bits make the bias negligible."""
        width = (modulus.bit_length() + 7) // 8 + 16
        return [int.from_bytes(self.read(width)) % modulus for _ in range(count)]

    def fill(self, out: memoryview) -> None:
        """Overwrite ``out``. A loop that calls this instead of ``read`` allocates nothing."""
        self._encryptor.update_into(_zeros(out.nbytes), out.cast("B"))


@functools.lru_cache(maxsize=1)
def _zeros(size: int) -> bytes:
    return bytes(size)
