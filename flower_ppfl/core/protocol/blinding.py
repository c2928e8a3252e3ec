"""What a node and its blinder derive alike from the node's blinding secret."""

import hmac
import math
from collections.abc import Iterable, Sequence

from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.ciphers.sizing import MAX_NODES, MAX_WEIGHT, MIN_WEIGHT
from flower_ppfl.core.ciphers.streams import Stream, derive, digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.headers import Member
from flower_ppfl.core.protocol.messages import Attempt, Conditions, Phase, Ticket
from flower_ppfl.errors import MalformedError

_NOISE_TOLERANCE = 1e-9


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


def ticket_mac(secret: bytes, attempt: Attempt, member: Member, conditions: Conditions) -> bytes:
    """Cover the attempt, and so the blinders and the global model, but never the update."""
    covered = digest("ticket", attempt.id, wire.encode(member), wire.encode(conditions))
    return hmac.digest(derive(secret, "ticket"), covered, "sha256")


def is_valid_weight(weight: float) -> bool:
    return MIN_WEIGHT <= weight <= MAX_WEIGHT


def largest_share(weights: Sequence[float], attempt: Attempt) -> float:
    """Return the largest weight's share of what a reader of the sum does not know already.

    Every member reads a round's model, and can take its own update out. The second heaviest gains
    most by that. With a ``min_cohort`` of 2, the user has accepted it.
    """
    *others, largest = sorted(weights)
    if attempt.phase is Phase.TRAIN and attempt.terms.min_cohort > 2:
        others = others[:-1]
    return largest / math.fsum([largest, *others])


def lacking_noise(tickets: Sequence[Ticket], min_cohort: int) -> list[bytes]:
    """Return the members that share noise with too few others that added as much."""
    if len(tickets) < min_cohort:
        return []
    # Equal settings may differ in their last digits from one machine to another.
    assured = sorted(t.conditions.noise for t in tickets)[-min_cohort] * (1 + _NOISE_TOLERANCE)
    return [
        t.member.identity
        for t in tickets
        if t.conditions.shares_noise and t.conditions.noise > assured
    ]


def cohort_problem(cohort: Sequence[Member], min_cohort: int) -> str | None:
    """Say why these uploads may not be unblinded together, if there is a reason."""
    if len({member.identity for member in cohort}) < len(cohort):
        return "a node is listed twice"
    if not min_cohort <= len(cohort) <= MAX_NODES:
        return f"it has {len(cohort)} members, and not from {min_cohort} to {MAX_NODES}"
    if not all(is_valid_weight(member.weight) for member in cohort):
        return "a weight is out of range"
    return None
