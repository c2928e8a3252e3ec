"""A contract's events, kept on disk so that each block is read once.

The newest blocks may yet be reorganised, so they are read again each time. The hash of the last
block before them shows whether all the earlier ones still stand.
"""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

from web3.types import LogReceipt

from flower_ppfl.chain.contract import Contract
from flower_ppfl.chain.errors import ChainError, RateLimitError, RefusalError, UnreachableError
from flower_ppfl.core import storage
from flower_ppfl.core.database import Database

_WIDEST = 2**20
_WIDEN_AFTER = 8
# A gap starts at a block whose logs no node would give. It is tried again once `asked` differs.
_SCHEMA = """
CREATE TABLE progress (first INTEGER, next INTEGER, safe INTEGER, hash TEXT);
CREATE TABLE events (block INTEGER, event TEXT);
CREATE TABLE gaps (block INTEGER, asked TEXT);
CREATE INDEX events_by_block ON events (block)
"""


def decode(contract: Contract, log: LogReceipt) -> dict[str, Any]:
    """Return a log's values, with its name as ``event``."""
    event = contract.events[log["topics"][0].to_0x_hex()]
    # The embedded chain stores no positions or hashes, which web3 only copies.
    return {"event": event.name, **event.process_log(defaultdict(int, log))["args"]}


class History:
    """What has been read of one contract. ``first_block`` is that of its deployment, if known."""

    def __init__(self, contract: Contract, first_block: int | None) -> None:
        self._contract, self._node, self._first_block = contract, contract.node, first_block
        self.path = storage.home() / "events" / f"{self._node.chain_name}-{contract.address}.sqlite"
        self._database = Database(self.path, _SCHEMA)
        self._asked = f"{self._node.description} {date.today()}"

    def read(self) -> tuple[list[dict[str, Any]], bool]:
        """Return the events in order, with bytes in hex, and whether no block was refused."""
        with storage.locked(self.path):
            head = self._node.eth.get_block("latest")["number"]
            for first, end, logs in self._ranges(self._rewind(head), head):
                events = [(log["blockNumber"], decode(self._contract, log)) for log in logs or []]
                rows = [(block, json.dumps(event, default=bytes.hex)) for block, event in events]
                with self._database.writing() as database:
                    database.executemany("INSERT INTO events VALUES (?, ?)", rows)
                    database.execute("UPDATE progress SET next = ?", [end])
                    if logs is None:
                        database.execute("INSERT INTO gaps VALUES (?, ?)", [first, self._asked])
            with self._database.reading() as database:
                stored = database.execute("SELECT event FROM events ORDER BY rowid")
                whole = not database.execute("SELECT 1 FROM gaps").fetchone()
                return [json.loads(event) for (event,) in stored], whole

    def _rewind(self, head: int) -> int:
        """Forget what may have changed, and return the block to go on from."""
        with self._database.reading() as database:
            progress = database.execute("SELECT * FROM progress").fetchone()
            gaps = database.execute("SELECT block FROM gaps WHERE asked != ?", [self._asked])
            old_gaps = [block for (block,) in gaps]
        first, start, safe, known = progress or (self._first_block or self._find(head), 0, 0, None)
        if safe > head and self._node.final_after:
            raise ChainError(f"The chain node is behind {self.path}. Check that it is in sync.")
        with suppress(RefusalError):  # A pruned block is too old to change.
            if safe > head or self._node.block_hash(safe) not in (known, None):
                start = 0
        first = self._first_block or first
        start = max(first, min(start, safe + 1, *filter(self._answers, old_gaps)))
        safe = max(head - self._node.final_after, 0)
        progress = first, start, safe, self._node.block_hash(safe)
        with self._database.writing() as database:
            database.execute("DELETE FROM events WHERE block >= ?", [start])
            database.execute("DELETE FROM gaps WHERE block >= ?", [start])
            database.execute(
                "REPLACE INTO progress (rowid, first, next, safe, hash) VALUES (1, ?, ?, ?, ?)",
                progress,
            )
        return int(start)

    def _ranges(self, first: int, last: int) -> Iterator[tuple[int, int, list[LogReceipt] | None]]:
        """Yield ranges as wide as the node allows, and their logs, or None if those are pruned."""
        span, successes = _WIDEST, 0
        while first <= last:
            span = min(span, last + 1 - first)
            try:
                end, logs = first + span, self._logs(first, first + span - 1)
            except (RefusalError, UnreachableError) as error:
                refused = isinstance(error, RefusalError)
                if isinstance(error, RateLimitError) or (span == 1 and not refused):
                    raise
                if span > 1:  # Each timeout is a long wait, so it narrows the range faster.
                    span, successes = max(span // (2 if refused else 8), 1), 0
                elif pruned := bisect_left(range(first, last + 1), True, key=self._answers):
                    yield first, first + pruned, None
                    first, span = first + pruned, _WIDEST
            else:
                yield first, end, logs
                first, successes = end, successes + 1
                span *= 1 if successes % _WIDEN_AFTER else 2

    def _logs(self, first: int, last: int) -> list[LogReceipt]:
        address = self._contract.address
        return self._node.eth.get_logs({"address": address, "fromBlock": first, "toBlock": last})

    def _answers(self, block: int) -> bool:
        with suppress(RefusalError):
            return self._logs(block, block) is not None
        return False

    def _find(self, head: int) -> int:
        """Find the deployment's block, or an earlier one. The contract's own word may be wrong."""
        stated, address = int(self._contract.call("firstBlock")), self._contract.address
        with suppress(RefusalError):
            logs = self._logs(stated, stated) if stated <= head else []
            if [decode(self._contract, log)["event"] for log in logs[:2]] == ["RoleGranted"] * 2:
                return stated
        with suppress(RefusalError):  # Only an archive node has old state.
            code = self._node.eth.get_code
            return bisect_left(range(head), True, key=lambda block: bool(code(address, block)))
        return 0
