"""The client of ``RewardRegistry``."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation
from enum import IntEnum
from typing import Any

from web3.types import TxReceipt

from flower_ppfl.chain.accounts import keccak256
from flower_ppfl.chain.claims import Claim
from flower_ppfl.chain.contract import Contract
from flower_ppfl.chain.errors import RevertError
from flower_ppfl.chain.history import History, decode
from flower_ppfl.errors import ConfigError
from flower_ppfl.logs import logger

NO_CAP = 2**64 - 1

_CAPS_SLOT = 10
_DECIMALS = 18
_EXACT = Context(prec=100, traps=[Inexact, InvalidOperation])


class Skip(IntEnum):
    """Why the contract passed over a claim: its ``Reason``."""

    ALREADY_PAID = 0
    NOT_SELECTED = 1
    BAD_SIGNATURE = 2
    NO_PAYEE = 3


@dataclass(frozen=True)
class Participation:
    """An address that was selected for a round, and what it was paid if it finished."""

    run_id: int
    server_round: int
    account: str
    finished: bool = False
    payee: str | None = None
    data_size: int = 0
    tokens: Decimal = Decimal(0)
    latest_root: bytes | None = None


class RewardRegistry(Contract):
    """The token, and the record of who was selected and paid."""

    name = "RewardRegistry"
    first_block: int | None = None
    complete = True
    """Whether the last reading of events found them all."""

    def balances(self, others: Iterable[str] = ()) -> dict[str, Decimal]:
        """Return the tokens of each address that ever received any.

        The first release's contract lists no holders. If its events are pruned, try ``others``.
        """
        with suppress(RevertError):
            return {owner: to_tokens(units) for owner, units in self.pages("holders")}
        owners = [e["to"] for e in self.history() if e["event"] == "Transfer" and int(e["to"], 16)]
        owners += [] if self.complete else others
        return {owner: to_tokens(self.call("balanceOf", owner)) for owner in dict.fromkeys(owners)}

    def entries(self, run_id: int | None = None) -> list[Participation]:
        """Return each round's selected addresses, in the order of their selection."""
        found = {}
        for event in self.history():
            if "run" in event and run_id in (None, event["run"]):
                key, paid = (event["run"], event["round"], event["account"]), list[Any]()
                if event["event"] == "Paid":
                    root = bytes.fromhex(event["latestRoot"])
                    paid = [True, event["payee"], event["dataSize"], to_tokens(event["amount"])]
                    paid.append(root if any(root) else None)
                found[key] = Participation(*key, *paid)
        return list(found.values())

    def history(self) -> list[dict[str, Any]]:
        """Return the past events in order, and warn if some are missing."""
        # Some nodes answer that pruned blocks have no logs, which only this total shows up.
        minted = self.call("totalRedeemed") + self.call("totalSupply")
        events, whole = (history := History(self, self.first_block)).read()
        whole &= sum(event["amount"] for event in events if event["event"] == "Paid") >= minted
        if self.complete and not whole:
            logger.warning(
                "Some rounds are not listed, as the chain node lacks their logs. To see them, put "
                "the URL of a node that keeps all logs first, and delete %s.",
                history.path,
            )
        self.complete = whole
        return events

    def has_own_cap(self, account: bytes) -> bool:
        """``capOf`` cannot tell: it also counts the default cap, and what a node has anchored."""
        slot = int.from_bytes(keccak256(account.rjust(32, b"\0") + _CAPS_SLOT.to_bytes(32)))
        cap, is_set = divmod(int.from_bytes(self.node.eth.get_storage_at(self.address, slot)), 256)
        return bool(is_set) and cap < NO_CAP

    def skipped(self, mined: TxReceipt) -> dict[int, Skip]:
        """Return the claims that a transaction passed over, by their position in it."""
        topic = self.web3.events["Skipped"].topic
        logs = (log for log in mined["logs"] if log["topics"][0].to_0x_hex() == topic)
        return {e["position"]: Skip(e["reason"]) for e in (decode(self, log) for log in logs)}

    def is_paid(self, claim: Claim) -> bool:
        return bool(self.call("entry", claim.run_id, claim.server_round, claim.account)[1])


def to_tokens(units: int) -> Decimal:
    """Convert from the token's smallest unit, exactly."""
    return _EXACT.divide(units, 10**_DECIMALS)


def to_units(tokens: object, name: str) -> int:
    """Convert a positive number of tokens, which a user gave as ``name``, to the smallest unit."""
    try:
        amount = _EXACT.create_decimal(str(tokens))
        if 0 < amount <= 10**20:
            return int(_EXACT.to_integral_exact(_EXACT.scaleb(amount, _DECIMALS)))
    except DecimalException:
        pass
    raise ConfigError(
        f"{name} must be a number of tokens above 0 and up to 1e20, with at most {_DECIMALS} "
        f"decimals, and not {tokens!r}."
    )
