"""A node's keys: Ed25519 to sign, and X25519 to receive what is sealed to it."""

import os
from typing import TYPE_CHECKING, Any, Self, TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from flower_ppfl.core.ciphers.streams import derive, digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.messages import Card, Closure, Grant, Reply, Signed
from flower_ppfl.errors import VerificationError

if TYPE_CHECKING:
    from Crypto.Protocol.HPKE import HPKE_Cipher

SEED_BYTES = 32
_ENCAPSULATION_BYTES = 32

Statement = TypeVar("Statement", Card, Closure, Grant, Reply)


class ExchangeKey:
    """Opens what `seal` made for its public half."""

    def __init__(self, private: bytes) -> None:
        self._private = private
        self.public = X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()

    def unseal(self, label: str, sealed: bytes) -> bytes:
        from Crypto.Protocol.DH import import_x25519_private_key

        try:
            key = import_x25519_private_key(self._private)
            cipher = _hpke(key, label, sealed[:_ENCAPSULATION_BYTES])
            return bytes(cipher.unseal(sealed[_ENCAPSULATION_BYTES:]))
        except ValueError:
            raise VerificationError("a sealed message is damaged, or for another key") from None


class Identity:
    """A node's long-term keys, derived from one seed.

    Grants are not sealed to its exchange key, but to one that ends with the session.
    """

    def __init__(self, seed: bytes) -> None:
        self._signing = Ed25519PrivateKey.from_private_bytes(derive(seed, "identity/signing"))
        self._exchange = ExchangeKey(derive(seed, "identity/exchange"))
        self.public = self._signing.public_key().public_bytes_raw()
        self.exchange_public = self._exchange.public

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
        return self._exchange.unseal(label, sealed)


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
    from Crypto.Protocol.DH import import_x25519_public_key

    try:
        cipher = _hpke(import_x25519_public_key(exchange_public), label)
        return bytes(cipher.enc + cipher.seal(plaintext))
    except ValueError:
        raise VerificationError("the recipient's key is not valid") from None


def _hpke(key: Any, label: str, encapsulation: bytes | None = None) -> "HPKE_Cipher":
    # Flower before 1.40 allows no `cryptography` that has HPKE. Few messages need it, so it
    # loads late.
    from Crypto.Protocol import HPKE

    info = digest(f"seal/{label}")
    return HPKE.new(receiver_key=key, aead_id=HPKE.AEAD.AES256_GCM, enc=encapsulation, info=info)
