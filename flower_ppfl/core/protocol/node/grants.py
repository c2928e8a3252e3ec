"""Passing a secret to another node, through the server.

Grants are sealed to an exchange key that a node makes for the session and erases at its end, so
recorded traffic is of no use to whoever steals the folder later.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol.identity import ExchangeKey, seal, verified
from flower_ppfl.core.protocol.messages import Card, Grant, Reason, Signed, Terms
from flower_ppfl.core.protocol.node.context import Node
from flower_ppfl.core.protocol.node.host import NodeTable
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.errors import MalformedError, VerificationError

_EXCHANGE = "exchange-key"


def card(node: Node) -> Signed:
    """Return what others need to seal grants to this node."""
    with node.store.session_table() as table:
        table[_EXCHANGE] = private = table.get(_EXCHANGE) or os.urandom(32)
    return node.identity.state(Card(node.terms.session, ExchangeKey(private).public))


def exchange_id(table: NodeTable) -> bytes:
    """Name the session's exchange key, which is another after each end of the session."""
    if not (private := table.get(_EXCHANGE)):
        raise Refused(Reason.NO_SECRETS)
    return digest("exchange-id", private)


def issue(
    node: Node,
    secret_id: bytes | None,
    cards: Iterable[Signed],
    secret_for: Callable[[bytes], bytes],
) -> tuple[Signed | None, ...]:
    """Return a grant for each card, or None for one that is invalid or not in the roster."""
    label = _label(node.identity.public, node.terms, secret_id)

    def grant(signed: Signed) -> Signed | None:
        try:
            recipient = verified(Card, signed)
            if recipient.session != node.terms.session or not node.policy.admits(signed.signer):
                return None
            sealed = seal(recipient.exchange, label, secret_for(signed.signer))
        except (MalformedError, VerificationError):
            return None
        return node.identity.state(Grant(node.terms.id, signed.signer, secret_id, sealed))

    return tuple(map(grant, cards))


def accept(node: Node, secret_id: bytes | None, signed: Signed) -> bytes:
    """Return the secret in a grant that was made for this node and session."""
    grant = verified(Grant, signed)
    expected = node.terms.id, node.identity.public, secret_id
    if (grant.terms, grant.recipient, grant.secret_id) != expected:
        raise VerificationError("a grant was made for another node, session or blinder")
    label = _label(signed.signer, node.terms, secret_id)
    # Loading HPKE takes longer than a small round, so the secret stays with the key that opens it.
    entry = f"granted/{digest('granted', label.encode(), grant.sealed).hex()}"
    with node.store.session_table() as table:
        if secret := table.get(entry):
            return secret
        # It fails if the grant was sealed to an exchange key that this node has since lost.
        with suppress(VerificationError):
            if private := table.get(_EXCHANGE):
                table[entry] = secret = ExchangeKey(private).unseal(label, grant.sealed)
                return secret
    raise Refused(Reason.NO_SECRETS)


def _label(sender: bytes, terms: Terms, secret_id: bytes | None) -> str:
    # Naming the sender stops another node from signing the sealed bytes as its own.
    return f"grant/{sender.hex()}/{terms.id.hex()}/{secret_id.hex() if secret_id else 'key'}"
