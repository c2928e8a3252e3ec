"""Noise on a node's whole update."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import flower_ppfl.noise.checks as checks
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.errors import ConfigError
from flower_ppfl.logs import logger
from flower_ppfl.noise.accounting import gaussian_multiplier
from flower_ppfl.noise.gaussian import Gaussian
from flower_ppfl.noise.reply import Model, as_sent, forms_of
from flower_ppfl.noise.sampling import add_gaussian, grid_spacing
from flower_ppfl.noise.spending import SpendingPlan

_ENCODING_STEP = 2.0**-23
_REACH = 12  # Standard deviations. Noise goes further once in 3e32 values.


@dataclass(frozen=True, kw_only=True)
class UpdateNoise:
    """Clip and noise each update in the mod, which protects a node's whole data set.

    Parameters
    ----------
    epsilon, delta : float
        The budget of the whole training, for replacing the node's data set.
    clip_norm : float
        The most that a round may move the model, as an L2 norm over all its float arrays.
    rounds : int
        The number of uploads that the budget covers. The node declines to train after that.
    shared : bool (default: False)
        Add only a share of the variance, and count on the rest of the cohort for the remainder.
        The budget then holds for the blinded sum, and no longer for one node's upload.
    colluders : int (default: 1)
        With ``shared``, how many nodes of a cohort may pool or withhold their noise. The variance
        is shared over ``min_cohort - colluders`` nodes. It is at least 1, as every node reads the
        sum and can subtract its own share.
    public_size : int, optional
        A number of records that the node is content to publish, for its reward.
        Node config ``ppfl-data-size`` takes precedence.
    public_evaluation : bool (default: False)
        Declare that the evaluate function reads no protected data. Otherwise it is not called.

    Examples
    --------
    >>> noise = UpdateNoise(epsilon=8, delta=1e-5, clip_norm=1.0, rounds=20)
    >>> app = ClientApp(mods=[BlindedPaillierMod(noise=noise)])
    """

    epsilon: float
    delta: float
    clip_norm: float
    rounds: int
    shared: bool = False
    colluders: int = 1
    public_size: int | None = None
    public_evaluation: bool = False

    def __post_init__(self) -> None:
        checks.settle(
            self,
            epsilon=checks.epsilon(self.epsilon),
            delta=checks.delta(self.delta),
            clip_norm=checks.clip_norm(self.clip_norm),
            rounds=checks.count("rounds", self.rounds),
            shared=checks.flag("shared", self.shared),
            colluders=checks.count("colluders", self.colluders),
            public_size=checks.public_size(self.public_size),
            public_evaluation=checks.flag("public_evaluation", self.public_evaluation),
        )
        if self.colluders > 1 and not self.shared:
            raise ConfigError("colluders applies only to shared noise. Set shared=True or drop it.")

    def sigma(self, min_cohort: int) -> float:
        """Return the standard deviation of the noise that one node adds to each value."""
        # Participation is public, so neighbouring data sets may point in opposite directions.
        sensitivity = 2 * self.clip_norm
        return sensitivity * self._multiplier() / math.sqrt(self._shared_over(min_cohort))

    def largest_step(self, min_cohort: int) -> float:
        """Return how far a noised value can be from the model that the node received."""
        return self.clip_norm + _REACH * self.sigma(min_cohort)

    def plan(self, min_cohort: int) -> SpendingPlan:
        """Return what the ledger is to charge."""
        return SpendingPlan(
            self.epsilon,
            self.delta,
            self.rounds,
            Gaussian(self._multiplier()),
            shared_over=self._shared_over(min_cohort),
        )

    def _multiplier(self) -> float:
        return gaussian_multiplier(self.epsilon, self.delta) * math.sqrt(self.rounds)

    def _shared_over(self, min_cohort: int) -> int:
        if self.shared and self.colluders >= min_cohort:
            raise ConfigError(
                f"With {self.colluders} colluders, a cohort of {min_cohort} may have no honest "
                "node. Raise the strategy's min_cohort, or lower colluders."
            )
        return min_cohort - self.colluders if self.shared else 1


def check_shareable(received: Model, clip_norm: float, sigma: float) -> None:
    """Refuse to share noise where a node would distort its share before the shares are added."""
    if Layout.of(received).running_statistics()[1]:
        raise ConfigError(
            "Shared update noise cannot keep BatchNorm's variances positive. Replace BatchNorm "
            "with GroupNorm or LayerNorm, or set shared=False."
        )
    for name, array in _floats(received).items():
        largest = (
            float(np.abs(array).max(initial=0, where=np.isfinite(array))) + clip_norm + 10 * sigma
        )
        if max(largest * float(np.finfo(array.dtype).eps), _ENCODING_STEP) > grid_spacing(sigma):
            raise ConfigError(
                f"Rounding array {name!r} would swallow part of this node's share of the noise. "
                "Use a wider dtype or a larger clip_norm, or set shared=False."
            )


def noised_model(
    received: Model, trained: Model, clip_norm: float, sigma: float
) -> dict[str, NDArray[Any]]:
    """Return the received model plus the clipped, noised change. Other dtypes stay as received."""
    reply = as_sent(forms_of(received), trained)
    model = {name: received[name] for name in reply}
    floats, trained = _floats(model), _floats(reply)

    def change(name: str) -> NDArray[np.float64]:
        step = np.subtract(trained[name], floats[name], dtype=np.float64)
        step[~np.isfinite(floats[name])] = 0
        return step

    with np.errstate(over="ignore", invalid="ignore"):
        norm = math.hypot(*(np.linalg.norm(change(name)) for name in floats))
    diverged = not math.isfinite(norm)
    if diverged:
        # Declining would tell the server something about the data, around the noise.
        logger.warning("Training gave NaN or infinity, so this node uploads only noise.")
    variances = Layout.of(received).running_statistics()[1]
    for name, start in floats.items():
        with np.errstate(invalid="ignore"):
            clipped = np.zeros(start.size) if diverged else change(name)
        step = add_gaussian(clipped * (clip_norm / norm if norm > clip_norm else 1), sigma)
        if name in variances:
            # A limit on both sides keeps a variance positive without making it drift upwards.
            step = np.clip(step, -np.abs(start) / 2, np.abs(start) / 2)
        largest = np.finfo(start.dtype).max
        # What was not finite, such as an attention mask, stays as it was.
        noised = np.where(np.isfinite(start), np.clip(start + step, -largest, largest), start)
        whole = model[name]
        model[name] = noised.astype(start.dtype).view(whole.dtype).reshape(whole.shape)
    return model


def _floats(model: Model) -> Model:
    """Return the float arrays, flat. A complex value counts as two floats."""
    return {
        name: array.ravel().view(array.real.dtype)
        for name, array in model.items()
        if array.dtype.kind in "fc"
    }
