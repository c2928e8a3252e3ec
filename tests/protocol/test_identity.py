from dataclasses import replace

import pytest

from flower_ppfl.core.ciphers.streams import Stream, derive, digest
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.identity import ExchangeKey, seal, verified, verify
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.errors import VerificationError
from tests.protocol.scene import TERMS, node_in

SECRET_ID, SECRET = b"e" * 32, b"s" * 32


@pytest.fixture
def nodes(tmp_path):
    return [node_in(tmp_path / name) for name in ("blinder", "node", "other")]


def grant_for(blinder, *cards):
    return grants.issue(blinder, SECRET_ID, cards, lambda _: SECRET)


def test_a_signature_holds_for_one_signer_label_and_statement(nodes):
    _, node, other = nodes
    signed = grants.card(node)
    assert verified(m.Card, signed).session == TERMS.session
    for wrong in ({"signer": other.identity.public}, {"frame": grants.card(other).frame}):
        with pytest.raises(VerificationError):
            verified(m.Card, replace(signed, **wrong))
    with pytest.raises(VerificationError):
        verify(node.identity.public, m.Reply.LABEL, signed.frame, signed.signature)


def test_a_grant_opens_for_one_node_policy_and_blinder(nodes):
    blinder, node, other = nodes
    [grant] = grant_for(blinder, grants.card(node))
    assert grants.accept(node, SECRET_ID, grant) == SECRET
    assert SECRET not in grant.frame
    looser = replace(node, terms=replace(TERMS, reveal=m.Reveal.FINAL))
    for wrong in [(other, SECRET_ID), (looser, SECRET_ID), (node, None)]:
        with pytest.raises(VerificationError):
            grants.accept(*wrong, grant)


def test_a_grant_does_not_outlast_its_session(nodes):
    blinder, node, _ = nodes
    [grant] = grant_for(blinder, grants.card(node))
    node.store.erase_session()
    grants.card(node)
    with pytest.raises(Refused, match="lost this run's secrets"):
        grants.accept(node, SECRET_ID, grant)


def test_another_node_cannot_pass_a_grant_off_as_its_own(nodes):
    blinder, node, other = nodes
    [grant] = grant_for(blinder, grants.card(node))
    with pytest.raises(Refused):
        grants.accept(node, SECRET_ID, other.identity.state(verified(m.Grant, grant)))


def test_nothing_is_sealed_to_a_swapped_weak_or_old_exchange_key(nodes):
    blinder, node, other = nodes
    swapped = replace(grants.card(node), frame=grants.card(other).frame)
    weak = node.identity.state(m.Card(TERMS.session, bytes(32)))
    old = node.identity.state(m.Card(b"o" * 16, node.identity.exchange_public))
    assert grant_for(blinder, swapped, weak, old) == (None, None, None)


def test_another_library_opens_what_we_seal_and_seals_what_we_open():
    hpke = pytest.importorskip("cryptography.hazmat.primitives.hpke")
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    ours, theirs = ExchangeKey(SECRET), X25519PrivateKey.from_private_bytes(SECRET)
    info = digest("seal/label")
    assert suite.decrypt(seal(ours.public, "label", b"text"), theirs, info=info) == b"text"
    assert ours.unseal("label", suite.encrypt(b"text", theirs.public_key(), info=info)) == b"text"


@pytest.mark.parametrize("sealed", [b"", bytes(31), bytes(32), bytes(100), b"\x09" * 40])
def test_what_is_not_sealed_is_refused(sealed):
    with pytest.raises(VerificationError):
        ExchangeKey(SECRET).unseal("label", sealed)


def test_swapping_two_words_of_a_secret_changes_its_stream():
    secret = bytes(range(32))
    swapped = secret[4:8] + secret[:4] + secret[8:]
    first, second = (Stream(derive(s, "blind")).integers(50, 2**64) for s in (secret, swapped))
    assert set(first).isdisjoint(second)
