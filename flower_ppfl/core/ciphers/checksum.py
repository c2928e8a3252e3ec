"""A secret linear function of the words, with which nodes check the server's sum.

The words are cut into rows. Each row is multiplied by the secret vector ``u``, and each product by
a secret coefficient of its own. A wrong sum passes with a chance of about 2**-64, the size of an
entry of ``u``.
"""

import operator

import numpy as np

from flower_ppfl.core.ciphers.streams import Stream, derive
from flower_ppfl.core.ciphers.words import LIMB_SHIFTS, Limbs

# A prime above 2**84, so that no two values of a word are the same to the check.
CHECK_MODULUS = 2**89 - 1
ROW = 4096

# An entry of u is eight signed bytes. A part of a row of limbs times bytes stays within
# 2**(10 + 35 + 7), which float64 holds exactly, in whatever order BLAS adds it up.
_U_BYTES = 8
# Rows are multiplied in parts. OpenBLAS would spread a larger product over threads of its own,
# which spin beside ours and double the CPU time.
_PARTS = 4
_PLACES = [1 << shift + 8 * byte for shift in LIMB_SHIFTS for byte in range(_U_BYTES)]


class Checksum:
    """The function under one key, for an upload of ``words`` words."""

    def __init__(self, key: bytes, words: int) -> None:
        stream = Stream(derive(key, "checksum"))
        u = np.frombuffer(stream.read(ROW * _U_BYTES), np.int8)
        self._u = u.reshape(_PARTS, -1, _U_BYTES).astype(np.float64)
        self._coefficients = stream.integers(-(-words // ROW), CHECK_MODULUS)

    def of(self, start: int, limbs: Limbs) -> int:
        """Return the share of the whole rows that begin at word number ``start``."""
        parts = limbs.reshape(len(limbs), limbs.shape[1] // ROW, _PARTS, ROW // _PARTS)
        products = (parts.swapaxes(1, 2) @ self._u).astype(np.int64).sum(axis=1)
        rows = products.transpose(1, 0, 2).reshape(-1, len(_PLACES)).tolist()
        # Rows past the last word are zeros, and have no coefficient.
        coefficients = self._coefficients[start // ROW : start // ROW + len(rows)]
        return sum(
            coefficient * sum(map(operator.mul, row, _PLACES))
            for coefficient, row in zip(coefficients, rows, strict=False)
        )
