"""The hook through which a run tells an incentive scheme who was asked and who contributed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

MAX_ATTACHMENT_BYTES = 4096


@dataclass(frozen=True)
class Participant:
    """A node that was selected for a round."""

    node_id: int
    identity: bytes
    """Its Ed25519 public key, which stays the same from run to run."""
    account: bytes
    """Where it wants to be paid; empty if it did not say. Signed by the node, but not checked."""


@dataclass(frozen=True)
class Contribution:
    """A node whose update entered the model."""

    participant: Participant
    weight: float
    claim: bytes
    """Its answer to the round's offer; empty if there was none. Signed, but not checked."""


class Incentives(Protocol):
    """What ``incentives=`` accepts. An error in any method is logged, and training goes on."""

    def selected(
        self, run_id: int, server_round: int, participants: Sequence[Participant]
    ) -> bytes | None:
        """Hear who will be asked to train, and return an offer for them, if any.

        A round that is repeated calls this again, perhaps with other participants.
        """

    def finished(
        self, run_id: int, server_round: int, cohort: Sequence[Contribution]
    ) -> Mapping[bytes, bytes] | None:
        """Hear whose updates entered the model, and return receipts by identity, if any.

        The cohort is empty if the round failed. The call comes once a node has verified the
        round's sum. After a crash, the run that resumes may repeat it with the same arguments.
        """

    def close(self) -> None:
        """Hear that the run is over, whether or not it succeeded."""
