"""Discrete Gaussian integers from a key stream."""

import itertools
from decimal import Decimal, localcontext

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.streams import Stream

# Past 10 sigma the whole tail weighs less than 2**-64.
_TAIL = 10
_UNDECIDED = -128


class DiscreteGaussian:
    """Draws ``k`` with a chance in proportion to ``exp(-k**2 / (2 * sigma**2))``, to within 2**-64.

    A draw inverts the cumulative distribution at a uniform 64-bit number. The first 16 bits settle
    999 draws in 1000, so the other 48 are read only where they matter.
    """

    def __init__(self, sigma: float) -> None:
        self.bound = int(_TAIL * sigma)
        with localcontext(prec=40):
            ratio = (-1 / (2 * Decimal(str(sigma)) ** 2)).exp()
            masses = (ratio ** (k * k) for k in range(-self.bound, self.bound + 1))
            *partial_sums, total = itertools.accumulate(masses)
            steps = [int(partial / total * 2**64) for partial in partial_sums]
        self._steps = np.array(steps, np.uint64)
        cells = (self._steps >> 48).astype(np.intp)
        values = np.arange(-self.bound, self.bound + 1, dtype=np.int8)
        self._by_prefix = values.repeat(np.diff(cells, prepend=0, append=2**16))
        self._by_prefix[cells] = _UNDECIDED

    def draw(self, stream: Stream, count: int) -> NDArray[np.int8]:
        prefixes = np.frombuffer(stream.read(2 * count), "<u2")
        draws = self._by_prefix.take(prefixes, mode="wrap")
        undecided = (draws == _UNDECIDED).nonzero()[0]
        rest = np.frombuffer(stream.read(8 * undecided.size), "<u8") >> 16
        uniform = prefixes[undecided].astype(np.uint64) << 48 | rest
        draws[undecided] = self._steps.searchsorted(uniform, side="right") - self.bound
        return draws
