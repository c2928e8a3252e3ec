"""Anvil behind a faulty proxy. Whatever happens, each reward is paid exactly once."""

import json
import random
import subprocess
import sys
import threading
import traceback
from contextlib import suppress

import eth_account
import pytest

from flower_ppfl.chain import connection, sender
from flower_ppfl.chain.accounts import Signer
from flower_ppfl.chain.background import BackgroundRelay
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.contract import ROLES
from flower_ppfl.chain.errors import ChainError, DisplacedError, RevertError, UnreachableError
from flower_ppfl.chain.relay import Relay
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.chain.rpc import RpcNode
from flower_ppfl.errors import ConfigError
from flower_ppfl.strategies.rewards import ContractRewards
from tests.chain.tools import ROOT, Proxy, answer, earned, events, play_round, refuse, run_anvil

SEND = "eth_sendRawTransaction"
HOUR = Anchor(bytes(range(32)), 0, 3600, 5)


def run_rounds(factories, rounds=1, patience=30):
    rewards = ContractRewards(patience=patience)
    for number in range(1, rounds + 1):
        play_round(rewards, factories, server_round=number)
    rewards.close()


def queue_round(proxy, factories):
    """Leave a round in the outbox, unsent, and return a relay such as a restart would make."""
    proxy.faults["*"] = lambda request: None
    run_rounds(factories)
    del proxy.faults["*"]
    return Relay(open_chain())


def nonce(anvil, account, tag="latest"):
    return int(anvil("eth_getTransactionCount", account.address, tag), 16)


def send_from_elsewhere(anvil, account, number, price=10**12):
    fields = {"to": account.address, "gas": 21000, "gasPrice": price, "nonce": number}
    signed = eth_account.Account.sign_transaction(fields | {"chainId": 31337}, account.secret())
    return anvil(SEND, signed.raw_transaction.to_0x_hex())


def test_a_lost_reply_and_then_already_known(deployed, proxy, anvil, operator, factories):
    relay, accepted = queue_round(proxy, factories), set()

    def lose_the_first_reply(request):
        if request["params"][0] in accepted:
            return refuse("already known")(request)
        accepted.add(request["params"][0])
        proxy.forward(request)
        return None

    proxy.faults[SEND] = lose_the_first_reply
    anvil("evm_setAutomine", False)
    assert relay.advance().claims == relay.advance().claims == 3
    anvil("evm_mine")
    assert relay.advance().claims == relay.advance().claims == 3
    anvil("evm_mine")
    relay.settle(10)
    assert deployed.rewards.balances() == earned(factories)
    assert (len(accepted), nonce(anvil, operator)) == (2, 4)


def test_a_node_that_accepts_transactions_and_forgets_them(deployed, proxy, factories):
    relay = queue_round(proxy, factories)
    proxy.faults[SEND] = answer("0x" + "00" * 32)
    assert relay.advance().claims == 3
    proxy.faults.clear()
    relay.settle(10)
    assert deployed.rewards.balances() == earned(factories)


def test_a_stale_count_still_gives_consecutive_nonces(deployed, proxy, anvil, operator):
    proxy.faults["eth_getTransactionCount"] = answer("0x0")
    anvil("evm_setAutomine", False)
    tickets = [deployed.rewards.send(deployed.operator(), "setDefaultCap", 5) for _ in range(10)]
    anvil("evm_mine")
    nonces = [int(anvil("eth_getTransactionByHash", ticket)["nonce"], 16) for ticket in tickets]
    assert nonces == list(range(2, 12))
    assert all(deployed.operator().receipt(ticket)["status"] for ticket in tickets)


def test_a_stale_count_that_hides_anothers_transactions(
    deployed, proxy, anvil, operator, factories
):
    for number in (2, 3, 4):
        send_from_elsewhere(anvil, operator, number)
    proxy.faults["eth_getTransactionCount"] = answer("0x0")
    queue_round(proxy, factories).settle(10)
    assert deployed.rewards.balances() == earned(factories)


def test_mining_that_stops_until_after_a_restart(deployed, anvil, operator, factories, cli, caplog):
    anvil("evm_setAutomine", False)
    run_rounds(factories, patience=0.2)
    assert "flower-ppfl rewards settle" in caplog.text
    Relay(deployed).advance()
    anvil("evm_mine")  # The selection.
    assert "still owed: 3" in cli("rewards", "settle", "--timeout", 0.1, status=1)
    pending = json.loads(cli("rewards", "--json"))
    assert (pending["balances"], [c["status"] for c in pending["unpaid"]]) == ({}, ["sent"] * 3)
    anvil("evm_mine")
    assert json.loads(cli("rewards", "--json"))["unpaid"] == []
    assert "Nothing is owed" in cli("rewards", "settle")
    assert deployed.rewards.balances() == earned(factories)
    assert nonce(anvil, operator, "pending") == 4


def test_receipts_that_lag_behind_the_blocks(deployed, proxy, anvil, operator, factories):
    relay = queue_round(proxy, factories)
    proxy.faults["eth_getTransactionReceipt"] = answer(None)
    assert relay.advance().claims == relay.advance().claims == 3
    proxy.faults.clear()
    assert not relay.advance()
    assert (deployed.rewards.balances(), nonce(anvil, operator)) == (earned(factories), 4)


def test_a_payment_mined_with_status_0_is_failed_and_stays_owed(
    deployed, proxy, anvil, operator, factories
):
    relay, role = queue_round(proxy, factories), (ROLES["coordinator"], operator.address)
    anvil("evm_setAutomine", False)
    relay.advance()
    anvil("evm_mine")  # The selection.
    deployed.rewards.send(deployed.operator(), "revokeRole", *role)
    relay.advance()
    assert [status for _, status in relay.outbox.claims()] == ["sent"] * 3
    anvil("evm_mine")
    anvil("evm_setAutomine", True)
    with pytest.raises(RevertError, match="lacks the coordinator role"):
        relay.advance()
    assert [status for _, status in relay.outbox.claims()] == ["owed"] * 3
    assert deployed.rewards.balances() == {}
    deployed.rewards.transact(deployed.operator(), "grantRole", *role)
    relay.settle(10)
    assert deployed.rewards.balances() == earned(factories)


def test_a_missing_role_is_named_and_costs_no_gas(deployed, anvil, factories, monkeypatch, caplog):
    stranger = anvil.funded_account()
    monkeypatch.setenv("FLOWER_PPFL_PRIVATE_KEY", stranger.secret().hex())
    run_rounds(factories)
    assert f"chain grant coordinator {stranger.address.lower()}" in caplog.text
    assert nonce(anvil, stranger) == 0


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("displaced", [0, 1, 2])
def test_a_reorganisation(deployed, proxy, anvil, operator, factories, displaced, restart):
    """The new branch lacks our transactions, and may use the nonces of one or both."""
    relay, fork = queue_round(proxy, factories), anvil("evm_snapshot")
    relay.settle(10)
    anvil("evm_revert", fork)
    for number in range(displaced):
        send_from_elsewhere(anvil, operator, 2 + number)
    anvil("anvil_mine", 5)
    assert deployed.rewards.balances() == {}
    (Relay(open_chain()) if restart else relay).settle(10)
    assert deployed.rewards.balances() == earned(factories)


def test_a_selection_that_is_lost_after_it_seemed_final_is_posted_again(deployed, anvil, factories):
    rewards, fork = ContractRewards(), anvil("evm_snapshot")
    offer = rewards.selected(1, 1, [factory.participant for factory in factories])
    rewards.close()
    anvil("anvil_mine", 64)
    Relay(deployed).advance()
    anvil("evm_revert", fork)
    send_from_elsewhere(anvil, deployed.operator().account, 2)
    rewards.finished(1, 1, [factory.contribute(offer, 1, 1) for factory in factories])
    rewards.close()
    assert deployed.rewards.balances() == earned(factories)


def test_a_long_backlog_is_offered_a_little_at_a_time(
    deployed, anvil, operator, factories, monkeypatch
):
    monkeypatch.setattr(sender, "_IN_FLIGHT", 2)
    anvil("evm_setAutomine", False)
    run_rounds(factories, rounds=4, patience=0)
    relay = Relay(deployed)
    relay.advance()
    assert nonce(anvil, operator, "pending") == 2 + 2
    anvil("evm_setAutomine", True)
    anvil("evm_mine")
    relay.settle(10)
    assert deployed.rewards.balances() == earned(factories, 4)


def test_buried_transactions_are_no_longer_watched(deployed, proxy, anvil, factories):
    relay = queue_round(proxy, factories)
    relay.settle(10)
    assert len(relay.outbox.open_tickets()) == 2
    anvil("anvil_mine", 64)
    relay.advance()
    assert relay.outbox.open_tickets() == {}


@pytest.mark.parametrize(
    "reply", [None, 400, 503, b"<html>", b"[]", {"result": None}, {"result": 5}, {"result": {}}]
)
def test_an_outage_delays_payment(deployed, proxy, factories, cli, caplog, reply):
    proxy.faults["*"] = lambda request: reply
    run_rounds(factories, rounds=2)
    caplog.clear()
    assert "still owed: 6" in cli("rewards", "settle", "--timeout", 0, status=1)
    assert "No chain node is usable" in caplog.text
    proxy.faults.clear()
    cli("rewards", "settle")
    assert deployed.rewards.balances() == earned(factories, 2)


def test_the_end_of_a_run_outlasts_a_hiccup(deployed, proxy, factories):
    relay, failures = queue_round(proxy, factories), [503, 503]
    proxy.faults["*"] = lambda request: failures.pop() if failures else proxy.forward(request)
    BackgroundRelay(relay).finish(10)
    assert deployed.rewards.balances() == earned(factories)


def test_a_node_that_turns_transactions_away_is_quoted(deployed, proxy, factories, caplog):
    relay = queue_round(proxy, factories)
    proxy.faults[SEND] = refuse("sender is not on the allow-list")
    assert not relay.settle(0.1)
    assert caplog.text.count("not on the allow-list") == 1
    proxy.faults.clear()
    assert relay.settle(10)


def test_a_reorganisation_after_the_run_shows_as_owed(deployed, anvil, factories, cli):
    fork = anvil("evm_snapshot")
    run_rounds(factories)
    anvil("evm_revert", fork)
    assert "rewards settle" in cli("rewards")
    cli("rewards", "settle")
    assert deployed.rewards.balances() == earned(factories)


def test_no_call_waits_for_a_node_that_hangs(deployed, proxy, factories):
    released, answered = threading.Event(), []
    proxy.faults["*"] = lambda r: answered.append(released.wait(9)) or proxy.forward(r)
    rewards = ContractRewards()
    for number in (1, 2, 3):
        assert len(play_round(rewards, factories, server_round=number)) == 3
    assert answered == []
    released.set()
    rewards.close()
    assert deployed.rewards.balances() == earned(factories, 3)


def test_every_fourth_request_or_reply_is_lost(deployed, proxy, factories):
    chance = random.Random(1)

    def lose_some(request):
        reply = proxy.forward(request) if chance.random() > 1 / 8 else None
        return reply if chance.random() > 1 / 8 else None

    relay = queue_round(proxy, factories)
    proxy.faults["*"] = lose_some
    for _ in range(1000):
        with suppress(UnreachableError):
            if not relay.advance():
                break
    proxy.faults.clear()
    assert not relay.outbox.backlog()
    assert deployed.rewards.balances() == earned(factories)


def test_a_fee_that_has_become_too_low_is_raised(
    deployed, proxy, anvil, operator, factories, monkeypatch
):
    relay = queue_round(proxy, factories)
    anvil("evm_setAutomine", False)
    relay.advance()
    anvil("evm_mine")  # The selection.
    relay.advance()
    anvil("anvil_setNextBlockBaseFeePerGas", hex(10**11))
    anvil("evm_mine")
    assert relay.advance().claims == 3
    monkeypatch.setattr(sender, "_OVERDUE_SECONDS", 0)
    relay.advance()
    anvil("evm_mine")
    assert not relay.advance()
    assert (deployed.rewards.balances(), nonce(anvil, operator)) == (earned(factories), 4)


def test_a_gap_in_the_nonces_is_filled(deployed, proxy, anvil, operator, factories, monkeypatch):
    relay = queue_round(proxy, factories)
    anvil("evm_setAutomine", False)
    dropped = send_from_elsewhere(anvil, operator, 2)
    relay.advance()
    anvil("anvil_dropTransaction", dropped)
    anvil("anvil_dropAllTransactions")
    anvil("evm_setAutomine", True)
    assert relay.advance().claims == 3
    monkeypatch.setattr(sender, "_OVERDUE_SECONDS", 0)
    relay.settle(10)
    assert deployed.rewards.balances() == earned(factories)


def test_displaced_anchors_are_sent_again_but_a_transfer_is_not(deployed, proxy, anvil, operator):
    proxy.faults["eth_getTransactionCount"] = answer("0x0")
    send_from_elsewhere(anvil, operator, 2)
    with pytest.raises(DisplacedError):
        deployed.rewards.transact(deployed.operator(), "transfer", operator.address, 0)
    send_from_elsewhere(anvil, operator, 3)
    deployed.roots.append(account := Signer.generate(), [HOUR])
    assert len(deployed.roots.anchors(account.address)) == 1


def test_anchoring_can_be_repeated_after_a_timeout(deployed, anvil):
    anvil("evm_setAutomine", False)
    with pytest.raises(ChainError, match="not mined yet"):
        deployed.roots.append(account := Signer.generate(), [HOUR], timeout=0)
    anvil("evm_setAutomine", True)
    deployed.roots.append(account, [HOUR])
    assert len(deployed.roots.anchors(account.address)) == 1


def test_failover_passes_dead_limited_and_foreign_nodes(anvil, operator, factories):
    with Proxy(anvil) as first, Proxy(anvil) as limited, Proxy(anvil) as foreign:
        limited.faults["*"] = refuse("rate limit exceeded")
        foreign.faults |= {"eth_chainId": answer("0x1"), SEND: answer("0x")}
        urls = [first.url, limited.url, foreign.url, anvil.url]
        chain = connection.deploy(urls, None, connection.default_config())
        first.faults[SEND] = lambda request: first.faults.update({"*": lambda request: None})
        run_rounds(factories, rounds=2)
        assert "*" in first.faults
        assert chain.rewards.balances() == earned(factories, 2)


def test_a_node_that_passes_nothing_on_is_left(proxy, anvil, operator, factories, monkeypatch):
    chain = connection.deploy([proxy.url, anvil.url], None, connection.default_config())
    proxy.faults[SEND] = answer("0x" + "00" * 32)
    monkeypatch.setattr(sender, "_OVERDUE_SECONDS", 0.05)
    run_rounds(factories)
    assert chain.rewards.balances() == earned(factories)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda request: 401, "HTTP status 401"), (refuse("SECRET1 SECRET2 SECRET+3 is bad"), "bad")],
)
def test_a_key_in_a_url_stays_out_of_messages(proxy, fault, cause):
    proxy.faults["*"] = fault
    with pytest.raises(ChainError, match=cause) as error:
        RpcNode([proxy.url.replace("//", "//user:SECRET1@") + "/v3/SECRET2?key=SECRET%2B3"])
    assert "SECRET" not in "".join(traceback.format_exception(error.value, limit=0))


def test_a_password_that_breaks_its_url_is_not_quoted():
    with pytest.raises(ConfigError, match="must look like") as error:
        RpcNode(["http://127.0.0.1:SECRET/x@127.0.0.1"], 1)
    assert "SECRET" not in "".join(traceback.format_exception(error.value, limit=0))


@pytest.mark.parametrize("status", [200, 400])
def test_a_node_that_limits_the_range_of_logs(deployed, proxy, factories, status):
    def limit(request):
        first, last = (int(request["params"][0][key], 16) for key in ("fromBlock", "toBlock"))
        return proxy.forward(request) if last - first < 2 else (status, refuse("too wide")(request))

    run_rounds(factories, rounds=2)
    proxy.faults["eth_getLogs"] = limit
    assert deployed.rewards.balances() == earned(factories, 2)


def test_a_proof_of_authority_chain_needs_no_set_up(factories, monkeypatch):
    """It has long extra data, free gas, small blocks and nothing newer than London."""
    options = (
        "--hardfork",
        "london",
        "--gas-limit",
        "4700000",
        "--base-fee",
        "0",
        "--gas-price",
        "0",
    )
    with run_anvil(*options, "--disable-min-priority-fee") as anvil, Proxy(anvil) as proxy:

        def seal(request):
            reply = proxy.forward(request)
            reply["result"]["extraData"] = "0x" + "ab" * 200
            del reply["result"]["baseFeePerGas"]
            return reply

        proxy.faults |= {"eth_getBlockByNumber": seal, "eth_gasPrice": answer("0x0")}
        monkeypatch.setenv("FLOWER_PPFL_PRIVATE_KEY", Signer.generate().secret().hex())
        chain = connection.deploy([proxy.url], None, connection.default_config())
        run_rounds(factories)
        chain.roots.append(Signer.generate(), [Anchor(n.to_bytes(32), 0, 1, 1) for n in range(150)])
        assert chain.rewards.balances() == earned(factories)


def test_a_server_killed_between_any_two_steps(anvil, operator, tmp_path):
    chain = connection.deploy([anvil.url], None, connection.default_config())
    command = [sys.executable, "-m", "tests.chain.killed_server", tmp_path]
    runs = int(subprocess.check_output(command, cwd=ROOT))
    assert runs > 16
    paid = [event["run"] for event in events(chain, "Paid")]
    assert sorted(paid) == sorted(2 * list(range(1, runs + 1)))
    assert sorted(chain.rewards.balances().values()) == [10 * runs, 200 * runs]
