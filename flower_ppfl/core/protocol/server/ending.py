"""The end of a session, however it came about."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.link import Dispatch
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.errors import TrainingError
from flower_ppfl.logs import logger

_LAST_REPLY_SECONDS = 30
_NAMED = 10


def end_session(server: Server, involved: Collection[Peer], *, wait: bool) -> None:
    """Have these nodes erase the session's secrets, and list the nodes that kept failing."""
    directory, link = server.directory, server.link
    # A greeting would make a node that fails its work look well.
    absent = {p: p.standing.failure for p in directory.known if p.standing.keeps_failing}
    with suppress(TrainingError):
        if wait and not all(peer.ready for peer in involved):
            directory.refresh()  # A missing node may have restarted under a new id.
    peers = [p for p in directory.connected if p in involved or p.holdings.attachments]
    # Silent nodes have had their time, so they are told and not waited for.
    link.send("end", {peer: Dispatch(m.End(None)) for peer in peers if peer.standing.silent})
    trip = link.send(
        "end", {peer: Dispatch(m.End(None)) for peer in peers if not peer.standing.silent}
    )
    if wait:
        list(link.receive(trip, min(directory.patience, _LAST_REPLY_SECONDS), rolling=True))
    by_failure = defaultdict(list)
    for peer, failure in (absent | server.enrolment.left_out).items():
        by_failure[failure].append(str(peer))
    for failure, names in by_failure.items():
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        logger.warning("Left out to the end, %s%s: %s.", ", ".join(names[:_NAMED]), more, failure)
