"""The end of a session: its final model, and the erasure of its secrets."""

from collections import defaultdict
from contextlib import suppress

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server import key_holders, verdicts
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.key_holders import Disclosure
from flower_ppfl.core.protocol.server.link import Dispatch, Received, Trip
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.phases import PhaseFailed
from flower_ppfl.core.protocol.server.training import Stage
from flower_ppfl.errors import TrainingError
from flower_ppfl.logs import logger

_LAST_REPLY_SECONDS = 30
_NAMED = 10


class Ending:
    """The steps after the last round. Any evaluation must be done before them."""

    def __init__(self, server: Server) -> None:
        self._server, self._training = server, server.training
        self._ended: set[Peer] = set()
        """The nodes that have erased their secrets."""
        self._told: Trip | None = None
        """The end for the blinders that get no model, which goes out beside the hand-over."""

    def reveal(self) -> Arrays:
        """Settle the final model, close the key over it, and read it."""
        if disclosure := self._begin_disclosure():
            self._training.revealed = disclosed(disclosure)
        arrays = self._training.read(self._training.final)
        assert arrays is not None
        return arrays

    def finish(self) -> None:
        """Have the nodes keep the final model, and reveal it if ``reveal`` says so."""
        server, training = self._server, self._training
        self._require_success()
        if training.newest.round:
            # Under "never", the nodes' check of the last model can go with the hand-over.
            disclosure = None
            if server.terms.reveal is not m.Reveal.NEVER:
                disclosure = self._begin_disclosure()
            elif server.settings.keep_best:
                self._settle_final()
            self._hand_over(disclosure)
            self._require_success()
        if (key := training.key) and key.stage is not Stage.CLOSED:
            closed = training.revealed is not None and server.hidden
            key.stage = Stage.CLOSED if closed else Stage.FINISHED

    def erase_secrets(self, *, wait: bool) -> None:
        """End the session on each node that worked or blinded, and list those that kept failing."""
        server, directory, link = self._server, self._server.directory, self._server.link
        if self._told and wait:
            answers = link.receive(
                self._told, min(directory.patience, _LAST_REPLY_SECONDS), rolling=True
            )
            self._ended |= {peer for peer, answer in answers if isinstance(answer, Received)}
        workers = {peer for peer in directory.known if peer.took_part}
        involved = (workers | server.enrolment.issuers) - self._ended
        # A greeting would make a node that fails its work look well, so this comes before one.
        absent = {p: p.standing.failure for p in directory.known if p.standing.keeps_failing}
        with suppress(TrainingError):
            if wait and not all(peer.ready for peer in involved):
                directory.refresh()  # A missing node may have restarted under a new id.
        peers = [p for p in directory.connected if p in involved or p.holdings.attachments]
        # Silent nodes have had their time, so they are told and not waited for.
        end = Dispatch(m.End(None))
        link.send("end", {peer: end for peer in peers if peer.standing.silent})
        trip = link.send("end", {peer: end for peer in peers if not peer.standing.silent})
        if wait:
            list(link.receive(trip, min(directory.patience, _LAST_REPLY_SECONDS), rolling=True))
        by_failure = defaultdict(list)
        for peer, failure in (absent | server.enrolment.left_out).items():
            by_failure[failure].append(str(peer))
        for failure, names in by_failure.items():
            logger.warning("Left out to the end, %s: %s.", _some_of(names), failure)

    def _require_success(self) -> None:
        if failed := self._training.last_failure:
            raise TrainingError(
                f"The last round, {failed.number}, failed, because {failed.problem}."
            )

    def _begin_disclosure(self) -> Disclosure | None:
        """Settle the final model, and close the key over it unless the server has its values."""
        server, training = self._server, self._training
        assert server.terms.reveal is not m.Reveal.NEVER
        self._settle_final()
        if not (model := training.final.model).aggregate or training.revealed is not None:
            return None
        return Disclosure(server, model, key_holders.close(server, model) if server.hidden else ())

    def _settle_final(self) -> None:
        """Have the last round judged, and store which model the run ends on."""
        training, criterion = self._training, self._server.settings.keep_best
        self._require_success()
        verdicts.verify(self._server)
        self._require_success()
        final = training.final
        if criterion and not training.final_id:
            if training.best is None:
                raise TrainingError(
                    f"No round has a federated evaluation whose {criterion.metric!r} is a number, "
                    "so none is best. To end on the last model, resume without keep_best."
                )
            final = training.best
            logger.info("Round %d has the best %r.", final.round, criterion.metric)
        training.end_on(final)

    def _hand_over(self, disclosure: Disclosure | None) -> None:
        """Offer the final model to every node that took part, and name those that lack it."""
        server, training, directory = self._server, self._training, self._server.directory
        members = training.members or set()
        known = [peer for peer in directory.known if peer.greeting and peer.identity in members]
        if absent := [peer for peer in known if not (peer.ready or peer.standing.silent)]:
            directory.refresh(awaited=absent)
        peers = [peer for peer in directory.ready if peer.identity in members]
        others = [p for p in server.enrolment.issuers if p.ready and p.identity not in members]
        self._told = server.link.send("end", dict.fromkeys(others, Dispatch(m.End(None))))
        try:
            self._ended = verdicts.hand_over(
                server, training.final, peers, end=True, disclosure=disclosure
            )
        except TrainingError as error:
            if training.read(training.final) is None:
                raise
            logger.warning("Only the server has the final model. %s", error)
        self._name_those_that_lack(members)
        if disclosure:
            training.revealed = disclosed(disclosure)

    def _name_those_that_lack(self, members: set[bytes]) -> None:
        server, training = self._server, self._training
        lacking = members - {peer.identity for peer in self._ended}
        if lacking and training.key and not training.last_failure:
            logger.warning(
                "These nodes took part and lack the final model: %s. To offer it again, run with "
                'resume="%s" and the same num_rounds.',
                ", ".join(sorted(map(server.settings.name_of, lacking))),
                training.key.id,
            )


def disclosed(disclosure: Disclosure) -> Arrays:
    """Return a good aggregate's values, without which the run cannot go on."""
    try:
        return disclosure.mean()
    except PhaseFailed as failure:
        raise TrainingError(f"The model stays encrypted: {failure}.") from None


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
