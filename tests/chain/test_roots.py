import hashlib
import json
import time
from dataclasses import replace

import pytest
from eth_account.messages import encode_typed_data

from flower_ppfl.chain import contract
from flower_ppfl.chain.accounts import Signer, keccak256
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.errors import ChainError, RevertError
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.errors import DataError, VerificationError

HOUR = Anchor(bytes(range(32)), 3600, 7200, 5)


def listed(chain, account):
    return [
        replace(anchor, time=0, readings=None) for anchor in chain.roots.anchors(account.address)
    ]


def tree(leaves, index):
    """Return a root and a leaf's proof, by the recursive definition in RFC 6962."""
    if len(leaves) == 1:
        return leaves[0], []
    split = 1 << (len(leaves) - 1).bit_length() - 1
    (left, in_left), (right, in_right) = (
        tree(leaves[:split], index),
        tree(leaves[split:], index - split),
    )
    proof = [*in_left, right] if index < split else [*in_right, left]
    return hashlib.sha256(b"\x01" + left + right).digest(), proof


def test_the_contract_agrees_with_the_certificate_transparency_vectors(chain, shared_data):
    vectors = json.loads((shared_data / "rfc6962.json").read_text())
    cases = [case | {"valid": True} for case in vectors["inclusion_proofs"]]
    cases += vectors["inclusion_verifier_cases"]
    # A root has one count for each organisation, so each tree size gets its own.
    accounts = {case["tree_size"]: Signer.generate() for case in cases}
    for size, account in accounts.items():
        wanted = {c["root"] for c in cases if c["tree_size"] == size and len(c["root"]) == 64}
        if size:
            chain.roots.append(account, [Anchor(root, 0, 1, size) for root in wanted])

    def holds(case):
        arguments = [case[key] for key in ("root", "leaf_hash", "leaf_index", "proof")]
        try:
            chain.roots.verify(accounts[case["tree_size"]].address, *arguments)
        except VerificationError:
            return False
        return True

    assert [case for case in cases if holds(case) != case["valid"]] == []
    assert {case["valid"] for case in cases} == {True, False}


def test_every_leaf_of_small_trees_is_proved_and_no_altered_one_is(deployed):
    account = Signer.generate()
    for size in (1, 2, 3, 5, 6, 7, 11):
        leaves = [hashlib.sha256(bytes([0, size, n])).digest() for n in range(size)]
        deployed.roots.append(account, [Anchor(tree(leaves, 0)[0], 0, 1, size)])
        for index, leaf in enumerate(leaves):
            root, proof = tree(leaves, index)
            deployed.roots.verify(account.address, root, leaf, index, proof)
            for wrong in [(leaf[::-1], index), (leaf, index + 1), (leaf, -1)]:
                with pytest.raises(VerificationError):
                    deployed.roots.verify(account.address, root, *wrong, proof)
    with pytest.raises(VerificationError, match="has not anchored"):
        deployed.roots.verify(Signer.generate().address, root, leaf, index, proof)


def test_anchors_are_added_once_and_never_change(chain):
    account = Signer.generate()
    late = Anchor(bytes(32), 3600, 7200, 1)
    old = Anchor(b"\xff" * 32, -7200, -3600, 2**64 - 1)
    chain.roots.append(account, [HOUR])
    (first,) = chain.roots.anchors(account.address)
    chain.roots.append(account, [HOUR, late, old, late])
    with pytest.raises(RevertError, match="RootAlreadyAnchored"):
        chain.roots.append(account, [replace(HOUR, count=4)])
    assert listed(chain, account) == [HOUR, late, old]
    assert chain.roots.anchors(account.address.lower())[0] == first
    assert abs(first.time - time.time()) < 3600
    assert listed(chain, Signer.generate()) == []


def test_readings_are_counted_except_by_the_first_releases_contract(any_release):
    registry, account = any_release.roots, Signer.generate()
    given = [None, 0, 640]
    registry.append(account, [Anchor(bytes([n]) * 32, 0, 1, 5, 0, r) for n, r in enumerate(given)])
    found = [anchor.readings for anchor in open_chain().roots.anchors(account.address)]
    expected = {"1": ([None] * 3, 15), "2": ([5, 0, 640], 645)}[registry.version]
    assert (found, registry.call("recordCount", account.address)) == expected


def test_many_anchors_go_in_batches_and_come_back_in_pages(deployed, monkeypatch):
    monkeypatch.setattr(contract, "_PAGE", 100)
    account = Signer.generate()
    anchors = [Anchor(n.to_bytes(32), n, n + 1, 1) for n in range(300)]
    before = deployed.node.eth.get_block("latest")["number"]
    deployed.roots.append(account, anchors)
    assert deployed.node.eth.get_block("latest")["number"] - before == 3
    assert listed(deployed, account) == anchors
    used = sum(deployed.node.eth.get_block(before + n)["gasUsed"] for n in (1, 2, 3))
    assert deployed.roots.gas(300) == pytest.approx(used, rel=0.05)


def test_a_root_may_be_bytes_or_hex_with_or_without_its_prefix(deployed):
    account, digits = Signer.generate(), HOUR.root.hex()
    forms = HOUR.root, digits, f"0x{digits}", f"0X{digits.upper()}"
    deployed.roots.append(account, [replace(HOUR, root=form) for form in forms])
    assert listed(deployed, account) == [HOUR]


@pytest.mark.parametrize(
    "change",
    [
        {"root": bytes(31)},
        {"root": "0xzz"},
        {"count": 0},
        {"end": 3600},
        {"end": 2**39},
        {"readings": -1},
    ],
)
def test_an_impossible_anchor_is_refused(change):
    with pytest.raises(DataError):
        replace(HOUR, **change).members()


def test_a_batch_is_standard_typed_data_that_only_its_organisation_can_sign(deployed):
    registry, account = deployed.roots, Signer.generate()
    batch = [(HOUR.root, -5, 7, 3, 9)]
    fields = {"root": "bytes32", "start": "int64", "end": "int64", "count": "uint64"}
    fields["readings"] = "uint64"
    domain = {"name": "RootRegistry", "version": "2", "chainId": deployed.chain_id}
    message = encode_typed_data(
        domain | {"verifyingContract": registry.address},
        {
            "Batch": [{"name": "anchors", "type": "Anchor[]"}],
            "Anchor": [{"name": name, "type": kind} for name, kind in fields.items()],
        },
        {"anchors": [dict(zip(fields, batch[0], strict=True))]},
    )
    digest = keccak256(b"\x19" + b"".join(message))
    assert registry.digest(batch) == digest
    for signature in (Signer.generate().sign(digest), bytes(65), b""):
        with pytest.raises(RevertError, match="NotSignedBy"):
            registry.transact(deployed.operator(), "append", account.address, batch, signature)


def test_without_a_relaying_key_a_node_pays_its_own_gas(deployed, anvil, monkeypatch):
    monkeypatch.delenv("FLOWER_PPFL_PRIVATE_KEY")
    chain, poor, rich = open_chain(), Signer.generate(), anvil.funded_account()
    with pytest.raises(ChainError, match=f"{poor.address} cannot pay for gas"):
        chain.roots.append(poor, [HOUR])
    chain.roots.append(rich, [HOUR])
    assert listed(chain, rich) == [HOUR]
