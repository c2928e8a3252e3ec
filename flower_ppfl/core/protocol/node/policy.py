"""What a node's operator allows, whatever the server asks."""

from collections.abc import Collection
from dataclasses import dataclass

from flower_ppfl.core.protocol.messages import Reason, Reveal, Terms
from flower_ppfl.errors import PpflError

SMALLEST_COHORT = 2


class Refused(PpflError):
    """The server hears the reason and the culprits. The detail is for the node's log."""

    def __init__(self, reason: Reason, detail: str = "", culprits: Collection[bytes] = ()) -> None:
        # The rest of a reason only points the server to this very log.
        summary = reason.value.partition("; its log")[0]
        super().__init__(f"{summary} ({detail})" if detail else summary)
        self.reason = reason
        self.culprits = tuple(culprits)


@dataclass(frozen=True)
class Policy:
    """A node's role and pins. The defaults pin nothing."""

    marked_blinder: bool = False
    roster: frozenset[bytes] | None = None
    blinders: frozenset[bytes] = frozenset()
    min_cohort: int = SMALLEST_COHORT
    max_reveal: Reveal = Reveal.EVERY_ROUND
    max_share: float = 1.0
    allow_loosening: bool = False

    def admits(self, identity: bytes) -> bool:
        return self.roster is None or identity in self.roster

    def require_terms(self, terms: Terms) -> None:
        if terms.min_cohort < self.min_cohort:
            raise Refused(Reason.MIN_COHORT, f"{terms.min_cohort} is below {self.min_cohort}")
        if terms.reveal.exceeds(self.max_reveal):
            raise Refused(Reason.REVEAL, f"{terms.reveal} is looser than {self.max_reveal}")

    def require_admitted(self, identities: Collection[bytes]) -> None:
        if strangers := [identity.hex() for identity in identities if not self.admits(identity)]:
            raise Refused(Reason.ROSTER, ", ".join(strangers[:3]))

    def require_blinders(self, identities: Collection[bytes]) -> None:
        self.require_admitted(identities)
        if not identities or not self.blinders <= set(identities):
            raise Refused(Reason.BLINDERS)
