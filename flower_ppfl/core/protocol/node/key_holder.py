"""Custody of a model key: taking it, passing it on, and closing it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from flower_ppfl.core.ciphers.cipher import decrypt_ciphertexts
from flower_ppfl.core.ciphers.paillier.keys import PrivateKey, generate_key, require_key_bits
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import blinding, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.group_secret import GroupSecret
from flower_ppfl.core.protocol.models import body_digest, empty_model
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.context import Node
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.errors import MalformedError, VerificationError


@dataclass
class KeyHolder:
    """A node, as the holder of one training's key."""

    node: Node
    key_id: bytes

    @classmethod
    def with_new_key(cls, node: Node) -> Self:
        terms = node.terms
        require_key_bits(terms.key_bits)
        key = generate_key(terms.key_bits)
        holder = cls(node, blinding.key_id(key.public))
        holder._keep(m.KeyMaterial(key.to_bytes(), os.urandom(32), terms.reveal, terms.start))
        return holder

    @property
    def holds_key(self) -> bool:
        """Whether the key is here. Raises if the session's terms do not go with it."""
        return self._stored() is not None

    @cached_property
    def material(self) -> m.KeyMaterial:
        if (material := self._stored()) is None:
            raise Refused(m.Reason.NO_KEY, self.key_id.hex())
        return material

    @cached_property
    def key(self) -> PrivateKey:
        return PrivateKey.from_bytes(self.material.private_key)

    @property
    def group(self) -> GroupSecret:
        return GroupSecret(self.material.group_secret)

    @property
    def takes_plain_models(self) -> bool:
        """Whether the server may read and write every model under this key anyway."""
        policy = self.node.policy
        loosest = policy.max_reveal if policy.allow_loosening else self.material.reveal
        return loosest is m.Reveal.EVERY_ROUND

    def adopt(self, grant: m.Signed) -> None:
        if self.holds_key:
            return
        self.node.policy.require_admitted([grant.signer])
        material = wire.decode(m.KeyMaterial, grants.accept(self.node, None, grant))
        if blinding.key_id(PrivateKey.from_bytes(material.private_key).public) != self.key_id:
            raise VerificationError("the granted key is not the run's")
        self._keep(material)

    def grant(self, cards: Iterable[m.Signed]) -> tuple[m.Signed | None, ...]:
        self.require_open()
        material = wire.encode(self.material)
        return grants.issue(self.node, None, cards, lambda _: material)

    @property
    def closed_over(self) -> bytes | None:
        """The model that is the last under this key, if that is settled."""
        with self.node.store.key_table(self.key_id) as table:
            return table.get("closed")

    def require_open(self, attempt: m.Attempt | None = None) -> None:
        """A closed key serves only to evaluate the model that it was closed over."""
        allowed = attempt.model if attempt and attempt.phase is m.Phase.EVALUATE else None
        if self.closed_over not in (None, allowed):
            raise Refused(m.Reason.CLOSED)

    def close(self, model_id: bytes) -> m.Signed:
        """Promise that this model is the last under the key."""
        # A summing session's key table ends with it, so a promise made there would be forgotten.
        if self.node.terms.reveal is not m.Reveal.FINAL or self.node.terms.summing:
            raise Refused(m.Reason.REVEAL)
        with self.node.store.key_table(self.key_id) as table:
            if table.get("closed") not in (None, model_id):
                raise Refused(m.Reason.CLOSED)
            table["closed"] = model_id
        return self.node.identity.state(m.Closure(self.key_id, model_id))

    def note_finished(self, finished: bool) -> None:
        """Only a finished training's files may be pruned."""
        with self.node.store.key_table(self.key_id) as table:
            if finished or table.get("finished"):
                table["finished"] = b"yes" if finished else b""

    def decrypt_blinded(self, order: m.Decrypt, ciphertexts: bytes) -> tuple[m.Decrypted, bytes]:
        """Decrypt whatever the server sends, so only with a key that never hid a model from it."""
        header = order.header
        if {self.material.reveal, self.node.terms.reveal} != {m.Reveal.EVERY_ROUND}:
            raise Refused(m.Reason.REVEAL)
        if header.origin.terms != self.node.terms.id:
            raise MalformedError("the sum is of another session")
        self.require_open()
        if body_digest(ciphertexts) != header.body:
            raise MalformedError("the ciphertexts were damaged on their way")
        entry, asked = f"decrypted/{header.origin.id.hex()}", digest("decrypt", wire.encode(order))
        with self.node.store.session_table() as table:
            if table.get(entry) not in (None, asked):
                raise Refused(m.Reason.ANSWERED)
            table[entry] = asked
        try:
            plan, check = self.group.plan(header), self.group.check_of(header)
            plaintexts = decrypt_ciphertexts(self.key, ciphertexts)
        except (MalformedError, VerificationError):
            raise Refused(m.Reason.CHECK_FAILED) from None
        result = m.Decrypted(plan.to_bytes(), check.key, check.mask.to_bytes(16))
        return result, blinding.pack_residues(plaintexts, self.key.public.n)

    def _keep(self, material: m.KeyMaterial) -> None:
        with self.node.store.key_table(self.key_id) as table:
            table["private-key"] = material.private_key
            table["group-secret"] = material.group_secret
            table["reveal"] = material.reveal.value.encode()
            table["start"] = material.start

    def _stored(self) -> m.KeyMaterial | None:
        with self.node.store.key_table(self.key_id) as table:
            names = ["private-key", "group-secret", "reveal", "start"]
            key, secret, reveal, start = map(table.get, names)
        if not (key and secret and reveal):
            return None
        material = m.KeyMaterial(key, secret, m.Reveal(reveal.decode()), start or empty_model().id)
        terms = self.node.terms
        if terms.reveal.exceeds(material.reveal) and not self.node.policy.allow_loosening:
            raise Refused(m.Reason.LOOSENED, f"{material.reveal}, not {terms.reveal}")
        if material.reveal.exceeds(self.node.policy.max_reveal) and not terms.summing:
            raise Refused(m.Reason.REVEAL, f"the key was made for {material.reveal}")
        if terms.start != material.start:
            raise MalformedError("the key was made for another starting model")
        return material
