"""Memory for the hot loops."""

import io
import math

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE = 64


def allocate_bytes(size: int) -> io.BytesIO:
    """Return zeros to be filled through ``getbuffer``.

    Once no view of them is left, CPython's ``getvalue`` hands over the memory without a copy.
    """
    return io.BytesIO(bytes(size))


def aligned(*shape: int) -> NDArray[np.float64]:
    """Return an empty array that starts on a cache line, so no vector load straddles two."""
    size = math.prod(shape)
    spare = np.empty(size + _CACHE_LINE // 8)
    skipped = -spare.ctypes.data % _CACHE_LINE // 8
    return spare[skipped : skipped + size].reshape(shape)
