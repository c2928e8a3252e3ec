"""Anvil behind a proxy that words errors as other chain nodes do, or is slow."""

import pytest
import requests
from web3 import HTTPProvider

from flower_ppfl.chain.accounts import Signer
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.contract import ROLES
from flower_ppfl.chain.errors import RevertError, UnreachableError
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.chain.sender import Sender
from flower_ppfl.errors import VerificationError

ANCHORS = [Anchor(n.to_bytes(32), 0, 1, 1) for n in range(1, 41)]


def hardhat(method, data):
    """As version 2.29 answers."""
    message = f"Error: VM Exception while processing transaction: reverted (return data: {data})"
    return {"code": -32603, "message": message, "data": {"message": message, "data": data}}


def ganache(method, data):
    """As version 7.9 answers."""
    if method == "eth_estimateGas":
        data = {"hash": None, "result": data, "reason": None, "message": "revert"}
    message = "VM Exception while processing transaction: revert"
    return {"code": -32000, "message": message, "data": data}


@pytest.mark.parametrize("word", [hardhat, ganache])
def test_a_contracts_error_is_explained_as_on_other_nodes(deployed, proxy, anvil, word):
    def reword(request):
        if "error" in (reply := proxy.forward(request)):
            reply["error"] = word(request["method"], reply["error"]["data"])
        return reply

    proxy.faults["*"] = reword
    stranger = anvil.funded_account()
    granting = "grantRole", ROLES["admin"], stranger.address
    with pytest.raises(RevertError, match=f"chain grant admin {stranger.address.lower()}"):
        deployed.rewards.transact(Sender(deployed.node, stranger), *granting)
    with pytest.raises(VerificationError, match="has not anchored"):
        deployed.roots.verify(stranger.address, bytes(32), bytes(32), 0, [])


@pytest.fixture
def time_out(deployed, monkeypatch):
    """Make the requests that a function picks time out at once, and list their methods."""
    make_request, late = HTTPProvider.make_request, []

    def install(is_slow):
        def request(provider, method, params):
            if is_slow(method, params):
                late.append(method)
                raise requests.ReadTimeout
            return make_request(provider, method, params)

        monkeypatch.setattr(HTTPProvider, "make_request", request)
        return late

    return install


def is_large_estimate(method, params):
    return method == "eth_estimateGas" and len(params[0]["data"]) > 2 * 160 * 20


def roots(chain, account):
    return [anchor.root for anchor in chain.roots.anchors(account.address)]


@pytest.mark.parametrize("stays_busy", [False, True])
def test_a_slow_node_gets_smaller_batches(deployed, time_out, stays_busy):
    late = time_out(lambda *request: is_large_estimate(*request) or (stays_busy and len(late) == 1))
    deployed.roots.append(account := Signer.generate(), ANCHORS)
    assert late == ["eth_estimateGas"] + ["eth_getBlockByNumber"] * stays_busy
    assert roots(deployed, account) == [anchor.root for anchor in ANCHORS]


def test_a_gateway_that_gives_up_gets_smaller_batches(deployed, proxy):
    proxy.faults["*"] = lambda request: (
        504 if is_large_estimate(request["method"], request["params"]) else proxy.forward(request)
    )
    deployed.roots.append(account := Signer.generate(), ANCHORS)
    assert roots(deployed, account) == [anchor.root for anchor in ANCHORS]


def test_a_slow_node_is_read_in_smaller_pages(deployed, time_out):
    deployed.roots.append(account := Signer.generate(), ANCHORS)
    late = time_out(lambda _, params: int(params[0]["data"][-64:], 16) > 31)
    assert roots(deployed, account) == [anchor.root for anchor in ANCHORS]
    assert len(late) == 2


def test_a_node_that_is_too_slow_for_one_root_is_named(deployed, time_out):
    late = time_out(lambda method, _: method == "eth_estimateGas")
    with pytest.raises(UnreachableError, match="no answer in 10 s"):
        deployed.roots.append(Signer.generate(), ANCHORS)
    assert len(late) == 4


def test_a_node_that_answers_nothing_is_waited_for_once(deployed, time_out):
    deployed.roots.append(account := Signer.generate(), ANCHORS[:1])
    late = time_out(lambda *_: True)
    with pytest.raises(UnreachableError, match="No chain node is usable"):
        deployed.roots.append(account, ANCHORS)
    with pytest.raises(UnreachableError, match="No chain node is usable"):
        open_chain().rewards.balances()
    assert len(late) == 2
