"""Giving the mean to a strategy that computes on it, and taking its result back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.layout import ArraySpec, Layout
from flower_ppfl.core.protocol.outcome import Arrays


def widened(mean: Arrays) -> Arrays:
    """Strategies multiply in place, which integer and half-precision arrays do not survive."""
    return {name: array.astype(np.result_type(array, np.float64)) for name, array in mean.items()}


def conformed(result: Arrays, mean: Arrays, *, restore_buffers: bool) -> Arrays:
    """Give a strategy's result the model's dtypes, and keep its buffers meaningful.

    An optimiser's step suits parameters only, so ``restore_buffers`` gives the other arrays
    their mean. Central noise must stay on all arrays.
    """
    layout = Layout.of(mean)
    if {name: array.shape for name, array in result.items()} != {
        s.name: s.shape for s in layout.arrays
    }:
        return result
    running_means, variances = layout.running_statistics()
    model = {}
    for spec in layout.arrays:
        is_buffer = (
            spec.name in running_means
            or spec.name in variances
            or np.dtype(spec.dtype).kind not in "fc"
        )
        values = mean[spec.name] if restore_buffers and is_buffer else result[spec.name]
        model[spec.name] = _cast(np.maximum(values, 0) if spec.name in variances else values, spec)
    return model


def _cast(values: NDArray[Any], spec: ArraySpec) -> NDArray[Any]:
    dtype = np.dtype(spec.dtype)
    if dtype.kind not in "fc" and values.dtype != dtype:
        limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.clip(np.rint(values), *limits)
    return np.asarray(values).astype(dtype, copy=False)
