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

from web3.exceptions import TransactionNotFound
from web3.types import BlockData, BlockIdentifier, TxParams, TxReceipt

from flower_ppfl.chain.accounts import Signer
from flower_ppfl.chain.errors import ChainError, DisplacedError, RefusalError, UnreachableError
from flower_ppfl.chain.node import ChainNode
from flower_ppfl.core import storage
from flower_ppfl.core.database import Database

TIMEOUT_SECONDS = 300.0
MOST_GAS = 12_000_000  # With its margin, under the 2^24 that EIP-7825 allows a transaction.
POLL_SECONDS = 0.5
_RESEND_SECONDS = 5.0
_OVERDUE_SECONDS = 60.0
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

    def __init__(self, node: ChainNode, account: Signer) -> None:
        self.account = account
        self.refusal = ""
        """Why a node turned away a transaction that was waiting at the last `push`, if one did."""
        self.node = node
        self._last_sent: dict[str, float] = {}
        self._refusals: dict[str, str] = {}

    def send(self, call: TxParams) -> str:
        """Store a transaction, offer it to a node and return its ticket, without waiting."""
        address, head = self.account.address, self.node.eth.get_block("latest")
        estimate = self.node.eth.estimate_gas({**call, "from": address})
        # A transaction that needs most of a block may wait long, but a contract cannot be split.
        if "to" in call and estimate > min(head["gasLimit"] // 2, MOST_GAS):
            raise RefusalError("eth_estimateGas", f"{estimate} gas is too much for its blocks")
        gas = min(estimate * 5 // 4, head["gasLimit"])
        fees = self._fees(head)
        cost = gas * max(fees.values())
        if cost and self.node.eth.get_balance(address) < cost:
            raise ChainError(f"{address} cannot pay for gas. Send it at least {cost} wei.")
        mined = self._count("latest")
        known = max(mined, self._count("pending"))
        with self._journal.writing() as journal:
            (last,) = journal.execute("SELECT max(nonce) FROM transactions").fetchone()
            nonce = known if last is None else max(known, last + 1)
            ticket = self._sign(journal, {**call, **fees, "gas": gas, "nonce": nonce})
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
            self.node.try_another()  # This one may have lost its peers.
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

    def receipt(self, ticket: str) -> TxReceipt | None:
        """Return the receipt that a transaction has now, or raise `DisplacedError`."""
        query = "SELECT nonce, hashes FROM transactions WHERE ticket = ?"
        with self._journal.reading() as journal:
            nonce, listed = journal.execute(query, [ticket]).fetchone() or (-1, ticket)
        names: list[Any] = listed.split()
        for name in names:
            with suppress(TransactionNotFound):
                if (mined := self.node.eth.get_transaction_receipt(name))["blockNumber"]:
                    self._last_sent.pop(ticket, None)
                    self._refusals.pop(ticket, None)
                    return mined
        used = self._nonce_was_used(ticket) or self._count("latest") > nonce
        if used and not any(self.node.request("eth_getTransactionByHash", n) for n in names):
            raise DisplacedError(
                f"Another transaction from {self.account.address} took the place of {ticket}. "
                "Give each machine its own key, and check the chain before you try again."
            )
        return None

    def wait(self, ticket: str, timeout: float = TIMEOUT_SECONDS) -> TxReceipt:
        """Return a transaction's receipt, if it comes within this many seconds."""
        deadline = time.monotonic() + timeout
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
        name = f"{self.node.chain_name}-{self.account.address}.sqlite"
        return Database(storage.home() / "transactions" / name, _SCHEMA)

    def _offer(self, ticket: str) -> None:
        query = "SELECT raw FROM transactions WHERE ticket = ?"
        with self._journal.reading() as journal:
            (raw,) = journal.execute(query, [ticket]).fetchone()
        try:
            self.node.request("eth_sendRawTransaction", raw)
            self._refusals.pop(ticket, None)
        except RefusalError as refusal:  # "Already known" is one, so only receipts decide.
            self._refusals[ticket] = refusal.reason
        self._last_sent[ticket] = time.monotonic()

    def _nonce_was_used(self, ticket: str) -> bool:
        return "nonce too low" in self._refusals.get(ticket, "").lower()

    def _count(self, tag: BlockIdentifier) -> int:
        return self.node.eth.get_transaction_count(self.account.address, tag)

    def _fees(self, head: BlockData) -> dict[str, int]:
        price, base = self.node.eth.gas_price, head.get("baseFeePerGas")
        if base is None:
            return {"gasPrice": price}
        tip = max(price - base, 0)
        return {"maxFeePerGas": 2 * base + tip, "maxPriorityFeePerGas": tip}

    def _sign(self, journal: sqlite3.Connection, fields: dict[str, Any]) -> str:
        """Store a transaction, or a dearer form of the one with its nonce, and return its hash."""
        whole = fields | {"chainId": self.node.chain_id}
        signed = self.node.eth.account.sign_transaction(whole, self.account.secret())
        name, raw = signed.hash.to_0x_hex(), signed.raw_transaction.to_0x_hex()
        journal.execute(
            "INSERT INTO transactions VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (nonce) DO UPDATE SET "
            "fields = excluded.fields, raw = excluded.raw, "
            "hashes = hashes || ' ' || excluded.hashes",
            [fields["nonce"], name, time.time(), name, json.dumps(fields), raw],
        )
        return str(name)

    def _unstick(self, nonce: int) -> None:
        """Treat two causes of a long wait: a gap in the nonces, and a fee that is now too low."""
        fees, gap = self._fees(self.node.eth.get_block("latest")), self._count("pending")
        query = "SELECT fields FROM transactions WHERE nonce = ?"
        with self._journal.writing() as journal:
            if gap < nonce and not journal.execute(query, [gap]).fetchone():
                nothing: TxParams = {"to": self.account.address}
                gas = self.node.eth.estimate_gas({**nothing, "from": self.account.address})
                self._sign(journal, {**nothing, **fees, "gas": gas, "nonce": gap})
            fields = json.loads(journal.execute(query, [nonce]).fetchone()[0])
            if fees.keys() <= fields.keys() and any(fees[key] > fields[key] for key in fees):
                # Nodes accept a replacement only if each fee is a tenth higher.
                raised = {key: max(fees[key], fields[key] * 9 // 8 + 1) for key in fees}
                self._sign(journal, fields | raised)
            touch = "UPDATE transactions SET checked = ? WHERE nonce = ?"
            journal.execute(touch, [time.time(), nonce])
