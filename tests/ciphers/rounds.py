"""One round of a cipher, with the protocol's secrets drawn on the spot."""

import functools
import secrets

import numpy as np

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS
from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.ciphers.keys import generate_key
from flower_ppfl.core.ciphers.layout import Layout

CIPHERS = ("paillier", "hybrid")


@functools.cache
def shared_key(bits=2048):
    return generate_key(bits)


class Round:
    def __init__(self, name, model, key=None):
        self.key = key or shared_key()
        self.cipher = make_cipher(name, Layout.of(model), self.key.public)
        self.shared = {"context": secrets.token_bytes(32), "check_key": secrets.token_bytes(32)}
        self.total = self.cipher.start_sum()
        self.z = [0] * self.cipher.blinded_count
        self.weights = []
        self.pad = 0

    def encrypt(self, model, weight=1, *, blinds=None, pad=0, **options):
        blinds = blinds or [0] * self.cipher.blinded_count
        return self.cipher.encrypt(
            self.key, model, weight, blinds=blinds, pad=pad, **self.shared, **options
        )

    def join(self, model, weight=1, *, copies=1):
        """Add a blinded upload to the sum, and return it."""
        n = self.key.public.n
        blinds = [secrets.randbelow(n) for _ in self.z]
        pad = secrets.randbelow(CHECK_MODULUS)
        upload = self.encrypt(model, weight, blinds=blinds, pad=pad)
        for _ in range(copies):
            self.total.add(upload)
        self.z = [(z + copies * blind) % n for z, blind in zip(self.z, blinds, strict=True)]
        self.weights += [weight] * copies
        self.pad = (self.pad + copies * pad) % CHECK_MODULUS
        return upload

    def aggregate(self):
        return self.total.unblind(self.z)

    def decrypt(self, aggregate=None, **changes):
        arguments = {"weights": self.weights, "pad": self.pad, **self.shared, **changes}
        data = self.aggregate() if aggregate is None else aggregate
        return self.cipher.decrypt(self.key, data, **arguments)


def secure_mean(name, models, weights, key=None):
    attempt = Round(name, models[0], key)
    for model, weight in zip(models, weights, strict=True):
        attempt.join(model, weight)
    return attempt.decrypt()


def plain_mean(models, weights):
    """FedAvg in float64."""
    weights = [float(weight) for weight in weights]
    return {
        name: sum(m[name].astype(np.float64) * w for m, w in zip(models, weights, strict=True))
        / sum(weights)
        for name in models[0]
    }


def to_numbers(key, data):
    size = key.public.ciphertext_size
    return [int.from_bytes(data[at : at + size]) for at in range(0, len(data), size)]


def from_numbers(key, numbers):
    return b"".join(number.to_bytes(key.public.ciphertext_size) for number in numbers)
