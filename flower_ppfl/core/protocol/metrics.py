"""Metrics, summed under the blinding alone: the server reads one total of each.

A slot holds ``round(value * weight * 2**192)``, or for a count ``value * 2**192``. A node uploads
only one of the two, because a weighted and a plain sum together could give its value away.
"""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction

from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol.headers import MAX_NAME_BYTES
from flower_ppfl.core.protocol.messages import (
    MAX_METRICS,
    Attempt,
    Metric,
    Opening,
    Phase,
    Upload,
)
from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.errors import DataError, MalformedError

MAX_VALUES = 65_536
_LARGEST = 2**160
_SCALE = 2**192
_MODULUS = 2**576
# No sum of finite values comes near this, and a random slot is below it by a chance of 2**-100.
_LARGEST_SUM = 2**475
# A float's rounding error tells which fraction it was, and the errors of a few nodes can be told
# apart in an exact sum. So each value is moved at random by up to this share of itself.
_DITHER_BITS = 42
_DIGITS = 12
# A float32's error is far larger, so it moves within its whole cell. A number as short as 0.5 or
# 99.25 has most likely not been rounded, and counts as a float64.
_FLOAT32_BITS = 24
_SHORT_BITS = 16


class Form(StrEnum):
    MEAN = "mean"
    SUM = "sum"


@dataclass(frozen=True)
class Total:
    """What the server learns of a metric: its weighted mean, or its sum."""

    form: Form
    value: float | list[float]


def blind(
    metrics: Metrics, weight: float, own_secrets: Sequence[bytes], attempt: Attempt, nonce: bytes
) -> tuple[tuple[Metric, ...], bytes]:
    """Return the metrics' descriptions, and their blinded values. Integers are counts."""
    described = describe(metrics)
    slots = [
        _encode(value, 1 if metric.integer else weight, summing=attempt.phase is Phase.SUM)
        for metric in described
        for value in as_list(metrics[metric.name])
    ]
    masks = _masks([(secret, nonce) for secret in own_secrets], attempt, described)
    blinded = blinding.add_vectors([slots, masks], len(slots), _MODULUS)
    return described, blinding.pack_residues(blinded, _MODULUS)


def describe(metrics: Metrics) -> tuple[Metric, ...]:
    if (
        len(metrics) > MAX_METRICS
        or sum(len(as_list(value)) for value in metrics.values()) > MAX_VALUES
        or any(len(name.encode()) > MAX_NAME_BYTES for name in metrics)
    ):
        raise DataError(
            f"A reply may have {MAX_METRICS} metrics, with names of up to {MAX_NAME_BYTES} "
            f"bytes and {MAX_VALUES:,} numbers in all. Report fewer."
        )
    return tuple(
        Metric(
            name,
            len(value) if isinstance(value, list) else None,
            value != [] and all(isinstance(number, int) for number in as_list(value)),
        )
        for name, value in metrics.items()
    )


def as_list(value: float | list[float]) -> list[float]:
    return value if isinstance(value, list) else [value]


def summed_masks(
    sources: Sequence[tuple[bytes, bytes]], attempt: Attempt, openings: Sequence[Opening]
) -> bytes:
    """Return a blinder's answer for a cohort, given each member's (secret, nonce)."""
    _require_limits(openings)
    return blinding.pack_residues(_masks(sources, attempt, openings), _MODULUS)


def parse(upload: Upload) -> dict[str, list[int]]:
    """Split an upload's blinded values by metric, or raise `MalformedError`."""
    _require_limits(upload.metrics)
    return _split(upload.metrics, upload.blinded_metrics)


def common(uploads: Iterable[Upload]) -> list[Metric]:
    """Return the metrics that every upload has. Others would be a smaller cohort's sum."""
    kinds = [{(m.name, m.length): m.integer for m in upload.metrics} for upload in uploads]
    return [
        Metric(*key, all(kind[key] for kind in kinds))
        for key in kinds[0]
        if all(key in kind for kind in kinds)
    ]


def unblind(
    uploads: Sequence[Upload], openings: Sequence[Opening], masks: Iterable[bytes], *, summing: bool
) -> Mapping[str, Total]:
    """Return the totals, given every blinder's masks. In a secure sum all weights are 1."""
    blinded, answers = list(map(parse, uploads)), [_split(openings, data) for data in masks]
    weight = sum((Fraction(upload.ticket.member.weight) for upload in uploads), Fraction())
    integers = {metric.name for metric in common(uploads) if metric.integer}
    totals = {}
    for opening in openings:
        terms = [slots[opening.name] for slots in blinded]
        terms += [[-mask for mask in slots[opening.name]] for slots in answers]
        form = Form.SUM if summing or opening.name in integers else Form.MEAN
        values = [
            _decode(slot, weight if form is Form.MEAN else None, opening.name in integers)
            for slot in blinding.add_vectors(terms, _count(opening), _MODULUS)
        ]
        totals[opening.name] = Total(form, values[0] if opening.length is None else values)
    return totals


def _masks(
    sources: Sequence[tuple[bytes, bytes]], attempt: Attempt, openings: Sequence[Metric | Opening]
) -> list[int]:
    return [
        mask
        for o in openings
        for mask in blinding.summed_factors(
            sources, attempt, f"metric/{o.length}/{o.name}", _count(o), _MODULUS
        )
    ]


def _split(openings: Sequence[Metric | Opening], data: bytes) -> dict[str, list[int]]:
    slots = iter(blinding.unpack_residues(data, sum(map(_count, openings)), _MODULUS))
    return {opening.name: [next(slots) for _ in range(_count(opening))] for opening in openings}


def _count(metric: Metric | Opening) -> int:
    return 1 if metric.length is None else metric.length


def _require_limits(metrics: Sequence[Metric | Opening]) -> None:
    if sum(map(_count, metrics)) > MAX_VALUES or len({m.name for m in metrics}) < len(metrics):
        raise MalformedError("there are too many metrics, or two with one name")


def _encode(value: float, weight: float, *, summing: bool) -> int:
    if not abs(value) <= _LARGEST:
        # A count of such nodes beside the sum of the others would expose a lone finite value.
        return secrets.randbelow(_MODULUS)
    slot = round(Fraction(value) * Fraction(weight) * _SCALE)
    spread = 0 if value == int(value) else abs(slot) >> _DITHER_BITS
    if spread and not summing:
        spread = max(spread, int(_float32_radius(value) * Fraction(weight) * _SCALE))
    return slot + secrets.randbelow(2 * spread + 1) - spread


def _float32_radius(value: float) -> Fraction:
    """Return how far a value that was rounded to float32 may move, and 0 for any other."""
    mantissa, exponent = math.frexp(value)
    if (mantissa * 2**_SHORT_BITS).is_integer() or not (mantissa * 2**_FLOAT32_BITS).is_integer():
        return Fraction()
    # The edge is left free, so that a mean of equal values stays in their cell at 12 digits.
    return Fraction(math.ldexp(1 - 2**-10, exponent - _FLOAT32_BITS - 1))


def _decode(slot: int, weight: Fraction | None, integer: bool) -> float:
    total = slot - _MODULUS if slot >= _MODULUS // 2 else slot
    if abs(total) > _LARGEST_SUM:
        return math.nan
    if integer:
        return total // _SCALE
    value = float(Fraction(total, _SCALE) / (weight or 1))
    return value if value.is_integer() else float(f"{value:.{_DIGITS}g}")
