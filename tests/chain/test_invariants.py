"""The contracts against a model, under any order of honest and dishonest calls."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ec import SECP256K1
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from web3.exceptions import TransactionNotFound

from flower_ppfl.chain.accounts import Signer, address_bytes, parse_address
from flower_ppfl.chain.claims import Claim, Offer
from flower_ppfl.chain.contract import ROLES
from flower_ppfl.chain.rewards import RewardRegistry, to_tokens
from flower_ppfl.chain.roots import RootRegistry
from flower_ppfl.chain.rpc import RpcNode
from tests.chain.tools import run_anvil

ADMIN, HELPER, *NODES = EVERYONE = [Signer(bytes([n]) * 32) for n in range(1, 5)]
NO_CAP = 2**64 - 1
FORGERIES = "signer", "size", "payee", "rate", "run", "round", "contract", "chain", "malleable"

anyone = st.sampled_from(EVERYONE)
callers = st.sampled_from([ADMIN, ADMIN, ADMIN, HELPER, NODES[0]])
nodes = st.sampled_from(NODES)
rounds = st.sampled_from([(7, 1), (7, 2), (2**64 - 1, 1)])
sizes = st.sampled_from([1, 5, 1000, 0, 2**64 - 1])
rates = st.sampled_from([10**18, 1, 2**128 - 1])
forgeries = st.none() | st.sampled_from(FORGERIES)
requests = st.tuples(nodes, rounds, anyone, sizes, rates, forgeries)


class Registries(RuleBasedStateMachine):
    def __init__(self, node):
        super().__init__()
        self.node, self.outcomes = node, set()
        self.roots = RootRegistry(node, self.deploy(RootRegistry), None)
        self.rewards = RewardRegistry(node, self.deploy(RewardRegistry, self.roots.address))
        self.holders = {"admin": {ADMIN}, "coordinator": {ADMIN}, "member": set()}
        self.selected, self.paid, self.caps = set(), {}, {}
        self.balances, self.anchors = Counter(), defaultdict(dict)
        self.earned = self.redeemed = 0
        self.default_cap, self.anchored_only, self.members_only = NO_CAP, False, False

    def deploy(self, kind, *arguments):
        constructor = self.node.eth.contract(**kind.compiled()).constructor(
            ADMIN.address, *arguments
        )
        return parse_address(
            self.mine(ADMIN, {}, constructor.data_in_transaction)["contractAddress"]
        )

    def mine(self, caller, to, data):
        fields = {"from": caller.address, "data": data, "gas": hex(5_000_000)} | to
        name = self.node.request("eth_sendTransaction", fields)
        while True:
            with suppress(TransactionNotFound):
                return self.node.eth.get_transaction_receipt(name)

    def attempt(self, allowed, caller, contract, function, *arguments):
        data = contract.web3.encode_abi(function, arguments)
        assert self.mine(caller, {"to": contract.address}, data)["status"] == allowed
        self.outcomes.add((function, allowed))
        return allowed

    def claim(self, node, key, payee, size, rate, forgery):
        """Return a claim that bears its node's signature, or that of a claim that differs."""
        offer = Offer(self.node.chain_id, address_bytes(self.rewards.address), rate)
        addresses = address_bytes(node.address), address_bytes(payee.address)
        claim = Claim(offer, *key, *addresses, size)
        difference = {
            "size": {"data_size": size ^ 1},
            "payee": {"payee": bytes(range(20))},
            "rate": {"offer": replace(offer, rate=rate ^ 2)},
            "run": {"run_id": key[0] ^ 1},
            "round": {"server_round": key[1] + 1},
            "contract": {"offer": replace(offer, contract=address_bytes(self.roots.address))},
            "chain": {"offer": replace(offer, chain_id=offer.chain_id + 1)},
        }.get(forgery, {})
        signer = ADMIN if forgery == "signer" else node
        signature = replace(claim, **difference).signed_by(signer).signature
        if forgery == "malleable":
            other_s = (SECP256K1().group_order - int.from_bytes(signature[32:64])).to_bytes(32)
            signature = signature[:32] + other_s + bytes([55 - signature[64]])
        return replace(claim, signature=signature)

    def credit(self, node, key, payee, size, rate):
        size = min(size, self.caps.get(node, self.default_cap))
        if self.anchored_only:
            size = min(size, sum(readings for *_, readings in self.anchors[node].values()))
        self.paid[*key, node.address] = size, next(reversed(self.anchors[node]), None)
        self.balances[payee] += size * rate
        self.earned += size * rate

    @rule(caller=callers, key=rounds, chosen=st.lists(nodes, min_size=1, max_size=3))
    def select(self, caller, key, chosen):
        addresses = [node.address for node in chosen]
        allowed = caller in self.holders["coordinator"]
        if self.attempt(allowed, caller, self.rewards, "select", *key, addresses):
            self.selected |= {(*key, address) for address in addresses}

    @precondition(lambda self: self.selected)
    @rule(caller=callers, batch=st.lists(requests, min_size=2, max_size=8))
    def pay(self, caller, batch):
        claims = [self.claim(*request) for request in batch]
        arguments = [claim.members() for claim in claims], [claim.signature for claim in claims]
        allowed = caller in self.holders["coordinator"]
        if self.attempt(allowed, caller, self.rewards, "pay", *arguments):
            for node, key, *terms, forgery in batch:
                if not forgery and (*key, node.address) in self.selected - self.paid.keys():
                    self.credit(node, key, *terms)

    @rule(caller=anyone, request=requests, signer=callers, for_another=st.sampled_from([0, 0, 1]))
    def collect(self, caller, request, signer, for_another):
        """A dropped node has its claim, but no receipt except its own or another round's."""
        node, key, *terms, forgery = request
        claim = self.claim(*request)
        receipt = replace(claim, server_round=key[1] + for_another).receipt_from(signer)
        valid = signer in self.holders["coordinator"] and not (forgery or for_another)
        allowed = valid and (*key, node.address) not in self.paid
        arguments = claim.members(), claim.signature, receipt.signature
        if self.attempt(allowed, caller, self.rewards, "collect", *arguments):
            self.selected.add((*key, node.address))
            self.credit(node, key, *terms)

    @rule(owner=anyone, receiver=st.none() | anyone, thirds=st.integers(1, 3), excess=st.booleans())
    def spend(self, owner, receiver, thirds, excess):
        amount = self.balances[owner] * thirds // 3 + excess
        call = ("transfer", receiver.address, amount) if receiver else ("redeem", amount, "memo")
        if self.attempt(amount <= self.balances[owner], owner, self.rewards, *call):
            self.balances[owner] -= amount
            if receiver:
                self.balances[receiver] += amount
            else:
                self.redeemed += amount

    @rule(caller=anyone, node=nodes, signer=st.none() | anyone, root=st.integers(1, 3), count=sizes)
    def anchor(self, caller, node, signer, root, count):
        anchor = root.to_bytes(32), 0, 3600, count, count // 2
        signer, known = signer or node, self.anchors[node]
        allowed = (
            signer is node
            and count > 0
            and known.get(anchor[0], anchor[1:]) == anchor[1:]
            and (not self.members_only or node in self.holders["member"])
        )
        arguments = node.address, [anchor], signer.sign(self.roots.digest([anchor]))
        if self.attempt(allowed, caller, self.roots, "append", *arguments):
            known[anchor[0]] = anchor[1:]

    @rule(caller=callers, node=st.none() | nodes, size=sizes)
    def cap(self, caller, node, size):
        call = ("setCap", node.address, size) if node else ("setDefaultCap", size)
        if self.attempt(caller in self.holders["admin"], caller, self.rewards, *call):
            if node:
                self.caps[node] = size
            else:
                self.default_cap = size

    @rule(caller=callers, members=st.booleans(), on=st.booleans())
    def switch(self, caller, members, on):
        call = (self.roots, "setMembersOnly") if members else (self.rewards, "setAnchoredOnly")
        if self.attempt(caller in self.holders["admin"], caller, *call, on):
            setattr(self, "members_only" if members else "anchored_only", on)

    @rule(caller=callers, role=st.sampled_from(list(ROLES)), who=anyone, grant=st.booleans())
    def change_role(self, caller, role, who, grant):
        call = "grantRole" if grant else "revokeRole", ROLES[role], who.address
        allowed = caller in self.holders["admin"]
        for contract in (self.roots, self.rewards):
            self.attempt(allowed, caller, contract, *call)
        if allowed:
            (self.holders[role].add if grant else self.holders[role].discard)(who)

    @invariant()
    def supply_is_what_was_earned_less_what_was_redeemed(self):
        assert self.rewards.call("totalSupply") == self.earned - self.redeemed

    def teardown(self):
        """All that follows only accumulates, so one look at the end finds any fault."""
        assert self.rewards.call("totalRedeemed") == self.redeemed
        reported = self.rewards.balances()
        for owner in EVERYONE:
            assert self.rewards.call("balanceOf", owner.address) == self.balances[owner]
            assert reported.get(owner.address, 0) == to_tokens(self.balances[owner])
        entries = {(e.run_id, e.server_round, e.account): e for e in self.rewards.entries()}
        assert entries.keys() == self.selected
        for key, entry in entries.items():
            size, root = self.paid.get(key, (0, None))
            expected = key in self.paid, size
            assert (entry.finished, entry.data_size, entry.latest_root) == (*expected, root)
            assert self.rewards.call("entry", *key) == [True, *expected, root or bytes(32)]
        for node in NODES:
            stored = [
                (a.root, (a.start, a.end, a.count, a.readings))
                for a in self.roots.anchors(node.address)
            ]
            assert stored == list(self.anchors[node].items())


@pytest.fixture(scope="module")
def node():
    with run_anvil("--auto-impersonate") as anvil:
        for account in EVERYONE:
            anvil("anvil_setBalance", account.address, hex(10**24))
        yield RpcNode([anvil.url])


def test_the_contracts_follow_the_model(node):
    chosen = settings(max_examples=15, stateful_step_count=40)
    run_state_machine_as_test(lambda: Registries(node), settings=chosen)


def test_each_refusal_and_each_success_at_least_once(node):
    """A fixed walk through the same model, since chance might miss a case."""
    model, (first, second), key = Registries(node), NODES, (7, 1)
    for caller in (HELPER, ADMIN):
        model.select(caller, key, [first])
        model.pay(caller, [(first, key, HELPER, 5, 10**18, forgery) for forgery in FORGERIES])
        assert not model.paid
        model.pay(caller, [(who, key, HELPER, 5, 10**18, None) for who in (first, second, first)])
        model.cap(caller, None, 4)
        model.cap(caller, second, 1000)
        model.switch(caller, members=True, on=True)
        model.switch(caller, members=False, on=True)
        model.anchor(caller, second, None, 1, 5)
        model.change_role(caller, "member", second, grant=True)
        model.change_role(caller, "member", first, grant=False)
    for signer, count in [(first, 5), (None, 0), (None, 5), (None, 5), (None, 1)]:
        model.anchor(HELPER, second, signer, 1, count)
    for signer, for_another in [(second, 0), (ADMIN, 1), (ADMIN, 0), (ADMIN, 0)]:
        model.collect(second, (second, key, second, 1000, 1, None), signer, for_another)
    for receiver in (first, None):
        model.spend(HELPER, receiver, 3, excess=True)
        model.spend(HELPER, receiver, 1, excess=False)
    model.supply_is_what_was_earned_less_what_was_redeemed()
    model.teardown()
    assert model.earned == 5 * 10**18 + 2
    assert len(model.outcomes) == 2 * 12
