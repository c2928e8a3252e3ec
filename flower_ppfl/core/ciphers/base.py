"""What the protocol asks of a cipher, and the part of it that both ciphers share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS, Checksum
from flower_ppfl.core.ciphers.encoding import MAX_NODES, Arrays, Decoder, Encoder, weights_fit
from flower_ppfl.core.ciphers.keys import PrivateKey, PublicKey
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.packing import Packing
from flower_ppfl.core.ciphers.paillier import EncryptedSum
from flower_ppfl.core.ciphers.threads import Progress
from flower_ppfl.core.ciphers.units import estimate_text, size_text
from flower_ppfl.errors import DataError, MalformedError, VerificationError

_SLOW_SECONDS = 10


class RunningSum(ABC):
    """The server's sum of one attempt's uploads."""

    def __init__(self, cipher: "Cipher") -> None:
        self._size = cipher.size
        self._uploads = 0
        self._blinded = EncryptedSum(cipher.public_key, cipher.blinded_count)

    def add(self, upload: bytes) -> None:
        """Fold an upload in. One that is refused leaves no trace."""
        if len(upload) != self._size:
            raise MalformedError(
                f"The upload has {len(upload):,} bytes, where this model takes {self._size:,}."
            )
        if self._uploads == MAX_NODES:
            raise DataError(f"A sum holds up to {MAX_NODES:,} uploads. Sample fewer nodes a round.")
        self._fold(upload)
        self._uploads += 1

    @abstractmethod
    def _fold(self, upload: bytes) -> None: ...

    @abstractmethod
    def unblind(self, z: Sequence[int]) -> bytes:
        """Return the aggregate, given the sums of the senders' blinding factors."""


class Cipher(ABC):
    """Encrypts, adds and decrypts models of one layout under one key.

    Attributes
    ----------
    blinded_count : int
        Paillier ciphertexts in an upload. Each takes a blinding factor of its own.
    size : int
        Bytes of an upload, and of an aggregate.
    """

    name: ClassVar[str]
    _BYTES_OUTSIDE_PAILLIER: ClassVar[int]
    _ADVICE_IF_SLOW: ClassVar[str] = ""

    def __init__(self, layout: Layout, public_key: PublicKey) -> None:
        self.layout = layout
        self.public_key = public_key
        self.parameters = layout.size
        self._packing = self.packing(self.parameters, public_key)
        self.blinded_count = self._packing.plaintexts
        self.size = (
            self.parameters * self._BYTES_OUTSIDE_PAILLIER
            + self.blinded_count * public_key.ciphertext_size
        )

    def summary(self) -> str:
        """Say what a round will cost a node like this machine."""
        seconds = self.expected_seconds()
        return (
            f"{self.name}, {self.public_key.bits}-bit key. Each round, {self.parameters:,} "
            f"parameters cost a node {size_text(self.size)} each way and {estimate_text(seconds)} "
            f"of CPU.{self._ADVICE_IF_SLOW if seconds > _SLOW_SECONDS else ''}"
        )

    def encrypt(
        self,
        key: PrivateKey,
        arrays: Arrays,
        weight: float,
        *,
        context: bytes,
        blinds: Sequence[int],
        check_key: bytes,
        pad: int,
        progress: Progress = None,
    ) -> bytes:
        """Return a node's upload.

        Parameters
        ----------
        context : bytes
            32 public bytes that name the attempt, the same on every node.
        blinds : sequence of int
            ``blinded_count`` factors, uniform mod ``n`` and never used before.
        check_key : bytes
            32 bytes that the nodes share and the server does not know.
        pad : int
            Hides this node's check value. It is uniform mod ``CHECK_MODULUS``, and used once.
        progress : callable, optional
            Told the finished fraction from time to time, on the calling thread.
        """
        if key.public != self.public_key or len(blinds) != self.blinded_count:
            raise ValueError("The key or the blinding factors are not for this cipher.")
        encoder = Encoder(self.layout, arrays, weight)
        checksum = Checksum(check_key, self.parameters)
        return self._encrypt(key, encoder, checksum, pad, context, blinds, progress)

    def decrypt(
        self,
        key: PrivateKey,
        aggregate: bytes,
        weights: Sequence[float],
        *,
        context: bytes,
        check_key: bytes,
        pad: int,
        progress: Progress = None,
    ) -> dict[str, NDArray[Any]]:
        """Return the weighted mean of the cohort whose ``weights`` and summed ``pad`` are given.

        Raises
        ------
        VerificationError
            The same one, whichever check failed. Those that depend on a secret all run to the end.
        """
        if len(aggregate) == self.size and weights_fit(weights):
            decoder = Decoder(self.layout, weights)
            checksum = Checksum(check_key, self.parameters)
            excess, well_formed = self._decrypt(
                key, aggregate, decoder, checksum, context, progress
            )
            if well_formed & decoder.in_range & ((excess - pad) % CHECK_MODULUS == 0):
                return decoder.arrays
        raise VerificationError(
            "The aggregate is not the sum of the listed nodes' uploads, so it was not used. It "
            "was damaged on the way, or the server or a node did not follow the protocol."
        )

    @staticmethod
    @abstractmethod
    def packing(parameters: int, public_key: PublicKey) -> Packing:
        """Return the arrangement of what goes under Paillier."""

    @abstractmethod
    def start_sum(self) -> RunningSum: ...

    @abstractmethod
    def expected_seconds(self) -> float:
        """Estimate the CPU time that a node on this machine takes to decrypt and encrypt once."""

    @abstractmethod
    def _encrypt(
        self,
        key: PrivateKey,
        encoder: Encoder,
        checksum: Checksum,
        pad: int,
        context: bytes,
        blinds: Sequence[int],
        progress: Progress,
    ) -> bytes: ...

    @abstractmethod
    def _decrypt(
        self,
        key: PrivateKey,
        aggregate: bytes,
        decoder: Decoder,
        checksum: Checksum,
        context: bytes,
        progress: Progress,
    ) -> tuple[int, bool]:
        """Fill the decoder. Return the carried check value less the true one, and if all parsed."""
