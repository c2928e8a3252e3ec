"""Everything that a node and its blinder, or two key holders, derive alike from a secret."""

import hmac
import struct
from collections.abc import Iterable, Sequence
from fractions import Fraction

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS
from flower_ppfl.core.ciphers.encoding import MAX_NODES, MAX_TOTAL_WEIGHT
from flower_ppfl.core.ciphers.keys import PublicKey
from flower_ppfl.core.ciphers.streams import Stream, derive, digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.messages import Attempt, Share
from flower_ppfl.errors import MalformedError


def key_id(public_key: PublicKey) -> bytes:
    return digest("key-id", public_key.to_bytes())[:16]


def summed_factors(
    sources: Iterable[tuple[bytes, bytes]], attempt: Attempt, purpose: str, count: int, modulus: int
) -> list[int]:
    """Add up the factors of each (secret, nonce).

    A node sums over its blinders, and a blinder over its nodes.
    """
    streams = (
        Stream(derive(secret, "blind", attempt.id, nonce, purpose.encode()))
        for secret, nonce in sources
    )
    return add_vectors((stream.integers(count, modulus) for stream in streams), count, modulus)


def add_vectors(vectors: Iterable[Sequence[int]], count: int, modulus: int) -> list[int]:
    total = [0] * count
    for vector in vectors:
        total = [a + b for a, b in zip(total, vector, strict=True)]
    return [value % modulus for value in total]


def pack_residues(values: Iterable[int], modulus: int) -> bytes:
    width = _width(modulus)
    return b"".join(value.to_bytes(width) for value in values)


def unpack_residues(data: bytes, count: int, modulus: int) -> list[int]:
    width = _width(modulus)
    if len(data) != count * width:
        raise MalformedError("a list of blinded values has the wrong length")
    return [int.from_bytes(data[start : start + width]) for start in range(0, len(data), width)]


def _width(modulus: int) -> int:
    return ((modulus - 1).bit_length() + 7) // 8


def ticket_mac(secret: bytes, attempt: Attempt, share: Share, max_share: float) -> bytes:
    """Cover the attempt, and so the blinders and the global model, but never the update."""
    covered = digest("ticket", attempt.id, wire.encode(share), struct.pack(">d", max_share))
    return hmac.digest(derive(secret, "ticket"), covered, "sha256")


def check_key(group_secret: bytes, attempt: Attempt) -> bytes:
    return derive(group_secret, "check/key", attempt.id)


def check_pad(group_secret: bytes, attempt: Attempt, shares: Iterable[Share]) -> int:
    """Return the sum of the one-time pads that hide these uploads' check values."""
    keys = (derive(group_secret, "check/pad", attempt.id, wire.encode(share)) for share in shares)
    return sum(int.from_bytes(key) for key in keys) % CHECK_MODULUS


def is_valid_weight(weight: float) -> bool:
    return 1 <= weight <= MAX_TOTAL_WEIGHT


def cohort_problem(cohort: Sequence[Share], min_cohort: int) -> str | None:
    """Say why these uploads may not be unblinded together, if there is a reason."""
    if len({share.identity for share in cohort}) < len(cohort):
        return "a node is listed twice"
    if len(cohort) < min_cohort:
        return f"only {len(cohort)} nodes contributed, and min_cohort is {min_cohort}"
    if len(cohort) > MAX_NODES:
        return f"{len(cohort)} nodes contributed, and the limit is {MAX_NODES}; sample fewer"
    weights = [share.weight for share in cohort]
    if not all(map(is_valid_weight, weights)) or sum(map(Fraction, weights)) > MAX_TOTAL_WEIGHT:
        return (
            f"weights must be at least 1 and add up to at most {MAX_TOTAL_WEIGHT:.0e}; "
            "scale every node's weight by one factor"
        )
    return None
