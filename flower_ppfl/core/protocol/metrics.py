"""Metrics, summed under the blinding alone: the server reads their mean and no node's value.

A slot holds ``round(value * weight * 2^128)`` above two counters, of nodes at plus and at minus
infinity (NaN counts as both), so that a diverged loss shows as it would with FedAvg.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol.messages import MAX_METRICS, Attempt, Metric, Upload
from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.errors import DataError, MalformedError

MAX_VALUES = 65_536
_MAX_NAME_BYTES = 256
_LARGEST = 2.0**160
_SCALE = 2**128
_COUNTER = 2**11
_MODULUS = 2**352


def blind(
    metrics: Metrics, weight: float, secrets: Sequence[bytes], attempt: Attempt, nonce: bytes
) -> tuple[tuple[Metric, ...], bytes]:
    """Return the metrics' names and lengths, and their weighted, blinded values."""
    lists = [value if isinstance(value, list) else [value] for value in metrics.values()]
    shapes = tuple(
        Metric(name, len(value) if isinstance(value, list) else None)
        for name, value in metrics.items()
    )
    if (
        len(shapes) > MAX_METRICS
        or sum(map(len, lists)) > MAX_VALUES
        or any(len(name.encode()) > _MAX_NAME_BYTES for name in metrics)
    ):
        raise DataError(
            f"A reply may have {MAX_METRICS} metrics, with names of up to {_MAX_NAME_BYTES} "
            f"bytes and {MAX_VALUES:,} numbers in all. Report fewer."
        )
    slots = [_encode(value, weight) for values in lists for value in values]
    masks = _masks([(secret, nonce) for secret in secrets], attempt, shapes)
    blinded = blinding.add_vectors([slots, masks], len(slots), _MODULUS)
    return shapes, blinding.pack_residues(blinded, _MODULUS)


def summed_masks(
    sources: Sequence[tuple[bytes, bytes]], attempt: Attempt, shapes: Sequence[Metric]
) -> bytes:
    """Return a blinder's answer for a cohort, given each member's (secret, nonce)."""
    return blinding.pack_residues(_masks(sources, attempt, shapes), _MODULUS)


def parse(shapes: Sequence[Metric], data: bytes) -> dict[Metric, list[int]]:
    """Split blinded values or masks by metric, or raise `MalformedError`."""
    slots = iter(blinding.unpack_residues(data, _total_count(shapes), _MODULUS))
    return {shape: [next(slots) for _ in range(_count(shape))] for shape in shapes}


def common(uploads: Sequence[Upload]) -> tuple[Metric, ...]:
    """Return the metrics that every upload has. Others would be a smaller cohort's sum."""
    shared = set.intersection(*(set(upload.metrics) for upload in uploads))
    return tuple(shape for shape in uploads[0].metrics if shape in shared)


def unblind(uploads: Sequence[Upload], shapes: Sequence[Metric], masks: Iterable[bytes]) -> Metrics:
    """Return the weighted means, given every blinder's masks."""
    blinded = [parse(upload.metrics, upload.blinded_metrics) for upload in uploads]
    answers = [parse(shapes, data) for data in masks]
    weight = sum((Fraction(upload.ticket.share.weight) for upload in uploads), Fraction())
    means: dict[str, float | list[float]] = {}
    for shape in shapes:
        terms = [slots[shape] for slots in blinded]
        terms += [[-mask for mask in slots[shape]] for slots in answers]
        sums = blinding.add_vectors(terms, _count(shape), _MODULUS)
        values = [_decode(slot, weight) for slot in sums]
        means[shape.name] = values[0] if shape.length is None else values
    return means


def _masks(
    sources: Sequence[tuple[bytes, bytes]], attempt: Attempt, shapes: Sequence[Metric]
) -> list[int]:
    def streams() -> Iterator[int]:
        for shape in shapes:
            purpose = f"metric/{shape.length}/{shape.name}"
            yield from blinding.summed_factors(sources, attempt, purpose, _count(shape), _MODULUS)

    _total_count(shapes)
    return list(streams())


def _count(shape: Metric) -> int:
    return 1 if shape.length is None else shape.length


def _total_count(shapes: Sequence[Metric]) -> int:
    total = sum(map(_count, shapes))
    if total > MAX_VALUES or len({shape.name for shape in shapes}) < len(shapes):
        raise MalformedError("there are too many metrics, or two with one name")
    return total


def _encode(value: float, weight: float) -> int:
    if math.isnan(value):
        return _COUNTER + 1
    if abs(value) > _LARGEST:
        return _COUNTER if value > 0 else 1
    return round(Fraction(value) * Fraction(weight) * _SCALE) * _COUNTER**2


def _decode(slot: int, weight: Fraction) -> float:
    total, counters = divmod(slot - _MODULUS if slot >= _MODULUS // 2 else slot, _COUNTER**2)
    above, below = divmod(counters, _COUNTER)
    if above or below:
        return (math.inf if above else 0.0) - (math.inf if below else 0.0)
    return float(total / (weight * _SCALE))
