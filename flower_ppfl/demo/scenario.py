"""The demo's four choices of noise: the settings of each, and what it protects."""

import math
from dataclasses import dataclass
from typing import Any

from flower_ppfl.demo import DELTA, EPSILON
from flower_ppfl.demo.source import Source
from flower_ppfl.demo.split import RECORDS_PER_CLASS
from flower_ppfl.noise import Account, DpSgd, UpdateNoise

# These were chosen on simulated signals of other seeds than the demo's, some cut to 10 seconds.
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
            "training": _TRAINING.get(self.noise, _PLAIN),
            "devices": source.devices,
        }
        budget = {"epsilon": self.epsilon, "delta": DELTA}
        if self.noise == "device":
            tables["device_noise"] = budget | {"block": RECORDS_PER_CLASS}
        if self.noise == "dp-sgd":
            tables["dp_sgd"] = budget | {"rounds": self.rounds, "sample_rate": _SAMPLE_RATE}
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
        budget = f"epsilon {self.epsilon:g} at delta {DELTA:g} for {account.neighbours}"
        if account is Account.DP_SGD:
            budget += f", and {self.replacement_epsilon():g} for replacing one"
        return f"{noise} protects {account.protects}: {budget}. {blinding}"

    def replacement_epsilon(self) -> float:
        """Return DP-SGD's epsilon for replacing a record, rounded up to a tenth."""
        settings = DpSgd(
            epsilon=self.epsilon,
            delta=DELTA,
            rounds=self.rounds,
            epochs=int(_TRAINING["dp-sgd"]["epochs"]),
            sample_rate=_SAMPLE_RATE,
            public_size=1,  # Any will do: with one, no budget goes to counting.
        )
        return math.ceil(10 * settings.replacement_epsilon()) / 10

    def does_not_protect(self) -> str:
        if self.noise == "none":
            return "There is no noise: the model, which every factory reads, may reveal records."
        sentences = [
            f"The noise does not hide {Account(self.noise).exposes}.",
            "The test records are declared unprotected.",
        ]
        if self.noise != "device":
            sentences.append("The figures for each factory alone come from unnoised records.")
        if self.noise == "dp-sgd":
            sentences.append("Each factory's count is public, so go by the figure for replacing.")
        return " ".join(sentences)
