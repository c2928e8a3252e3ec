"""Ethereum keys and addresses, without web3, which takes a second to load."""

import re
import secrets
from pathlib import Path
from typing import Self

from Crypto.Hash import keccak
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError

ACCOUNT_FILE = "chain-account.json"
SIGNATURE_BYTES = 65

_CURVE = ec.SECP256K1()
_ORDER = _CURVE.group_order
_KIND, _VERSION = "chain-account", 1


class Account:
    """A secp256k1 key and its address."""

    def __init__(self, secret: bytes) -> None:
        self._scalar = int.from_bytes(secret)
        if len(secret) != 32 or not 0 < self._scalar < _ORDER:
            raise ValueError("not a secp256k1 private key")
        self._key = ec.derive_private_key(self._scalar, _CURVE)
        point = self._key.public_key().public_numbers()
        self.address = to_address(keccak256(point.x.to_bytes(32) + point.y.to_bytes(32))[12:])

    def __repr__(self) -> str:
        return f"Account({self.address})"

    @classmethod
    def generate(cls) -> Self:
        return cls((secrets.randbelow(_ORDER - 1) + 1).to_bytes(32))

    def secret(self) -> bytes:
        return self._scalar.to_bytes(32)

    def sign(self, digest: bytes) -> bytes:
        """Return Ethereum's ``r || s || v`` for a 32-byte digest, by RFC 6979."""
        algorithm = ec.ECDSA(utils.Prehashed(hashes.SHA256()), deterministic_signing=True)
        r, s = utils.decode_dss_signature(self._key.sign(digest, algorithm))
        s = min(s, _ORDER - s)  # EIP-2
        # v is the parity of the nonce's point, which OpenSSL does not return.
        nonce = pow(s, -1, _ORDER) * (int.from_bytes(digest) + r * self._scalar) % _ORDER
        parity = ec.derive_private_key(nonce, _CURVE).public_key().public_numbers().y % 2
        return r.to_bytes(32) + s.to_bytes(32) + bytes([27 + parity])


def node_account(folder: Path, *, create: bool = True) -> Account:
    """Return the account with which the node in this folder earns and anchors."""
    path = folder / ACCOUNT_FILE
    if create and not path.exists():
        fields = {"secret": Account.generate().secret().hex()}
        storage.write_document(path, _KIND, _VERSION, fields, replace=False)
    document = storage.read_document(path, _KIND, _VERSION)
    try:
        return Account(bytes.fromhex(document["secret"]))
    except (KeyError, TypeError, ValueError):
        raise storage.damaged(path, _KIND) from None


def keccak256(data: bytes) -> bytes:
    return keccak.new(data=data, digest_bits=256).digest()


def to_address(raw: bytes) -> str:
    """Spell 20 bytes with the checksum of EIP-55."""
    digits = raw.hex()
    marks = keccak256(digits.encode()).hex()
    return "0x" + "".join(d.upper() if m > "7" else d for d, m in zip(digits, marks, strict=False))


def address_bytes(address: str) -> bytes:
    return bytes.fromhex(address[2:])


def parse_address(text: object, name: str = "The address") -> str:
    """Return the checksummed form of an address that a user wrote."""
    # The text is never quoted back: it may be a private key that was pasted by mistake.
    match = re.fullmatch(r"\s*(?:0[xX])?([0-9a-fA-F]{40})\s*", text if type(text) is str else "")
    if not match:
        raise ConfigError(f"{name} must be 0x and 40 hex digits (in quotes, in a config).")
    digits = match[1]
    address = to_address(bytes.fromhex(digits))
    if digits not in (digits.lower(), digits.upper(), address[2:]):
        raise ConfigError(f"{name} fails its checksum, so it has a typing error. Copy it again.")
    if not int(digits, 16):
        raise ConfigError(f"{name} is the zero address, which nobody owns. Give another.")
    return address
