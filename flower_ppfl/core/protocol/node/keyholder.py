"""Custody of a model key: taking it, passing it on, and deciding what to decrypt with it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.ciphers.keys import PrivateKey, generate_key, require_key_bits
from flower_ppfl.core.protocol import blinding, wire
from flower_ppfl.core.protocol.identity import Identity, verified
from flower_ppfl.core.protocol.messages import (
    Closure,
    KeyMaterial,
    Origin,
    Reason,
    Reveal,
    Signed,
    Terms,
)
from flower_ppfl.core.protocol.models import GlobalModel, layout_digest
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.host import Shelf, Store
from flower_ppfl.core.protocol.node.policy import Policy, Refused
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.errors import MalformedError, VerificationError
from flower_ppfl.logs import progress_logger


@dataclass
class KeyHolder:
    """A node's dealings with one key, under one run's terms."""

    identity: Identity
    policy: Policy
    store: Store
    terms: Terms
    key_id: bytes

    @classmethod
    def with_new_key(cls, identity: Identity, policy: Policy, store: Store, terms: Terms) -> Self:
        require_key_bits(terms.key_bits)
        key = generate_key(terms.key_bits)
        holder = cls(identity, policy, store, terms, blinding.key_id(key.public))
        holder._keep(KeyMaterial(key.to_bytes(), os.urandom(32), terms.reveal))
        return holder

    @property
    def holds_key(self) -> bool:
        """Whether the key is here. Raises if the run's terms would loosen its ``reveal``."""
        return self._stored() is not None

    @cached_property
    def material(self) -> KeyMaterial:
        if (material := self._stored()) is None:
            raise Refused(Reason.NO_KEY, self.key_id.hex())
        return material

    @cached_property
    def key(self) -> PrivateKey:
        return PrivateKey.from_bytes(self.material.private_key)

    def adopt(self, grant: Signed) -> None:
        if self.holds_key:
            return
        self.policy.require_admitted([grant.signer])
        material = wire.decode(KeyMaterial, grants.accept(self.identity, self.terms, None, grant))
        if blinding.key_id(PrivateKey.from_bytes(material.private_key).public) != self.key_id:
            raise VerificationError("the granted key is not the run's")
        self._keep(material)

    def share(self, cards: Iterable[Signed]) -> tuple[Signed | None, ...]:
        self.require_open()
        sealed = wire.encode(self.material)
        return grants.issue(self.identity, self.policy, self.terms, None, cards, lambda _: sealed)

    @property
    def is_closed(self) -> bool:
        with self.store.key_shelf(self.key_id) as shelf:
            return shelf.get("closed") is not None

    def require_open(self) -> None:
        if self.is_closed:
            raise Refused(Reason.CLOSED)

    def close(self, model_id: bytes) -> Signed:
        """Promise to do nothing more under this key than reveal that model."""
        if self.terms.reveal is not Reveal.FINAL:
            raise Refused(Reason.REVEAL)
        with self.store.key_shelf(self.key_id) as shelf:
            if shelf.get("closed") not in (None, model_id):
                raise Refused(Reason.CLOSED)
            shelf["closed"] = model_id
        return self.identity.state(Closure(self.key_id, model_id))

    def disclose(self, model: GlobalModel, closures: Sequence[Signed]) -> Arrays:
        """Return the mean for the server to read, if the run's ``reveal`` lets it."""
        origin = model.header.origin
        if origin is None or self.terms.reveal is Reveal.NEVER:
            raise Refused(Reason.REVEAL)
        if self.terms.reveal is Reveal.EVERY_ROUND:
            return self.open(model)
        closure = Closure(self.key_id, model.id)
        closers = {signed.signer for signed in closures if verified(Closure, signed) == closure}
        self.policy.require_blinders(closers)
        if len(closers) < len(origin.attempt.blinders):
            raise Refused(Reason.BLINDERS, "a blinder has not closed the key")
        arrays = self.open(model)
        self.close(model.id)
        return arrays

    def open(self, model: GlobalModel) -> Arrays:
        """Return the global model's arrays, once it has passed every check."""
        if layout_digest(model.header.layout) != self.terms.layout:
            raise MalformedError("the global model does not have the run's layout")
        key = self.key  # Reading it takes the shelf, so that comes first.
        # Where the server reads every model, it gains nothing by a replay or a plain one.
        hidden = self.terms.reveal is not Reveal.EVERY_ROUND
        with self.store.key_shelf(self.key_id) as shelf:
            if shelf.get("closed") not in (None, model.id):
                raise Refused(Reason.CLOSED)
            if hidden:
                _require_newest(shelf, model)
            if (origin := model.header.origin) is None:
                return model.plain_arrays()
            if (arrays := self.store.saved_model(self.key_id, model.id)) is not None:
                return arrays
            if not model.body:
                raise Refused(Reason.NO_MODEL)
            model.require_intact()
            _require_first_sum(shelf, origin, model)
            arrays = self._decrypt(key, origin, model)
            if hidden:
                self.store.save_model(self.key_id, model.id, arrays, origin.attempt.round)
                shelf["newest"] = model.generation.to_bytes(8) + model.id
            return arrays

    def _decrypt(self, key: PrivateKey, origin: Origin, model: GlobalModel) -> Arrays:
        attempt, group_secret = origin.attempt, self.material.group_secret
        self.policy.require_admitted([share.identity for share in origin.cohort])
        floor = max(self.policy.min_cohort, attempt.terms.min_cohort)
        if problem := blinding.cohort_problem(origin.cohort, floor):
            raise Refused(Reason.CHECK_FAILED, problem)
        if attempt.terms.layout != self.terms.layout:
            raise Refused(Reason.CHECK_FAILED, "it was made for another layout")
        try:
            return make_cipher(attempt.terms.cipher, model.header.layout, key.public).decrypt(
                key,
                model.body,
                [share.weight for share in origin.cohort],
                context=attempt.id,
                check_key=blinding.check_key(group_secret, attempt),
                pad=blinding.check_pad(group_secret, attempt, origin.cohort),
                progress=progress_logger("Decrypting the global model"),
            )
        except (MalformedError, VerificationError):
            raise Refused(Reason.CHECK_FAILED, "it is not the sum of the listed uploads") from None

    def _keep(self, material: KeyMaterial) -> None:
        with self.store.key_shelf(self.key_id) as shelf:
            shelf["private-key"] = material.private_key
            shelf["group-secret"] = material.group_secret
            shelf["reveal"] = material.reveal.value.encode()

    def _stored(self) -> KeyMaterial | None:
        with self.store.key_shelf(self.key_id) as shelf:
            key, secret, reveal = map(shelf.get, ["private-key", "group-secret", "reveal"])
        if not (key and secret and reveal):
            return None
        material = KeyMaterial(key, secret, Reveal(reveal.decode()))
        if self.terms.reveal.exceeds(material.reveal) and not self.policy.allow_loosening:
            raise Refused(Reason.LOOSENED, f"{material.reveal}, not {self.terms.reveal}")
        return material


def _require_newest(shelf: Shelf, model: GlobalModel) -> None:
    newest = shelf.get("newest")
    if newest and newest[8:] != model.id and model.generation <= int.from_bytes(newest[:8]):
        raise Refused(Reason.STALE_MODEL)


def _require_first_sum(shelf: Shelf, origin: Origin, model: GlobalModel) -> None:
    """Judge one aggregate for each attempt.

    Whether an altered aggregate passes tells the server a little about its plaintext, so it
    must not get to try many.
    """
    entry = f"judged/{origin.attempt.id.hex()}"
    if shelf.get(entry) not in (None, model.id):
        raise Refused(Reason.CHECK_FAILED, "this node has seen another sum for that round")
    shelf[entry] = model.id
