"""The built-in classifier: linear, on records that public reference records have scaled."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from flower_ppfl.errors import DataError
from flower_ppfl.noise.references import Scaling

MAX_REFERENCES = 10_000
MAX_NODES = 100_000
_CONSTANT = 0.5
_START_LENGTH = 2
_LARGEST_WEIGHT = 1e9


class LinearClassifier(nn.Module):
    """Scales a record by the reference records, appends a constant, and gives it length 1.

    A record's gradient is then no longer than its error, which is what lets it stand noise.
    All that a node or a detector needs travels in the state dict.

    Parameters
    ----------
    references, labels : arrays
        Records that every node may see, scaled to their bounds, and each one's class. There may be
        none.
    classes : int
        The number of classes.
    nodes : int
        How many nodes train in a round. It sets DP-SGD's rate, and never its noise.
    """

    # Update noise moves every float and no integer, so what must stay as it is has integers.
    reference_bits: torch.Tensor
    """The reference records, as the bits of their float32 values."""
    reference_labels: torch.Tensor
    nodes: torch.Tensor
    previous_weight: torch.Tensor
    """Under DP-SGD, the global model of a round ago, which gives the step its momentum."""
    seen: torch.Tensor
    """For each class, 0 until some record has it. A last entry is 1 if the nodes keep this up."""

    def __init__(
        self, references: NDArray[Any], labels: NDArray[np.int64], classes: int, nodes: int
    ) -> None:
        super().__init__()
        values = np.array(references, dtype=np.float32, order="C")
        self._scaling = Scaling.of(values.astype(np.float64), labels)
        self.references = self.unit_records(values)
        sums = np.eye(classes)[labels].T @ self.references
        lengths = np.linalg.norm(sums, axis=1, keepdims=True)
        start = torch.tensor(_START_LENGTH * sums / np.where(lengths, lengths, 1)).float()
        self.weight = nn.Parameter(start)
        self.register_buffer("reference_bits", torch.tensor(values.view(np.int32)))
        self.register_buffer("reference_labels", torch.tensor(labels))
        self.register_buffer("nodes", torch.tensor([nodes]))
        self.register_buffer("previous_weight", start.clone())
        self.register_buffer("seen", torch.tensor(np.isin(range(classes + 1), labels)).float())

    @staticmethod
    def holds(state: Mapping[str, object]) -> bool:
        """Tell whether these are the arrays of such a classifier."""
        return "reference_bits" in state

    @classmethod
    def of(cls, state: Mapping[str, torch.Tensor], inputs: int, classes: int) -> Self:
        """Build it from a received or saved model, of which nothing is taken on trust."""
        try:
            # Flower's FedAvg returns the mean of whole numbers as floats, which may fall short.
            whole = {
                name: state[name].double().round().long()
                for name in ("reference_bits", "reference_labels", "nodes")
            }
            references = whole["reference_bits"].int().numpy().view(np.float32)
            labels, nodes = whole["reference_labels"].numpy(), int(whole["nodes"])
            if (
                references.shape == (labels.size, inputs)
                and labels.shape == (len(references),)
                and len(labels) <= MAX_REFERENCES
                and np.isfinite(references).all()
                and np.isin(labels, range(classes)).all()
                and 1 <= nodes <= MAX_NODES
                and all((state[n].abs() < _LARGEST_WEIGHT).all() for n in state.keys() - whole)
            ):
                model = cls(references, labels, classes, nodes)
                model.load_state_dict({**state, **whole})
                return model
        except (KeyError, RuntimeError, ValueError):
            pass
        raise DataError(
            f"The model is not a built-in classifier for the {inputs} values and {classes} classes "
            "of the factory config. Make the server's with starting_model and the same config, or "
            "name the network that the model belongs to."
        )

    def unit_records(self, x: NDArray[Any]) -> NDArray[np.float64]:
        """Return the vectors that the weights act on. Each depends on its own record alone."""
        scaled = np.column_stack([self._scaling(np.nan_to_num(x)), np.full(len(x), _CONSTANT)])
        return np.asarray(scaled / np.linalg.norm(scaled, axis=1, keepdims=True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.unit_records(x.numpy())).to(self.weight) @ self.weight.T

    def unseen_classes(self) -> list[int]:
        """Return the classes that no record is known to have had.

        Under DP-SGD or update noise nodes do not say, and the list is empty.
        """
        *seen, kept_up = self.seen.tolist()
        return [index for index, mark in enumerate(seen) if not mark and abs(kept_up - 1) < 1e-3]
