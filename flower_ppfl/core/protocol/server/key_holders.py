"""Having key holders check, keep and disclose an aggregate."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel, body_digest, unpack_arrays
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.outline import pack_metrics
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.delivery import deliveries, note_answer
from flower_ppfl.core.protocol.server.directory import FEWEST_TRIES
from flower_ppfl.core.protocol.server.link import Dispatch, Received
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.phases import PhaseFailed
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.core.protocol.server.training import Snapshot
from flower_ppfl.core.protocol.server.votes import REJECTIONS, WITNESSES, Votes, agreed
from flower_ppfl.errors import MalformedError, TrainingError

_WORTH_REPEATING = (Fault.GARBLED, m.Reason.MALFORMED, m.Reason.NO_MODEL)


class Disclosure:
    """What key holders have said of one aggregate's mean. Only one of them has to send it."""

    def __init__(
        self, server: Server, model: GlobalModel, closures: tuple[m.Signed, ...] = ()
    ) -> None:
        self._server, self._model, self._closures = server, model, closures
        self._means: dict[bytes, bytes] = {}
        self._hashes: dict[Peer, bytes | Failure] = {}
        self._asked = Counter[Peer]()
        self._problem = "their means differ"

    def choose(self, peers: Iterable[Peer]) -> list[Peer]:
        """Return the witnesses to ask next: first those that are new to it, and hold the model."""
        return sorted(
            peers,
            key=lambda p: (
                p in self._hashes,
                self._asked[p],
                p.holdings.model_id != self._model.id,
            ),
        )[:WITNESSES]

    def order_for(self, peer: Peer, delivery: m.Delivery) -> m.Disclose:
        self._asked[peer] += 1
        return m.Disclose(delivery, self._closures, hash_only=self._asked.total() == WITNESSES)

    def note(self, peer: Peer, answer: Received[Any] | Failure) -> None:
        if isinstance(answer, Failure):
            self._problem = f"of {peer}: {answer}"
            if answer.cause in REJECTIONS:
                self._hashes[peer] = answer
        elif isinstance(answer.result, m.Disclosed):
            self._hashes[peer], body = answer.result.mean, answer.bodies.get(m.Body.MODEL, b"")
            self._means[body_digest(body)] = body

    def mean(self) -> Arrays:
        """Return the mean on which two nodes agree, and ask more of them until they do."""
        server = self._server
        for _ in server.directory.tries(2 * FEWEST_TRIES, patient=False):
            if (arrays := self._agreed()) is None:
                server.enrolment.prepare(WITNESSES, blinded=False)
                peers = self.choose(server.enrolment.key_holders)
                dispatches = {
                    peer: Dispatch(self.order_for(peer, delivery), bodies)
                    for peer, delivery, bodies in deliveries(
                        server, self._model, peers, for_work=False
                    )
                }
                answers = server.link.ask("reveal", dispatches, server.settings.timeout)
                for peer, answer in answers.items():
                    _note(server, peer, "reveal", answer)
                    self.note(peer, answer)
                arrays = self._agreed()
            if arrays is not None:
                return arrays
        raise PhaseFailed(f"no two nodes revealed the same mean, because {self._problem}")

    def _agreed(self) -> Arrays | None:
        if (body := self._means.get(agreed(self._hashes.values()) or b"")) is not None:
            try:
                return unpack_arrays(self._model.layout, body)
            except MalformedError as error:
                self._problem = str(error)
        return None


def save(
    server: Server,
    snapshot: Snapshot,
    peers: Sequence[Peer],
    *,
    end: bool,
    disclosure: Disclosure | None = None,
) -> Votes:
    """Have these nodes check and keep a model, and others too if a clear verdict takes that."""
    enrolment, model, votes = server.enrolment, snapshot.model, Votes()
    ending = server.training.newest.round, pack_metrics(snapshot.evaluation)
    quorum = WITNESSES if server.training.candidate else 1
    waiting, asked = list(peers), Counter[Peer]()
    for number in server.directory.tries(patient=False):
        enrolment.prepare(1, blinded=False)
        holders = dict.fromkeys(enrolment.key_holders)
        waiting = [peer for peer in waiting if peer in holders]
        if votes.majority(quorum) is None and len(waiting) < quorum:
            # A holder that timed out is asked again only if no other holder is left.
            spare = [p for p in holders if p not in votes.accepted and p not in votes.rejections]
            spare.sort(key=lambda peer: (asked[peer], peer not in peers))
            waiting = list(dict.fromkeys([*waiting, *spare[: server.terms.min_cohort]]))
        asked.update(waiting)
        witnesses = disclosure.choose(waiting) if disclosure and number == 1 else []
        dispatches = {}
        for peer, delivery, bodies in deliveries(server, model, waiting, for_work=False):
            disclose = (
                disclosure.order_for(peer, delivery) if disclosure and peer in witnesses else None
            )
            order = m.End(m.Final(delivery, *ending), disclose) if end else m.Save(delivery)
            dispatches[peer] = Dispatch(order, bodies)
        waiting = []
        trip = server.link.send("save", dispatches)
        for peer, answer in server.link.receive(trip, server.settings.timeout):
            votes.note(peer, answer)
            if disclosure and peer in witnesses:
                disclosure.note(peer, answer)
            if votes.majority(quorum) is not None:  # From here on, a node that hangs costs little.
                trip.grace = server.directory.reply_seconds()
            _note(server, peer, "save", answer)
            if isinstance(answer, Failure) and answer.cause in _WORTH_REPEATING:
                waiting.append(peer)
        hopeless = len(votes.rejections) > len(votes.accepted) + len(waiting)
        if votes.majority(quorum) is not None and (hopeless or not waiting):
            break
    return votes


def close(server: Server, model: GlobalModel) -> tuple[m.Signed, ...]:
    """Get the blinders' promises that this aggregate is the last under the key."""
    enrolment, directory, problem = server.enrolment, server.directory, ""
    assert model.aggregate is not None
    for _ in directory.tries(patient=False):
        enrolment.prepare(1)
        # Where a blinder is gone, another node stands in for it.
        closers = list(dict.fromkeys([*enrolment.blinders, *directory.ready]))
        closers = closers[: max(model.aggregate.origin.blinders, len(enrolment.blinders))]
        answers = directory.insist("close", dict.fromkeys(closers, Dispatch(m.Close(model.id))))
        problem = next((f"{p}: {a}" for p, a in answers.items() if isinstance(a, Failure)), "")
        if not problem:
            return tuple(a.result.closure for a in answers.values() if isinstance(a, Received))
    raise TrainingError(f"The final model cannot be revealed, because of {problem}.")


def _note(server: Server, peer: Peer, step: str, answer: Received[object] | Failure) -> None:
    """A node is not at fault for lacking a model, nor yet for rejecting one."""
    note_answer(peer, answer)
    if isinstance(answer, Received):
        peer.standing.succeeded(step)
    elif answer.cause not in (*REJECTIONS, m.Reason.NO_MODEL):
        server.link.note_failure(peer, step, answer)
