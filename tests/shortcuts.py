"""Patches that spare a test of a whole run the work that other tests cover.

The ciphers, the blinding, the MACs and the signatures stay real. A test of secrecy or of what
reaches the disk is marked `no_shortcuts`, and gets none of this.
"""

import fcntl
import os
import sqlite3
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from types import SimpleNamespace

from flower_ppfl.core import database, storage
from flower_ppfl.core.ciphers.paillier import encryption
from flower_ppfl.core.ciphers.paillier.keys import PrivateKey
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import identity, wire
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.errors import VerificationError


def take(request, *groups):
    """Apply groups of patches for the length of one test."""
    if not request.node.get_closest_marker("no_shortcuts"):
        monkeypatch = request.getfixturevalue("monkeypatch")
        for group in groups:
            for owner, name, replacement in group:
                monkeypatch.setattr(owner, name, replacement)


def _encryptor(key, count, make=cache(encryption.Encryptor)):  # noqa: B008
    """Keep the table of powers, and so make a large one. Each randomiser is still fresh."""
    return make(key, 10**4)


def _decrypt(key, data, once=lru_cache(64)(encryption.decrypt)):  # noqa: B008
    """Every node decrypts the same sum."""
    plaintexts, valid = once(key, bytes(data))
    return list(plaintexts), valid


# These change no result. They pay only with keys from a pool.
CACHES = [
    (encryption, "Encryptor", _encryptor),
    (encryption, "decrypt", _decrypt),
    (encryption, "seconds_per_ciphertext", cache(encryption.seconds_per_ciphertext)),
    (PrivateKey, "from_bytes", cache(PrivateKey.from_bytes)),
    (identity, "verify", lru_cache(4096)(identity.verify)),
    (wire, "decode", lru_cache(4096)(wire.decode)),
]


def _seal(public, label, plaintext):
    return digest("sealed", public, label.encode(), plaintext) + plaintext


class _ExchangeKey:
    def __init__(self, private):
        self.public = digest("public", private)

    def unseal(self, label, sealed):
        if sealed != _seal(self.public, label, sealed[32:]):
            raise VerificationError("a sealed message is damaged, or for another key")
        return sealed[32:]


# Grants are bound to their recipient and label, but are not encrypted.
PLAIN_GRANTS = [(grants, "seal", _seal), (grants, "ExchangeKey", _ExchangeKey)]


@contextmanager
def _locked(path):
    """Make the system call that `FileLock` makes, without its checks and records."""
    name = storage.private_folder(path.parent) / f".{path.name}.lock"
    with storage._writing(path):
        descriptor = os.open(name, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class _Unsynced(sqlite3.Connection):
    def execute(self, statement, *parameters):
        if statement.startswith("PRAGMA synchronous"):
            return self.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
        return super().execute(statement, *parameters)


_connect = partial(sqlite3.connect, factory=_Unsynced)


# Files are written and locked, but nothing waits for the disk.
QUICK_FILES = [
    (os, "fsync", lambda descriptor: None),
    (database, "sqlite3", SimpleNamespace(**vars(sqlite3) | {"connect": _connect})),
    (storage, "locked", _locked),
]
