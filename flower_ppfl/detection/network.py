"""The network that the demo trains where it beats the linear classifier. ``detect`` knows it."""

from typing import Any

import torch
from torch import nn

_GAIN = 0.4
_HIDDEN = 150
_SCATTER = "scatter"
_SCATTER_UNIT = 1e-3
_UNMEASURED_SCATTER = 0.05
# What a saved model that has no scatter of its own was trained with, for each sensor.
_FIXED_SCATTER = (0.03, 0.06, 0.1, 0.03)


class FaultClassifier(nn.Module):
    """A perceptron with two hidden layers of 150, on inputs in units of their scatter.

    Parameters
    ----------
    inputs, classes : int
        The widths of the first and the last layer.
    jitter : bool
        Add the scatter of single windows to the inputs while training. Block means lack it, and
        a model that has seen only means misreads single windows. It is no privacy measure.
    """

    scatter: torch.Tensor
    """How far each input varies within a class. It is whole numbers, which noise leaves alone."""

    def __init__(self, inputs: int = 8, classes: int = 4, *, jitter: bool = False) -> None:
        super().__init__()
        self._jitter = jitter
        self.register_buffer(_SCATTER, _in_units(torch.full([inputs], _UNMEASURED_SCATTER)))
        self.bearing = nn.Sequential(
            nn.Linear(inputs, _HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, _HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, classes),
        )

    def measure_scatter(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        """Set the input scaling. It becomes part of the model, so give it only public records."""
        by_class = [features[labels == label] for label in torch.unique(labels)]
        deviations = torch.cat([records - records.mean(dim=0) for records in by_class])
        self.scatter = _in_units(deviations.std(dim=0).clamp(min=_SCATTER_UNIT))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        # Strong noise takes stored records far past their bounds, and training would diverge.
        standardised = features.clamp(-1, 1) / (_SCATTER_UNIT * self.scatter.to(features))
        if self._jitter and self.training:
            standardised = standardised + torch.randn_like(standardised)
        logits: torch.Tensor = self.bearing(_GAIN * standardised)
        return logits

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        fixed = [_FIXED_SCATTER[i % len(_FIXED_SCATTER)] for i in range(len(self.scatter))]
        stored = state.get(prefix + _SCATTER, _in_units(torch.tensor(fixed)))
        # Flower's FedAvg returns the mean of whole numbers as floats, which may fall just short.
        state[prefix + _SCATTER] = stored.double().round()
        super()._load_from_state_dict(state, prefix, *rest)


def _in_units(scatter: torch.Tensor) -> torch.Tensor:
    return (scatter / _SCATTER_UNIT).round().long()
