"""The ``"paillier"`` cipher: every parameter in an 84-bit slot of a blinded Paillier plaintext."""

import operator
from collections.abc import Sequence

import numpy as np

from flower_ppfl.core.ciphers import paillier
from flower_ppfl.core.ciphers.base import Cipher, RunningSum
from flower_ppfl.core.ciphers.buffers import allocate_bytes
from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS, ROW, Checksum
from flower_ppfl.core.ciphers.encoding import SUM_BITS, Decoder, Encoder, from_integers, to_integers
from flower_ppfl.core.ciphers.keys import PrivateKey, PublicKey
from flower_ppfl.core.ciphers.packing import Packing
from flower_ppfl.core.ciphers.threads import Progress, run_pieces, split

# Ciphertexts that a thread takes at a time.
_BATCH = 64


class _PackedSum(RunningSum):
    def _fold(self, upload: bytes) -> None:
        self._blinded.add(upload)

    def unblind(self, z: Sequence[int]) -> bytes:
        return self._blinded.minus(z)


class PackedCipher(Cipher):
    """An upload is the ciphertexts of the model's values, with the check value after the last."""

    name = "paillier"
    _BYTES_OUTSIDE_PAILLIER = 0
    _ADVICE_IF_SLOW = ' cipher="hybrid" is far faster.'

    @staticmethod
    def packing(parameters: int, public_key: PublicKey) -> Packing:
        return Packing(public_key, SUM_BITS, parameters)

    def start_sum(self) -> RunningSum:
        return _PackedSum(self)

    def expected_seconds(self) -> float:
        return self.blinded_count * paillier.seconds_per_ciphertext(self.public_key)

    def _encrypt(
        self,
        key: PrivateKey,
        encoder: Encoder,
        checksum: Checksum,
        pad: int,
        context: bytes,
        blinds: Sequence[int],
        progress: Progress,
    ) -> bytes:
        check, row = pad, np.empty((3, ROW))
        for start in range(0, self.parameters, ROW):
            encoder.read(start, row)
            check += checksum.of(start, row)
        digits = self._packing.to_digits(check % CHECK_MODULUS)
        encryptor = paillier.Encryptor(key, self.blinded_count)
        upload = allocate_bytes(self.size)

        def encrypt_batch(batch: range) -> None:
            values, spare = self._contents(batch)
            limbs = np.empty((3, len(values)))
            encoder.read(values.start, limbs)
            plaintexts = self._packing.pack(to_integers(limbs) + digits[spare])
            # Multiplying a ciphertext by g**r adds r to its plaintext, which is cheaper done first.
            blinded = map(operator.add, plaintexts, blinds[batch.start : batch.stop])
            upload.getbuffer()[self._bytes(batch)] = encryptor.encrypt(blinded)

        run_pieces(encrypt_batch, self.blinded_count, _BATCH, progress)
        return upload.getvalue()

    def _decrypt(
        self,
        key: PrivateKey,
        aggregate: bytes,
        decoder: Decoder,
        checksum: Checksum,
        context: bytes,
        progress: Progress,
    ) -> tuple[int, bool]:
        def decrypt_batch(batch: range) -> tuple[int, list[int], bool]:
            values, spare = self._contents(batch)
            plaintexts, valid = paillier.decrypt(key, aggregate[self._bytes(batch)])
            slots, tidy = self._packing.unpack(plaintexts, len(values) + spare.stop - spare.start)
            # The check takes whole rows. It is linear, so zeros stand for other batches' values.
            lead = values.start % ROW
            limbs = np.zeros((3, len(split(range(lead + len(values)), ROW)) * ROW))
            own = limbs[:, lead : lead + len(values)]
            from_integers(slots[: len(values)], own)
            decoder.write(values.start, own)
            return checksum.of(values.start - lead, limbs), slots[len(values) :], valid & tidy

        results = run_pieces(decrypt_batch, self.blinded_count, _BATCH, progress)
        checks, digits, verdicts = zip(*results, strict=True)
        carried = self._packing.from_digits([digit for some in digits for digit in some])
        return carried - sum(checks), all(verdicts)

    def _contents(self, batch: range) -> tuple[range, slice]:
        """Return which of the model's values, and which check digits, these ciphertexts hold."""
        start = batch.start * self._packing.slots
        stop = min(batch.stop * self._packing.slots, self._packing.used_slots)
        spare = slice(max(start - self.parameters, 0), max(stop - self.parameters, 0))
        return range(self.parameters)[start:stop], spare

    def _bytes(self, batch: range) -> slice:
        size = self.public_key.ciphertext_size
        return slice(batch.start * size, batch.stop * size)
