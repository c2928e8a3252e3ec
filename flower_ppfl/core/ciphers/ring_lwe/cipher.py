"""The ``"hybrid"`` cipher: a Ring-LWE pad over the words, and only its key under Paillier."""

from collections.abc import Sequence

import numpy as np

from flower_ppfl.core.ciphers.base import Bytes, Cipher
from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS, Checksum
from flower_ppfl.core.ciphers.decoding import Decoder
from flower_ppfl.core.ciphers.encoding import Encoder
from flower_ppfl.core.ciphers.paillier.packing import Packing
from flower_ppfl.core.ciphers.ring_lwe.pad import (
    WORD_BYTES,
    Masked,
    Pad,
    draw_key,
    seconds_per_word,
)
from flower_ppfl.core.ciphers.ring_lwe.ring import DEGREE
from flower_ppfl.core.ciphers.threads import Progress, run_pieces, split

# No coefficient of a key is beyond 45, so no sum of 1024 is beyond 2**16.
_KEY_SLOT_BITS = 17
# Words that a thread takes at a time.
_PIECE = 2**20
# Words that the server adds at a time, so that their carries stay in the cache.
_SUM_CHUNK = 2**15


class HybridCipher(Cipher):
    """An upload is the masked words, then the ciphertexts of the pad's key and the check value."""

    name = "hybrid"
    _WORD_BYTES = WORD_BYTES

    def expected_seconds(self) -> float:
        return super().expected_seconds() + self.words * seconds_per_word()

    def add_outside(self, total: memoryview, upload: Bytes) -> None:
        sums, terms = Masked.view(total, self.words), Masked.view(upload, self.words)
        for chunk in split(range(self.words), _SUM_CHUNK):
            (high, low), term = sums.part(chunk), terms.part(chunk)
            low += term.low
            high += term.high
            high += low < term.low

    def _make_packing(self) -> Packing:
        return Packing(self.public_key, _KEY_SLOT_BITS, DEGREE)

    def _encode(
        self,
        encoder: Encoder,
        checksum: Checksum,
        check_mask: int,
        context: bytes,
        upload: memoryview,
        progress: Progress,
    ) -> list[int]:
        ring_key = draw_key()
        pad = Pad(context, ring_key)
        masked = Masked.view(upload, self.words)

        def mask(piece: range) -> int:
            return pad.mask(piece, encoder, checksum, masked)

        check = check_mask + sum(run_pieces(mask, self.words, _PIECE, progress))
        return self.packing.pack(ring_key.tolist() + self.packing.to_digits(check % CHECK_MODULUS))

    def _decode(
        self,
        plaintexts: Sequence[int],
        aggregate: Bytes,
        decoder: Decoder,
        checksum: Checksum,
        context: bytes,
        progress: Progress,
    ) -> tuple[int, bool]:
        slots, tidy = self.packing.unpack(plaintexts, range(self.packing.used_slots))
        pad = Pad(context, np.array(slots[:DEGREE]))
        masked = Masked.view(aggregate, self.words)

        def unmask(piece: range) -> int:
            return pad.unmask(piece, masked, checksum, decoder)

        check = sum(run_pieces(unmask, self.words, _PIECE, progress))
        return self.packing.from_digits(slots[DEGREE:]) - check, tidy
