"""Carries an outbox to the chain.

The relay sends everything at least once, and the contract pays a claim at most once. A crash at
any point can therefore cost some gas, but never a reward.
"""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from flower_ppfl.chain.connection import Chain
from flower_ppfl.chain.errors import ChainError, DisplacedError, RevertError
from flower_ppfl.chain.node import Block
from flower_ppfl.chain.outbox import Backlog, Outbox
from flower_ppfl.chain.rewards import CLAIM_GAS, SELECTION_GAS
from flower_ppfl.chain.sender import POLL_SECONDS
from flower_ppfl.core import storage
from flower_ppfl.logs import logger

_Item = TypeVar("_Item")


def outbox_path(chain: Chain) -> Path:
    return storage.server_folder() / "outbox" / f"{chain.chain_id}-{chain.rewards.address}.sqlite"


class Relay:
    """This server's outbox for a chain, and the key that sends it."""

    def __init__(self, chain: Chain) -> None:
        self.sender = chain.operator()
        self.outbox = Outbox(outbox_path(chain))
        self._node = chain.node
        self._rewards = chain.rewards
        self._checked: Block | None = None
        self._problem = ""

    def advance(self) -> Backlog:
        """Do all that needs no waiting, and return what the chain still lacks."""
        with storage.locked(self.outbox.path):
            self._follow()
            if self._send():
                self._follow()
            backlog = self.outbox.backlog()
        if not backlog:
            self._problem = ""
        elif self.sender.refusal:
            self.report(f"The chain node turned a transaction away: {self.sender.refusal}")
        return backlog

    def settle(self, timeout: float) -> bool:
        """Work until the chain lacks nothing or time runs out, and return whether it is done."""
        deadline, pause = time.monotonic() + timeout, POLL_SECONDS
        while True:
            try:
                if not self.advance():
                    return True
                pause = POLL_SECONDS
            except ChainError as error:
                self.report(str(error))
                pause *= 2  # A transaction that fails still costs gas.
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            time.sleep(min(pause, left))

    def report(self, problem: str) -> None:
        """Log what delays payment, unless it is the same as last time."""
        if problem != self._problem:
            logger.warning("Rewards are delayed, and none is lost. %s", problem)
        self._problem = problem

    def _send(self) -> bool:
        """Nonces keep selections ahead of their claims, so neither waits for a block."""
        selections, claims = self.outbox.unsent()
        for selection in selections:
            for items, accounts in self._batches(selection.accounts, SELECTION_GAS):
                key = selection.run_id, selection.server_round
                ticket = self._rewards.send_selection(self.sender, *key, accounts)
                self.outbox.mark_sent(items, ticket)
        if claims:
            for items, batch in self._batches(claims, CLAIM_GAS):
                self.outbox.mark_sent(items, self._rewards.send_claims(self.sender, batch))
        return bool(selections or claims)

    def _batches(
        self, items: Mapping[int, _Item], gas_each: int
    ) -> Iterator[tuple[list[int], list[_Item]]]:
        ids, size = list(items), self.sender.batch_size(gas_each)
        for first in range(0, len(ids), size):
            batch = ids[first : first + size]
            yield batch, [items[item] for item in batch]

    def _follow(self) -> None:
        """Bring the outbox into line with the chain as it is now."""
        tickets = self.outbox.open_tickets()
        if not tickets:
            return
        head, checked = self._node.head(), self._checked
        # While the last head that we saw stands, so does every receipt up to it.
        unchanged = checked and self._node.block_hash(checked.number) == checked.hash
        sure_until = checked.number if checked and unchanged else -1
        failed = None
        for ticket, block in tickets.items():
            if block is None or block > sure_until:
                try:
                    block = self._look_up(ticket, was_mined=block is not None)
                except RevertError as error:
                    block, failed = None, error
            if block is not None and head.number - block >= self._node.final_after:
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
        if not mined.succeeded:
            self.outbox.mark_failed(ticket)
            self._rewards.require_coordinator(self.sender.account.address)
            raise RevertError(f"Transaction {mined.hash} was mined and failed, so it paid nothing.")
        self.outbox.mark_mined(ticket, mined.block, self._rewards.skipped(mined))
        return mined.block
