"""Splits written times into their hour and the rest, so that each hour is parsed only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.records.times import SECOND

_LONGEST = 64
_ZERO, _COLON = b"0:"
_FRACTION_DIGITS = 6


def split_hours(cells: Sequence[str]) -> tuple[list[str], NDArray[Any], NDArray[Any]] | None:
    """Return the runs of cells that share an hour, or None if a cell has no clock like 8:30.

    The three results are each run's text with zeros for its minutes and seconds, each run's
    length, and each cell's microseconds past its hour.
    """
    if (longest := max(map(len, cells))) > _LONGEST:
        return None
    width = longest + len(":00:00.") + _FRACTION_DIGITS
    try:
        written = np.array(cells, dtype=f"S{width}")
    except UnicodeError:
        return None
    text = written.view(np.uint8)
    colon = (text.reshape(-1, width) == _COLON).argmax(axis=1)
    if colon.min() < 3:
        return None
    colon += np.arange(len(cells)) * width

    def take(offset: int, present: Any) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the digit that stands so far after the colon, and leave a zero in its place."""
        digit = text[colon + offset] - _ZERO
        present = present & (digit < 10)
        text[colon[present] + offset] = _ZERO
        return (digit * present).astype(np.int64), present

    def sixty(offset: int, present: Any) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        tens, begun = take(offset, present)
        ones, ended = take(offset + 1, begun)
        return tens * 10 + ones, ~present | (ended & (tens < 6))

    has_seconds = text[colon + 3] == _COLON
    minutes, minutes_ok = sixty(1, np.True_)
    seconds, seconds_ok = sixty(4, has_seconds)
    # The first colon may be an offset's. After minutes, a point begins no fraction of a second.
    odd = np.isin(text[colon[:, None] - [2, 3]], list(b"+-")).any()
    if odd or not (minutes_ok & seconds_ok).all() or np.isin(text[colon + 3], list(b".,")).any():
        return None
    past = (minutes * 60 + seconds) * SECOND
    in_fraction = has_seconds & np.isin(text[colon + 6], list(b".,"))
    for place in range(_FRACTION_DIGITS if in_fraction.any() else 0):
        digit, in_fraction = take(7 + place, in_fraction)
        past += digit * 10 ** (_FRACTION_DIGITS - 1 - place)
    starts = np.flatnonzero(np.append(True, written[1:] != written[:-1]))
    return written[starts].astype(str).tolist(), np.diff(starts, append=len(cells)), past
