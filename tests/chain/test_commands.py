import json
import shutil

import eth_account
import pytest

from flower_ppfl.chain.accounts import Signer, node_account
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.errors import RevertError
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.strategies.rewards import ContractRewards
from tests.chain.tools import Factory, earned, events, play_round


def pay(factories, server_round=1, **options):
    rewards = ContractRewards(rate=options.pop("rate", 1))
    play_round(rewards, factories, server_round=server_round, **options)
    rewards.close()


def write_keystore(path, account, monkeypatch):
    encrypted = eth_account.Account.encrypt(account.secret(), "open sesame", iterations=2)
    path.write_text(json.dumps(encrypted))
    monkeypatch.setenv("FLOWER_PPFL_KEYSTORE_PASSWORD", "open sesame")
    return path


def test_a_fresh_home_has_nothing_to_show_and_stays_empty(cli, ppfl_home):
    assert json.loads(cli("rewards", "--json"))["balances"] == {}
    assert "No rewards yet" in cli("rewards")
    assert "Nothing is owed" in cli("rewards", "settle")
    assert "no chain yet" in cli("chain")
    assert not ppfl_home.exists()


def test_balances_and_contributions_as_text_and_json(cli, factories):
    small, medium, large = factories
    pay(factories, rate=0.25, dropped=[large])
    shown = json.loads(cli("rewards", "--json"))
    assert shown["balances"] == {small.address: 2.5, medium.address: 50}
    assert type(shown["balances"][medium.address]) is int
    assert [entry["finished"] for entry in shown["contributions"]] == [True, True, False]
    rows = [line.split() for line in cli("rewards").splitlines()]
    assert [small.address, "2.5"] in rows
    assert ["1", "1", medium.address, "200", "50"] in rows
    assert json.loads(cli("rewards", "--run", 2, "--json"))["contributions"] == []


def test_tokens_are_transferred_and_redeemed(cli, factories, tmp_path, monkeypatch):
    small, treasury = factories[0], Signer.generate()
    pay([small])
    assert cli("chain", "address", "--node", small.folder) == f"{small.address}\n"
    cli("rewards", "transfer", treasury.address, "4.5", "--node", small.folder)
    assert "holds only 5.5" in cli("rewards", "redeem", 6, "--node", small.folder, status=2)
    assert "amount must be" in cli("rewards", "redeem", "all", "--node", small.folder, status=2)
    keystore = write_keystore(tmp_path / "key.json", treasury, monkeypatch)
    cli("rewards", "redeem", 4, "--memo", "invoice 7", "--keystore", keystore)
    registry = open_chain().rewards
    assert registry.balances() == {small.address: 5.5, treasury.address: 0.5}
    assert [event["memo"] for event in events(open_chain(), "Redeemed")] == ["invoice 7"]
    assert "Tokens redeemed  4\n" in cli("chain", "status")


def test_a_payout_address_spends_with_the_key_in_the_environment(cli, deployed, operator, tmp_path):
    pay([Factory(tmp_path / "factory", 1, 10, {"ppfl-payout-address": operator.address})])
    assert "Choose one with --node" in cli("rewards", "redeem", 4, status=2)
    cli("rewards", "redeem", 4, "--machine-key")
    assert deployed.rewards.balances() == {operator.address: 6}


def test_a_node_collects_on_its_receipt_when_the_server_is_gone(
    cli, deployed, proxy, anvil, factories, monkeypatch
):
    small = factories[0]
    proxy.faults["*"] = lambda request: None
    pay(factories)
    proxy.faults.clear()
    anvil("anvil_setBalance", small.address, hex(10**20))
    with monkeypatch.context() as on_the_node:
        on_the_node.delenv("FLOWER_PPFL_PRIVATE_KEY")
        assert "1 collected" in cli("rewards", "collect", "--node", small.folder)
        assert "1 already paid" in cli("rewards", "collect", "--node", small.folder)
    assert deployed.rewards.balances() == earned([small])
    cli("rewards", "settle")
    assert deployed.rewards.balances() == earned(factories)


def test_caps_and_the_tie_to_anchored_records(cli, factories):
    small, medium, large = factories
    cli("chain", "cap", 100)
    cli("chain", "cap", "none", large.address)
    pay(factories)
    chain = open_chain()
    chain.roots.append(node_account(large.folder), [Anchor(bytes(32), 0, 1, 7)])
    cli("chain", "set", "anchored-only", "on")
    pay(factories, server_round=2)
    assert [entry.data_size for entry in chain.rewards.entries()] == [10, 100, 3000, 0, 0, 7]
    assert chain.rewards.balances() == {small.address: 10, medium.address: 100, large.address: 3007}


def test_members_only(cli):
    account, anchors = Signer.generate(), [Anchor(bytes(32), 0, 1, 7)]
    cli("chain", "set", "members-only", "on")
    chain = open_chain()
    with pytest.raises(RevertError, match="chain grant member"):
        chain.roots.append(account, anchors)
    cli("chain", "grant", "member", account.address)
    chain.roots.append(account, anchors)
    cli("chain", "revoke", "member", account.address)
    assert not chain.roots.has_role("member", account.address)
    assert len(chain.roots.anchors(account.address)) == 1
    assert "no admin" in cli("chain", "revoke", "admin", chain.operator().account.address, status=2)


def test_deploy_with_a_keystore_and_join_from_another_home(
    cli, anvil, factories, ppfl_home, tmp_path, monkeypatch
):
    admin, other = anvil.funded_account(), anvil.funded_account()
    assert "needs a key" in cli("chain", "deploy", "--rpc", anvil.url, status=2)
    keystore = write_keystore(tmp_path / "key.json", admin, monkeypatch)
    deploy = "chain", "deploy", "--rpc", anvil.url, "--keystore", keystore
    assert "RewardRegistry   0x" in cli(*deploy)
    assert "--replace" in cli(*deploy, status=2)
    cli("chain", "grant", "coordinator", other.address)
    shared = shutil.copy(ppfl_home / "chain.json", tmp_path / "shared.json")
    assert admin.secret().hex() not in shared.read_text()

    monkeypatch.setenv("FLOWER_PPFL_HOME", str(tmp_path / "other"))
    monkeypatch.setenv("FLOWER_PPFL_PRIVATE_KEY", f"0x{other.secret().hex()}\n")
    join = "chain", "join", "--rpc", anvil.url, "--"
    assert "no RewardRegistry at" in cli(*join, other.address, status=2)
    assert f"{other.address} (coordinator)" in cli(*join, open_chain(shared).rewards.address)
    pay(factories)
    assert "lacks the admin role" in cli("chain", "cap", 1, status=2)
    monkeypatch.setenv("FLOWER_PPFL_HOME", str(tmp_path / "auditor"))
    monkeypatch.delenv("FLOWER_PPFL_PRIVATE_KEY")
    monkeypatch.delenv("FLOWER_PPFL_KEYSTORE_PASSWORD")
    assert "can only read" in cli("chain", "--chain", shared)
    assert json.loads(cli("rewards", "--chain", shared, "--json"))["balances"] == earned(factories)


def test_a_bad_key_or_url_is_named_and_not_quoted(cli, anvil, tmp_path, monkeypatch, ppfl_home):
    keystore = write_keystore(tmp_path / "key.json", Signer.generate(), monkeypatch)
    deploy = "chain", "deploy", "--keystore", keystore, "--rpc"
    assert "cannot pay for gas" in cli(*deploy, anvil.url, status=2)
    assert "must look like" in cli(*deploy, anvil.url.removeprefix("http://"), status=2)
    monkeypatch.setenv("FLOWER_PPFL_KEYSTORE_PASSWORD", "wrong")
    assert "Cannot open" in cli(*deploy, anvil.url, status=2)
    monkeypatch.setenv("FLOWER_PPFL_PRIVATE_KEY", "SECRET")
    assert "two keys" in cli(*deploy, anvil.url, status=2)
    printed = cli("chain", "deploy", "--rpc", anvil.url, status=2)
    assert "64 hex digits" in printed
    assert "SECRET" not in printed
    assert not (ppfl_home / "chain.json").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rpc": "http://127.0.0.1"}, "a list of URLs"),
        ({"chain_id": 5}, "serves chain 31337, not 5"),
        ({"reward_registry": "0x" + "11" * 20}, "no RewardRegistry at"),
        ({"root_registry": None}, "root_registry in"),
    ],
)
def test_a_wrong_config_is_named(cli, deployed, change, cause):
    deployed.path.write_text(json.dumps(json.loads(deployed.path.read_text()) | change))
    assert cause in cli("rewards", status=2)
    assert cause in cli("chain", "cap", 5, status=2)
