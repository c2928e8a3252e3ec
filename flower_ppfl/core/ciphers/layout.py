"""The names, order, shapes and dtypes of a model's arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import DataError

DTYPES = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
MAX_PARAMETERS = 2**31
MAX_ARRAYS = 65_535
_MAX_DIMENSIONS = 32

Arrays = Mapping[str, NDArray[Any]]


@lru_cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy builds the name afresh each time, which tells on a model of many small arrays."""
    return dtype.name


@dataclass(frozen=True)
class ArraySpec:
    """One array of a model."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise DataError(
                f"Array {self.name!r} has dtype {self.dtype!r}, which has no mean. Convert it to "
                "a float, complex, integer or boolean dtype, or leave it out of the model."
            )
        if len(self.shape) > _MAX_DIMENSIONS or max(self.shape, default=0) > MAX_PARAMETERS:
            raise DataError(f"Array {self.name!r} has too many or too long axes. Reshape it.")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value_count(self) -> int:
        """The size, with a complex value counted as two floats."""
        return self.size * (2 if self.dtype.startswith("complex") else 1)

    def describes(self, array: NDArray[Any]) -> bool:
        return array.shape == self.shape and dtype_name(array.dtype) == self.dtype


@dataclass(frozen=True)
class Layout:
    """A model's arrays, in order."""

    arrays: tuple[ArraySpec, ...]

    def __post_init__(self) -> None:
        if len({spec.name for spec in self.arrays}) < len(self.arrays):
            raise DataError("Two of the model's arrays have the same name. Rename one.")
        if len(self.arrays) > MAX_ARRAYS or self.size > MAX_PARAMETERS:
            raise DataError(
                f"A model may have up to {MAX_PARAMETERS:,} parameters in {MAX_ARRAYS:,} arrays. "
                "Federate a part of it, such as its adapters."
            )

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        return cls(
            tuple(ArraySpec(name, dtype_name(a.dtype), a.shape) for name, a in arrays.items())
        )

    @cached_property
    def size(self) -> int:
        return sum(spec.size for spec in self.arrays)

    def running_statistics(self) -> tuple[set[str], set[str]]:
        """Return the names of batch normalisation's running means, and of its variances."""
        names = [spec.name for spec in self.arrays]
        means = {name for name in names if name.endswith(("running_mean", "moving_mean"))}
        variances = {name for name in names if name.endswith(("running_var", "moving_variance"))}
        # Where arrays are only numbered, PyTorch's batch counter gives away the two before it.
        for mean, variance, counter in zip(
            self.arrays, self.arrays[1:], self.arrays[2:], strict=False
        ):
            is_counter = counter.name.isdecimal() and (counter.dtype, counter.shape) == (
                "int64",
                (),
            )
            if is_counter and len(mean.shape) == 1 and mean.shape == variance.shape:
                means.add(mean.name)
                variances.add(variance.name)
        return means, variances
