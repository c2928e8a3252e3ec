"""These tests play hundreds of thousands of messages, so they skip work that others test.

The ciphers, the blinding, the MACs and the signatures are real. Grants are bound to their
recipient and label, but are not encrypted.
"""

from functools import cache, lru_cache

import pytest

from flower_ppfl.core.ciphers.paillier import encryption
from flower_ppfl.core.ciphers.paillier.keys import PrivateKey
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import identity, wire
from flower_ppfl.core.protocol.node import grants, key_holder
from flower_ppfl.errors import VerificationError
from tests.session.nodes import KEYS


def seal(public, label, plaintext):
    return digest("sealed", public, label.encode(), plaintext) + plaintext


class ExchangeKey:
    def __init__(self, private):
        self.public = digest("public", private)

    def unseal(self, label, sealed):
        if sealed != seal(self.public, label, sealed[32:]):
            raise VerificationError("a sealed message is damaged, or for another key")
        return sealed[32:]


def encryptor(key, count, make=cache(encryption.Encryptor)):  # noqa: B008
    """Keep the table of powers, and so make a large one."""
    return make(key, 10**4)


_QUICKER = [
    (encryption, "Encryptor", encryptor),
    (grants, "seal", seal),
    (grants, "ExchangeKey", ExchangeKey),
    (key_holder, "generate_key", KEYS.take),
    (PrivateKey, "from_bytes", cache(PrivateKey.from_bytes)),
    (identity, "verify", lru_cache(4096)(identity.verify)),
    (wire, "decode", lru_cache(4096)(wire.decode)),
]


@pytest.fixture(autouse=True)
def _quicker(monkeypatch):
    for owner, name, replacement in _QUICKER:
        monkeypatch.setattr(owner, name, replacement)
