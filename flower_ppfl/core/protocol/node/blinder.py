"""The blinder: it issues each node's secret, and gives one sum of factors for each round."""

import hmac
import math
import os
from collections.abc import Iterable, Sequence

from flower_ppfl.core.ciphers.cipher import blinded_count
from flower_ppfl.core.ciphers.keys import PublicKey
from flower_ppfl.core.ciphers.streams import derive, digest
from flower_ppfl.core.protocol import blinding, metrics, wire
from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.core.protocol.messages import (
    Answer,
    Blinder,
    Phase,
    Question,
    Reason,
    Signed,
    Terms,
    Ticket,
)
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.host import Store
from flower_ppfl.core.protocol.node.policy import Policy, Refused
from flower_ppfl.errors import MalformedError

_MASTER = "master-secret"


class Issuer:
    """One run's blinder. Its master secret and its answers share a shelf, and so a fate."""

    def __init__(self, identity: Identity, policy: Policy, store: Store, terms: Terms) -> None:
        self._identity = identity
        self._policy = policy
        self._store = store
        self._terms = terms

    def epoch(self) -> bytes | None:
        with self._store.blinder_shelf(self._terms.session) as shelf:
            master = shelf.get(_MASTER)
        return _epoch(master) if master else None

    def issue(self, cards: Iterable[Signed]) -> tuple[bytes, tuple[Signed | None, ...]]:
        with self._store.blinder_shelf(self._terms.session) as shelf:
            shelf[_MASTER] = master = shelf.get(_MASTER) or os.urandom(32)
        epoch = _epoch(master)
        return epoch, grants.issue(
            self._identity,
            self._policy,
            self._terms,
            epoch,
            cards,
            lambda node: self._node_secret(master, node),
        )

    def answer(self, question: Question, now: float) -> tuple[Answer, bytes]:
        attempt, tickets = question.attempt, question.tickets
        public_key = PublicKey.from_bytes(question.public_key)
        if blinding.key_id(public_key) != attempt.key_id:
            raise MalformedError("the question's key is not the attempt's")
        if now > attempt.deadline:
            raise Refused(Reason.TOO_LATE)
        self._require_cohort(tickets)
        with self._store.blinder_shelf(self._terms.session) as shelf:
            secrets = self._authenticate(shelf.get(_MASTER), question)
            # One answer for the round, not the attempt: two attempts train on the same model,
            # so their sums would differ by little more than the updates that only one has.
            entry = f"answered/{attempt.round}/{attempt.phase}"
            asked = digest("question", wire.encode(question))
            if shelf.get(entry) not in (None, asked):
                raise Refused(Reason.OTHER_COHORT)
            shelf[entry] = asked
        sources = [(s, ticket.share.nonce) for s, ticket in zip(secrets, tickets, strict=True)]
        count = blinded_count(self._terms.cipher, self._terms.parameters, public_key)
        z = blinding.summed_factors(
            sources, attempt, "model", count if attempt.phase is Phase.TRAIN else 0, public_key.n
        )
        masks = metrics.summed_masks(sources, attempt, question.metrics)
        return Answer(masks), blinding.pack_residues(z, public_key.n)

    def _require_cohort(self, tickets: Sequence[Ticket]) -> None:
        cohort = [ticket.share for ticket in tickets]
        if problem := blinding.cohort_problem(cohort, self._terms.min_cohort):
            raise Refused(Reason.BAD_COHORT, problem)
        self._policy.require_admitted([share.identity for share in cohort])
        cap = min(self._policy.max_share, *(ticket.max_share for ticket in tickets))
        weights = [share.weight for share in cohort]
        if max(weights) / math.fsum(weights) > cap:
            raise Refused(Reason.DOMINATED, f"the cap is {cap}")

    def _authenticate(self, master: bytes | None, question: Question) -> list[bytes]:
        """Return each ticket's secret, once all have proved that they were made with it."""
        attempt = question.attempt
        if not master or (us := Blinder(self._identity.public, _epoch(master))) not in (
            attempt.blinders
        ):
            raise Refused(Reason.LOST_SECRETS)
        position = attempt.blinders.index(us)
        secrets, forged = [], []
        for ticket in question.tickets:
            secrets.append(secret := self._node_secret(master, ticket.share.identity))
            expected = blinding.ticket_mac(secret, attempt, ticket.share, ticket.max_share)
            if not hmac.compare_digest(expected, b"".join(ticket.macs[position : position + 1])):
                forged.append(ticket.share.identity)
        if forged:
            raise Refused(Reason.BAD_TICKET, culprits=forged)
        return secrets

    def _node_secret(self, master: bytes, node: bytes) -> bytes:
        return derive(master, "node-secret", self._terms.id, node)


def _epoch(master: bytes) -> bytes:
    return derive(master, "epoch")
