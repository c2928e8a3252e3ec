import dataclasses

import pytest

from flower_ppfl.core.ciphers.streams import Stream, derive
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.identity import Identity, verified, verify
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.policy import Policy
from flower_ppfl.errors import VerificationError

TERMS = m.Terms(bytes(16), 1, m.Reveal.NEVER, 3, "paillier", 2048, 1, bytes(32))
EPOCH, SECRET = b"e" * 32, b"s" * 32
blinder, node, other = (Identity(bytes([number]) * 32) for number in range(3))


def card(identity):
    return identity.state(m.Card(identity.exchange_public))


def grant_for(*cards):
    return grants.issue(blinder, Policy(), TERMS, EPOCH, cards, lambda _: SECRET)


def test_a_signature_holds_for_one_signer_label_and_statement():
    signed = card(node)
    assert verified(m.Card, signed).exchange == node.exchange_public
    for wrong in ({"signer": other.public}, {"frame": card(other).frame}):
        with pytest.raises(VerificationError):
            verified(m.Card, dataclasses.replace(signed, **wrong))
    with pytest.raises(VerificationError):
        verify(node.public, m.Reply.LABEL, signed.frame, signed.signature)


def test_a_grant_opens_for_one_node_policy_and_epoch():
    [grant] = grant_for(card(node))
    assert grants.accept(node, TERMS, EPOCH, grant) == SECRET
    assert SECRET not in grant.frame
    looser = dataclasses.replace(TERMS, reveal=m.Reveal.FINAL)
    for wrong in [(other, TERMS, EPOCH), (node, looser, EPOCH), (node, TERMS, None)]:
        with pytest.raises(VerificationError):
            grants.accept(*wrong, grant)


def test_another_node_cannot_pass_a_grant_off_as_its_own():
    [grant] = grant_for(card(node))
    with pytest.raises(VerificationError):
        grants.accept(node, TERMS, EPOCH, other.state(verified(m.Grant, grant)))


def test_nothing_is_sealed_to_a_swapped_or_weak_exchange_key():
    swapped = dataclasses.replace(card(node), frame=card(other).frame)
    assert grant_for(swapped, node.state(m.Card(bytes(32)))) == (None, None)


def test_swapping_two_words_of_a_secret_changes_its_stream():
    secret = bytes(range(32))
    swapped = secret[4:8] + secret[:4] + secret[8:]
    first, second = (Stream(derive(s, "blind")).integers(50, 2**64) for s in (secret, swapped))
    assert set(first).isdisjoint(second)
