"""Features of windows of vibration."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flower_ppfl.errors import ConfigError

Feature = Literal[
    "log_rms", "log_kurtosis", "crest_factor", "spectral_centroid", "mean", "rms", "bands"
]
FEATURES: tuple[Feature, ...] = ("log_rms", "log_kurtosis", "crest_factor", "spectral_centroid")

BANDS = 32

_LOG_OF_SILENCE = -300.0


def window_features(
    windows: ArrayLike, sample_rate: float, names: Sequence[Feature] = FEATURES, bands: int = BANDS
) -> NDArray[np.float64]:
    """Describe each window. All features but ``mean`` are of the window less its mean.

    A constant window gives finite features, so that no reading decides whether a record exists.
    A window with a missing reading gives NaN.

    Parameters
    ----------
    windows
        An array whose last axis runs through a window's samples.
    sample_rate
        Samples per second.
    names
        The features to compute.
    bands
        How many values the feature ``bands`` has: log10 of the mean power in so many equal bands
        of frequency, from the lowest up, under a Hann window.

    Returns
    -------
    numpy.ndarray
        The shape of ``windows``, with the last axis running through the features' values.
    """
    samples = np.asarray(windows, dtype=np.float64)
    with np.errstate(all="ignore"):
        mean = samples.mean(axis=-1)
        centred = samples - mean[..., None]
        peak = np.abs(centred).max(axis=-1)
        constant = np.ptp(samples, axis=-1) == 0
        # In units of the peak, fourth powers neither overflow nor vanish.
        shape = np.where(constant[..., None], 1.0, centred / peak[..., None])
        squares = shape * shape
        power = squares.mean(axis=-1)
        rms = np.where(constant, 0.0, peak * np.sqrt(power))
        found = {
            "mean": mean,
            "rms": rms,
            "log_rms": np.maximum(np.log10(rms), _LOG_OF_SILENCE),
            "log_kurtosis": np.log10((squares * squares).mean(axis=-1) / power**2),
            "crest_factor": 1 / np.sqrt(power),
        }
        if "spectral_centroid" in names:
            spectrum = np.abs(np.fft.rfft(shape)) ** 2
            frequencies = np.fft.rfftfreq(samples.shape[-1], 1 / sample_rate)
            found["spectral_centroid"] = (spectrum * frequencies).sum(-1) / spectrum.sum(-1)
        columns = {name: values[..., None] for name, values in found.items()}
        if "bands" in names:
            levels = _log_band_powers(shape, bands) + 2 * np.log10(peak)[..., None]
            columns["bands"] = np.maximum(
                np.where(constant[..., None], -np.inf, levels), _LOG_OF_SILENCE
            )
    return np.concatenate([columns[name] for name in names], axis=-1)


def _log_band_powers(windows: NDArray[np.float64], bands: int) -> NDArray[np.float64]:
    """White noise has its variance as its power in every band."""
    size = windows.shape[-1]
    if not 1 <= bands <= size // 2:
        raise ConfigError(f"Windows of {size} samples have 1 to {size // 2} bands, not {bands}.")
    hann = np.sin(np.pi * np.arange(size) / size) ** 2
    power = np.abs(np.fft.rfft(windows * hann)[..., 1:]) ** 2 / (hann @ hann)
    edges = np.arange(bands + 1) * (size // 2) // bands
    return np.asarray(np.log10(np.add.reduceat(power, edges[:-1], axis=-1) / np.diff(edges)))
