"""Offers, claims and receipts, and a node's part in them. It needs no gas and no chain node."""

import hmac
import struct
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Self

from flower_ppfl.chain import eip712
from flower_ppfl.chain.accounts import (
    SIGNATURE_BYTES,
    Signer,
    address_bytes,
    node_account,
    parse_address,
)
from flower_ppfl.core import storage
from flower_ppfl.errors import DataError, MalformedError

_OFFER = struct.Struct(">12sQ20s16sI")
_OFFER_TAG = b"ppfl-offer/1"
_CLAIM = struct.Struct(f">12s{_OFFER.size}sQI20s20sQ{SIGNATURE_BYTES}s")
# By the length of what follows: version 2 adds the fallback signature.
_CLAIM_TAGS = {0: b"ppfl-claim/1", SIGNATURE_BYTES: b"ppfl-claim/2"}
_CLAIM_TYPE = (
    "Claim(uint64 run,uint32 round,address account,address payee,uint64 dataSize,uint128 rate)"
)
_PAYOUT_KEY = "ppfl-payout-address"
_KIND, _VERSION = "receipt", 1


@dataclass(frozen=True)
class Offer:
    """Where a round is paid, and how much for a record, in the token's smallest unit."""

    chain_id: int
    contract: bytes
    rate: int
    earlier_rounds: int = 0
    """Those of earlier trainings in the same run, after which the chain numbers this one's."""

    def encode(self) -> bytes:
        rate = self.rate.to_bytes(16)
        return _OFFER.pack(_OFFER_TAG, self.chain_id, self.contract, rate, self.earlier_rounds)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if len(data) != _OFFER.size or not data.startswith(_OFFER_TAG):
            raise MalformedError("This is not an offer of contract rewards.")
        _, chain_id, contract, rate, earlier_rounds = _OFFER.unpack(data)
        return cls(chain_id, contract, int.from_bytes(rate), earlier_rounds)


@dataclass(frozen=True)
class Claim:
    """A node's request to be paid for one round. Only the contract checks its signature."""

    offer: Offer
    run_id: int
    server_round: int
    account: bytes
    payee: bytes
    data_size: int
    signature: bytes = b""
    fallback: bytes = b""
    """A signature of this claim for one record, as only the node can make a claim smaller."""

    def members(self) -> tuple[int, int, bytes, bytes, int, int]:
        """Return the contract's ``Claim`` struct."""
        who = self.account, self.payee
        return self.run_id, self.server_round, *who, self.data_size, self.offer.rate

    def signed_by(self, account: Signer) -> Self:
        return replace(self, signature=self._sign(account, self._hash()))

    def for_one_record(self) -> Self:
        return replace(self, data_size=1, signature=self.fallback, fallback=b"")

    def receipt_from(self, coordinator: Signer) -> "Receipt":
        struct_hash = eip712.hash_struct("Receipt(bytes32 claim)", self._hash())
        return Receipt(self, self._sign(coordinator, struct_hash))

    def encode(self) -> bytes:
        tag = _CLAIM_TAGS[len(self.fallback)]
        return _CLAIM.pack(tag, self.offer.encode(), *astuple(self)[1:-1]) + self.fallback

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if data[:12] != _CLAIM_TAGS.get(len(data) - _CLAIM.size):
            raise MalformedError("This is not a claim for contract rewards.")
        _, offer, *rest = _CLAIM.unpack_from(data)
        return replace(cls(Offer.decode(offer), *rest), fallback=data[_CLAIM.size :])

    def _hash(self) -> bytes:
        return eip712.hash_struct(_CLAIM_TYPE, *self.members())

    def _sign(self, account: Signer, struct_hash: bytes) -> bytes:
        where = self.offer.chain_id, self.offer.contract
        return account.sign(eip712.digest("RewardRegistry", "1", *where, struct_hash))


@dataclass(frozen=True)
class Receipt:
    """A coordinator's word that a claim's update entered the model. Anyone can present it."""

    claim: Claim
    signature: bytes

    def encode(self) -> bytes:
        return self.claim.encode() + self.signature

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(Claim.decode(data[:-SIGNATURE_BYTES]), data[-SIGNATURE_BYTES:])


class Claimant:
    """A training node's side of contract rewards."""

    def __init__(self, folder: Path, node_config: Mapping[str, object]) -> None:
        self._folder = folder
        self._account = node_account(folder)
        payout = node_config.get(_PAYOUT_KEY, self._account.address)
        self._payee = address_bytes(parse_address(payout, f"Node config {_PAYOUT_KEY}"))

    def account(self) -> bytes:
        """Return the node's address."""
        return address_bytes(self._account.address)

    def claim(self, offer: bytes, run_id: int, server_round: int, data_size: int) -> bytes:
        """Return a signed claim, or nothing if the offer comes from another scheme."""
        try:
            terms = Offer.decode(offer)
        except MalformedError:
            return b""
        server_round += terms.earlier_rounds
        if not (0 <= run_id < 2**64 and 0 <= server_round < 2**32):
            raise DataError("A claim needs a run id below 2^64, and a round below 2^32.")
        size = min(max(int(data_size), 1), 2**64 - 1)  # A weight may be any positive number.
        claim = Claim(terms, run_id, server_round, self.account(), self._payee, size)
        fallback = claim.for_one_record().signed_by(self._account).signature
        return replace(claim.signed_by(self._account), fallback=fallback).encode()

    def keep_receipt(self, receipt: bytes) -> None:
        """Store a receipt for a claim that this node made, and ignore anything else."""
        try:
            claim = Receipt.decode(receipt).claim
        except MalformedError:
            return
        offer = claim.offer
        name = f"{offer.chain_id}-{offer.contract.hex()}-{claim.run_id}-{claim.server_round}.json"
        path = self._folder / "receipts" / name
        # Signing is deterministic, so signing again shows whether the claim is ours.
        if hmac.compare_digest(claim.signed_by(self._account).signature, claim.signature):
            storage.write_document(path, _KIND, _VERSION, {"receipt": receipt.hex()}, replace=False)


def load_receipts(folder: Path) -> list[Receipt]:
    """Return the receipts that the node in this folder has kept."""
    receipts = []
    for path in sorted((folder / "receipts").glob("*.json")):
        document = storage.read_document(path, _KIND, _VERSION)
        try:
            receipts.append(Receipt.decode(bytes.fromhex(document["receipt"])))
        except (KeyError, TypeError, ValueError, MalformedError):
            raise storage.damaged(path, _KIND) from None
    return receipts
