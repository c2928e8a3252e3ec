"""An EVM in this process: py-evm, with its database in one SQLite file.

Each transaction is a block, mined and stored in one SQLite transaction. Receipts and logs are
kept as they are mined, so no request replays the history. py-evm is archived, and only this module
imports it.
"""

import json
import secrets
import sqlite3
import time
from pathlib import Path
from typing import Any, cast

from eth.abc import BlockHeaderAPI, SignedTransactionAPI
from eth.chains.base import MiningChain
from eth.consensus.noproof import NoProofConsensus
from eth.db.atomic import AtomicDB
from eth.db.backends.base import BaseDB
from eth.vm.forks.cancun import CancunVM
from eth.vm.spoof import SpoofTransaction
from eth_typing import Address, BlockNumber
from eth_utils.exceptions import ValidationError
from eth_utils.hexadecimal import decode_hex, encode_hex

from flower_ppfl.chain.errors import RefusalError
from flower_ppfl.chain.node import ChainNode
from flower_ppfl.chain.sender import MOST_GAS
from flower_ppfl.core.database import Database

_GAS_LIMIT = 30_000_000
_SCHEMA = """
CREATE TABLE chain (id INTEGER NOT NULL);
CREATE TABLE state (key BLOB PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE receipts (hash TEXT PRIMARY KEY, receipt TEXT NOT NULL);
CREATE TABLE logs (block INTEGER, address TEXT, topic0 TEXT, topic1 TEXT, log TEXT);
CREATE INDEX logs_by_block ON logs (block)
"""


class _Store(BaseDB):
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    def __getitem__(self, key: bytes) -> bytes:
        row = self._execute("SELECT value FROM state WHERE key = ?", [key]).fetchone()
        if row is None:
            raise KeyError(key)
        return bytes(row[0])

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self._execute("INSERT OR REPLACE INTO state VALUES (?, ?)", [key, value])

    def __delitem__(self, key: bytes) -> None:
        self._execute("DELETE FROM state WHERE key = ?", [key])


class _Rules(CancunVM):
    """Cancun with free gas, and with blocks that bear the true time, however fast they come."""

    consensus_class = NoProofConsensus

    @classmethod
    def validate_header(cls, header: BlockHeaderAPI, parent_header: BlockHeaderAPI) -> None:
        """Accept a fee that stays at zero and a time that equals the parent's."""


class _Chain(MiningChain):
    vm_configuration = ((BlockNumber(0), _Rules),)

    def __init__(self, connection: sqlite3.Connection, chain_id: int) -> None:
        super().__init__(AtomicDB(_Store(connection)))
        self.chain_id = chain_id
        now = max(int(time.time()), self.get_canonical_head().timestamp)
        self.header = self.header.copy(timestamp=now, base_fee_per_gas=0, gas_limit=_GAS_LIMIT)


class EmbeddedNode(ChainNode):
    """The chain in this file, which is made, with a random chain id, if it is not there."""

    final_after = 0

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._database = Database(path, _SCHEMA)
        self.description = f"the embedded chain in {path.parent}"
        with self._database.reading() as connection:
            stored = connection.execute("SELECT id FROM chain").fetchone()
        self.chain_id = stored[0] if stored else self._begin_chain()

    def request(self, method: str, *params: Any) -> Any:
        if method == "eth_sendRawTransaction":
            with self._database.writing() as connection:
                return self._mine(connection, decode_hex(params[0]))
        with self._database.reading() as connection:
            return self._read(connection, method, *params)

    def _read(self, connection: sqlite3.Connection, method: str, *params: Any) -> Any:
        match method, params:
            case "eth_gasPrice", []:
                return "0x0"
            case "eth_estimateGas", _:
                return hex(MOST_GAS)  # Gas is free, and a trial would double the work.
            case "eth_getTransactionReceipt" | "eth_getTransactionByHash", [wanted]:
                query = "SELECT receipt FROM receipts WHERE hash = ?"
                row = connection.execute(query, [wanted]).fetchone()
                return row and json.loads(row[0]) | {"transactionHash": wanted}
            case "eth_getLogs", [{"address": [address], "fromBlock": first, "toBlock": last}]:
                query = "SELECT block, log FROM logs WHERE address = ? AND block BETWEEN ? AND ?"
                values = address.lower(), int(first, 16), int(last, 16)
                rows = connection.execute(f"{query} ORDER BY rowid", values)
                return [json.loads(log) | {"blockNumber": hex(block)} for block, log in rows]
        chain = _Chain(connection, self.chain_id)
        match method, params:
            case "eth_getBlockByNumber", [tag, False]:
                return _describe_block(chain, tag)
            case "eth_getTransactionCount", [address, _]:
                return hex(chain.get_vm().state.get_nonce(Address(decode_hex(address))))
            case "eth_getStorageAt", [address, slot, "latest"]:
                owner = Address(decode_hex(address))
                return hex(chain.get_vm().state.get_storage(owner, int(slot, 16)))
            case "eth_call", [call, "latest"]:
                return _call(chain, call)
        raise RefusalError(method, "the embedded chain does not support it")

    def _begin_chain(self) -> int:
        # Above the ids of public chains, and small enough for a JSON number.
        chain_id = 2**48 + secrets.randbits(48)
        genesis = _Rules.create_genesis_header(
            difficulty=0,
            gas_limit=_GAS_LIMIT,
            timestamp=int(time.time()),
            extra_data=chain_id.to_bytes(8),
            base_fee_per_gas=0,
        )
        with self._database.writing() as connection:
            connection.execute("INSERT INTO chain VALUES (?)", [chain_id])
            _Chain.get_chaindb_class()(AtomicDB(_Store(connection))).persist_header(genesis)
        return chain_id

    def _mine(self, connection: sqlite3.Connection, raw: bytes) -> str:
        chain = _Chain(connection, self.chain_id)
        transaction = _Rules.get_transaction_builder().decode(raw)
        try:
            if transaction.chain_id != self.chain_id:
                raise ValidationError("it was signed for another chain")
            result, (receipt,), (computation,) = chain.mine_all([transaction])
        except ValidationError as error:
            raise RefusalError("eth_sendRawTransaction", str(error)) from None
        number, name = result.imported_block.number, encode_hex(transaction.hash)
        logs = []
        for log in receipt.logs:
            topics = [encode_hex(topic.to_bytes(32)) for topic in log.topics]
            logs.append({"topics": topics, "data": encode_hex(log.data)})
            row = number, encode_hex(log.address), *[*topics, None, None][:2], json.dumps(logs[-1])
            connection.execute("INSERT INTO logs VALUES (?, ?, ?, ?, ?)", row)
        stored = {
            "blockNumber": hex(number),
            "status": hex(computation.is_success),
            "gasUsed": hex(receipt.gas_used),
            "logs": logs,
            "contractAddress": None
            if transaction.to
            else encode_hex(computation.msg.storage_address),
        }
        connection.execute("INSERT INTO receipts VALUES (?, ?)", [name, json.dumps(stored)])
        return name


def _describe_block(chain: _Chain, tag: str) -> dict[str, str] | None:
    head = chain.get_canonical_head().block_number
    if (number := head if tag == "latest" else int(tag, 16)) > head:
        return None
    header = chain.get_canonical_block_header_by_number(BlockNumber(number))
    return {"number": hex(number), "hash": encode_hex(header.hash), "gasLimit": hex(_GAS_LIMIT)}


def _call(chain: _Chain, call: dict[str, str]) -> str:
    state = chain.get_vm().state  # Nothing persists it.
    sender = Address(decode_hex(call.get("from", "00" * 20)))
    unsigned = _Rules.create_unsigned_transaction(
        nonce=state.get_nonce(sender),
        gas_price=0,
        gas=_GAS_LIMIT,
        to=Address(decode_hex(call.get("to", ""))),
        value=0,
        data=decode_hex(call["data"]),
    )
    spoofed = SpoofTransaction(unsigned, from_=sender)
    computation = state.apply_transaction(cast(SignedTransactionAPI, spoofed))
    if computation.is_error:
        raise RefusalError("eth_call", "execution reverted", computation.output)
    return encode_hex(computation.output)
