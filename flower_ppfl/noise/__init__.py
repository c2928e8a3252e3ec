"""Differential privacy: the mechanisms, their accounting, and each node's ledger."""

from flower_ppfl.noise.device import DeviceNoise, NoisedRecords
from flower_ppfl.noise.dp_sgd import DpSgd
from flower_ppfl.noise.ledger import Ledger, Statement
from flower_ppfl.noise.spending import Account
from flower_ppfl.noise.update import UpdateNoise

__all__ = ["Account", "DeviceNoise", "DpSgd", "Ledger", "NoisedRecords", "Statement", "UpdateNoise"]
