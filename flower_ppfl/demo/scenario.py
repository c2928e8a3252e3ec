"""The demo's four choices of noise: the settings of each, and what it protects."""

from dataclasses import dataclass
from typing import Any

from flower_ppfl.demo import DELTA, EPSILON
from flower_ppfl.demo.source import Source
from flower_ppfl.demo.split import RECORDS_PER_CLASS
from flower_ppfl.noise import Account, UpdateNoise

REFERENCES = "references"
"""The folder of the server's records, in the demo's own."""

# The network's settings were chosen on simulated signals of other seeds than the demo's.
_SAMPLE_RATE = 0.5
_UPDATE_CLIP_NORM = 0.01
_PLAIN = {"epochs": 2, "batch_size": 32, "learning_rate": 0.02, "momentum": 0.9}
_TRAINING = {
    # A factory has only a few block means, so it passes over them often.
    "device": _PLAIN | {"epochs": 30, "learning_rate": 0.005},
    "dp-sgd": _PLAIN | {"epochs": 5, "learning_rate": 0.25, "momentum": 0.0},
}


@dataclass(frozen=True)
class Scenario:
    """One demo's settings. ``noise`` is "none" or the name of a ledger account."""

    noise: str
    rounds: int
    epsilon: float = EPSILON

    def factory_config(self, source: Source) -> dict[str, Any]:
        """Return the tables of each factory's ``factory.toml``."""
        tables: dict[str, Any] = {
            "labels": {"classes": list(source.recordings), "public": self.noise == "device"},
            "test": {"unprotected": True},
            "devices": source.devices,
        }
        budget = {"epsilon": self.epsilon, "delta": DELTA}
        if self.noise == "device":
            tables["device_noise"] = budget | {"block": RECORDS_PER_CLASS}
        if self.noise == "dp-sgd":
            # A factory's anchors publish its count, so only replacing a record is left to hide.
            tables["dp_sgd"] = budget | {"rounds": self.rounds, "replacing": True}
        if not source.bands:
            tables["training"] = _TRAINING.get(self.noise, _PLAIN)
            if self.noise == "dp-sgd":
                tables["dp_sgd"]["sample_rate"] = _SAMPLE_RATE
        elif self.noise == "device":
            tables["device_noise"]["references"] = f"../../{REFERENCES}"
        return tables

    def update_noise(self) -> UpdateNoise | None:
        if self.noise != "update":
            return None
        return UpdateNoise(
            epsilon=self.epsilon,
            delta=DELTA,
            clip_norm=_UPDATE_CLIP_NORM,
            rounds=self.rounds,
        )

    def alone(self) -> "Scenario":
        """Return how a factory trains by itself: it needs no noise on what never leaves it."""
        return self if self.noise == "device" else Scenario("none", self.rounds)

    def protects(self) -> str:
        blinding = "Blinding hides each factory's update, and the model, from the server."
        if self.noise == "none":
            return blinding
        noise = {
            "device": "Noise on the devices, on the mean of each class,",
            "dp-sgd": "DP-SGD",
            "update": "Noise on each update",
        }[self.noise]
        account = Account(self.noise)
        change = "replacing one record" if account is Account.DP_SGD else account.neighbours
        budget = f"epsilon {self.epsilon:g} at delta {DELTA:g} for {change}"
        return f"{noise} protects {account.protects}: {budget}. {blinding}"

    def does_not_protect(self) -> str:
        if self.noise == "none":
            return "There is no noise: the model, which every factory reads, may reveal records."
        sentences = [
            f"The noise does not hide {Account(self.noise).exposes}.",
            "The server's records are public, and the test records are declared unprotected.",
        ]
        if self.noise != "device":
            sentences.append("The figures for each factory alone come from unnoised records.")
        if self.noise == "dp-sgd":
            sentences.append("Each factory's count is public.")
        return " ".join(sentences)
