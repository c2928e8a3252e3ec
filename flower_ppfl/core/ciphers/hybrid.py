"""The ``"hybrid"`` cipher: a Ring-LWE pad over the model, and only its key under Paillier."""

import operator
from collections.abc import Sequence

import numpy as np

from flower_ppfl.core.ciphers import paillier
from flower_ppfl.core.ciphers.base import Cipher, RunningSum
from flower_ppfl.core.ciphers.buffers import allocate_bytes
from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS, Checksum
from flower_ppfl.core.ciphers.encoding import Decoder, Encoder
from flower_ppfl.core.ciphers.keys import PrivateKey, PublicKey
from flower_ppfl.core.ciphers.packing import Packing
from flower_ppfl.core.ciphers.pad import VALUE_BYTES, Masked, Pad, draw_key, seconds_per_value
from flower_ppfl.core.ciphers.ring import DEGREE
from flower_ppfl.core.ciphers.threads import Progress, run_pieces

# No coefficient of a key is beyond 45, so no sum of 1024 is beyond 2**16.
_KEY_SLOT_BITS = 17
# Values that a thread takes at a time.
_PIECE = 2**20


class _HybridSum(RunningSum):
    def __init__(self, cipher: Cipher) -> None:
        super().__init__(cipher)
        self._count = cipher.parameters
        self._high = np.zeros(self._count, np.int64)
        # Carries wait in the top halves of these until the end.
        self._low = np.zeros(self._count, np.int64)

    def _fold(self, upload: bytes) -> None:
        self._blinded.add(upload[self._count * VALUE_BYTES :])
        high, low = Masked.view(upload, self._count)
        self._high += high
        self._low += low

    def unblind(self, z: Sequence[int]) -> bytes:
        aggregate = allocate_bytes(self._size)
        self._carry(Masked.view(aggregate.getbuffer(), self._count))
        aggregate.getbuffer()[self._count * VALUE_BYTES :] = self._blinded.minus(z)
        return aggregate.getvalue()

    def _carry(self, out: Masked) -> None:
        np.add(np.right_shift(self._low, 32, out=out.high), self._high, out=out.high)
        out.low[:] = self._low


class HybridCipher(Cipher):
    """An upload is the masked values, then the ciphertexts of the pad's key and the check value."""

    name = "hybrid"
    _BYTES_OUTSIDE_PAILLIER = VALUE_BYTES

    @staticmethod
    def packing(parameters: int, public_key: PublicKey) -> Packing:
        return Packing(public_key, _KEY_SLOT_BITS, DEGREE)

    def start_sum(self) -> RunningSum:
        return _HybridSum(self)

    def expected_seconds(self) -> float:
        for_key = self.blinded_count * paillier.seconds_per_ciphertext(self.public_key)
        return for_key + self.parameters * seconds_per_value()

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
        ring_key = draw_key()
        ring_pad = Pad(context, ring_key)
        upload = allocate_bytes(self.size)

        def mask(piece: range) -> int:
            out = Masked.view(upload.getbuffer(), self.parameters)
            return ring_pad.mask(piece, encoder, checksum, out)

        check = pad + sum(run_pieces(mask, self.parameters, _PIECE, progress))
        slots = ring_key.tolist() + self._packing.to_digits(check % CHECK_MODULUS)
        blinded = map(operator.add, self._packing.pack(slots), blinds)
        encryptor = paillier.Encryptor(key, self.blinded_count)
        upload.getbuffer()[self.parameters * VALUE_BYTES :] = encryptor.encrypt(blinded)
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
        plaintexts, valid = paillier.decrypt(key, aggregate[self.parameters * VALUE_BYTES :])
        slots, tidy = self._packing.unpack(plaintexts, self._packing.used_slots)
        ring_pad = Pad(context, np.array(slots[:DEGREE]))
        masked = Masked.view(aggregate, self.parameters)

        def unmask(piece: range) -> int:
            return ring_pad.unmask(piece, masked, checksum, decoder)

        check = sum(run_pieces(unmask, self.parameters, _PIECE, progress))
        return self._packing.from_digits(slots[DEGREE:]) - check, valid & tidy
