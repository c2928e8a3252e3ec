"""What the protocol asks of a cipher, and the part of it that both ciphers share.

An upload, and an aggregate, is whatever the cipher keeps outside Paillier, then its ciphertexts.
"""

import operator
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

from flower_ppfl.core.ciphers.buffers import allocate_bytes
from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS, Checksum
from flower_ppfl.core.ciphers.decoding import Decoder
from flower_ppfl.core.ciphers.encoding import Encoder
from flower_ppfl.core.ciphers.layout import Arrays
from flower_ppfl.core.ciphers.paillier import encryption
from flower_ppfl.core.ciphers.paillier.keys import PrivateKey, PublicKey
from flower_ppfl.core.ciphers.paillier.packing import Packing
from flower_ppfl.core.ciphers.plan import Plan
from flower_ppfl.core.ciphers.sizing import MAX_NODES, weights_fit
from flower_ppfl.core.ciphers.threads import Progress, run_pieces
from flower_ppfl.errors import DataError, MalformedError, VerificationError

# Ciphertexts that a thread takes at a time.
_BATCH = 64

Bytes = bytes | memoryview


class Cipher(ABC):
    """Encrypts, adds and decrypts a number of words under one key.

    Attributes
    ----------
    blinded_count : int
        Paillier ciphertexts in an upload. Each takes a blinding factor of its own.
    size : int
        Bytes of an upload, and of an aggregate.
    """

    name: ClassVar[str]
    # Bytes of each word that lie outside Paillier.
    _WORD_BYTES: ClassVar[int]

    def __init__(self, words: int, public_key: PublicKey) -> None:
        self.words = words
        self.public_key = public_key
        self.packing = self._make_packing()
        self.blinded_count = self.packing.plaintexts
        self.ciphertexts_at = words * self._WORD_BYTES
        self.size = self.ciphertexts_at + self.blinded_count * public_key.ciphertext_size

    def start_sum(self) -> "RunningSum":
        return RunningSum(self)

    def encrypt(
        self,
        key: PrivateKey,
        plan: Plan,
        start: Arrays,
        arrays: Arrays,
        weight: float,
        *,
        context: bytes,
        blinds: Sequence[int],
        check_key: bytes,
        check_mask: int,
        returned: Arrays | None = None,
        progress: Progress = None,
    ) -> bytes:
        """Return a node's upload.

        Parameters
        ----------
        start : mapping
            The training's starting model.
        context : bytes
            32 public bytes that name the attempt, the same on every node.
        blinds : sequence of int
            ``blinded_count`` factors, uniform mod ``n`` and never used before.
        check_key : bytes
            32 bytes that the nodes share and the server does not know.
        check_mask : int
            Hides this node's check value. It is uniform mod ``CHECK_MODULUS``, and used once.
        returned : mapping, optional
            The reply in its own dtypes, if ``arrays`` were widened from it.
        progress : callable, optional
            Told the finished fraction from time to time, on the calling thread.

        Raises
        ------
        DoesNotFit
            If another sizing would hold the arrays. DataError is raised if none would.
        """
        if (key.public, len(blinds), plan.words) != (
            self.public_key,
            self.blinded_count,
            self.words,
        ):
            raise ValueError("The key, the plan or the blinding factors are not for this cipher.")
        encoder = Encoder(plan, start, arrays, weight, returned)
        upload = allocate_bytes(self.size)
        outside, inside = self._share(progress)
        if weight <= plan.most_total_weight:
            checksum = Checksum(check_key, self.words)
            plaintexts = self._encode(
                encoder, checksum, check_mask, context, upload.getbuffer(), outside
            )
        else:
            # This weight could overflow a lane, so the server must send again. If it unblinds all
            # the same, it gets noise. Zeros would let it single out the lightest node.
            plaintexts = [secrets.randbelow(self.public_key.n) for _ in blinds]
        encryptor = encryption.Encryptor(key, self.blinded_count)
        size = self.public_key.ciphertext_size

        def encrypt_batch(batch: range) -> None:
            window = slice(batch.start, batch.stop)
            # Multiplying a ciphertext by g**r adds r to its plaintext, which is cheaper done first.
            data = encryptor.encrypt(map(operator.add, plaintexts[window], blinds[window]))
            at = self.ciphertexts_at + batch.start * size
            upload.getbuffer()[at : at + len(data)] = data

        run_pieces(encrypt_batch, self.blinded_count, _BATCH, inside)
        return upload.getvalue()

    def decrypt(
        self,
        key: PrivateKey,
        plan: Plan,
        start: Arrays,
        aggregate: Bytes,
        weights: Sequence[float],
        *,
        context: bytes,
        check_key: bytes,
        check_mask: int,
        progress: Progress = None,
    ) -> dict[str, NDArray[Any]]:
        """Return the mean of the cohort whose ``weights`` and summed ``check_mask`` are given.

        Raises
        ------
        VerificationError
            The same one, whichever check failed. Those that depend on a secret all run to the end.
        """
        if len(aggregate) != self.size:
            raise _refusal()
        outside, inside = self._share(progress)
        plaintexts, valid = _decrypt(key, memoryview(aggregate)[self.ciphertexts_at :], inside)
        return self._open(
            plaintexts,
            valid,
            plan,
            start,
            aggregate,
            weights,
            context,
            check_key,
            check_mask,
            outside,
        )

    def decode(
        self,
        plaintexts: Sequence[int],
        plan: Plan,
        start: Arrays,
        aggregate: Bytes,
        weights: Sequence[float],
        *,
        context: bytes,
        check_key: bytes,
        check_mask: int,
    ) -> dict[str, NDArray[Any]]:
        """Do as ``decrypt`` does without the key, given the unblinded plaintexts mod ``n``."""
        if len(aggregate) != self.size or len(plaintexts) != self.blinded_count:
            raise _refusal()
        return self._open(
            plaintexts, True, plan, start, aggregate, weights, context, check_key, check_mask, None
        )

    def _open(
        self,
        plaintexts: Sequence[int],
        valid: bool,
        plan: Plan,
        start: Arrays,
        aggregate: Bytes,
        weights: Sequence[float],
        context: bytes,
        check_key: bytes,
        check_mask: int,
        progress: Progress,
    ) -> dict[str, NDArray[Any]]:
        # With weights that fit, no lane can have overflowed into its neighbour.
        if plan.words != self.words or not weights_fit(plan, weights):
            raise _refusal()
        decoder = Decoder(plan, start, weights)
        checksum = Checksum(check_key, self.words)
        excess, tidy = self._decode(plaintexts, aggregate, decoder, checksum, context, progress)
        # A mean leaves its dtype's range only if a node cheated, but a total can do so honestly.
        in_range = plan.summing or not decoder.overflowed
        if not (valid & tidy & in_range & ((excess - check_mask) % CHECK_MODULUS == 0)):
            raise _refusal()
        if decoder.overflowed:
            name = min(decoder.overflowed)
            raise DataError(
                f"The total of array {name!r} is beyond {decoder.arrays[name].dtype.name}. Send it "
                "as float64."
            )
        return decoder.arrays

    def _share(self, progress: Progress) -> tuple[Progress, Progress]:
        """Give the progress to the longer part: the work outside Paillier, or that inside."""
        return (progress, None) if self._WORD_BYTES else (None, progress)

    def expected_seconds(self) -> float:
        """Estimate the CPU time that a node on this machine takes to decrypt and encrypt once."""
        return self.blinded_count * encryption.seconds_per_ciphertext(self.public_key)

    @abstractmethod
    def add_outside(self, total: memoryview, upload: Bytes) -> None:
        """Add what an upload has outside Paillier to the same part of a sum."""

    @abstractmethod
    def _make_packing(self) -> Packing:
        """Return the arrangement of what goes under Paillier."""

    @abstractmethod
    def _encode(
        self,
        encoder: Encoder,
        checksum: Checksum,
        check_mask: int,
        context: bytes,
        upload: memoryview,
        progress: Progress,
    ) -> list[int]:
        """Write what lies outside Paillier into the upload, and return the plaintexts."""

    @abstractmethod
    def _decode(
        self,
        plaintexts: Sequence[int],
        aggregate: Bytes,
        decoder: Decoder,
        checksum: Checksum,
        context: bytes,
        progress: Progress,
    ) -> tuple[int, bool]:
        """Fill the decoder. Return the carried check value less the true one, and if all parsed."""


class RunningSum:
    """The server's sum of one attempt's uploads, kept in the memory of the aggregate."""

    def __init__(self, cipher: Cipher) -> None:
        self._cipher = cipher
        self._uploads = 0
        self._total = allocate_bytes(cipher.size)
        self._blinded = encryption.EncryptedSum(cipher.public_key, cipher.blinded_count)

    def add(self, upload: Bytes) -> None:
        """Fold an upload in. One that is refused leaves no trace."""
        cipher = self._cipher
        if len(upload) != cipher.size:
            raise MalformedError(
                f"The upload has {len(upload):,} bytes, where this model takes {cipher.size:,}."
            )
        if self._uploads == MAX_NODES:
            raise DataError(f"A sum holds up to {MAX_NODES:,} uploads. Sample fewer nodes a round.")
        self._blinded.add(memoryview(upload)[cipher.ciphertexts_at :])
        if self._uploads:
            cipher.add_outside(self._total.getbuffer(), upload)
        else:
            self._total.getbuffer()[:] = upload  # Adding to zeros takes twice as long.
        self._uploads += 1

    def blinded_ciphertexts(self) -> bytes:
        """Return the Paillier part of the sum so far, which is still blinded."""
        return self._blinded.to_bytes()

    def unblind(self, z: Sequence[int]) -> bytes:
        """Return the aggregate, given the sums of the senders' blinding factors."""
        self._total.getbuffer()[self._cipher.ciphertexts_at :] = self._blinded.minus(z)
        return self._total.getvalue()


def decrypt_ciphertexts(key: PrivateKey, data: Bytes) -> list[int]:
    """Return the plaintexts mod ``n``, for a server that will remove their blinding.

    Raises
    ------
    VerificationError
        After all the work, unless each ciphertext is one that this key can make. The plaintext of
        any other would give the key away.
    """
    if len(data) % key.public.ciphertext_size == 0:
        plaintexts, valid = _decrypt(key, memoryview(data), None)
        if valid:
            return plaintexts
    raise _refusal()


def _decrypt(key: PrivateKey, data: memoryview, progress: Progress) -> tuple[list[int], bool]:
    size = key.public.ciphertext_size

    def decrypt_batch(batch: range) -> tuple[list[int], bool]:
        return encryption.decrypt(key, data[batch.start * size : batch.stop * size])

    batches = run_pieces(decrypt_batch, len(data) // size, _BATCH, progress)
    return [number for numbers, _ in batches for number in numbers], all(ok for _, ok in batches)


def _refusal() -> VerificationError:
    return VerificationError(
        "The aggregate is not the sum of the listed nodes' uploads, so it was not used. It was "
        "damaged on the way, or the server or a node did not follow the protocol."
    )
