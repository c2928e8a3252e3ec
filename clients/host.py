"""The user's ClientApp, as the protocol sees it during one message."""

import copy
import gc
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, Context, Message, RecordDict

from flower_ppfl.clients import replies
from flower_ppfl.clients.privacy import NoiseOption, protect, refuse_if_protected
from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol.messages import Outline, Phase, Reason, Reveal, Work
from flower_ppfl.core.protocol.models import distance
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.core.protocol.outcome import Arrays, Outcome
from flower_ppfl.errors import BudgetError, ConfigError, PpflError
from flower_ppfl.flower_records import (
    PACKET_RECORD,
    content_digest,
    records_of,
    to_record,
    view_arrays,
)
from flower_ppfl.logs import logger

if TYPE_CHECKING:
    from flower_ppfl.chain.claims import Claimant

# A SuperNode saves an app's state after the reply has left, and the next message does not wait.
_LARGE_STATE_BYTES = 20 * 2**20
# From here on, a garbage collection takes little time beside the encryption.
_LARGE_MODEL_BYTES = 2**26

InputsOption = Callable[[Context], Mapping[str, str]] | None


@dataclass(frozen=True)
class ModOptions:
    noise: NoiseOption
    public: frozenset[str]
    counts: frozenset[str]
    sums: frozenset[str]
    inputs: InputsOption
    max_change: float | None


def plain_type(message_type: str) -> str:
    return message_type.removesuffix(".default")


@dataclass(repr=False)
class AppHost:
    """The protocol's `Host`: it calls the app, and decides what of its reply may leave."""

    message: Message
    context: Context
    call_next: Callable[[Message, Context], Message]
    options: ModOptions

    @property
    def large_state(self) -> bool:
        records = self.context.state.values()
        return sum(record.count_bytes() for record in records) > _LARGE_STATE_BYTES

    def now(self) -> float:
        return time.time()

    def inputs(self) -> Mapping[str, str]:
        return self._inputs

    def config_digest(self, order: Work) -> bytes:
        content = content_digest(self.message.metadata.message_type, self._records)
        # A server can start two runs with other settings, and send each node's order in either.
        context, group = self.context, self.message.metadata.group_id
        told = [
            context.run_id,
            dict(context.run_config),
            group,
            order.record_name,
            order.weight_key,
        ]
        return digest("config", content, json.dumps(told, sort_keys=True).encode())

    def work(self, order: Work, model: Arrays) -> Outcome:
        try:
            return (
                self._summands() if order.attempt.phase is Phase.SUM else self._update(order, model)
            )
        except ConfigError as error:
            raise Refused(Reason.BAD_CONFIG, str(error)) from None

    def greeting_attachment(self) -> bytes:
        """Say where rewards are to go."""
        try:
            return self._claimant.account()
        except ConfigError as error:
            raise Refused(Reason.BAD_CONFIG, str(error)) from None

    def receive(self, attachment: bytes) -> None:
        try:
            self._claimant.keep_receipt(attachment)
        except Exception:
            # The server repeats a receipt until a request succeeds, so this must not fail one.
            logger.exception("A receipt could not be kept.")

    @cached_property
    def _inputs(self) -> Mapping[str, str]:
        try:
            return self.options.inputs(self.context) if self.options.inputs else {}
        except PpflError as error:
            raise Refused(Reason.BAD_CONFIG, str(error)) from None

    @cached_property
    def _claimant(self) -> "Claimant":
        from flower_ppfl.chain.claims import Claimant  # Most runs have no rewards.

        return Claimant(storage.node_folder(self.context.node_config), self.context.node_config)

    @property
    def _records(self) -> dict[str, Any]:
        return {name: r for name, r in self.message.content.items() if name != PACKET_RECORD}

    def _summands(self) -> Outcome:
        if plain_type(self.message.metadata.message_type) not in self.options.sums:
            raise Refused(Reason.NOT_SUMMED)
        refuse_if_protected(self.options.noise, self.context)
        outcome = replies.read_summands(self._call_app({}))
        refuse_if_protected(
            self.options.noise, self.context
        )  # The app may have begun to add noise.
        return outcome

    def _update(self, order: Work, model: Arrays) -> Outcome:
        attempt, names, options = order.attempt, list(model), self.options
        # The noise depends on the phase, so a train function must not run as an evaluation.
        if self.message.metadata.message_type.partition(".")[0] != attempt.phase:
            raise Refused(Reason.MALFORMED, "the order came in a message of the wrong type")
        if attempt.terms.reveal is not Reveal.EVERY_ROUND:
            self._refuse_second_model(model)
        replies.require_public_weight(order, self.options.public)
        outline: list[Outline] = []
        limit = options.max_change if attempt.phase is Phase.TRAIN else None
        received = {} if limit is None else dict(model)

        def run() -> Outcome:
            # The app gets the only copy, and noise keeps what it needs, so training has the room.
            sent = {order.record_name: to_record(model)} if order.record_name else {}
            model.clear()
            outcome = replies.read_reply(
                self._call_app(sent), order, names, options.public, options.counts
            )
            outline.extend(outcome.records)
            if sum(array.nbytes for array in outcome.arrays.values()) > _LARGE_MODEL_BYTES:
                gc.collect()  # Flower's views of a message are cycles, which hold its model.
            return outcome

        outcome = protect(
            run,
            noise=self.options.noise,
            context=self.context,
            training=attempt.phase is Phase.TRAIN,
            received=dict(model),
            min_cohort=attempt.terms.min_cohort,
            training_id=attempt.key_id.hex(),
        )
        # The noised update is measured, so that staying out reveals nothing beyond the noise.
        if (
            limit is not None
            and outcome.weight
            and not (change := distance(outcome.arrays, received)) <= limit
        ):
            raise Refused(Reason.DIVERGED, f"it has the norm {change:.4g}, above {limit:g}")
        if not outcome.records:
            outcome = replace(outcome, records=replies.without_values(outline, order.weight_key))
        if attempt.phase is Phase.EVALUATE:
            return outcome if replies.has_values(outcome) else replace(outcome, weight=0)
        if order.attachment and outcome.weight:
            claim = self._claimant.claim(
                order.attachment, self.context.run_id, attempt.round, outcome.data_size
            )
            return replace(outcome, attachment=claim)
        return outcome

    def _refuse_second_model(self, model: Arrays) -> None:
        """The server names the model's record, so it could put its own where the app looks."""
        shapes = {array.shape for array in model.values()}
        for name, record in records_of(RecordDict(self._records), ArrayRecord).items():
            if any(array.shape in shapes for array in view_arrays(record).values()):
                raise Refused(
                    Reason.PLAIN_MODEL, f"the record {name!r} has arrays like the model's"
                )

    def _call_app(self, model: dict[str, Any]) -> Message:
        message = copy.copy(self.message)
        # The model is the first record, and no other of that name may stand in for it.
        message.content = RecordDict(model | self._records | model)
        model.clear()
        try:
            return self.call_next(message, self.context)
        except BudgetError:
            raise
        except (Exception, SystemExit) as error:
            raise Refused(Reason.APP_FAILED) from error
