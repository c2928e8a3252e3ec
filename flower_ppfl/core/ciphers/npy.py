"""NumPy's ``.npy`` format, without copies.

NumPy takes longer over a small array's header than we do over its values, so headers are cached.
"""

import io
import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAGIC = b"\x93NUMPY\x01\x00"
_HEADER_AT = len(_MAGIC) + 2


def parts(array: NDArray[Any]) -> tuple[bytes, memoryview]:
    """Return an array's header, and the values that follow it."""
    values = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return _header_for(array.dtype, array.shape), values


def view(data: bytes) -> NDArray[Any]:
    """Return the array in these bytes, which may be read-only."""
    if not data.startswith(_MAGIC):
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    end = _HEADER_AT + int.from_bytes(data[len(_MAGIC) : _HEADER_AT], "little")
    shape, fortran, dtype = _parsed_header(data[len(_MAGIC) : end])
    values = np.frombuffer(data, dtype, math.prod(shape), end)
    return values.reshape(shape, order="F" if fortran else "C")


@lru_cache(maxsize=4096)
def _header_for(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    about = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(out := io.BytesIO(), about)
    return out.getvalue()


@lru_cache(maxsize=4096)
def _parsed_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))
