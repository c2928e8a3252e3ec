import logging
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pytest

from flower_ppfl.chain.accounts import Account, node_account
from flower_ppfl.chain.claims import Claim, Offer
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.relay import Relay
from flower_ppfl.chain.rewards import Entry, to_units
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.core.protocol.incentives import Contribution, Participant
from flower_ppfl.errors import ConfigError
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
        Entry(RUN, 1, small.address, True, small.address, 10, Decimal(1), b"r" * 32),
        Entry(RUN, 1, medium.address, True, medium.address, 200, Decimal(20)),
        Entry(RUN, 1, large.address),
        *(Entry(RUN, 2, factory.address) for factory in factories),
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
    treasury = Account.generate().address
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
        rewards.finished(1, 1, [Contribution(cheat.participant, 1, claim)])
    stolen = replace(own, account=posing.account).signed_by(key).encode()
    others = Contribution(silent, 1, b""), outsider.contribute(offer, 1, 1)
    rewards.finished(1, 1, [Contribution(posing, 1, stolen), good, *others])
    rewards.close()
    chain = open_chain()
    assert chain.rewards.balances() == earned([honest])
    assert [why for _, why in Relay(chain).outbox.unconfirmed()] == [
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


def test_a_large_cohort_is_paid_in_batches(deployed, tmp_path):
    factories = [Factory(tmp_path / str(n), n, n) for n in range(1, 171)]
    rewards, before = ContractRewards(patience=60), deployed.node.head().number
    play_round(rewards, factories)
    rewards.close()
    assert deployed.rewards.balances() == earned(factories)
    assert deployed.node.head().number - before == 1 + 3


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
