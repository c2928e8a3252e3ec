"""Sending a node only those models that it lacks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Failure
from flower_ppfl.core.protocol.server.training import Training, TrainingStore

# A node gives these only after it has checked and kept the model.
AFTER_OPENING = (
    m.Reason.APP_FAILED,
    m.Reason.BAD_OUTPUT,
    m.Reason.DIVERGED,
    m.Reason.BUDGET,
    m.Reason.INPUTS,
)
REJECTIONS = (m.Reason.CHECK_FAILED, m.Reason.TOO_FAR)


@dataclass
class Models:
    training: Training
    store: TrainingStore
    hidden: bool
    """Nodes keep an aggregate only where the server cannot send the plain model instead."""

    def deliveries(
        self, model: GlobalModel, peers: Iterable[Peer], *, for_work: bool
    ) -> Iterator[tuple[Peer, m.Delivery, m.Bodies]]:
        """Yield what each node is sent. From here on it is taken to have that."""
        start, good, body = self.training.start, self.training.good.model, cache(self.store.body)
        header = model.aggregate
        limited = header is not None and header.origin.max_change is not None
        for peer in peers:
            holdings, bodies = peer.holdings, {}
            needs_start = for_work or header is not None
            sends_start = needs_start and not holdings.start and model != start
            if sends_start:
                bodies[m.Body.START] = body(start)
            if lacks := not (header and self.hidden and holdings.model_id == model.id):
                bodies[m.Body.MODEL] = body(model)
            judges = lacks and limited and self.hidden and model != good
            if judges and good != start and not (good.aggregate and holdings.model_id == good.id):
                bodies[m.Body.PREVIOUS] = body(good)
            holdings.start, holdings.model_id = holdings.start or needs_start, model.id
            delivery = m.Delivery(
                model.frame, start.frame if sends_start else None, good.frame if judges else None
            )
            yield peer, delivery, bodies


def note_undelivered(peer: Peer, failure: Failure) -> None:
    if failure.cause not in AFTER_OPENING:
        peer.holdings.forget_models()
