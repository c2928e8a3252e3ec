"""Carries an outbox to the chain.

The relay sends everything at least once, and the contract pays a claim at most once. A crash at
any point can therefore cost some gas, but never a reward.
"""

import math
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from eth_utils.address import to_checksum_address
from web3.types import BlockData

from flower_ppfl.chain.claims import Claim
from flower_ppfl.chain.connection import Chain
from flower_ppfl.chain.errors import DisplacedError, RevertError
from flower_ppfl.chain.outbox import Backlog, Outbox
from flower_ppfl.chain.sender import POLL_SECONDS
from flower_ppfl.core import storage
from flower_ppfl.errors import PpflError
from flower_ppfl.logs import logger

LONGEST_PAUSE = 30.0


def outbox_path(chain: Chain) -> Path:
    return storage.server_folder() / "outbox" / f"{chain.chain_id}-{chain.rewards.address}.sqlite"


class Relay:
    """This server's outbox for a chain, and the key that sends it."""

    def __init__(self, chain: Chain) -> None:
        self.sender = chain.operator()
        self.outbox = Outbox(outbox_path(chain))
        self._node = chain.node
        self._rewards = chain.rewards
        self._checked: BlockData | None = None
        self._problem = ""
        self._uncapped: set[bytes] = set()

    def advance(self) -> Backlog:
        """Do all that needs no waiting, and return what the chain still lacks."""
        with storage.locked(self.outbox.path):
            self._follow()
            for send in (self._send_selections, self._send_claims):
                if send():
                    self._follow()
            backlog = self.outbox.backlog()
        if not backlog:
            self._problem = ""
        elif self.sender.refusal:
            self._report(f"The chain node turned a transaction away: {self.sender.refusal}")
        return backlog

    def settle(self, timeout: float, tries: float = math.inf) -> bool:
        """Work until all is mined, or time or failed tries run out. Return whether it is done."""
        deadline, pause = time.monotonic() + timeout, POLL_SECONDS
        while True:
            try:
                if not self.advance():
                    return True
                pause = POLL_SECONDS
            except Exception as error:  # Whatever a node answers, the outbox must get another try.
                self._report(str(error) if isinstance(error, PpflError) else repr(error))
                pause, tries = min(2 * pause, LONGEST_PAUSE), tries - 1  # A failure may cost gas.
            if not tries or (left := deadline - time.monotonic()) <= 0:
                return False
            time.sleep(min(pause, left))

    def _report(self, problem: str) -> None:
        """Log what delays payment, unless it is the same as last time."""
        if problem != self._problem:
            logger.warning("Rewards are delayed, and none is lost. %s", problem)
        self._problem = problem

    def _send_selections(self) -> bool:
        selections = self.outbox.unsent_selections()
        for _, members in groupby(selections, key=lambda selection: selection[1:3]):
            self._send("select", list(members), lambda b: (*b[0][1:3], [row[3] for row in b]))
        return bool(selections)

    def _send_claims(self) -> bool:
        """A claim waits for its selection, or a node would estimate the gas for skipping it."""
        claims = [(item, self._payable(claim)) for item, claim in self.outbox.unsent_claims()]
        self._send(
            "pay", claims, lambda b: ([c.members() for _, c in b], [c.signature for _, c in b])
        )
        return bool(claims)

    def _send(self, function: str, rows: Sequence[Any], arguments: Callable[..., Any]) -> None:
        for batch, ticket in self._rewards.send_batches(self.sender, function, rows, arguments):
            self.outbox.mark_sent((row[0] for row in batch), ticket)

    def _payable(self, claim: Claim) -> Claim:
        """A claim above its weight goes to the contract only if a cap will limit it there."""
        if not claim.fallback or self._rewards.has_own_cap(claim.account):
            return claim
        if claim.account not in self._uncapped:
            self._uncapped.add(claim.account)
            logger.warning(
                "A claim for %s records is above its weight in the model, so it is paid for 1. "
                "Under update noise every weight is 1, and a public size needs a cap. If you "
                "trust the node, run: flower-ppfl chain cap SIZE %s",
                claim.data_size,
                to_checksum_address(claim.account),
            )
        return claim.for_one_record()

    def _follow(self) -> None:
        """Bring the outbox into line with the chain as it is now."""
        tickets = self.outbox.open_tickets()
        if not tickets:
            return
        head, checked = self._node.eth.get_block("latest"), self._checked
        # While the last head that we saw stands, so does every receipt up to it.
        unchanged = checked and self._node.block_hash(checked["number"]) == checked["hash"].hex()
        sure_until = checked["number"] if checked and unchanged else -1
        failed = None
        for ticket, block in tickets.items():
            if block is None or block > sure_until:
                try:
                    block = self._look_up(ticket, was_mined=block is not None)
                except RevertError as error:
                    block, failed = None, error
            if block is not None and head["number"] - block >= self._node.final_after:
                self.outbox.mark_final(ticket)
        self._checked = head
        if self.outbox.backlog():
            self.sender.push()
        if failed:
            raise failed

    def _look_up(self, ticket: str, *, was_mined: bool) -> int | None:
        try:
            mined = self.sender.receipt(ticket)
        except DisplacedError:
            self.outbox.mark_failed(ticket)
            return None
        if mined is None:
            if was_mined:
                self.outbox.mark_undone(ticket)
            return None
        if not mined["status"]:
            self.outbox.mark_failed(ticket)
            self._rewards.call(
                "pay", [], [], caller=self.sender.account.address
            )  # Names a lost role.
            raise RevertError(f"Transaction {ticket} was mined and failed, so it paid nothing.")
        self.outbox.mark_mined(ticket, mined["blockNumber"], self._rewards.skipped(mined))
        return mined["blockNumber"]
