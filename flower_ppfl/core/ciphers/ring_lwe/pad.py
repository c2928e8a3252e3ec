"""The Ring-LWE pad: block ``j`` of a model goes out as ``a_j * s + e_j + 2**12 * m_j mod 2**96``.

Pads add as their keys ``s`` do, so the sum of the keys opens the sum of the models.
"""

import functools
import secrets
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.buffers import aligned
from flower_ppfl.core.ciphers.checksum import Checksum
from flower_ppfl.core.ciphers.decoding import Decoder
from flower_ppfl.core.ciphers.encoding import Encoder
from flower_ppfl.core.ciphers.ring_lwe.gaussian import DiscreteGaussian
from flower_ppfl.core.ciphers.ring_lwe.ring import DEGREE, Multiplier
from flower_ppfl.core.ciphers.streams import Stream, digest
from flower_ppfl.core.ciphers.threads import split
from flower_ppfl.core.ciphers.words import Floats

KEY_SIGMA = 4.5
ERROR_SIGMA = 6.4
# The errors of 1024 nodes sum to a sigma of 205, a tenth of what these bits hold either way.
NOISE_BITS = 12
WORD_BYTES = 12

# The most blocks that are worked on together, in about 5 MB. More would leave the cache. With
# fewer, calls into NumPy are too short for threads to gain.
_CHUNK_BLOCKS = 16

# Adding 1.5 * 2**52 to a float rounds it and leaves the integer in its low bits, far faster than a
# cast. The float's own top word remains, so the next limb up starts that much lower to cancel it.
_TOP_WORD = 0x43380000
_ROUNDERS = 1.5 * 2.0**52 - np.array([[0], [_TOP_WORD], [_TOP_WORD]])

_gaussian = functools.cache(DiscreteGaussian)


class Masked(NamedTuple):
    """Numbers mod 2**96. As bytes: all top 64 bits, then all low 32 bits, little-endian."""

    high: NDArray[np.int64]
    low: NDArray[np.uint32]

    @classmethod
    def view(cls, data: bytes | memoryview, count: int) -> Self:
        return cls(np.frombuffer(data, "<i8", count), np.frombuffer(data, "<u4", count, 8 * count))

    def part(self, values: range) -> Self:
        window = slice(values.start, values.stop)
        return type(self)(self.high[window], self.low[window])


def draw_key() -> NDArray[np.int8]:
    return _gaussian(KEY_SIGMA).draw(Stream(secrets.token_bytes(32)), DEGREE)


class Pad:
    """One key's pad for one attempt. Its methods take pieces that start on a multiple of 4096."""

    def __init__(self, context: bytes, key: NDArray[np.integer]) -> None:
        self._seed = digest("hybrid/a", context)
        self._multiplier = Multiplier(key)

    def mask(self, piece: range, encoder: Encoder, checksum: Checksum, out: Masked) -> int:
        """Write this piece of the model under the pad, and return its share of the check value."""
        randomness, errors = Stream(secrets.token_bytes(32)), _gaussian(ERROR_SIGMA)
        check = 0
        for chunk, y, m in self._chunks(piece, check_exactness=True):
            encoder.read(chunk.start, m)
            check += checksum.of(chunk.start, m)
            m[0] *= 2.0**NOISE_BITS
            m[0] += errors.draw(randomness, m[0].size)
            y += m
            y += _ROUNDERS
            bottom, middle, top = y.view(np.int64)[:, : len(chunk)]
            high, low = out.part(chunk)
            low[:] = bottom
            bottom >>= 32
            top <<= 32
            top += bottom
            np.add(top, middle, out=high)
        return check

    def unmask(self, piece: range, masked: Masked, checksum: Checksum, decoder: Decoder) -> int:
        """Decode this piece of a sum, and return its share of the check value."""
        # Half a step is added first, so that dropping the errors' bits rounds to the nearest.
        rounders = _ROUNDERS + np.array([[2 ** (NOISE_BITS - 1)], [0], [0]])
        check = 0
        # An inexact product needs no check of its own here: the sum would fail its check.
        for chunk, y, m in self._chunks(piece, check_exactness=False):
            np.subtract(rounders, y, out=y)
            bottom, middle, top = y.view(np.int64)[:, : len(chunk)]
            high, low = masked.part(chunk)
            limbs = m[:, : len(chunk)]
            bottom += low
            word = bottom.astype(np.uint32)
            word >>= NOISE_BITS
            limbs[0] = word.view(np.int32)
            bottom >>= 32
            top <<= 32
            top += bottom
            top += middle
            top += high
            word[:] = top
            limbs[1] = word
            top >>= 32
            limbs[2] = top
            m[:, len(chunk) :] = 0
            decoder.write(chunk.start, limbs)
            check += checksum.of(chunk.start, m)
        return check

    def _chunks(
        self, piece: range, *, check_exactness: bool
    ) -> Iterator[tuple[range, Floats, Floats]]:
        """Yield each chunk, its ``a_j * s`` in limbs worth 1, 2**32 and 2**64, and spare room."""
        stream = Stream(self._seed, piece.start * WORD_BYTES // 16)
        # A short piece takes small chunks, so that buffers stay in proportion to a small model.
        blocks = max(1, min(len(piece) // (16 * DEGREE), _CHUNK_BLOCKS))
        a = np.empty((blocks, 3, DEGREE), "<i4")
        spare, products = aligned(2, 3 * blocks, DEGREE)
        for chunk in split(piece, blocks * DEGREE):
            stream.fill(a.data)
            spare.reshape(3, blocks, DEGREE)[:] = a.swapaxes(0, 1)
            self._multiplier.times(spare, products)
            if check_exactness:
                self._multiplier.require_exact(a[0, 0], products[0])
            yield chunk, products.reshape(3, -1), spare.reshape(3, -1)


def seconds_per_word() -> float:
    """Time a stand-in for masking and unmasking one word."""
    chunks = Pad(b"", draw_key())._chunks(range(2**19), check_exactness=False)
    next(chunks)
    start = time.thread_time()
    values = sum(len(chunk) for chunk, _, _ in chunks)
    # Each direction makes the pad, and spends about half as long again on the rest.
    return (time.thread_time() - start) / values * 3
