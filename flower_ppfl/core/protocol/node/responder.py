"""A node's answer to a request. Nothing leaves but a signed `Result`, whatever goes wrong."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import assert_never

from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.ciphers.encoding import MAX_TOTAL_WEIGHT
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import blinding, metrics, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.core.protocol.models import GlobalModel, body_digest, pack_arrays
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.blinder import Issuer
from flower_ppfl.core.protocol.node.host import Host, Store
from flower_ppfl.core.protocol.node.keyholder import KeyHolder
from flower_ppfl.core.protocol.node.policy import Policy, Refused
from flower_ppfl.core.protocol.outcome import Outcome
from flower_ppfl.errors import BudgetError, DataError, MalformedError, VerificationError
from flower_ppfl.logs import logger, progress_logger


def respond(
    packet: m.Packet, identity: Identity, policy: Policy, store: Store, host: Host
) -> m.Packet:
    try:
        envelope = wire.decode(m.Envelope, packet.head)
        if digest("request", envelope.frame) != envelope.request:
            raise MalformedError("the request was damaged on its way")
        request = wire.decode(m.Request, envelope.frame)
        result, body = _Responder(request, packet.body, identity, policy, store, host).obey()
        return _reply(packet, identity, result, body)
    except Exception as error:
        return refuse(packet, identity, error)


def refuse(packet: m.Packet, identity: Identity, error: Exception) -> m.Packet:
    """Log an error in full, and return a reply that has only its kind."""
    match error:
        case Refused():
            refusal = m.Refusal(error.reason, error.culprits)
        case BudgetError():
            refusal = m.Refusal(m.Reason.BUDGET)
        case DataError():
            refusal = m.Refusal(m.Reason.BAD_OUTPUT)
        case MalformedError() | VerificationError():
            refusal = m.Refusal(m.Reason.MALFORMED)
        case _:
            refusal = m.Refusal(m.Reason.INTERNAL)
    unexpected = refusal.reason in (m.Reason.INTERNAL, m.Reason.APP_FAILED)
    logger.error("This node declines: %s", error, exc_info=error if unexpected else None)
    return _reply(packet, identity, refusal)


def _reply(request: m.Packet, identity: Identity, result: m.Result, body: bytes = b"") -> m.Packet:
    reply = m.Reply(digest("envelope", request.head), body_digest(body), result)
    return m.Packet(wire.encode(identity.state(reply)), body)


@dataclass(repr=False)
class _Responder:
    request: m.Request
    body: bytes
    identity: Identity
    policy: Policy
    store: Store
    host: Host

    def obey(self) -> tuple[m.Result, bytes]:
        self.policy.require_terms(self.request.terms)
        for receipt in self.request.receipts:
            self.host.keep_receipt(receipt)
        if self.request.key_grant:
            self._holder.adopt(self.request.key_grant)
        match order := self.request.order:
            case m.Greet():
                return self._greet(order), b""
            case m.Enrol():
                return self._enrol(order), b""
            case m.Work():
                return self._work(order)
            case m.Question():
                self._require_this_run(order.attempt)
                return self._issuer.answer(order, self.host.now())
            case m.Save():
                return self._save(GlobalModel(order.header, self.body), order.round), b""
            case m.Close():
                return m.Closed(self._holder.close(order.model)), b""
            case m.Disclose():
                mean = self._holder.disclose(GlobalModel(order.header, self.body), order.closures)
                return m.Disclosed(), pack_arrays(mean)
        assert_never(order)

    @cached_property
    def _holder(self) -> KeyHolder:
        if (key_id := self.request.key_id) is None:
            raise MalformedError("the request names no key")
        return KeyHolder(self.identity, self.policy, self.store, self.request.terms, key_id)

    @cached_property
    def _issuer(self) -> Issuer:
        return Issuer(self.identity, self.policy, self.store, self.request.terms)

    def _greet(self, order: m.Greet) -> m.Hello:
        if order.folder_is_shared:
            logger.error(
                "Another node has this node's identity: the two share a folder, or a copy of "
                "one. Give each its own ppfl-home or partition-id in node config."
            )
        holds_key = self.request.key_id is not None and self._holder.holds_key
        return m.Hello(
            card=self.identity.state(m.Card(self.identity.exchange_public)),
            marked=self.policy.marked_blinder,
            has_roster=self.policy.roster is not None,
            holds_key=holds_key,
            key_closed=holds_key and self._holder.is_closed,
            epoch=self._issuer.epoch(),
            pinned_blinders=tuple(sorted(self.policy.blinders)),
            population=self.host.population,
            account=self.host.account() if order.wants_account else b"",
        )

    def _enrol(self, order: m.Enrol) -> m.Enrolled:
        if order.create_key:
            terms = self.request.terms
            self._holder = KeyHolder.with_new_key(self.identity, self.policy, self.store, terms)
        public_key = self._holder.key.public.to_bytes() if order.create_key else None
        key_grants = self._holder.share(order.key_for) if order.key_for else ()
        epoch, secrets = self._issuer.issue(order.secrets_for) if order.secrets_for else (None, ())
        return m.Enrolled(public_key, key_grants, epoch, secrets)

    def _save(self, model: GlobalModel, server_round: int) -> m.Saved:
        key_id = self._holder.key_id
        arrays = self._holder.open(model)
        if not model.encrypted:  # Opening an aggregate has saved it.
            self.store.save_model(key_id, model.id, arrays, server_round)
        location = self.store.model_location(key_id)
        logger.info("Saved the final model. Load it with flower_ppfl.load_model(%r).", location)
        return m.Saved()

    def _work(self, order: m.Work) -> tuple[m.Upload, bytes]:
        attempt, model = order.attempt, GlobalModel(order.header, self.body)
        self._require_this_run(attempt)
        if self.policy.marked_blinder:
            raise MalformedError("a marked blinder does not train")
        if (attempt.model, attempt.generation) != (model.id, model.generation + 1):
            raise MalformedError("the attempt is for another global model")
        secrets = self._secrets(order)
        outcome = self.host.work(order, self._holder.open(model))
        if not blinding.is_valid_weight(outcome.weight):
            raise DataError(
                f"The weight {order.weight_key!r} must be from 1 to {MAX_TOTAL_WEIGHT:.0e}. "
                "A node without data has nothing to add; otherwise scale all weights alike."
            )
        share = m.Share(self.identity.public, os.urandom(16), float(outcome.weight))
        cap = self.policy.max_share
        macs = tuple(blinding.ticket_mac(secret, attempt, share, cap) for secret in secrets)
        shapes, blinded = metrics.blind(
            outcome.metrics, share.weight, secrets, attempt, share.nonce
        )
        ticket = m.Ticket(share, cap, macs)
        if attempt.phase is m.Phase.EVALUATE:
            return m.Upload(ticket, shapes, blinded, b""), b""
        body = self._encrypt(outcome, model, attempt, share, secrets)
        claim = self.host.claim(order, outcome.data_size) if order.offer else b""
        return m.Upload(ticket, shapes, blinded, claim), body

    def _require_this_run(self, attempt: m.Attempt) -> None:
        if (attempt.terms, attempt.key_id) != (self.request.terms, self.request.key_id):
            raise MalformedError("the attempt is of another run")
        self._holder.require_open()

    def _secrets(self, order: m.Work) -> list[bytes]:
        """Return this node's secret from each of the attempt's blinders."""
        blinders, terms = order.attempt.blinders, self.request.terms
        identities = [blinder.identity for blinder in blinders]
        self.policy.require_blinders(identities)
        if identities != [grant.signer for grant in order.secret_grants]:
            raise MalformedError("the grants are not from the attempt's blinders")
        if len(set(identities)) < len(identities):
            raise MalformedError("a blinder is listed twice")
        # Saying so now lets the server repeat the round, which it cannot once it has asked for z.
        if any(
            blinder.identity == self.identity.public and blinder.epoch != self._issuer.epoch()
            for blinder in blinders
        ):
            raise Refused(m.Reason.LOST_SECRETS)
        return [
            grants.accept(self.identity, terms, blinder.epoch, grant)
            for blinder, grant in zip(blinders, order.secret_grants, strict=True)
        ]

    def _encrypt(
        self,
        outcome: Outcome,
        model: GlobalModel,
        attempt: m.Attempt,
        share: m.Share,
        secrets: list[bytes],
    ) -> bytes:
        key, group_secret = self._holder.key, self._holder.material.group_secret
        cipher = make_cipher(attempt.terms.cipher, model.header.layout, key.public)
        sources = [(secret, share.nonce) for secret in secrets]
        return cipher.encrypt(
            key,
            outcome.arrays,
            share.weight,
            context=attempt.id,
            blinds=blinding.summed_factors(
                sources, attempt, "model", cipher.blinded_count, key.public.n
            ),
            check_key=blinding.check_key(group_secret, attempt),
            pad=blinding.check_pad(group_secret, attempt, [share]),
            progress=progress_logger("Encrypting the update"),
        )
