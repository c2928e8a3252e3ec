"""What a node's operator allows, whatever the server asks."""

from collections.abc import Collection
from dataclasses import dataclass

from flower_ppfl.core.protocol.messages import Reason, Refusal, Reveal, Terms
from flower_ppfl.errors import (
    BudgetError,
    BudgetSpentError,
    DataError,
    MalformedError,
    PpflError,
    StorageError,
    VerificationError,
)
from flower_ppfl.logs import logger

SMALLEST_COHORT = 2
DEFAULT_MAX_SHARE = 0.95


class Refused(PpflError):
    """The server hears the reason and the culprits. The detail is for the node's log."""

    def __init__(self, reason: Reason, detail: str = "", culprits: Collection[bytes] = ()) -> None:
        super().__init__(f"{reason.value} ({detail})" if detail else reason.value)
        self.reason = reason
        self.culprits = tuple(culprits)


def refusal_for(error: Exception) -> Refusal:
    """Log an error in full, and return only its kind."""
    match error:
        case Refused():
            refusal = Refusal(error.reason, error.culprits)
        case BudgetSpentError():
            refusal = Refusal(Reason.SPENT)
        case BudgetError():
            refusal = Refusal(Reason.BUDGET)
        case DataError():
            refusal = Refusal(Reason.BAD_OUTPUT)
        case MalformedError() | VerificationError():
            refusal = Refusal(Reason.MALFORMED)
        case StorageError() | OSError():
            refusal = Refusal(Reason.STORAGE)
        case _:
            refusal = Refusal(Reason.INTERNAL)
    unexpected = refusal.reason in (Reason.INTERNAL, Reason.APP_FAILED)
    logger.error("This node declines: %s", error, exc_info=error if unexpected else None)
    return refusal


@dataclass(frozen=True)
class Policy:
    """A node's role and pins."""

    marked_blinder: bool = False
    roster: frozenset[bytes] | None = None
    blinders: frozenset[bytes] = frozenset()
    min_cohort: int = SMALLEST_COHORT
    max_reveal: Reveal = Reveal.EVERY_ROUND
    max_share: float = DEFAULT_MAX_SHARE
    allow_loosening: bool = False
    allow_mixed_config: bool = False

    @property
    def one_config(self) -> bool:
        """Without a roster the server can isolate a node with invented ones anyway."""
        return self.roster is not None and not self.allow_mixed_config

    def admits(self, identity: bytes) -> bool:
        return self.roster is None or identity in self.roster

    def require_terms(self, terms: Terms) -> None:
        if terms.min_cohort < self.min_cohort:
            raise Refused(Reason.MIN_COHORT, f"{terms.min_cohort} is below {self.min_cohort}")
        # A sum is read once, as a final model is.
        reveal = Reveal.FINAL if terms.summing else terms.reveal
        if reveal.exceeds(self.max_reveal):
            raise Refused(Reason.REVEAL, f"{reveal} is looser than {self.max_reveal}")

    def require_admitted(self, identities: Collection[bytes]) -> None:
        if strangers := [identity.hex() for identity in identities if not self.admits(identity)]:
            raise Refused(Reason.ROSTER, ", ".join(strangers[:3]))

    def require_blinders(self, identities: Collection[bytes]) -> None:
        self.require_admitted(identities)
        if not identities or not self.blinders <= set(identities):
            raise Refused(Reason.BLINDERS)
