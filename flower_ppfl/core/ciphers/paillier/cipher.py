"""The ``"paillier"`` cipher: every word in an 84-bit slot of a blinded Paillier plaintext."""

from collections.abc import Sequence

import numpy as np

from flower_ppfl.core.ciphers.base import Bytes, Cipher
from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS, ROW, Checksum
from flower_ppfl.core.ciphers.decoding import Decoder
from flower_ppfl.core.ciphers.encoding import Encoder
from flower_ppfl.core.ciphers.paillier.packing import Packing
from flower_ppfl.core.ciphers.threads import Progress, split
from flower_ppfl.core.ciphers.words import WORD_BITS, from_integers, to_integers


class PaillierCipher(Cipher):
    """An upload is the ciphertexts of the words, with the check value after the last."""

    name = "paillier"
    _WORD_BYTES = 0

    def add_outside(self, total: memoryview, upload: Bytes) -> None:
        """Add nothing, as all is under Paillier."""

    def _make_packing(self) -> Packing:
        return Packing(self.public_key, WORD_BITS, self.words)

    def _encode(
        self,
        encoder: Encoder,
        checksum: Checksum,
        check_mask: int,
        context: bytes,
        upload: memoryview,
        progress: Progress,
    ) -> list[int]:
        check, limbs = check_mask, np.empty((3, ROW))
        plaintexts: list[int] = []
        waiting: list[int] = []
        for row in split(range(self.words), ROW):
            encoder.read(row.start, limbs)
            check += checksum.of(row.start, limbs)
            waiting += to_integers(limbs[:, : len(row)])
            full = len(waiting) - len(waiting) % self.packing.slots
            plaintexts += self.packing.pack(waiting[:full])
            del waiting[:full]
        digits = self.packing.to_digits(check % CHECK_MODULUS)
        return plaintexts + self.packing.pack(waiting + digits)

    def _decode(
        self,
        plaintexts: Sequence[int],
        aggregate: Bytes,
        decoder: Decoder,
        checksum: Checksum,
        context: bytes,
        progress: Progress,
    ) -> tuple[int, bool]:
        digits, tidy = self.packing.unpack(plaintexts, range(self.words, self.packing.used_slots))
        excess = self.packing.from_digits(digits)
        for row in split(range(self.words), ROW):
            words, tidy_row = self.packing.unpack(plaintexts, row)
            limbs = np.zeros((3, ROW))
            limbs[:, : len(row)] = from_integers(words)
            decoder.write(row.start, limbs)
            excess -= checksum.of(row.start, limbs)
            tidy &= tidy_row
        return excess, tidy
