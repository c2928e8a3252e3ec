"""Products in ``Z[X]/(X**4096 + 1)`` of 32-bit polynomials by one small one, by a float64 FFT.

The upper half of a polynomial becomes the imaginary part of the lower, which turns the modulus into
``X**2048 - i``. Each stage then splits every modulus ``X**n - z`` into ``radix`` factors
``X**(n / radix) - root``, until the residues are short enough to multiply directly. Every step is a
product by small real matrices, which BLAS does in half the time that ``numpy.fft`` would take.

For the summed keys of 1024 nodes, results are near 2**44 and within 0.1 of the exact integers.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.buffers import aligned
from flower_ppfl.core.ciphers.words import Floats
from flower_ppfl.errors import VerificationError

DEGREE = 4096
_RADICES = (4, 4, 8)


class _Plan(NamedTuple):
    forward: list[Floats]
    inverse: list[Floats]
    # The z of each last modulus.
    roots: NDArray[np.complex128]


def _real_form(matrices: NDArray[np.complex128]) -> Floats:
    """Return what these matrices do to vectors that list real parts, then imaginary parts."""
    return np.block([[matrices.real, -matrices.imag], [matrices.imag, matrices.real]])


@functools.cache
def _plan() -> _Plan:
    # Angles are kept in turns, where they are exact binary fractions.
    turns = np.array([0.25])
    forward = []
    for radix in _RADICES:
        turns = (turns[:, None] + np.arange(radix)) / radix
        powers = _real_form(np.exp(2j * np.pi * (turns[..., None] * np.arange(radix) % 1)))
        # Each residue's imaginary part goes right after its real part, ready for the next stage.
        forward.append(powers[:, np.arange(2 * radix).reshape(2, radix).T.ravel()].copy())
        turns = turns.ravel()
    inverse = [(m.swapaxes(1, 2) / r).copy() for m, r in zip(forward, _RADICES, strict=True)]
    return _Plan(forward, inverse[::-1], np.exp(2j * np.pi * turns))


def _run(stages: list[Floats], data: Floats, spare: Floats) -> tuple[Floats, Floats]:
    """Apply the stages to each row. Return the buffer that holds the result, then the other."""
    for matrices in stages:
        shape = (len(data), *matrices.shape[:2], -1)
        np.matmul(matrices, data.reshape(shape), out=spare.reshape(shape))
        data, spare = spare, data
    return data, spare


class Multiplier:
    """Multiplies by one polynomial with small coefficients."""

    def __init__(self, small: NDArray[Any]) -> None:
        self._small = small.astype(np.int64)
        forward, _, roots = _plan()
        spectrum, _ = _run(forward, small.astype(np.float64)[None], np.empty((1, DEGREE)))
        real, imaginary = spectrum.reshape(len(roots), 2, -1).swapaxes(0, 1)
        residues = real + 1j * imaginary
        # Row k is a residue times X**k: shifted up, with what falls off the top wrapped by z.
        length = residues.shape[1]
        wrapped = np.concatenate([residues * roots[:, None], residues], axis=1)
        rows = wrapped[:, length + np.arange(length) - np.arange(length)[:, None]]
        self._matrices = aligned(len(roots), 2 * length, 2 * length)
        self._matrices[:] = _real_form(rows.conj())

    def times(self, polynomials: Floats, out: Floats) -> None:
        """Put each row's product, not yet rounded, in ``out``. ``polynomials`` is overwritten."""
        (*outer, last), (first, *rest), _ = _plan()
        rows, groups, size = len(out), len(last), last.shape[1]
        data, spare = _run(outer, polynomials, out)
        # The inner steps keep all rows of a residue together. Rows that lie 32 kB apart would
        # compete for the same few lines of the cache.
        by_row = data.reshape(rows, groups, size, -1).swapaxes(0, 1)
        np.matmul(last[:, None], by_row, out=spare.reshape(by_row.shape))
        matrices = self._matrices.reshape(groups, -1, *self._matrices.shape[1:])
        shape = (groups, rows, *matrices.shape[1:3])
        np.matmul(
            spare.reshape(shape).swapaxes(1, 2), matrices, out=data.reshape(shape).swapaxes(1, 2)
        )
        by_row = spare.reshape(rows, groups, size, -1).swapaxes(0, 1)
        np.matmul(first[:, None], data.reshape(by_row.shape), out=by_row)
        _run(rest, spare, data)

    def require_exact(self, polynomial: NDArray[np.int32], product: Floats) -> None:
        """Check a product's distance from the integers, and one coefficient without the FFT."""
        distance = np.abs(product - np.rint(product)).max()
        if not (distance < 0.25 and abs(product[-1] - polynomial @ self._small[::-1]) < 0.25):
            raise VerificationError(
                "NumPy's matrix products on this machine are not exact enough for the hybrid "
                'cipher. Reinstall NumPy from its official wheel, or use cipher="paillier".'
            )
