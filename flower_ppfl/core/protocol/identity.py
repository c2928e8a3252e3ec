"""A node's long-term keys: Ed25519 to sign, X25519 to receive sealed secrets."""

import os
from typing import Self, TypeVar

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from flower_ppfl.core.ciphers.streams import derive, digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.messages import Card, Closure, Grant, Reply, Signed
from flower_ppfl.errors import VerificationError

SEED_BYTES = 32
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)

Statement = TypeVar("Statement", Card, Closure, Grant, Reply)


class Identity:
    """Both private keys, derived from one seed."""

    def __init__(self, seed: bytes) -> None:
        self._signing = Ed25519PrivateKey.from_private_bytes(derive(seed, "identity/signing"))
        self._exchange = X25519PrivateKey.from_private_bytes(derive(seed, "identity/exchange"))
        self.public = self._signing.public_key().public_bytes_raw()
        self.exchange_public = self._exchange.public_key().public_bytes_raw()

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(SEED_BYTES))

    def __repr__(self) -> str:
        return f"Identity({self.public.hex()})"

    def sign(self, label: str, data: bytes) -> bytes:
        return self._signing.sign(digest(f"signature/{label}", data))

    def state(self, statement: Statement) -> Signed:
        frame = wire.encode(statement)
        return Signed(self.public, frame, self.sign(statement.LABEL, frame))

    def unseal(self, label: str, sealed: bytes) -> bytes:
        try:
            return _SUITE.decrypt(sealed, self._exchange, info=digest(f"seal/{label}"))
        except (InvalidTag, ValueError):
            raise VerificationError("a sealed message is damaged, or for another key") from None


def verify(public: bytes, label: str, data: bytes, signature: bytes) -> None:
    try:
        key = Ed25519PublicKey.from_public_bytes(public)
        key.verify(signature, digest(f"signature/{label}", data))
    except (InvalidSignature, ValueError):
        raise VerificationError("a signature is not valid") from None


def verified(kind: type[Statement], signed: Signed) -> Statement:
    """Return what ``signed.signer`` stated. Whether to trust that signer is up to the caller."""
    verify(signed.signer, kind.LABEL, signed.frame, signed.signature)
    return wire.decode(kind, signed.frame)


def seal(exchange_public: bytes, label: str, plaintext: bytes) -> bytes:
    try:
        key = X25519PublicKey.from_public_bytes(exchange_public)
        return _SUITE.encrypt(plaintext, key, info=digest(f"seal/{label}"))
    except ValueError:
        raise VerificationError("the recipient's key is not valid") from None
