import logging
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pytest

from flower_ppfl.chain.accounts import Signer, address_bytes, node_account
from flower_ppfl.chain.claims import Claim, Offer, Receipt
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.errors import RevertError
from flower_ppfl.chain.relay import Relay
from flower_ppfl.chain.rewards import Participation, to_units
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.errors import ConfigError
from flower_ppfl.strategies import Contribution, Participant
from flower_ppfl.strategies.rewards import ContractRewards
from tests.chain.tools import Factory, earned, play_round

RUN = 2**64 - 1


def test_the_cohort_is_paid_size_times_rate_and_a_dropped_node_is_not(chain, factories, caplog):
    small, medium, large = factories
    chain.roots.append(node_account(small.folder), [Anchor(b"r" * 32, 0, 1, 1)])
    rewards = ContractRewards(rate=0.1)
    receipts = play_round(rewards, factories, RUN, 1, dropped=[large])
    play_round(rewards, factories, RUN, 2, dropped=factories)
    rewards.close()
    assert receipts.keys() == {small.participant.identity, medium.participant.identity}
    assert chain.rewards.balances() == {small.address: 1, medium.address: 20}
    assert chain.rewards.entries(RUN) == [
        Participation(RUN, 1, small.address, True, small.address, 10, Decimal(1), b"r" * 32),
        Participation(RUN, 1, medium.address, True, medium.address, 200, Decimal(20)),
        Participation(RUN, 1, large.address),
        *(Participation(RUN, 2, factory.address) for factory in factories),
    ]
    assert chain.rewards.entries(0) == []
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_calls_that_are_repeated_or_overlap_pay_once_at_the_first_rate(factories):
    rewards, everyone = ContractRewards(), [factory.participant for factory in factories]
    rewards.selected(1, 1, everyone[:2])
    offers = [rewards.selected(1, 1, everyone[1:]), rewards.selected(1, 2, everyone)]
    for number, offer in enumerate(offers, 1):
        rewards.finished(1, number, [f.contribute(offer, 1, number) for f in factories])
    rewards.close()
    resumed = ContractRewards(rate=7)
    assert len(resumed.finished(1, 2, [f.contribute(offers[1], 1, 2) for f in factories])) == 3
    resumed.close()
    play_round(rewards, factories, run_id=2)
    rewards.close()
    assert open_chain().rewards.balances() == earned(factories, 3)


def test_a_payout_address_gets_the_tokens(tmp_path):
    treasury = Signer.generate().address
    config = {"ppfl-payout-address": treasury.lower()}
    rewards = ContractRewards()
    play_round(rewards, [Factory(tmp_path / str(n), n, 5 * n, config) for n in (1, 2)])
    rewards.close()
    assert open_chain().rewards.balances() == {treasury: 15}


def test_bad_claims_earn_nothing_and_block_no_good_one(factories, caplog):
    honest, cheat, outsider = factories
    rewards, key = ContractRewards(), node_account(cheat.folder)
    posing = replace(cheat.participant, node_id=8, account=honest.participant.account)
    silent = Participant(9, bytes(32), b"")
    offer = rewards.selected(1, 1, [posing, honest.participant, cheat.participant, silent])
    terms, own = Offer.decode(offer), Claim.decode(cheat.contribute(offer, 1, 1).claim)
    changes = [
        {"offer": replace(terms, rate=terms.rate * 2)},
        {"offer": replace(terms, chain_id=1)},
        {"offer": replace(terms, contract=bytes(20))},
        {"run_id": 2},
        {"server_round": 2},
        {"payee": bytes(20)},
    ]
    bad = [replace(own, **change).signed_by(key).encode() for change in changes]
    good = honest.contribute(offer, 1, 1)
    for claim in [b"", b"junk", good.claim, *bad]:
        rewards.finished(1, 1, [Contribution(cheat.participant, cheat.size, claim)])
    stolen = replace(own, account=posing.account).signed_by(key).encode()
    others = Contribution(silent, 1, b""), outsider.contribute(offer, 1, 1)
    rewards.finished(1, 1, [Contribution(posing, cheat.size, stolen), good, *others])
    rewards.close()
    chain = open_chain()
    assert chain.rewards.balances() == earned([honest])
    assert [why for _, why in Relay(chain).outbox.claims() if why != "final"] == [
        "no payout address",
        "bad signature",
    ]
    assert caplog.text.count("sent no valid claim") == 10
    assert "share an address" in caplog.text


def test_a_node_cannot_claim_for_the_round_of_an_earlier_training_that_it_missed(factories):
    rewards, cheat = ContractRewards(), factories[0]
    first = rewards.selected(1, 1, [cheat.participant])
    rewards.finished(1, 1, [])
    rewards.selected(1, 1, [cheat.participant])
    assert rewards.finished(1, 1, [cheat.contribute(first, 1, 1)]) == {}
    rewards.close()
    assert open_chain().rewards.balances() == {}


def claim_above_weight(factories, claimed, weight, server_round=1):
    """Play a round whose nodes all claim one size, and have another weight in the model."""
    rewards = ContractRewards()
    offer = rewards.selected(1, server_round, [factory.participant for factory in factories])
    claims = [factory.claimant.claim(offer, 1, server_round, claimed) for factory in factories]
    cohort = [
        Contribution(f.participant, weight, c) for f, c in zip(factories, claims, strict=True)
    ]
    receipts = rewards.finished(1, server_round, cohort)
    rewards.close()
    return [Claim.decode(claim) for claim in claims], [*map(Receipt.decode, receipts.values())]


def test_a_claim_above_its_weight_was_paid_in_full_and_now_is_not(any_release, factories, caplog):
    registry, sender, (earlier, cheat, _) = any_release.rewards, any_release.operator(), factories
    # The old terms: the server relays whatever size a node has signed.
    offer = Offer(any_release.chain_id, address_bytes(registry.address), 10**18).encode()
    claim = Claim.decode(earlier.claimant.claim(offer, 9, 1, 2**64 - 1))
    registry.transact(sender, "select", 9, 1, [claim.account])
    registry.transact(sender, "pay", [claim.members()], [claim.signature])
    assert registry.balances() == {earlier.address: 2**64 - 1}

    (claim,), (receipt,) = claim_above_weight([cheat], 2**64 - 1, weight=100)
    assert registry.balances()[cheat.address] == receipt.claim.data_size == 1
    assert f"chain cap SIZE {cheat.address}" in caplog.text
    with pytest.raises(RevertError, match="NotFromCoordinator"):
        registry.call("collect", claim.members(), claim.signature, receipt.signature)


def test_only_a_cap_for_the_address_lifts_a_claim_above_its_weight(any_release, factories, cli):
    below, above, other = factories
    cli("chain", "cap", 40, below.address)
    cli("chain", "cap", 60, above.address)
    cli("chain", "cap", 60)
    claim_above_weight(factories, 50, weight=1)
    cli("chain", "cap", "none", below.address)
    cli("chain", "cap", 0, above.address)
    any_release.roots.append(node_account(other.folder), [Anchor(bytes(32), 0, 1, 45)])
    any_release.roots.append(node_account(below.folder), [Anchor(bytes(32), 0, 1, 45)])
    cli("chain", "set", "anchored-only", "on")
    claim_above_weight(factories, 50, weight=1, server_round=2)
    assert [entry.data_size for entry in any_release.rewards.entries()] == [40, 50, 1, 1, 0, 1]


def test_an_honest_node_is_paid_whatever_its_weight(factories, caplog):
    cases = [(0, 0.25), (2, 2.75), (1, 1873.4), (1000, 1000.0), (int(1e30), 1e30)]
    for number, (claimed, weight) in enumerate(cases, 1):
        claim_above_weight(factories[:1], claimed, weight, number)
    assert [e.data_size for e in open_chain().rewards.entries()] == [1, 2, 1, 1000, 2**64 - 1]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_claim_above_its_weight_with_no_fallback_earns_nothing(factories):
    rewards, cheat = ContractRewards(), factories[1]
    offer = rewards.selected(1, 1, [cheat.participant])
    bare = replace(Claim.decode(cheat.contribute(offer, 1, 1).claim), fallback=b"")
    rewards.finished(1, 1, [Contribution(cheat.participant, cheat.size - 0.5, bare.encode())])
    rewards.close()
    assert open_chain().rewards.balances() == {}


def test_a_large_cohort_is_paid_in_batches(deployed, tmp_path):
    factories = [Factory(tmp_path / str(n), n, n) for n in range(1, 171)]
    rewards, before = ContractRewards(patience=60), deployed.node.eth.get_block("latest")["number"]
    play_round(rewards, factories)
    rewards.close()
    assert deployed.rewards.balances() == earned(factories)
    assert deployed.node.eth.get_block("latest")["number"] - before == 2 + 2


@pytest.mark.parametrize(
    ("rate", "units"),
    [(1, 10**18), (0.1, 10**17), ("2.5", 25 * 10**17), (1e-18, 1), (np.int64(3), 3 * 10**18)],
)
def test_a_rate_is_exact(rate, units):
    assert to_units(rate, "rate") == units


@pytest.mark.parametrize(
    "rate", [0, -1, 1e-19, 1e21, float("nan"), float("inf"), "1,5", None, True]
)
def test_a_bad_rate_is_refused_before_any_chain_is_made(rate, ppfl_home):
    with pytest.raises(ConfigError, match="rate must be"):
        ContractRewards(rate=rate)
    assert not ppfl_home.exists()


def test_a_missing_key_is_named_before_training(deployed, monkeypatch):
    monkeypatch.delenv("FLOWER_PPFL_PRIVATE_KEY")
    with pytest.raises(ConfigError, match="FLOWER_PPFL_PRIVATE_KEY"):
        ContractRewards()
