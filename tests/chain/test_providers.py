"""Anvil behind a proxy that acts as a hosted provider does."""

import itertools
import json
import shutil
import time

import pytest

from flower_ppfl.chain import rpc
from flower_ppfl.chain.accounts import Signer, keccak256
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.strategies.rewards import ContractRewards
from tests.chain.tools import answer, earned, play_round, refuse

RATE_LIMITS = [
    lambda request: 429,
    refuse("project ID request rate exceeded", -32005),
    refuse("Your app has exceeded its capacity", 429),
]


class Provider:
    """It records the ranges of logs that were asked for, and those that it gave."""

    def __init__(self, proxy, widest=10, slow_above=10**9, limit_every=10**9, first_block=None):
        self.forward, proxy.faults["*"] = proxy.forward, self
        self.widest, self.slow_above, self.limit_every = widest, slow_above, limit_every
        self.first_block, self.pruned_below = first_block, 0
        self.pruned = refuse("pruned history unavailable", 4444)
        self.asked, self.given = [], []
        self.count, self.limits = itertools.count(1), itertools.cycle(RATE_LIMITS)

    def __call__(self, request):
        if next(self.count) % self.limit_every == 0:
            return next(self.limits)(request)
        method, params = request["method"], request["params"]
        wants_first = method == "eth_call" and keccak256(b"firstBlock()")[:4].hex() in str(params)
        if wants_first and self.first_block is not None:
            return answer(f"0x{self.first_block:064x}")(request)
        if method == "eth_getLogs":
            blocks = range(int(params[0]["fromBlock"], 16), int(params[0]["toBlock"], 16) + 1)
            self.asked.append(blocks)
            if len(blocks) > self.slow_above:
                return time.sleep(1)
            if len(blocks) > self.widest:
                return refuse("query returned more than 10000 results", -32005)(request)
            if blocks[0] < self.pruned_below:
                return self.pruned(request)
            self.given += blocks
        return self.forward(request)


def pay(factories, server_round):
    rewards = ContractRewards(patience=30)
    play_round(rewards, factories, server_round=server_round)
    rewards.close()


def head(anvil):
    return int(anvil("eth_blockNumber"), 16)


def shown(cli):
    """Return the balances, the rounds that are listed, and whether those are said to be all."""
    printed = cli("rewards", "--json")
    document, _ = json.JSONDecoder().raw_decode(printed)
    rounds = sorted({entry["server_round"] for entry in document["contributions"]})
    assert document["unpaid"] == []
    return document["balances"], rounds, document["complete"]


def test_a_provider_with_every_limit_at_once(
    any_release, proxy, anvil, factories, cli, monkeypatch
):
    provider = Provider(proxy, slow_above=40, limit_every=5, first_block=20_000_000)
    pay(factories, 1)
    anvil("anvil_mine", 20)
    provider.pruned_below = head(anvil)
    pay(factories, 2)
    anvil("anvil_mine", 100)
    monkeypatch.setattr(rpc, "_TIMEOUT_SECONDS", 0.5)
    assert shown(cli) == (earned(factories, 2), [2], False)
    assert max(map(len, provider.asked)) > provider.slow_above

    read_to, provider.asked = head(anvil), []
    pay(factories, 3)
    assert shown(cli) == (earned(factories, 3), [2, 3], False)
    assert min(blocks[0] for blocks in provider.asked) == read_to - 63


@pytest.mark.parametrize("foreign", [0, "a later payment", 20_000_000])
def test_a_foreign_block_number(any_release, proxy, anvil, factories, cli, foreign):
    deployed_in = head(anvil)
    pay(factories, 1)
    provider = Provider(proxy, first_block=head(anvil) if isinstance(foreign, str) else foreign)
    assert shown(cli) == (earned(factories), [1], True)
    assert min(set(provider.given) - {0}) == deployed_in


def test_joining_with_the_first_block_needs_no_search(deployed, proxy, anvil, cli, tmp_path):
    first, provider = head(anvil), Provider(proxy)
    assert f"First block      {first}\n" in cli("chain")
    joining = deployed.rewards.address, "--rpc", proxy.url, "--first-block", first
    cli("chain", "join", *joining, "--chain", tmp_path / "joined.json")
    cli("rewards", "--chain", tmp_path / "joined.json")
    assert provider.given == [first]


def test_a_rate_limit_is_waited_out_and_narrows_nothing(deployed, proxy, anvil, factories, cli):
    pay(factories, 1)
    anvil("anvil_mine", 30)
    limits, asked = RATE_LIMITS * 2, []

    def limit(request):
        asked.append(request["params"])
        return (limits.pop() if limits else proxy.forward)(request)

    proxy.faults["eth_getLogs"] = limit
    assert shown(cli) == (earned(factories), [1], True)
    assert asked == [asked[0]] * 7


@pytest.mark.parametrize("limit", [*RATE_LIMITS, refuse("limit exceeded", -32005)])
def test_a_rate_limit_that_lasts_is_an_error_and_not_pruning(
    deployed, proxy, factories, cli, limit
):
    pay(factories, 1)
    proxy.faults["eth_getLogs"] = limit
    assert "Over a rate limit" in cli("rewards", status=2)
    proxy.faults.clear()
    assert shown(cli) == (earned(factories), [1], True)


def test_a_narrowed_range_grows_again(deployed, proxy, anvil, cli):
    anvil("anvil_mine", 200)
    provider = Provider(proxy, widest=1)

    def recover(request):
        provider.widest = 10**9 if provider.given else 1
        return provider(request)

    proxy.faults["*"] = recover
    cli("rewards")
    assert len(provider.given) == 201
    assert len(provider.asked) < 60


def test_reading_goes_on_from_where_it_broke_off(deployed, proxy, anvil, factories, cli):
    pay(factories, 1)
    anvil("anvil_mine", 130)
    provider = Provider(proxy)
    proxy.faults["*"] = lambda request: provider(request) if len(provider.given) < 40 else 503
    cli("rewards", status=2)
    proxy.faults["*"] = provider
    assert shown(cli) == (earned(factories), [1], True)
    assert len(provider.given) == len(set(provider.given))


def test_what_was_read_outlasts_pruning(any_release, proxy, anvil, factories, cli):
    pay(factories, 1)
    anvil("anvil_mine", 70)
    cli("rewards")
    Provider(proxy).pruned_below = head(anvil) - 63
    assert shown(cli) == (earned(factories), [1], True)


@pytest.mark.parametrize("silent", [False, True])
def test_balances_where_all_payments_are_pruned(
    any_release, proxy, anvil, factories, cli, caplog, tmp_path, monkeypatch, silent
):
    pay(factories, 1)
    anvil("anvil_mine", 70)
    provider = Provider(proxy)
    provider.pruned_below = head(anvil) - 64
    if silent:
        provider.pruned = answer([])
    assert shown(cli) == (earned(factories), [], False)
    assert "lacks their logs" in caplog.text

    monkeypatch.setenv("FLOWER_PPFL_CHAIN", str(any_release.path))
    monkeypatch.setenv("FLOWER_PPFL_HOME", str(tmp_path / "auditor"))
    if any_release.roots.version == "1":
        assert "not shown hold 3210 tokens" in cli("rewards")
    else:
        assert shown(cli) == (earned(factories), [], False)


def test_another_url_fills_a_gap(deployed, proxy, anvil, factories, cli):
    pay(factories, 1)
    anvil("anvil_mine", 70)
    Provider(proxy).pruned_below = head(anvil) - 64
    assert shown(cli) == (earned(factories), [], False)
    config = json.loads(deployed.path.read_text())
    deployed.path.write_text(json.dumps(config | {"rpc": [proxy.url, anvil.url]}))
    assert shown(cli) == (earned(factories), [1], True)


@pytest.mark.parametrize("depth", [1, 70])
def test_what_a_reorganisation_undid_is_forgotten(deployed, anvil, factories, depth):
    fork = anvil("evm_snapshot")
    pay(factories, 1)
    anvil("anvil_mine", depth)
    assert len(deployed.rewards.entries()) == 3
    anvil("evm_revert", fork)
    anvil("anvil_mine", 80)
    assert deployed.rewards.entries() == []


def test_a_node_that_is_far_behind_is_named(deployed, anvil, cli):
    fork = anvil("evm_snapshot")
    anvil("anvil_mine", 70)
    cli("rewards")
    anvil("evm_revert", fork)
    assert "in sync" in cli("rewards", status=2)


def test_an_embedded_chain_restored_from_a_backup(factories, cli, tmp_path):
    pay(factories, 1)
    backup = shutil.copy(state := open_chain().path.with_name("evm.sqlite"), tmp_path)
    pay(factories, 2)
    assert shown(cli) == (earned(factories, 2), [1, 2], True)
    shutil.copy(backup, state)
    assert shown(cli) == (earned(factories), [1], True)


def test_gas_follows_the_nodes_estimate(deployed, proxy, anvil):
    """As after a fork that makes everything five times dearer."""

    def dearer(request):
        return answer(hex(5 * int(proxy.forward(request)["result"], 16)))(request)

    proxy.faults["eth_estimateGas"] = dearer
    before, anchors = head(anvil), [Anchor(n.to_bytes(32), 0, 1, 1) for n in range(100)]
    deployed.roots.append(Signer.generate(), anchors)
    blocks = [deployed.node.eth.get_block(n, True) for n in range(before + 1, head(anvil) + 1)]
    assert len(blocks) == 4
    assert all(5 * b["gasUsed"] < b["transactions"][0]["gas"] < 2**24 for b in blocks)


def test_an_answer_cannot_send_us_to_another_url(deployed, proxy, cli):
    """EIP-3668 lets a revert name a URL, which web3 would fetch by default."""
    kinds = ["address", "string[]", "bytes", "bytes4", "bytes"]
    values = [deployed.rewards.address, [f"{proxy.url}/lookup"], b"", bytes(4), b""]
    data = "0x556f1830" + deployed.node.eth.codec.encode(kinds, values).hex()
    error = {"code": 3, "message": "execution reverted", "data": data}
    proxy.faults["eth_call"] = lambda request: {"jsonrpc": "2.0", "id": 1, "error": error}
    assert "refused the call" in cli("chain", status=2)
