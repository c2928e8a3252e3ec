"""Deciding which global models a node decrypts, keeps and discloses."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from flower_ppfl.core.ciphers.cipher import choose_cipher, make_cipher
from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import AggregateHeader
from flower_ppfl.core.protocol.identity import verified
from flower_ppfl.core.protocol.models import (
    GlobalModel,
    distance,
    empty_model,
    unpack_arrays,
)
from flower_ppfl.core.protocol.node.host import NodeTable
from flower_ppfl.core.protocol.node.key_holder import KeyHolder
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.errors import MalformedError, VerificationError
from flower_ppfl.logs import progress_logger


@dataclass(repr=False)
class ModelReader:
    """The models of one request."""

    holder: KeyHolder
    delivery: m.Delivery
    bodies: m.Bodies

    @cached_property
    def model(self) -> GlobalModel:
        return GlobalModel(self.delivery.model)

    @cached_property
    def start(self) -> Arrays:
        """The training's starting model, which is kept when it first comes."""
        node, key_id = self.holder.node, self.holder.key_id
        if node.terms.start == empty_model().id:
            return {}
        if (saved := node.store.saved_start(key_id)) is not None:
            return saved
        if self.model.id == node.terms.start:
            arrays = self._plain(self.model, m.Body.MODEL)
        elif (
            self.delivery.start
            and (start := GlobalModel(self.delivery.start)).id == node.terms.start
        ):
            arrays = self._plain(start, m.Body.START)
        else:
            raise Refused(m.Reason.NO_MODEL, "the starting model")
        node.store.save_start(key_id, arrays)
        return arrays

    def open(self, *, final: bool = False) -> Arrays:
        """Return the global model's arrays, once it has passed every check.

        A ``final`` aggregate may be older than the newest, as the best round need not be the last.
        Nothing is trained on it, and it does not become the newest.
        """
        holder, model, header = self.holder, self.model, self.model.aggregate
        store, key_id, terms = holder.node.store, holder.key_id, holder.node.terms
        inputs = holder.group.unseal_inputs(model.inputs)  # This locks the key table itself.
        # A server that may write every model gains nothing by a replay.
        guarded = not holder.takes_plain_models
        with store.key_table(key_id) as table:
            if table.get("closed") not in (None, model.id):
                raise Refused(m.Reason.CLOSED)
            is_older = _is_older(table, model)
            if guarded and is_older and not (final and header):
                raise Refused(m.Reason.STALE_MODEL)
            if header is None:
                if guarded and model.id != terms.start:
                    raise Refused(m.Reason.PLAIN_MODEL)
                return self._plain(model, m.Body.MODEL)
            if (arrays := store.saved_model(key_id, model.id)) is not None:
                return arrays
            arrays = self._decrypt(table, model, header, m.Body.MODEL)
            self._require_small_change(table, header, arrays)
            if terms.reveal is not m.Reveal.EVERY_ROUND:
                store.save_model(key_id, model.id, arrays, model.round, inputs)
                if not is_older:
                    table["newest"] = model.generation.to_bytes(8) + model.id
            return arrays

    def save(self, *, final: bool = False) -> None:
        holder, model, arrays = self.holder, self.model, self.open(final=final)
        # In a session that hides the model, opening an aggregate has saved it.
        if not model.aggregate or holder.node.terms.reveal is m.Reveal.EVERY_ROUND:
            inputs = holder.group.unseal_inputs(model.inputs)
            holder.node.store.save_model(holder.key_id, model.id, arrays, model.round, inputs)

    def disclose(self, closures: Sequence[m.Signed]) -> Arrays:
        """Return the mean for the server to read, if the session's ``reveal`` lets it."""
        node, header = self.holder.node, self.model.aggregate
        if header is None or node.terms.reveal is m.Reveal.NEVER:
            raise Refused(m.Reason.REVEAL)
        if node.terms.reveal is m.Reveal.EVERY_ROUND:
            return self.open()
        closure = m.Closure(self.holder.key_id, self.model.id)
        closers = {signed.signer for signed in closures if verified(m.Closure, signed) == closure}
        node.policy.require_blinders(closers)
        if len(closers) < header.origin.blinders:
            raise Refused(m.Reason.BLINDERS, "a blinder has not closed the key")
        arrays = self.open(final=True)
        self.holder.close(self.model.id)
        return arrays

    def _body(self, model: GlobalModel, name: m.Body) -> bytes:
        if name not in self.bodies and (model.aggregate or model.layout.size):
            raise Refused(m.Reason.NO_MODEL)
        model.require_intact(body := self.bodies.get(name, b""))
        return body

    def _plain(self, model: GlobalModel, name: m.Body) -> Arrays:
        return unpack_arrays(model.layout, self._body(model, name))

    def _decrypt(
        self, table: NodeTable, model: GlobalModel, header: AggregateHeader, name: m.Body
    ) -> Arrays:
        holder, origin = self.holder, header.origin
        body, start, policy = self._body(model, name), self.start, holder.node.policy
        _require_first_sum(table, header, model)
        policy.require_admitted([member.identity for member in header.cohort])
        floor = max(policy.min_cohort, origin.min_cohort)
        if problem := blinding.cohort_problem(header.cohort, floor):
            raise Refused(m.Reason.CHECK_FAILED, problem)
        try:
            plan, check = holder.group.plan(header), holder.group.check_of(header)
            cipher = choose_cipher(origin.cipher, model.layout.size)
            return make_cipher(cipher, plan.words, holder.key.public).decrypt(
                holder.key,
                plan,
                start,
                body,
                [member.weight for member in header.cohort],
                context=origin.id,
                check_key=check.key,
                check_mask=check.mask,
                progress=progress_logger("Decrypting the global model"),
            )
        except (MalformedError, VerificationError):
            raise Refused(
                m.Reason.CHECK_FAILED, "it is not the sum of the listed uploads"
            ) from None

    def _require_small_change(
        self, table: NodeTable, header: AggregateHeader, arrays: Arrays
    ) -> None:
        """The aggregate names the limit and the previous model, so the server cannot vary them."""
        if self.delivery.previous is None:
            return
        previous, limit = GlobalModel(self.delivery.previous), header.origin.max_change
        if previous.id != header.origin.previous or limit is None:
            raise MalformedError("the previous model is not the aggregate's")
        if previous.id == self.holder.node.terms.start:
            before: Arrays | None = self.start
        else:
            before = self.holder.node.store.saved_model(self.holder.key_id, previous.id)
        if before is None and previous.aggregate:
            before = self._decrypt(table, previous, previous.aggregate, m.Body.PREVIOUS)
        elif before is None:
            before = self._plain(previous, m.Body.PREVIOUS)
        if not distance(arrays, before) <= limit:
            raise Refused(m.Reason.TOO_FAR)


def _is_older(table: NodeTable, model: GlobalModel) -> bool:
    """Tell whether the node has verified another aggregate that is at least as new."""
    newest = table.get("newest") or b""
    return (
        bool(newest) and newest[8:] != model.id and model.generation <= int.from_bytes(newest[:8])
    )


def _require_first_sum(table: NodeTable, header: AggregateHeader, model: GlobalModel) -> None:
    """Judge one aggregate for each attempt.

    Whether an altered aggregate passes tells the server a little about its plaintext, so it
    must not get to try many.
    """
    entry = f"judged/{header.origin.id.hex()}"
    if table.get(entry) not in (None, model.id):
        raise Refused(m.Reason.CHECK_FAILED, "this node has seen another sum for that round")
    table[entry] = model.id
