"""The blinder: it issues each node's secret, and gives one sum of factors for each phase."""

import hmac
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.ciphers.sizing import weights_fit
from flower_ppfl.core.ciphers.streams import derive, digest
from flower_ppfl.core.protocol import blinding, metrics, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.context import Node
from flower_ppfl.core.protocol.node.host import NodeTable
from flower_ppfl.core.protocol.node.policy import Policy, Refused
from flower_ppfl.errors import MalformedError

_MASTER = "master-secret"


@dataclass
class Blinder:
    """Its master secret and its answers are in one table, so it cannot lose only the answers."""

    node: Node

    def secret_id(self) -> bytes | None:
        with self.node.store.session_table() as table:
            master = table.get(_MASTER)
        return _secret_id(master) if master else None

    def issue(self, cards: Iterable[m.Signed]) -> tuple[bytes, tuple[m.Signed | None, ...]]:
        with self.node.store.session_table() as table:
            table[_MASTER] = master = table.get(_MASTER) or os.urandom(32)
        secret_id = _secret_id(master)
        issued = grants.issue(self.node, secret_id, cards, lambda to: self._secret_of(master, to))
        return secret_id, issued

    def answer(self, question: m.Question, public_key: PublicKey) -> tuple[m.Answer, bytes]:
        """Return the cohort's summed masks and factors."""
        attempt, tickets = question.attempt, question.tickets
        if self.node.host.now() > attempt.deadline:
            raise Refused(m.Reason.TOO_LATE)
        self._require_cohort(attempt, tickets)
        asked = digest("question", wire.encode(question))
        # One lock covers the secret and the record, or an End between them would erase the record.
        with self.node.store.session_table() as table:
            secrets = self._authenticate(table.get(_MASTER), question)
            # The record is for the round, as two attempts sum the same updates.
            _write_once(table, f"answered/{attempt.round}/{attempt.phase}", asked)
        if attempt.phase is m.Phase.EVALUATE:
            self._record_evaluation(question, asked)
        sources = [(s, ticket.member.nonce) for s, ticket in zip(secrets, tickets, strict=True)]
        masks = metrics.summed_masks(sources, attempt, question.openings)
        n = public_key.n
        factors = blinding.summed_factors(
            sources, attempt, "model", tickets[0].conditions.factors, n
        )
        return m.Answer(masks), blinding.pack_residues(factors, n)

    def _require_cohort(self, attempt: m.Attempt, tickets: Sequence[m.Ticket]) -> None:
        policy, terms = self.node.policy, self.node.terms
        cohort, conditions = [t.member for t in tickets], [t.conditions for t in tickets]
        if problem := blinding.cohort_problem(cohort, terms.min_cohort):
            raise Refused(m.Reason.BAD_COHORT, problem)
        if len({(c.encoding, c.factors) for c in conditions}) > 1:
            raise Refused(m.Reason.BAD_COHORT, "its encodings differ")
        policy.require_admitted([member.identity for member in cohort])
        # A training node states its own demands in its ticket.
        demands: list[m.Conditions | Policy] = [*conditions]
        demands += [policy] if policy.marked_blinder else []
        one_config = terms.summing or any(demand.one_config for demand in demands)
        if one_config and len({c.config for c in conditions}) > 1:
            raise Refused(m.Reason.MIXED_CONFIG)
        weights = [member.weight for member in cohort]
        cap = min(demand.max_share for demand in demands)
        if blinding.largest_share(weights, attempt) > cap:
            raise Refused(m.Reason.DOMINATED, f"the cap is {cap}")
        if blinding.lacking_noise(tickets, terms.min_cohort):
            raise Refused(m.Reason.TOO_LITTLE_NOISE)
        # A step too coarse for these weights would round all but the heaviest node to zero.
        if attempt.phase is not m.Phase.EVALUATE and not weights_fit(attempt.sizing, weights):
            raise Refused(m.Reason.BAD_COHORT, "its weights are not those that it was sized for")

    def _authenticate(self, master: bytes | None, question: m.Question) -> list[bytes]:
        """Return each ticket's secret, once all have proved that they were made with it."""
        attempt = question.attempt
        us = m.BlinderId(self.node.identity.public, _secret_id(master or b""))
        if not master or us not in attempt.blinders:
            raise Refused(m.Reason.NO_SECRETS)
        position = attempt.blinders.index(us)
        secrets, forged = [], []
        for ticket in question.tickets:
            secrets.append(secret := self._secret_of(master, ticket.member.identity))
            expected = blinding.ticket_mac(secret, attempt, ticket.member, ticket.conditions)
            if not hmac.compare_digest(expected, b"".join(ticket.macs[position : position + 1])):
                forged.append(ticket.member.identity)
        if forged:
            raise Refused(m.Reason.BAD_TICKET, culprits=forged)
        return secrets

    def _record_evaluation(self, question: m.Question, asked: bytes) -> None:
        """Let one cohort evaluate a model in the whole training, as two could single a node out.

        That cohort may do so again, for a server that crashed before it had stored the totals. It
        may not do so often, or the mean of the totals would show the bits that nodes randomise.
        """
        members = sorted(f"{t.member.identity.hex()}/{t.member.weight}" for t in question.tickets)
        entry = f"evaluated/{question.attempt.model.hex()}"
        with self.node.store.key_table(question.attempt.key_id) as table:
            _write_once(table, entry, digest("cohort", *map(str.encode, members)))
            slots = (f"{entry}/{number}" for number in range(m.MAX_EVALUATIONS))
            if not (free := next((s for s in slots if table.get(s) in (None, asked)), None)):
                raise Refused(m.Reason.ANSWERED)
            table[free] = asked

    def _secret_of(self, master: bytes, identity: bytes) -> bytes:
        return derive(master, "node-secret", self.node.terms.id, identity)


def public_key_of(order: m.Unblind, key_id: bytes | None) -> PublicKey:
    public_key = PublicKey.from_bytes(order.public_key)
    if blinding.key_id(public_key) != key_id:
        raise MalformedError("the question's key is not the attempt's")
    return public_key


def _write_once(table: NodeTable, name: str, value: bytes) -> None:
    if table.get(name) not in (None, value):
        raise Refused(m.Reason.ANSWERED)
    table[name] = value


def _secret_id(master: bytes) -> bytes:
    return derive(master, "secret-id")
