"""Getting an account's transactions mined, over nodes that forget, lag and lose replies.

A transaction is signed and stored before any node sees it, and only that one, or the same one at
a higher fee, ever uses its nonce. Sending it again is therefore always safe, and any process with
the same key and home does so until it is mined.
"""

import json
import math
import re
import sqlite3
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from flower_ppfl.chain.accounts import Account
from flower_ppfl.chain.database import Database
from flower_ppfl.chain.errors import ChainError, DisplacedError, RefusalError, UnreachableError
from flower_ppfl.chain.keys import sign_transaction
from flower_ppfl.chain.node import Block, Mined, Node, to_hex
from flower_ppfl.core import storage

POLL_SECONDS = 0.5
_RESEND_SECONDS = 5.0
_OVERDUE_SECONDS = 60.0
_BATCH_GAS = 8_000_000
_IN_FLIGHT = 64
_KEPT = 512
_HARMLESS = re.compile("already|known transaction|nonce too low", re.IGNORECASE)
_SCHEMA = """
CREATE TABLE transactions (
    nonce INTEGER PRIMARY KEY, ticket TEXT UNIQUE, checked REAL, hashes TEXT, fields TEXT, raw TEXT
)
"""


class Sender:
    """An account that pays for gas. A transaction goes by its ticket, the hash it first had."""

    def __init__(self, node: Node, account: Account) -> None:
        self.account = account
        self.refusal = ""
        """Why a node turned away a transaction that was waiting at the last `push`, if one did."""
        self._node = node
        self._last_sent: dict[str, float] = {}
        self._refusals: dict[str, str] = {}

    def batch_size(self, gas_each: int) -> int:
        """Return how many items of this cost go into one transaction."""
        return max(1, min(self._node.head().gas_limit // 2, _BATCH_GAS) // gas_each)

    def send(self, to: str | None, data: bytes, least_gas: int = 0) -> str:
        """Store a transaction, offer it to a node and return its ticket, without waiting."""
        address, head = self.account.address, self._node.head()
        call = {"data": to_hex(data)} | ({"to": to} if to else {})
        estimate = self._node.number("eth_estimateGas", call | {"from": address})
        gas = min(max(estimate * 5 // 4, least_gas), head.gas_limit)
        fees = self._fees(head)
        cost = gas * max(fees.values())
        if cost and self._node.number("eth_getBalance", address, "latest") < cost:
            raise ChainError(f"{address} cannot pay for gas. Send it at least {cost} wei.")
        mined = self._count("latest")
        known = max(mined, self._count("pending"))
        with self._journal.writing() as journal:
            (last,) = journal.execute("SELECT max(nonce) FROM transactions").fetchone()
            nonce = known if last is None else max(known, last + 1)
            ticket = self._sign(journal, call | fees | {"gas": gas, "nonce": nonce})
            journal.execute("DELETE FROM transactions WHERE nonce < ?", [mined - _KEPT])
        with suppress(ChainError):  # It is stored, and whoever waits for it tries again.
            self.push()
        return ticket

    def push(self) -> None:
        """Offer the stored transactions that the chain lacks, such as those it has undone."""
        query = "SELECT nonce, ticket, checked FROM transactions WHERE nonce >= ? ORDER BY nonce"
        count = self._count("latest")
        with self._journal.reading() as journal:
            waiting = journal.execute(query, [count]).fetchall()
        if waiting and time.time() - waiting[0][2] > _OVERDUE_SECONDS:
            self._node.try_another()  # This one may have lost its peers.
            self._last_sent.clear()
        room = _IN_FLIGHT
        for nonce, ticket, checked in waiting:
            if time.time() - checked > _OVERDUE_SECONDS:
                self._unstick(nonce)
            if time.monotonic() - self._last_sent.get(ticket, -math.inf) >= _RESEND_SECONDS:
                self._offer(ticket)
            room -= not self._nonce_was_used(ticket)  # The count may be stale.
            if not room:
                break
        reasons = (self._refusals.get(ticket) for _, ticket, _ in waiting)
        self.refusal = next((text for text in reasons if text and not _HARMLESS.search(text)), "")

    def receipt(self, ticket: str) -> Mined | None:
        """Return the receipt that a transaction has now, or raise `DisplacedError`."""
        query = "SELECT nonce, hashes FROM transactions WHERE ticket = ?"
        with self._journal.reading() as journal:
            nonce, listed = journal.execute(query, [ticket]).fetchone() or (-1, ticket)
        names = listed.split()
        for name in names:
            if mined := self._node.receipt(name):
                self._last_sent.pop(ticket, None)
                self._refusals.pop(ticket, None)
                return mined
        used = self._nonce_was_used(ticket) or self._count("latest") > nonce
        if used and not any(self._node.request("eth_getTransactionByHash", n) for n in names):
            raise DisplacedError(
                f"Another transaction from {self.account.address} took the place of {ticket}. "
                "Give each machine its own key, and check the chain before you try again."
            )
        return None

    def wait(self, ticket: str, deadline: float) -> Mined:
        """Return a transaction's receipt, if it comes before `time.monotonic` reads `deadline`."""
        while True:
            try:
                if mined := self.receipt(ticket):
                    return mined
                self.push()
                trouble = self.refusal
            except (UnreachableError, RefusalError) as error:
                trouble = str(error)
            if time.monotonic() >= deadline:
                raise ChainError(
                    f"Transaction {ticket} is not mined yet{f' ({trouble})' if trouble else ''}. "
                    "It is stored and may still take effect, so look before you repeat it."
                )
            time.sleep(POLL_SECONDS)

    @cached_property
    def _journal(self) -> Database:
        # Development chains start afresh under the same id, but with another first block.
        chain = f"{self._node.chain_id}-{str(self._node.block_hash(0))[2:18]}"
        name = f"{chain}-{self.account.address}.sqlite"
        return Database(storage.home() / "transactions" / name, _SCHEMA)

    def _offer(self, ticket: str) -> None:
        query = "SELECT raw FROM transactions WHERE ticket = ?"
        with self._journal.reading() as journal:
            (raw,) = journal.execute(query, [ticket]).fetchone()
        try:
            self._node.request("eth_sendRawTransaction", raw)
            self._refusals.pop(ticket, None)
        except RefusalError as refusal:  # "Already known" is one, so only receipts decide.
            self._refusals[ticket] = refusal.reason
        self._last_sent[ticket] = time.monotonic()

    def _nonce_was_used(self, ticket: str) -> bool:
        return "nonce too low" in self._refusals.get(ticket, "").lower()

    def _count(self, tag: str) -> int:
        return self._node.number("eth_getTransactionCount", self.account.address, tag)

    def _fees(self, head: Block) -> dict[str, int]:
        price = self._node.number("eth_gasPrice")
        if head.base_fee is None:
            return {"gasPrice": price}
        tip = max(price - head.base_fee, 0)
        return {"maxFeePerGas": 2 * head.base_fee + tip, "maxPriorityFeePerGas": tip}

    def _sign(self, journal: sqlite3.Connection, fields: dict[str, Any]) -> str:
        """Store a transaction, or a dearer form of the one with its nonce, and return its hash."""
        name, raw = sign_transaction(self.account, fields | {"chainId": self._node.chain_id})
        journal.execute(
            "INSERT INTO transactions VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (nonce) DO UPDATE SET "
            "fields = excluded.fields, raw = excluded.raw, "
            "hashes = hashes || ' ' || excluded.hashes",
            [fields["nonce"], name, time.time(), name, json.dumps(fields), raw],
        )
        return name

    def _unstick(self, nonce: int) -> None:
        """Treat two causes of a long wait: a gap in the nonces, and a fee that is now too low."""
        fees, gap = self._fees(self._node.head()), self._count("pending")
        query = "SELECT fields FROM transactions WHERE nonce = ?"
        with self._journal.writing() as journal:
            if gap < nonce and not journal.execute(query, [gap]).fetchone():
                self._sign(journal, {"to": self.account.address, "gas": 21000, "nonce": gap} | fees)
            fields = json.loads(journal.execute(query, [nonce]).fetchone()[0])
            if fees.keys() <= fields.keys() and any(fees[key] > fields[key] for key in fees):
                # Nodes accept a replacement only if each fee is a tenth higher.
                raised = {key: max(fees[key], fields[key] * 9 // 8 + 1) for key in fees}
                self._sign(journal, fields | raised)
            touch = "UPDATE transactions SET checked = ? WHERE nonce = ?"
            journal.execute(touch, [time.time(), nonce])
