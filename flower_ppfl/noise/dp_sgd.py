"""The settings and the budget of DP-SGD. The training itself is in clients/dp_sgd.py."""

from contextvars import ContextVar
from dataclasses import dataclass

import flower_ppfl.noise.checks as checks
from flower_ppfl.errors import ConfigError
from flower_ppfl.noise.accounting import epsilon_spent, gaussian_multiplier, sampled_multiplier
from flower_ppfl.noise.gaussian import Gaussian
from flower_ppfl.noise.spending import Account, Entry, SpendingPlan, total_epsilon

RECORD_COUNT = "record count"
# Ten times the noise of a release that took the whole budget, so about 1% of the budget.
_COUNT_NOISE = 10

protecting_records = ContextVar("protecting_records", default=False)
"""True while a train function runs under DP-SGD, when no two records may share a reading."""


@dataclass(frozen=True, kw_only=True)
class DpSgd:
    """Clip and noise each record's gradient, which protects each record.

    Give it to the mod, and train inside `flower_ppfl.clients.private_batches`.

    Parameters
    ----------
    epsilon, delta : float
        The budget of the whole training, for adding or removing one record.
    replacing : bool (default: False)
        Make the budget hold for replacing a record, which takes about twice the noise.
    rounds : int
        The number of rounds that the budget covers. The node declines to train after that.
    epochs : int (default: 1)
        Passes over the records in each round. A pass has ``1 / sample_rate`` steps.
    sample_rate : float (default: 0.1)
        Each record's chance to be in a batch. It stands in for a batch size, which would give
        away the number of records: never compute it from that number.
    clip_norm : float (default: 1.0)
        The largest L2 norm of one record's gradient.
    public_size : int, optional
        A number of records that the node is content to publish, for its weight and reward.
        Node config ``ppfl-data-size`` takes precedence.
    public_evaluation : bool (default: False)
        Declare that the evaluate function reads no protected data. Otherwise it is not called.

    Examples
    --------
    >>> app = ClientApp(mods=[BlindedPaillierMod(noise=DpSgd(epsilon=8, delta=1e-5, rounds=30))])
    """

    epsilon: float
    delta: float
    rounds: int
    replacing: bool = False
    epochs: int = 1
    sample_rate: float = 0.1
    clip_norm: float = 1.0
    public_size: int | None = None
    public_evaluation: bool = False

    def __post_init__(self) -> None:
        checks.settle(
            self,
            epsilon=checks.epsilon(self.epsilon),
            delta=checks.delta(self.delta),
            rounds=checks.count("rounds", self.rounds),
            replacing=checks.flag("replacing", self.replacing),
            epochs=checks.count("epochs", self.epochs),
            sample_rate=checks.number("sample_rate", self.sample_rate, 1e-6, 1),
            clip_norm=checks.clip_norm(self.clip_norm),
            public_size=checks.public_size(self.public_size),
            public_evaluation=checks.flag("public_evaluation", self.public_evaluation),
        )
        if self.rounds * self.epochs * self.steps_per_epoch > checks.MAX_COUNT:
            raise ConfigError(
                f"DP-SGD accounts for up to {checks.MAX_COUNT:,} steps in a run. "
                "Lower rounds or epochs, or raise sample_rate."
            )

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in one pass."""
        return round(1 / self.sample_rate)

    def replacement_epsilon(self) -> float:
        """Return the whole training's epsilon for replacing a record, as device noise's is."""
        plan = self.plan(count_records=self.public_size is None)
        spent = Entry(Account.DP_SGD, "", plan, self.rounds, "")
        return total_epsilon([spent], self.delta, replacing=True)

    def plan(self, *, count_records: bool) -> SpendingPlan:
        """Return what the ledger is to charge, with or without a noised count of the records."""
        count = Gaussian(_COUNT_NOISE * gaussian_multiplier(self.epsilon, self.delta))
        once = {RECORD_COUNT: count} if count_records else {}
        steps = self.epochs * self.steps_per_epoch
        # Replacing a record leaves the count as it was.
        besides = () if self.replacing else tuple(once.values())
        multiplier = sampled_multiplier(
            self.epsilon, self.delta, self.rounds * steps, self.sample_rate, besides, self.replacing
        )
        each_round, epsilon = Gaussian(multiplier, steps, self.sample_rate), self.epsilon
        if self.replacing:  # The ledger's budgets are for adding or removing.
            spent = epsilon_spent([each_round.times(self.rounds), *once.values()], self.delta)
            epsilon = max(spent, checks.LEAST_EPSILON)
        return SpendingPlan(epsilon, self.delta, self.rounds, each_round, once)
