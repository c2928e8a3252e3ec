"""A deployed contract."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.resources import files
from typing import Any, ClassVar

from eth_abi.exceptions import DecodingError
from eth_utils.abi import filter_abi_by_type, function_abi_to_4byte_selector, get_abi_input_types
from web3 import contract
from web3.exceptions import BadFunctionCallOutput
from web3.types import TxParams, TxReceipt

from flower_ppfl.chain.accounts import keccak256, parse_address
from flower_ppfl.chain.errors import ChainError, RefusalError, RevertError, SlowNodeError
from flower_ppfl.chain.node import ChainNode
from flower_ppfl.chain.sender import TIMEOUT_SECONDS, Sender

BATCH = 100
ROLES = {
    "admin": bytes(32),
    "coordinator": keccak256(b"COORDINATOR_ROLE"),
    "member": keccak256(b"MEMBER_ROLE"),
}
_PAGE = 500
# Each timeout is a long wait, so it shrinks a batch or a page by more than a refusal does.
_SHRINK_ON_TIMEOUT = 4


class Contract:
    """Calls and transactions. A revert becomes a `RevertError` that says why."""

    name: ClassVar[str]

    def __init__(self, node: ChainNode, address: str) -> None:
        self.node = node
        self.address = parse_address(address)
        self.web3: contract.Contract = node.eth.contract(self.address, **self.compiled())
        self.events = {event.topic: event for event in self.web3.all_events()}

    @classmethod
    def compiled(cls) -> Any:
        return json.loads((files(__package__) / f"{cls.name}.json").read_bytes())

    @classmethod
    def deploy(cls, sender: Sender, *arguments: Any) -> TxReceipt:
        constructor = sender.node.eth.contract(**cls.compiled()).constructor(*arguments)
        mined = sender.wait(sender.send({"data": constructor.data_in_transaction}))
        if not mined["status"]:
            raise RevertError(f"Deploying {cls.name} failed. Check the chain's gas limit.")
        return mined

    @cached_property
    def version(self) -> str:
        """That of its EIP-712 domain. Reading it shows that a contract is at the address."""
        return str(self.call("eip712Domain")[2])

    def call(self, function: str, *arguments: Any, caller: str | None = None) -> Any:
        """Return what a function would return now."""
        with self._explaining():
            return self.web3.functions[function](*arguments).call(
                {"from": caller} if caller else {}
            )

    def pages(self, function: str, *arguments: Any) -> list[tuple[Any, Any]]:
        """Return all the pairs from a view that gives two lists, a page at a time."""
        self.version  # noqa: B018  A node that answers nothing fails here, after one wait.
        found: list[tuple[Any, Any]] = []
        size = _PAGE
        while True:
            try:
                keys, values = self.call(function, *arguments, len(found), size)
            except SlowNodeError:
                if size == 1:
                    raise
                size = max(size // _SHRINK_ON_TIMEOUT, 1)
            else:
                found += zip(keys, values, strict=True)
                if len(keys) < size:
                    return found

    def send(self, sender: Sender, function: str, *arguments: Any) -> str:
        """Start a transaction and return its ticket."""
        self.version  # noqa: B018  With no contract there, it would succeed and do nothing.
        call: TxParams = {"to": self.address, "data": self.web3.encode_abi(function, arguments)}
        with self._explaining():
            return sender.send(call)

    def send_batches(
        self, sender: Sender, function: str, items: Sequence[Any], arguments: Callable[..., Any]
    ) -> Iterator[tuple[Sequence[Any], str]]:
        """Yield each batch and its ticket. ``arguments`` makes the call's from a batch."""
        first, size = 0, BATCH
        while batch := items[first : first + size]:
            try:
                ticket = self.send(sender, function, *arguments(batch))
            except (RefusalError, RevertError) as error:  # Nodes word "too much gas" variously.
                if len(batch) == 1 or (isinstance(error, RevertError) and error.name):
                    raise
                size = len(batch) // 2
            except SlowNodeError as error:
                # Only the estimate grows with a batch, but one that we gave up on may still
                # keep the node from answering anything else.
                if len(batch) == 1 or (error.method != "eth_estimateGas" and size == BATCH):
                    raise
                size = max(len(batch) // _SHRINK_ON_TIMEOUT, 1)
            else:
                yield batch, ticket
                first += size

    def transact(self, sender: Sender, function: str, *arguments: Any) -> str:
        """Send a transaction, wait until it has succeeded and return its hash."""
        return self.confirm(sender, self.send(sender, function, *arguments), function, *arguments)

    def confirm(
        self, sender: Sender, ticket: str, *call: Any, timeout: float = TIMEOUT_SECONDS
    ) -> str:
        """Wait for a transaction. A receipt gives no reason for failure, so try the call again."""
        mined = sender.wait(ticket, timeout)
        name = mined["transactionHash"].to_0x_hex()
        if not mined["status"]:
            self.call(*call, caller=sender.account.address)
            raise RevertError(f"Transaction {name} was mined and failed. Try again.")
        return name

    def has_role(self, role: str, address: str) -> bool:
        return bool(self.call("hasRole", ROLES[role], address))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BadFunctionCallOutput:
            raise ChainError(
                f"There is no {self.name} at {self.address} on {self.node.description}. "
                "Check the chain config, and that the node is in sync."
            ) from None
        except RefusalError as refusal:
            raise (self._revert(refusal) if refusal.reverted else refusal) from None

    def _revert(self, refusal: RefusalError) -> RevertError:
        """web3 does not decode a contract's own errors."""
        errors = filter_abi_by_type("error", self.web3.abi)
        try:
            error = {function_abi_to_4byte_selector(e): e for e in errors}[refusal.data[:4]]
            values = self.web3.w3.codec.decode(get_abi_input_types(error), refusal.data[4:])
        except (KeyError, DecodingError):
            return RevertError(f"{self.name} refused the call: {refusal.reason}.")
        if (name := error["name"]) == "AccessControlUnauthorizedAccount":
            account, role = values[0], {digest: role for role, digest in ROLES.items()}[values[1]]
            remedy = f"An admin can run: flower-ppfl chain grant {role} {account}"
            return RevertError(f"{account} lacks the {role} role. {remedy}", name)
        shown = ", ".join(f"0x{v.hex()}" if isinstance(v, bytes) else str(v) for v in values)
        return RevertError(f"{self.name} refused the call: {name}({shown}).", name)
