"""A way to a chain, as a web3 provider, whichever back end answers."""

import sys
from functools import cached_property
from typing import Any

from web3 import Web3
from web3.exceptions import BlockNotFound
from web3.middleware import ExtraDataToPOAMiddleware
from web3.providers import BaseProvider
from web3.types import RPCEndpoint, RPCResponse

from flower_ppfl.chain import RECURSION_LIMIT

# Importing web3 raises the limit so far, for curves that we do not use, that deeply nested input
# would crash the process instead of raising an error.
sys.setrecursionlimit(RECURSION_LIMIT)


class ChainNode(BaseProvider):
    """A back end gives `request`, and callers use web3's ``eth``."""

    chain_id: int
    description: str
    """Safe to print: an RPC URL may hold a key."""
    final_after: int
    """The number of blocks after which we no longer expect a reorganisation."""
    global_ccip_read_enabled = False  # Or an answer could make web3 fetch any URL.

    def __init__(self) -> None:
        super().__init__()
        self.eth = Web3(self, middleware=[ExtraDataToPOAMiddleware], ens=None).eth

    def request(self, method: str, *params: Any) -> Any:
        """Return the result of a JSON-RPC request, or raise a `ChainError`."""
        raise NotImplementedError

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        return {"jsonrpc": "2.0", "id": 0, "result": self.request(method, *params)}

    def try_another(self) -> None:
        """Ask another node from now on, if there is one."""

    def block_hash(self, number: int) -> str | None:
        try:
            return self.eth.get_block(number)["hash"].hex()
        except BlockNotFound:
            return None

    @cached_property
    def chain_name(self) -> str:
        """Development chains start afresh under the same id, but with another first block."""
        return f"{self.chain_id}-{str(self.block_hash(0))[:16]}"
