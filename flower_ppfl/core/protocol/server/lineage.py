"""The last good global model, and the aggregate that waits for a node to verify it."""

from collections.abc import Callable
from dataclasses import dataclass

from flower_ppfl.core.protocol.incentives import Contribution
from flower_ppfl.core.protocol.models import GlobalModel


@dataclass(frozen=True)
class Snapshot:
    round: int
    model: GlobalModel
    cohort: tuple[Contribution, ...] = ()


@dataclass
class Lineage:
    """The server cannot check a sum, so it keeps the model before it until a node has."""

    good: Snapshot
    candidate: Snapshot | None
    on_verdict: Callable[[Snapshot, bool], None]
    """Told, before the lineage changes, whether the nodes accepted a candidate."""
    on_change: Callable[[], None]

    @property
    def newest(self) -> Snapshot:
        return self.candidate or self.good

    def propose(self, candidate: Snapshot) -> None:
        self.candidate = candidate
        self.on_change()

    def settle(self, good: Snapshot) -> None:
        self.good, self.candidate = good, None
        self.on_change()

    def judge(self, accepted: int, rejected: int) -> bool:
        """Count the nodes' verdicts on the newest model. Return False if we went back a model.

        Honest nodes all agree, so the majority decides, and one liar cannot.
        """
        if self.candidate is None or accepted == rejected == 0:
            return True
        passed = accepted >= rejected
        self.on_verdict(self.candidate, passed)
        self.settle(self.candidate if passed else self.good)
        return passed
