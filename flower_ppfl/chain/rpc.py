"""JSON-RPC over HTTP, to whichever of several nodes answers."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from web3 import HTTPProvider
from web3.types import RPCEndpoint

from flower_ppfl.chain.errors import RateLimitError, RefusalError, SlowNodeError, UnreachableError
from flower_ppfl.chain.node import ChainNode
from flower_ppfl.errors import ConfigError

_TIMEOUT_SECONDS = 10
_BACK_OFF_SECONDS = 0.25, 0.5, 1, 2, 4, 8, 16
# Providers agree on no code for this. Some use one code for it and for too wide a range of logs.
_RATE_LIMIT = re.compile(
    r"\brate\b|ratelimit|too many req|request (count|limit)|per second|throughput|quota", re.I
)
# Each returns null, or an object of which we read these fields.
_LOOK_UPS = {
    "eth_getBlockByNumber": {"number", "hash", "gasLimit"},
    "eth_getTransactionByHash": {"hash"},
    "eth_getTransactionReceipt": {"transactionHash", "blockNumber", "status", "logs"},
}


class _Endpoint:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            # Reading the port checks it: with a "/" in a password, it would be that password.
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ConfigError("A chain node's URL must look like http://HOST:PORT or https://HOST.")
        # The rest of a URL, and so the text of a requests error, may hold a password or API key.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        private = f"{parts.username or ''} {parts.password or ''} {parts.path} {parts.query}"
        self._secrets = re.findall(r"[^ /&=]{6,}", f"{private} {unquote(private)}")
        self.chain_id: int | None = None
        self._provider = HTTPProvider(
            url, {"timeout": _TIMEOUT_SECONDS}, exception_retry_configuration=None
        )

    def request(self, method: str, params: Sequence[Any]) -> Any:
        try:
            reply = self._provider.make_request(RPCEndpoint(method), params)
        except requests.HTTPError as error:
            reply = _refusal_in(error.response, method)
        except requests.Timeout:
            raise SlowNodeError(f"no answer in {_TIMEOUT_SECONDS} s", method) from None
        except requests.exceptions.SSLError:
            raise UnreachableError("its TLS certificate or handshake failed") from None
        except OSError:
            raise UnreachableError("the connection failed") from None
        except ValueError:
            raise UnreachableError("the answer is not JSON") from None
        match reply:
            case {"error": {"message": str(message)} as details}:
                for secret in self._secrets:  # Providers quote a key that they do not accept.
                    message = message.replace(secret, "...")
                ranged = method == "eth_getLogs" and params[0]["fromBlock"] != params[0]["toBlock"]
                vague = "limit exceeded" in message.lower() and not ranged
                if details.get("code") == 429 or vague or _RATE_LIMIT.search(message):
                    raise RateLimitError(message[:200])
                raise RefusalError(method, message[:200], _revert_data(details.get("data")))
            case {"result": result} if _has_form(method, params, result):
                return result
        raise UnreachableError("the answer is not JSON-RPC")


class RpcNode(ChainNode):
    """Several nodes of one chain. The one that last answered is asked first."""

    final_after = 64

    def __init__(self, urls: Sequence[str], chain_id: int | None = None) -> None:
        """Contact no node, unless the chain id is to be found out."""
        super().__init__()
        self._endpoints = [_Endpoint(url) for url in urls]
        self._first = 0
        self.description = ", ".join(endpoint.name for endpoint in self._endpoints)
        self.chain_id = chain_id or self.eth.chain_id

    def try_another(self) -> None:
        self._first += 1

    def request(self, method: str, *params: Any) -> Any:
        for pause in _BACK_OFF_SECONDS:
            with suppress(RateLimitError):
                return self._ask_each(method, params)
            time.sleep(pause)
        return self._ask_each(method, params)

    def _ask_each(self, method: str, params: Sequence[Any]) -> Any:
        refusal, limited, slow, failures, first = None, False, False, [], self._first
        for turn in range(first, first + len(self._endpoints)):
            endpoint = self._endpoints[turn % len(self._endpoints)]
            try:
                if method != "eth_chainId":
                    self._check_chain(endpoint)
                result = endpoint.request(method, params)
            except UnreachableError as error:
                failures.append(f"{endpoint.name}: {error}")
                limited |= isinstance(error, RateLimitError)
                slow |= isinstance(error, SlowNodeError) and error.method == method
            except RefusalError as error:
                if error.reverted:
                    raise
                refusal = refusal or error  # This node may be syncing, or pruned.
            else:
                self._first = turn
                return result
        if limited:
            raise RateLimitError(f"Over a rate limit ({'; '.join(failures)}). Try again later.")
        problem = (
            f"No chain node is usable ({'; '.join(failures)}). "
            "Check that one is running and that the chain config has its URL."
        )
        raise refusal or (SlowNodeError(problem, method) if slow else UnreachableError(problem))

    def _check_chain(self, endpoint: _Endpoint) -> None:
        if endpoint.chain_id != self.chain_id:
            endpoint.chain_id = int(endpoint.request("eth_chainId", []), 16)
        if endpoint.chain_id != self.chain_id:
            raise UnreachableError(f"it serves chain {endpoint.chain_id}, not {self.chain_id}")


def _refusal_in(response: requests.Response | None, method: str) -> Any:
    """Some nodes give a refusal, such as of too wide a range of logs, an HTTP error status."""
    status = getattr(response, "status_code", "unknown")
    if response is not None and status in (400, 413):
        with suppress(ValueError):
            return response.json()
    if status in (408, 504):  # The node, or a gateway before it, gave up waiting.
        raise SlowNodeError(f"HTTP status {status}", method) from None
    raise (RateLimitError if status == 429 else UnreachableError)(f"HTTP status {status}") from None


def _revert_data(data: object) -> bytes:
    """Return what a contract reverted with, given the ``data`` of a JSON-RPC error."""
    match data:
        case {"data": nested} | {"result": nested}:  # Hardhat's form, and Ganache's for estimates.
            data = nested
    found = re.search(r"0x((?:[0-9a-fA-F]{2}){4,})$", str(data))
    return bytes.fromhex(found[1] if found else "")


def _has_form(method: str, params: Sequence[Any], result: object) -> bool:
    if method in _LOOK_UPS:
        found = isinstance(result, dict) and _LOOK_UPS[method] <= result.keys()
        return found or (result is None and params[0] != "latest")
    if method == "eth_getLogs":
        return isinstance(result, list)
    pattern = "0x(?:[0-9a-f]{2})*" if method in ("eth_call", "eth_getCode") else "0x[0-9a-f]+"
    return isinstance(result, str) and bool(re.fullmatch(pattern, result, re.IGNORECASE))
