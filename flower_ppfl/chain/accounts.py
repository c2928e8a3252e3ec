"""Ethereum keys and addresses, without web3, which takes a second to load."""

import re
import secrets
from pathlib import Path
from typing import Self

from eth_keys.constants import SECPK1_N
from eth_keys.datatypes import PrivateKey
from eth_typing import ChecksumAddress
from eth_utils.address import to_checksum_address
from eth_utils.crypto import keccak

from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError

ACCOUNT_FILE = "chain-account.json"
SIGNATURE_BYTES = 65
keccak256 = keccak

_KIND, _VERSION = "chain-account", 1


class Signer:
    """A secp256k1 key and its address."""

    def __init__(self, secret: bytes) -> None:
        if len(secret) != 32 or not 0 < int.from_bytes(secret) < SECPK1_N:
            raise ValueError("not a secp256k1 private key")
        self._key = PrivateKey(secret)
        self.address = self._key.public_key.to_checksum_address()

    def __repr__(self) -> str:
        return f"Account({self.address})"

    @classmethod
    def generate(cls) -> Self:
        return cls((secrets.randbelow(SECPK1_N - 1) + 1).to_bytes(32))

    def secret(self) -> bytes:
        return self._key.to_bytes()

    def sign(self, digest: bytes) -> bytes:
        """Return Ethereum's ``r || s || v`` for a 32-byte digest, by RFC 6979."""
        signature = self._key.sign_msg_hash(digest)
        return signature.to_bytes()[:64] + bytes([27 + signature.v])


def node_account(folder: Path, *, create: bool = True) -> Signer:
    """Return the account with which the node in this folder earns and anchors."""
    path = folder / ACCOUNT_FILE
    if create and not path.exists():
        fields = {"secret": Signer.generate().secret().hex()}
        storage.write_document(path, _KIND, _VERSION, fields, replace=False)
    document = storage.read_document(path, _KIND, _VERSION)
    try:
        return Signer(bytes.fromhex(document["secret"]))
    except (KeyError, TypeError, ValueError):
        raise storage.damaged(path, _KIND) from None


def address_bytes(address: str) -> bytes:
    return bytes.fromhex(address[2:])


def parse_address(text: object, name: str = "The address") -> ChecksumAddress:
    """Return the checksummed form of an address that a user wrote."""
    # The text is never quoted back: it may be a private key that was pasted by mistake.
    match = re.fullmatch(r"\s*(?:0[xX])?([0-9a-fA-F]{40})\s*", text if type(text) is str else "")
    if not match:
        raise ConfigError(f"{name} must be 0x and 40 hex digits (in quotes, in a config).")
    digits = match[1]
    address = to_checksum_address(digits)
    if digits not in (digits.lower(), digits.upper(), address[2:]):
        raise ConfigError(f"{name} fails its checksum, so it has a typing error. Copy it again.")
    if not int(digits, 16):
        raise ConfigError(f"{name} is the zero address, which nobody owns. Give another.")
    return address
