"""Memory for the hot loops."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE = 64


def allocate_bytes(size: int) -> io.BytesIO:
    """Return zeros to be filled through ``getbuffer``.

    Once no view of them is left, CPython's ``getvalue`` hands over the memory without a copy.
    """
    return io.BytesIO(bytes(size))


def empty_arrays(
    forms: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]],
) -> dict[str, NDArray[Any]]:
    """Return arrays of these shapes and dtypes, in one block of memory.

    NumPy asks for huge pages for a large block, which spares a page fault for every 4 kB.
    """
    offsets = [0]
    for shape, dtype in forms.values():
        end = offsets[-1] + math.prod(shape) * dtype.itemsize
        offsets.append(end + -end % _CACHE_LINE)
    block = aligned(offsets.pop() // 8)
    return {
        name: np.ndarray(shape, dtype, block, offset)
        for (name, (shape, dtype)), offset in zip(forms.items(), offsets, strict=True)
    }


def aligned(*shape: int) -> NDArray[np.float64]:
    """Return an empty array that starts on a cache line, so no vector load straddles two."""
    size = math.prod(shape)
    spare = np.empty(size + _CACHE_LINE // 8)
    skipped = -spare.ctypes.data % _CACHE_LINE // 8
    return spare[skipped : skipped + size].reshape(shape)
