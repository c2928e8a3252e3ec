"""The hook through which a run tells an incentive scheme who was asked and who contributed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from flower_ppfl.core.protocol.messages import MAX_ATTACHMENT_BYTES
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.rounds import Round
from flower_ppfl.logs import logger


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
        """Hear who will be asked to train, and return an offer for them, if any."""

    def finished(
        self, run_id: int, server_round: int, cohort: Sequence[Contribution]
    ) -> Mapping[bytes, bytes] | None:
        """Hear whose updates entered the model, and return receipts by identity, if any.

        The cohort is empty if the round failed. The call comes once a node has verified the
        round's sum. After a crash, the run that resumes may repeat it with the same arguments.
        """

    def close(self) -> None:
        """Hear that the run is over, whether or not it succeeded."""


@dataclass
class GuardedHook:
    """Turns the hook's calls into the protocol's attachments, and keeps its errors from a round."""

    hook: Incentives | None

    def offer(self, run_id: int, server_round: int, peers: Sequence[Peer]) -> bytes:
        if self.hook is not None:
            with _logged("selected"):
                participants = [
                    Participant(p.node_id, p.identity, p.hello.attachment) for p in peers
                ]
                return _attachment(self.hook.selected(run_id, server_round, participants) or b"")
        return b""

    def receipts(self, decided: Round) -> dict[bytes, bytes]:
        if self.hook is not None:
            with _logged("finished"):
                cohort = tuple(
                    Contribution(
                        Participant(c.node_id, c.identity, c.greeting), c.weight, c.attachment
                    )
                    for c in decided.cohort
                    if not decided.problem
                )
                receipts = self.hook.finished(decided.run_id, decided.number, cohort) or {}
                return {identity: _attachment(receipt) for identity, receipt in receipts.items()}
        return {}

    def close(self) -> None:
        if self.hook is not None:
            with _logged("close"):
                self.hook.close()


def _attachment(value: object) -> bytes:
    if not isinstance(value, bytes) or len(value) > MAX_ATTACHMENT_BYTES:
        raise ValueError(f"An offer or a receipt must be at most {MAX_ATTACHMENT_BYTES} bytes.")
    return value


@contextmanager
def _logged(method: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception("The incentive hook's %s() failed. Training goes on.", method)
