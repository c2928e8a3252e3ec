"""Sending a node only those models that it lacks."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.link import Received
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Failure
from flower_ppfl.core.protocol.server.votes import has_opened


def deliveries(
    server: Server, model: GlobalModel, peers: Iterable[Peer], *, for_work: bool
) -> Iterator[tuple[Peer, m.Delivery, m.Bodies]]:
    """Yield what each node is sent. From here on the node is taken to have that."""
    training, header = server.training, model.aggregate
    start, good, body = training.start, training.good.model, cache(training.store.body)
    # Nodes keep an aggregate only where the server cannot send the plain model instead.
    kept = header is not None and server.hidden
    limited = header is not None and header.origin.max_change is not None
    is_candidate = training.candidate is not None and model == training.candidate.model
    needs_start = for_work or header is not None
    for peer in peers:
        holdings, bodies = peer.holdings, {}
        if sends_start := needs_start and not holdings.start and model != start:
            bodies[m.Body.START] = body(start)
        if lacks := not (kept and holdings.model_id == model.id):
            bodies[m.Body.MODEL] = body(model)
        judges = lacks and kept and limited and is_candidate
        if judges and good != start and not (good.aggregate and holdings.model_id == good.id):
            bodies[m.Body.PREVIOUS] = body(good)
        holdings.note_models(model.id, start=needs_start)
        delivery = m.Delivery(
            model.frame, start.frame if sends_start else None, good.frame if judges else None
        )
        yield peer, delivery, bodies


def note_answer(peer: Peer, answer: Received[Any] | Failure) -> None:
    """A node that did not open the model is sent everything again next time."""
    if not has_opened(answer):
        peer.holdings.forget_models()
