"""Calls the incentive hook, and keeps whatever it does from harming a round."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from flower_ppfl.core.protocol.incentives import (
    MAX_ATTACHMENT_BYTES,
    Contribution,
    Incentives,
    Participant,
)
from flower_ppfl.core.protocol.server.directory import Directory
from flower_ppfl.core.protocol.server.link import Peer
from flower_ppfl.core.protocol.server.rounds import Tally
from flower_ppfl.logs import logger


@dataclass
class Rewarder:
    hook: Incentives | None
    directory: Directory

    def offer(self, run_id: int, server_round: int, selected: Sequence[Peer]) -> bytes:
        if self.hook is not None:
            with _contained("selected"):
                participants = [_participant(peer) for peer in selected]
                return _attachment(self.hook.selected(run_id, server_round, participants) or b"")
        return b""

    def finished(self, run_id: int, server_round: int, cohort: Sequence[Contribution]) -> None:
        if self.hook is not None:
            with _contained("finished"):
                receipts = self.hook.finished(run_id, server_round, cohort) or {}
                for identity, receipt in receipts.items():
                    if peer := self.directory.find(identity):
                        peer.receipts.append(_attachment(receipt))

    def deliver_receipts(self, timeout: float) -> None:
        """Make a trip for the receipts that no later request will carry."""
        self.directory.probe([peer for peer in self.directory.online if peer.receipts], timeout)

    def close(self) -> None:
        if self.hook is not None:
            with _contained("close"):
                self.hook.close()


def contributions(tally: Tally) -> tuple[Contribution, ...]:
    return tuple(
        Contribution(_participant(peer), upload.ticket.share.weight, upload.claim)
        for peer, upload in tally.uploads.items()
    )


def _participant(peer: Peer) -> Participant:
    return Participant(peer.node_id, peer.identity, peer.introduction.account)


def _attachment(value: object) -> bytes:
    if not isinstance(value, bytes) or len(value) > MAX_ATTACHMENT_BYTES:
        raise ValueError(f"An offer or a receipt must be at most {MAX_ATTACHMENT_BYTES} bytes.")
    return value


@contextmanager
def _contained(method: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception("The incentive hook's %s() failed. Training goes on.", method)
