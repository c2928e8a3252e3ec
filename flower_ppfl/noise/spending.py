"""What a ledger records, and the epsilon that it comes to."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from flower_ppfl.noise.accounting import epsilon_spent
from flower_ppfl.noise.gaussian import Gaussian


class Account(StrEnum):
    """A kind of noise. Each protects something else, so their epsilons are never added."""

    DEVICE = "device"
    DP_SGD = "dp-sgd"
    UPDATE = "update"

    @property
    def protects(self) -> str:
        """What this account's epsilon covers."""
        return {
            Account.DEVICE: "each record's readings, from everyone who sees the noised records",
            Account.DP_SGD: "each training record, from everyone outside the node",
            Account.UPDATE: "the node's whole data set, from everyone outside the node",
        }[self]

    @property
    def neighbours(self) -> str:
        """The change that this account's epsilon bounds."""
        return {
            Account.DEVICE: "replacing one record's readings",
            Account.DP_SGD: "adding or removing one record",
            Account.UPDATE: "replacing the node's whole data set",
        }[self]

    @property
    def exposes(self) -> str:
        """What it leaves uncovered."""
        return {
            Account.DEVICE: "the number and times of records, and labels declared public",
            Account.DP_SGD: "what many records have in common, and the records on the node itself",
            Account.UPDATE: "that the node took part, and the records on the node itself",
        }[self]


@dataclass(frozen=True)
class SpendingPlan:
    """A budget, and the releases that it pays for."""

    epsilon: float
    delta: float
    rounds: int = 0
    each_round: Gaussian | None = None
    once: Mapping[str, Gaussian] = field(default_factory=dict)
    """Releases that are made one time only, by name."""
    labels: Mapping[str, float] = field(default_factory=dict)
    """The epsilon of randomised response, by device. It adds to that of the other releases."""
    shared_over: int = 1
    """The number of nodes whose noise must add up for the budget to hold."""


@dataclass(frozen=True)
class Entry:
    """What one training, or one data set of noised records, has spent of its plan."""

    account: Account
    name: str
    plan: SpendingPlan
    rounds_used: int
    charged_at: str
    noised_count: float | None = None
    """DP-SGD's estimate of the number of records, kept so that it is paid for once."""
    overlap: int = 1
    """The most records that hold one reading. Epsilon is for all of them together."""
    block: int = 1
    """Under device noise with overlap, how many of those records one released mean may hold."""
    may_overlap: bool = False
    """Whether it is from before DP-SGD thinned out a store's overlapping windows."""

    def releases(self, *, replacing: bool = False) -> list[Gaussian]:
        once = list(self.plan.once.values())
        if self.account is Account.DEVICE:
            # Records in one block move its mean together, and other blocks are further releases.
            moved = math.sqrt(self.overlap * min(self.overlap, self.block))
            return [replace(release, multiplier=release.multiplier / moved) for release in once]
        repeated = [self.plan.each_round.times(self.rounds_used)] if self.plan.each_round else []
        if self.account is Account.DP_SGD and replacing:
            # Replacing records leaves their count, the only other release, as it was.
            return [replace(r, removed=self.overlap, added=self.overlap) for r in repeated]
        return [replace(release, removed=self.overlap) for release in (*repeated, *once)]


def total_epsilon(entries: Iterable[Entry], delta: float, *, replacing: bool = False) -> float:
    """Return the epsilon of the entries together, as if they all touched the same records.

    ``replacing`` gives DP-SGD's for replacing a record. The other accounts' are for that anyway.
    """
    entries = list(entries)
    releases = (release for entry in entries for release in entry.releases(replacing=replacing))
    labels = sum(entry.overlap * sum(entry.plan.labels.values()) for entry in entries)
    return epsilon_spent(releases, delta) + labels
