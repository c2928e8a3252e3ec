"""A node's answer to a request. Nothing leaves but a signed `Result`, whatever goes wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import assert_never

from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.core.protocol.models import bodies_digest, body_digest, pack_arrays
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.blinder import Blinder, public_key_of
from flower_ppfl.core.protocol.node.context import Node
from flower_ppfl.core.protocol.node.host import Host, NodeStorage
from flower_ppfl.core.protocol.node.key_holder import KeyHolder
from flower_ppfl.core.protocol.node.model_reader import ModelReader
from flower_ppfl.core.protocol.node.policy import Policy, refusal_for
from flower_ppfl.core.protocol.node.worker import Worker
from flower_ppfl.core.protocol.outline import unpack_metrics
from flower_ppfl.errors import MalformedError
from flower_ppfl.logs import logger


def respond(
    packet: m.Packet,
    identity: Identity,
    policy: Policy,
    open_store: Callable[[m.Terms], NodeStorage],
    host: Host,
) -> m.Packet:
    try:
        envelope = wire.decode(m.Envelope, packet.head)
        if digest("request", envelope.frame) != envelope.request:
            raise MalformedError("the request was damaged on its way")
        request = wire.decode(m.Request, envelope.frame)
        node = Node(identity, policy, open_store(request.terms), host, request.terms)
        try:
            return _reply(packet, identity, *_Responder(node, request, packet.bodies).obey())
        finally:
            if isinstance(request.order, m.End):
                node.store.erase_session()
    except Exception as error:
        return refuse(packet, identity, error)


def refuse(packet: m.Packet, identity: Identity, error: Exception) -> m.Packet:
    return _reply(packet, identity, refusal_for(error), {})


def _reply(request: m.Packet, identity: Identity, result: m.Result, bodies: m.Bodies) -> m.Packet:
    reply = m.Reply(digest("envelope", request.head), bodies_digest(bodies), result)
    return m.Packet(wire.encode(identity.state(reply)), bodies)


@dataclass(repr=False)
class _Responder:
    node: Node
    request: m.Request
    bodies: m.Bodies

    def obey(self) -> tuple[m.Result, m.Bodies]:
        self.node.policy.require_terms(self.request.terms)
        for attachment in self.request.attachments:
            self.node.host.receive(attachment)
        if self.request.key_grant:
            self._holder.adopt(self.request.key_grant)
        match order := self.request.order:
            case m.Greet():
                return self._greet(order), {}
            case m.Enrol():
                return self._enrol(order), {}
            case m.Work():
                self._require_this_session(order.attempt)
                return Worker(order, self._reader(order.delivery)).work()
            case m.Unblind():
                return self._unblind(order)
            case m.Save():
                self._reader(order.delivery).save()
                return m.Done(), {}
            case m.End():
                self._end(order)
                return self._disclose(order.disclose) if order.disclose else (m.Done(), {})
            case m.Close():
                return m.Closed(self._holder.close(order.model)), {}
            case m.Disclose():
                return self._disclose(order)
        assert_never(order)

    @cached_property
    def _holder(self) -> KeyHolder:
        if (key_id := self.request.key_id) is None:
            raise MalformedError("the request names no key")
        return KeyHolder(self.node, key_id)

    def _reader(self, delivery: m.Delivery) -> ModelReader:
        return ModelReader(self._holder, delivery, self.bodies)

    def _greet(self, order: m.Greet) -> m.Hello:
        node, policy = self.node, self.node.policy
        if order.folder_is_shared:
            logger.error(
                "Another node has this node's identity: the two share a folder, or a copy of "
                "one. Give each its own ppfl-home or partition-id in node config."
            )
        node.store.require_room()
        holds_key = self.request.key_id is not None and self._holder.holds_key
        return m.Hello(
            card=grants.card(node),
            marked=policy.marked_blinder,
            has_roster=policy.roster is not None,
            holds_key=holds_key,
            key_closed=holds_key and self._holder.closed_over is not None,
            secret_id=Blinder(node).secret_id(),
            pinned_blinders=tuple(sorted(policy.blinders)),
            max_share=policy.max_share,
            one_config=policy.one_config,
            clock=node.host.now(),
            attachment=node.host.greeting_attachment() if order.wants_attachment else b"",
        )

    def _enrol(self, order: m.Enrol) -> m.Enrolled:
        self.node.store.require_room()
        if order.create_key:
            self._holder = KeyHolder.with_new_key(self.node)
        public_key = self._holder.key.public.to_bytes() if order.create_key else None
        key_grants = self._holder.grant(order.key_for) if order.key_for else ()
        secret_id, secrets = (
            Blinder(self.node).issue(order.secrets_for) if order.blind else (None, ())
        )
        return m.Enrolled(public_key, key_grants, secret_id, secrets)

    def _unblind(self, order: m.Unblind) -> tuple[m.Unblinded, m.Bodies]:
        """Answer each part separately, so that refusing one phase does not cost the other."""
        public_key = public_key_of(order, self.request.key_id)
        answers: list[m.Answer | m.Refusal] = []
        decrypted: m.Decrypted | m.Refusal | None = None
        bodies = {}
        for question in order.questions:
            try:
                self._require_this_session(question.attempt)
                answer, factors = Blinder(self.node).answer(question, public_key)
                answers.append(answer)
                if factors:
                    bodies[m.Body.FACTORS] = factors
            except Exception as error:
                answers.append(refusal_for(error))
        if order.decrypt:
            try:
                decrypted, bodies[m.Body.PLAINTEXTS] = self._holder.decrypt_blinded(
                    order.decrypt, self.bodies.get(m.Body.CIPHERTEXTS, b"")
                )
            except Exception as error:
                decrypted = refusal_for(error)
        return m.Unblinded(tuple(answers), decrypted), bodies

    def _disclose(self, order: m.Disclose) -> tuple[m.Disclosed, m.Bodies]:
        mean = pack_arrays(self._reader(order.delivery).disclose(order.closures))
        return m.Disclosed(body_digest(mean)), {} if order.hash_only else {m.Body.MODEL: mean}

    def _end(self, order: m.End) -> None:
        if final := order.final:
            reader, key_id = self._reader(final.delivery), self._holder.key_id
            evaluation = unpack_metrics(final.evaluation)
            reader.save(final=True)
            self.node.store.mark_final(key_id, reader.model.id, final.last_round, evaluation)
            self._holder.note_finished(True)
            location = self.node.store.model_location(key_id)
            logger.info("Saved the final model. Load it with flower_ppfl.load_model(%r).", location)

    def _require_this_session(self, attempt: m.Attempt) -> None:
        if (attempt.terms, attempt.key_id) != (self.request.terms, self.request.key_id):
            raise MalformedError("the attempt is of another session")
        self._holder.require_open(attempt)
