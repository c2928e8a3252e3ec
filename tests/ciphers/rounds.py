"""One round of a cipher, with the protocol's secrets drawn on the spot."""

import functools
import secrets

import numpy as np

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS
from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.ciphers.decoding import Decoder
from flower_ppfl.core.ciphers.encoding import DoesNotFit, Encoder
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.paillier.keys import generate_key
from flower_ppfl.core.ciphers.plan import Plan, make_plan
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing, weights_fit

CIPHERS = ("paillier", "hybrid")


@functools.cache
def shared_key(bits=2048):
    return generate_key(bits)


class Round:
    """One attempt, for replies with the layout of ``model``."""

    def __init__(self, name, model, key=None, *, sizing=None, start=None, last=None, **options):
        self.key = key or shared_key()
        self.start = start or {}
        self.sizing = sizing or choose_sizing(Width.PLANNED, [None] * 8)
        self.plan = make_plan(self.sizing, Layout.of(model), self.start, last, **options)
        self.cipher = make_cipher(name, self.plan.words, self.key.public)
        self.shared = {"context": secrets.token_bytes(32), "check_key": secrets.token_bytes(32)}
        self.total = self.cipher.start_sum()
        self.z = [0] * self.cipher.blinded_count
        self.weights = []
        self.check_mask = 0

    def encrypt(self, model, weight=1, *, blinds=None, check_mask=0, **options):
        options |= {"blinds": blinds or [0] * self.cipher.blinded_count, "check_mask": check_mask}
        return self.cipher.encrypt(
            self.key, self.plan, self.start, model, weight, **self.shared, **options
        )

    def join(self, model, weight=1, *, copies=1):
        """Add a blinded upload to the sum, and return it."""
        n = self.key.public.n
        blinds = [secrets.randbelow(n) for _ in self.z]
        check_mask = secrets.randbelow(CHECK_MODULUS)
        upload = self.encrypt(model, weight, blinds=blinds, check_mask=check_mask)
        for _ in range(copies):
            self.total.add(upload)
        self.z = [(z + copies * blind) % n for z, blind in zip(self.z, blinds, strict=True)]
        self.weights += [weight] * copies
        self.check_mask = (self.check_mask + copies * check_mask) % CHECK_MODULUS
        return upload

    def aggregate(self):
        return self.total.unblind(self.z)

    def decrypt(self, aggregate=None, **changes):
        plan = Plan.from_bytes(self.plan.layout, self.plan.to_bytes())
        arguments = {"weights": self.weights, "check_mask": self.check_mask, **self.shared}
        data = self.aggregate() if aggregate is None else aggregate
        return self.cipher.decrypt(self.key, plan, self.start, data, **arguments | changes)


class BareRound:
    """An attempt that adds the words in the clear, for tests that need many or large rounds."""

    def __init__(self, model, *, sizing, start=None, last=None, **options):
        self.start = start or {}
        self.plan = make_plan(sizing, Layout.of(model), self.start, last, **options)
        self.limbs = np.zeros((3, self.plan.words), np.int64)
        self.weights = []

    def join(self, model, weight=1, *, copies=1):
        limbs = np.empty(self.limbs.shape)
        Encoder(self.plan, self.start, model, weight).read(0, limbs)
        if weight <= self.plan.most_total_weight:
            assert np.abs(limbs).max(initial=0) <= 2**35
            self.limbs += limbs.astype(np.int64) * copies
        self.weights += [weight] * copies

    def decrypt(self):
        low, middle, high = self.limbs
        middle = middle + (low >> 20)
        limbs = np.array([low % 2**20, middle % 2**32, high + (middle >> 32)], np.float64)
        assert np.abs(limbs[2]).max(initial=0) < 2**31
        decoder = Decoder(self.plan, self.start, self.weights)
        decoder.write(0, limbs)
        assert not decoder.overflowed
        return decoder.arrays


def settle(kind, models, weights, *, expected=None, **options):
    """Send again as the server does, until all fit. Return every attempt.

    ``kind`` is a cipher's name, or ``BareRound``.
    """
    begin = kind if callable(kind) else functools.partial(Round, kind)
    sizing = choose_sizing(Width.PLANNED, expected or [None] * len(weights))
    attempts = []
    while len(attempts) < 4:
        attempts.append(attempt := begin(models[0], sizing=sizing, **options))
        misfits = []
        for model, weight in zip(models, weights, strict=True):
            try:
                attempt.join(model, weight)
            except DoesNotFit as misfit:
                misfits.append(misfit)
        if not misfits and weights_fit(sizing, weights):
            return attempts
        width = list(Width)[list(Width).index(sizing.width) + any(m.wider for m in misfits)]
        from_zero = [*sizing.from_zero, *(name for m in misfits for name in m.from_zero)]
        sizing = choose_sizing(width, weights, from_zero)
    raise AssertionError("The cohort never fitted.")


def secure_mean(kind, models, weights, **options):
    return settle(kind, models, weights, **options)[-1].decrypt()


def plain_mean(models, weights):
    """FedAvg in float64."""
    weights = [float(weight) for weight in weights]
    return {
        name: sum(m[name] * np.float64(w) for m, w in zip(models, weights, strict=True))
        / sum(weights)
        for name in models[0]
    }


def to_numbers(key, data):
    size = key.public.ciphertext_size
    return [int.from_bytes(data[at : at + size]) for at in range(0, len(data), size)]


def from_numbers(key, numbers):
    return b"".join(number.to_bytes(key.public.ciphertext_size) for number in numbers)
