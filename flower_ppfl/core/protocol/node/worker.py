"""A node's part in a phase: open the model, call the app, and blind and encrypt its update."""

import os
from dataclasses import dataclass, replace

import numpy as np

from flower_ppfl.core.ciphers.cipher import choose_cipher, make_cipher
from flower_ppfl.core.ciphers.encoding import DoesNotFit
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.plan import Plan, make_plan
from flower_ppfl.core.ciphers.sizing import MAX_WEIGHT, MIN_WEIGHT, Width
from flower_ppfl.core.protocol import blinding, metrics
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import Encoding, Member
from flower_ppfl.core.protocol.node import grants, resending
from flower_ppfl.core.protocol.node.model_reader import ModelReader
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.core.protocol.outcome import Arrays, Outcome
from flower_ppfl.errors import DataError, MalformedError
from flower_ppfl.logs import progress_logger


@dataclass(repr=False)
class Worker:
    """Carries out one `Work` order."""

    order: m.Work
    reader: ModelReader

    def __post_init__(self) -> None:
        self._holder, self._node = self.reader.holder, self.reader.holder.node
        self._attempt = self.order.attempt
        self._early_plan: Plan | None = None

    def work(self) -> tuple[m.WorkResult, m.Bodies]:
        node, attempt, model = self._node, self._attempt, self.reader.model
        if node.policy.marked_blinder or node.terms.summing != (attempt.phase is m.Phase.SUM):
            raise MalformedError("this node does not do that phase in this session")
        if (attempt.model, attempt.generation) != (model.id, model.generation + 1):
            raise MalformedError("the attempt is for another global model")
        if node.host.now() > self.order.deadline:
            raise Refused(m.Reason.TOO_LATE)
        config = node.host.config_digest(self.order)
        sent, secrets = resending.describe(node, attempt, config), self._secrets()
        if resending.is_repeat(node.store, attempt):
            outcome = node.store.kept_update(attempt.phase)
            if outcome is None or outcome.order != sent.id:
                raise Refused(m.Reason.NO_RESEND, "it has no update for that order")
            resending.admit(node, attempt, sent, shares_noise=outcome.shares_noise)
        else:
            outcome = replace(self._call_app(), order=sent.id)
            if outcome.weight == 0:
                return m.Abstention(), {}
            resending.admit(node, attempt, sent, shares_noise=outcome.shares_noise)
            node.store.keep_update(attempt.phase, outcome)
        try:
            return self._upload(outcome, secrets, config)
        except DoesNotFit as problem:
            return m.Overflow(float(outcome.weight), problem.wider, problem.from_zero), {}

    def _secrets(self) -> list[bytes]:
        """Return this node's secret from each of the attempt's blinders."""
        node, blinders = self._node, self._attempt.blinders
        identities = [blinder.identity for blinder in blinders]
        node.policy.require_blinders(identities)
        if identities != [grant.signer for grant in self.order.secret_grants]:
            raise MalformedError("the grants are not from the attempt's blinders")
        if len(set(identities)) < len(identities):
            raise MalformedError("a blinder is listed twice")
        return [
            grants.accept(node, blinder.secret_id, grant)
            for blinder, grant in zip(blinders, self.order.secret_grants, strict=True)
        ]

    def _call_app(self) -> Outcome:
        node, attempt = self._node, self._attempt
        # The last update is settled once its round is evaluated, or the next one begins.
        trained = resending.last_sent(node.store, m.Phase.TRAIN)
        if trained and trained.round <= attempt.round:
            node.store.erase_update(m.Phase.TRAIN)
        node.store.require_room()
        model = self.reader.open()
        node.store.note_round(attempt.key_id, self.reader.model.round)
        self._require_same_inputs()
        if attempt.phase is m.Phase.TRAIN:
            self._holder.note_finished(False)
            # Made now for the usual reply, so that the model need not stay in memory.
            self._early_plan = self._plan(self.reader.model.layout, model, None)
        else:
            _ = self.reader.start  # The server takes it that a node which answers has this too.
        outcome = node.host.work(self.order, model)
        if outcome.weight and not blinding.is_valid_weight(outcome.weight):
            raise DataError(
                f"The weight {self.order.weight_key!r} must be from {MIN_WEIGHT} to {MAX_WEIGHT}, "
                "or 0 on a node without data."
            )
        metrics.describe(outcome.metrics)
        return outcome

    def _require_same_inputs(self) -> None:
        theirs = self._holder.group.unseal_inputs(self.reader.model.inputs)
        ours = self._node.host.inputs()
        if theirs and (
            names := [name for name in {**theirs, **ours} if theirs.get(name) != ours.get(name)]
        ):
            detail = "; ".join(f"{n}: {ours.get(n)} here, {theirs.get(n)} there" for n in names)
            raise Refused(m.Reason.INPUTS, detail)

    def _plan(self, layout: Layout, model: Arrays, largest_step: float | None) -> Plan:
        terms, sizing = self._node.terms, self._attempt.sizing
        return make_plan(
            sizing,
            layout,
            self.reader.start,
            None if self.reader.model.id == terms.start else model,
            # Wider lanes are also the server's remedy for nodes whose noise settings differ.
            largest_step=largest_step if sizing.width is Width.PLANNED else None,
            summing=terms.summing,
        )

    def _upload(
        self, outcome: Outcome, secrets: list[bytes], config: bytes
    ) -> tuple[m.Upload, m.Bodies]:
        node, attempt = self._node, self._attempt
        member = Member(node.identity.public, os.urandom(16), float(outcome.weight))
        encoding, factors, bodies = None, 0, {}
        if attempt.phase is not m.Phase.EVALUATE:
            encoding, factors, bodies[m.Body.UPLOAD] = self._encrypt(outcome, member, secrets)
        conditions = m.Conditions(
            encoding=encoding.id if encoding else bytes(32),
            factors=factors,
            config=config,
            one_config=node.policy.one_config,
            max_share=node.policy.max_share,
            noise=float(outcome.noise),
            shares_noise=outcome.shares_noise,
        )
        macs = tuple(blinding.ticket_mac(secret, attempt, member, conditions) for secret in secrets)
        upload = m.Upload(
            m.Ticket(member, conditions, macs),
            encoding.frame() if encoding else None,
            outcome.records,
            *metrics.blind(outcome.metrics, member.weight, secrets, attempt, member.nonce),
            outcome.attachment,
            node.host.large_state,
        )
        return upload, bodies

    def _encrypt(
        self, outcome: Outcome, member: Member, secrets: list[bytes]
    ) -> tuple[Encoding, int, bytes]:
        holder, attempt = self._holder, self._attempt
        arrays = (
            _widened(outcome.arrays, self.order.layout) if self.order.layout else outcome.arrays
        )
        layout, plan = Layout.of(arrays), self._early_plan
        if plan is None or plan.layout != layout or outcome.largest_step is not None:
            plan = self._plan(layout, self.reader.open(), outcome.largest_step)
        inputs = holder.group.seal_inputs(self._node.host.inputs())
        encoding = holder.group.encoding(attempt, plan, inputs)
        check, key = holder.group.check(attempt.id, encoding, [member]), holder.key
        cipher = make_cipher(
            choose_cipher(attempt.terms.cipher, layout.size), plan.words, key.public
        )
        sources, count = [(secret, member.nonce) for secret in secrets], cipher.blinded_count
        body = cipher.encrypt(
            key,
            plan,
            self.reader.start,
            arrays,
            member.weight,
            context=attempt.id,
            blinds=blinding.summed_factors(sources, attempt, "model", count, key.public.n),
            check_key=check.key,
            check_mask=check.mask,
            returned=outcome.arrays,
            progress=progress_logger("Encrypting the update"),
        )
        return encoding, count, body


def _widened(arrays: Arrays, layout: Layout) -> Arrays:
    """Return the same values in the cohort's order and dtypes."""
    shapes = {name: array.shape for name, array in arrays.items()}
    if shapes != {spec.name: spec.shape for spec in layout.arrays} or not all(
        np.can_cast(arrays[spec.name].dtype, spec.dtype) for spec in layout.arrays
    ):
        raise DataError("The other nodes return other arrays. Build the same model on every node.")
    return {spec.name: arrays[spec.name].astype(spec.dtype, copy=False) for spec in layout.arrays}
