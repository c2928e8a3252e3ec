"""The user's ClientApp, as the protocol sees it during one message."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from flwr.app import Context, Message, RecordDict

from flower_ppfl.clients.privacy import NoiseOption, protect
from flower_ppfl.clients.replies import read_reply
from flower_ppfl.core import storage
from flower_ppfl.core.protocol.messages import Phase, Reason, Work
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.core.protocol.outcome import Arrays, Outcome
from flower_ppfl.errors import BudgetError, ConfigError
from flower_ppfl.flower_records import PACKET_RECORD, to_record
from flower_ppfl.logs import logger

if TYPE_CHECKING:
    from flower_ppfl.chain.claims import Claimant


@dataclass(repr=False)
class AppHost:
    message: Message
    context: Context
    call_next: Callable[[Message, Context], Message]
    noise: NoiseOption

    @property
    def population(self) -> int | None:
        """A simulation's nodes have these two keys and no others, and all start at once."""
        config = self.context.node_config
        size = config.get("num-partitions")
        simulated = config.keys() == {"partition-id", "num-partitions"}
        return size if simulated and isinstance(size, int) and size > 0 else None

    def now(self) -> float:
        return time.time()

    def work(self, order: Work, model: Arrays) -> Outcome:
        # The noise depends on the phase, so a train function must not run as an evaluation.
        if self.message.metadata.message_type.partition(".")[0] != order.attempt.phase:
            raise Refused(Reason.MALFORMED, "the order came in a message of the wrong type")
        try:
            return protect(
                lambda: self._run_app(order, model),
                noise=self.noise,
                context=self.context,
                training=order.attempt.phase is Phase.TRAIN,
                received=model,
                min_cohort=order.attempt.terms.min_cohort,
            )
        except ConfigError as error:
            raise Refused(Reason.BAD_CONFIG, str(error)) from None

    def account(self) -> bytes:
        try:
            return self._claimant.account()
        except ConfigError as error:
            raise Refused(Reason.BAD_CONFIG, str(error)) from None

    def claim(self, order: Work, data_size: int) -> bytes:
        return self._claimant.claim(
            order.offer, self.context.run_id, order.attempt.round, data_size
        )

    def keep_receipt(self, receipt: bytes) -> None:
        try:
            self._claimant.keep_receipt(receipt)
        except Exception:
            # The server repeats a receipt until a request succeeds, so this must not fail one.
            logger.exception("A receipt could not be kept.")

    @cached_property
    def _claimant(self) -> "Claimant":
        from flower_ppfl.chain.claims import Claimant  # Most runs have no rewards.

        return Claimant(storage.node_folder(self.context.node_config), self.context.node_config)

    def _run_app(self, order: Work, model: Arrays) -> Outcome:
        records = {name: r for name, r in self.message.content.items() if name != PACKET_RECORD}
        message = copy.copy(self.message)
        message.content = RecordDict({order.record_name: to_record(model), **records})
        array_names = list(model)
        if self.noise is None:
            model.clear()  # Only noise needs this copy now, and training can use the room.
        try:
            reply = self.call_next(message, self.context)
        except BudgetError:
            raise
        except (Exception, SystemExit) as error:
            raise Refused(Reason.APP_FAILED) from error
        del message
        return read_reply(reply, order, array_names)
