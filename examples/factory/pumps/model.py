"""The classifier, from the eight signals of factory.toml to its two classes."""

from torch import nn


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
