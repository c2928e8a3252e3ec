"""The client of ``RootRegistry``."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flower_ppfl.chain import eip712
from flower_ppfl.chain.accounts import Signer, address_bytes, keccak256, parse_address
from flower_ppfl.chain.contract import BATCH, Contract
from flower_ppfl.chain.errors import ChainError, DisplacedError, RevertError
from flower_ppfl.chain.node import ChainNode
from flower_ppfl.chain.sender import TIMEOUT_SECONDS, Sender
from flower_ppfl.errors import DataError, VerificationError

_MEMBERS = "bytes32 root", "int64 start", "int64 end", "uint64 count", "uint64 readings"


@dataclass(frozen=True)
class Anchor:
    """The Merkle root of ``count`` records from the period ``[start, end)``, in Unix seconds."""

    root: bytes
    start: int
    end: int
    count: int
    time: int = 0
    """When it was anchored, by the chain's clock. It is ignored on the way in."""
    readings: int | None = None
    """What it adds to the count that ``anchored-only`` pays for. None stands for ``count``."""

    def members(self) -> tuple[bytes, int, int, int, int]:
        """Return the contract's ``Anchor`` struct."""
        readings = self.count if self.readings is None else self.readings
        counted = 0 < self.count < 2**64 and 0 <= readings < 2**64
        if not (counted and -(2**39) <= self.start < self.end < 2**39):
            raise DataError("An anchor needs at least one record, and a start before its end.")
        return (
            _hash_bytes(self.root),
            int(self.start),
            int(self.end),
            int(self.count),
            int(readings),
        )


class RootRegistry(Contract):
    """Each organisation's anchors. An anchor is known by its organisation and its root."""

    name = "RootRegistry"

    def __init__(
        self, node: ChainNode, address: str, sender_for: Callable[[Signer], Sender]
    ) -> None:
        """``sender_for`` gives the sender that pays the gas for an organisation."""
        super().__init__(node, address)
        self._sender_for = sender_for

    def gas(self, count: int) -> int:
        """Return about how much gas appending this many roots takes, as measured on Anvil."""
        return 53_000 * count + 40_000 * -(-count // BATCH)

    def append(
        self, account: Signer, anchors: Sequence[Anchor], *, timeout: float = TIMEOUT_SECONDS
    ) -> None:
        """Anchor those roots that are not there yet, and wait until they are.

        After a crash or an error, call it again with the same anchors. ``timeout`` is the longest
        wait for any one transaction.
        """
        sender = self._sender_for(account)
        wanted = [anchor.members()[: self._members] for anchor in anchors]

        def signed(batch: Sequence[Any]) -> tuple[Any, ...]:
            return account.address, batch, account.sign(self.digest(batch))

        for _ in range(3):
            with suppress(DisplacedError):
                for batch, ticket in list(self.send_batches(sender, "append", wanted, signed)):
                    self.confirm(sender, ticket, "append", *signed(batch), timeout=timeout)
                return
        raise ChainError(
            f"Other transactions from {sender.account.address} keep displacing these anchors. "
            "Give each machine its own key."
        )

    def anchors(self, organisation: str) -> list[Anchor]:
        """Return an organisation's anchors, oldest first."""
        address, kept = parse_address(organisation), self._members
        return [Anchor(root, *details[:kept]) for root, details in self.pages("anchors", address)]

    def verify(
        self,
        organisation: str,
        root: bytes | str,
        leaf_hash: bytes | str,
        index: int,
        proof: Sequence[bytes | str],
    ) -> None:
        """Have the contract check an inclusion proof against an anchored root and its count."""
        address = parse_address(organisation)
        try:
            if not 0 <= index < 2**64 or len(proof) > 64:
                raise DataError("No tree has such an index, or a proof so long.")
            hashes = _hash_bytes(root), _hash_bytes(leaf_hash)
            self.call("verify", address, *hashes, index, [_hash_bytes(step) for step in proof])
        except DataError as error:
            raise VerificationError(f"The proof is malformed. {error}") from None
        except RevertError as error:
            if error.name == "UnknownRoot":
                shown = f"0x{_hash_bytes(root).hex()}"
                raise VerificationError(f"{address} has not anchored the root {shown}.") from None
            if error.name == "InvalidProof":
                raise VerificationError("The proof does not lead to the anchored root.") from None
            raise

    def digest(self, batch: Sequence[Any]) -> bytes:
        """Return what an organisation signs to have these anchors added."""
        kind = f"Anchor({','.join(_MEMBERS[: self._members])})"
        hashes = b"".join(eip712.hash_struct(kind, *anchor) for anchor in batch)
        whole = eip712.hash_struct(f"Batch(Anchor[] anchors){kind}", keccak256(hashes))
        where = self.node.chain_id, address_bytes(self.address)
        return eip712.digest(self.name, self.version, *where, whole)

    @cached_property
    def _members(self) -> int:
        """How many an anchor has. Version 1 lacks ``readings``, so its ABI loses that too."""
        if self.version != "1":
            return len(_MEMBERS)
        abi = self.compiled()["abi"]
        for field in (f for item in abi for f in item["inputs"] + item.get("outputs", [])):
            if "components" in field:
                field["components"].pop()
        self.web3 = self.node.eth.contract(self.address, abi=abi)
        return len(_MEMBERS) - 1


def _hash_bytes(value: bytes | str) -> bytes:
    with suppress(ValueError):
        raw = bytes.fromhex(value.lower().removeprefix("0x")) if isinstance(value, str) else value
        if len(raw) == 32:
            return bytes(raw)
    raise DataError("A hash must be 32 bytes, or 64 hex digits with or without 0x.")
