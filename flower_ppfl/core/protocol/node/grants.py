"""Passing a secret to another node, through the server."""

from collections.abc import Callable, Iterable

from flower_ppfl.core.protocol.identity import Identity, seal, verified
from flower_ppfl.core.protocol.messages import Card, Grant, Signed, Terms
from flower_ppfl.core.protocol.node.policy import Policy
from flower_ppfl.errors import MalformedError, VerificationError


def issue(
    sender: Identity,
    policy: Policy,
    terms: Terms,
    epoch: bytes | None,
    cards: Iterable[Signed],
    secret_for: Callable[[bytes], bytes],
) -> tuple[Signed | None, ...]:
    """Return a grant for each card, or None for one that is invalid or not in the roster."""

    def grant(card: Signed) -> Signed | None:
        if not policy.admits(card.signer):
            return None
        try:
            exchange = verified(Card, card).exchange
            sealed = seal(exchange, _label(sender.public, terms, epoch), secret_for(card.signer))
        except (MalformedError, VerificationError):
            return None
        return sender.state(Grant(terms.id, card.signer, epoch, sealed))

    return tuple(map(grant, cards))


def accept(recipient: Identity, terms: Terms, epoch: bytes | None, signed: Signed) -> bytes:
    """Return the secret in a grant that was made for this node, run and epoch."""
    grant = verified(Grant, signed)
    if (grant.terms, grant.recipient, grant.epoch) != (terms.id, recipient.public, epoch):
        raise VerificationError("a grant was made for another node, policy or epoch")
    return recipient.unseal(_label(signed.signer, terms, epoch), grant.sealed)


def _label(sender: bytes, terms: Terms, epoch: bytes | None) -> str:
    # Naming the sender stops another node from signing the sealed bytes as its own.
    return f"grant/{sender.hex()}/{terms.id.hex()}/{epoch.hex() if epoch else 'key'}"
