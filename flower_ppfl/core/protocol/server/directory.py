"""Who is out there: greeting new and restarted nodes, and telling them apart."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.server.link import Dispatch, Link, Received, Trip
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Failure, Fault, State
from flower_ppfl.errors import TrainingError
from flower_ppfl.logs import logger

# However long one try took, a lost message or two should not end a run.
FEWEST_TRIES = 4
_TWIN_PROBE_SECONDS = 30
_SHORTEST_PROBE_SECONDS = 10
_PAUSE_SECONDS = 1


def short_name(identity: bytes) -> str:
    return identity.hex()[:8]


class Directory:
    """The nodes that the server knows, by identity and by node id, and the waiting for them."""

    def __init__(
        self,
        link: Link,
        patience: float,
        timeout: float,
        name_of: Callable[[bytes], str],
        wants_attachments: bool,
    ) -> None:
        self.link, self.patience, self._name_of = link, patience, name_of
        self._timeout, self._longer_wait = timeout, 0.0
        self._greeting = Dispatch(m.Greet(wants_attachments))
        self._by_identity: dict[bytes, Peer] = {}
        self._by_node_id: dict[int, Peer] = {}
        self._identity_changed: dict[int, int] = {}
        self._visible: dict[int, None] = {}
        """In the order that Flower gave."""

    @property
    def ready(self) -> list[Peer]:
        """The usable nodes, in the order in which they joined."""
        return [peer for peer in self._by_identity.values() if peer.ready]

    @property
    def connected(self) -> list[Peer]:
        return [peer for node_id, peer in self._by_node_id.items() if node_id in self._visible]

    @property
    def known(self) -> list[Peer]:
        return list(dict.fromkeys([*self._by_identity.values(), *self.connected]))

    @property
    def population(self) -> int | None:
        """How many nodes there will ever be. A simulation has them all before any answers."""
        return len(self._visible) if self.link.transport.simulated and self._by_node_id else None

    @property
    def messages_may_queue(self) -> bool:
        """Between queued messages, Flower loses a node's state if it is simulated or large."""
        return not (
            self.link.transport.simulated or any(p.large_state for p in self._by_identity.values())
        )

    def reply_seconds(self, share: float = 1) -> float:
        """Return how long to wait for a brief answer: a share of patience, or more for busy nodes.

        A SuperNode takes one message at a time, so another run's training can keep ours waiting.
        """
        seen = min(2 * self.link.slowest, self._timeout)
        return max(share * self.patience, seen, self._longer_wait)

    def in_flowers_order(self, peers: Iterable[Peer]) -> list[int]:
        """Return their node ids so that a seeded sample of them is the one of plain Flower."""
        wanted = {peer.node_id for peer in peers}
        return [node_id for node_id in self._visible if node_id in wanted]

    def find(self, identity: bytes) -> Peer | None:
        return self._by_identity.get(identity)

    def at(self, node_id: int) -> Peer | None:
        return self._by_node_id.get(node_id)

    def look(self) -> None:
        """Note who has left."""
        self._visible = dict.fromkeys(self.link.transport.node_ids())
        for peer in self._by_identity.values():
            if peer.node_id not in self._visible:
                peer.standing.disappeared()

    def refresh(self, *, needed: bool = False, awaited: Collection[Peer] = ()) -> None:
        """Note who has left, and greet who has come or is due.

        Greeting a silent node holds up the round, so such a node is tried ever more rarely, unless
        more nodes are ``needed``, or it is ``awaited``.
        """
        greeted: set[int] = set()
        while due := self._due(needed, awaited) - greeted:
            greeted |= due
            if not self._by_identity and not needed:
                logger.info(
                    "Greeting %d nodes. Each starts its ClientApp, which takes a while.", len(due)
                )
            # Whoever answers may be new, so the greeting expects no identity.
            callers = [
                Peer(n, self._by_node_id.setdefault(n, Peer(n)).standing) for n in sorted(due)
            ]
            trip = self.link.send("greet", dict.fromkeys(callers, self._greeting))
            answers = dict(self.link.receive(trip, self.reply_seconds(), rolling=True))
            for caller in callers:
                if isinstance(answer := answers[caller], Received):
                    self._admit(caller.node_id, answer.result, trip.started)
            for caller in callers:
                # The old id of a node that has just answered under a new one is nobody's.
                peer = self._by_node_id.get(caller.node_id)
                if peer and isinstance(failure := answers[caller], Failure):
                    self._note_unreachable(peer, failure)

    def tries(
        self,
        count: int = FEWEST_TRIES,
        *,
        patient: bool = True,
        awaited: Collection[Peer] | None = (),
    ) -> Iterator[int]:
        """The one way to ask again: yield each try's number, and between tries pause and greet.

        There are ``count`` tries. If ``patient``, more follow until patience runs out, or up to the
        run's timeout while one of the ``awaited`` nodes is connected and silent. Those are greeted
        even if they are backed off. None stands for all nodes.
        """
        transport = self.link.transport
        started = transport.now()
        try:
            for number in itertools.count(1):
                yield number
                waited = transport.now() - started
                silent = [peer for peer in self.connected if peer.standing.silent]
                busy = patient and any(awaited is None or peer in awaited for peer in silent)
                limit = max(self.patience, self._timeout if busy else 0)
                if number >= count and not (patient and waited <= limit):
                    return
                # A busy node answers only a request that we wait for long enough, so waits double.
                self._longer_wait = min(waited, limit - waited) if busy else 0
                transport.sleep(_PAUSE_SECONDS)
                self.refresh(needed=awaited is None, awaited=awaited or ())
        finally:
            self._longer_wait = 0

    def wait_until(self, done: Callable[[], bool], awaited: Collection[Peer]) -> bool:
        """Keep greeting these nodes until they are enough, or patience runs out."""
        for _ in self.tries(1, awaited=awaited):
            if done() or all(peer.ready for peer in awaited):
                break
        return done()

    def insist(
        self,
        step: str,
        dispatches: Mapping[Peer, Dispatch],
        optional: Collection[Peer] = (),
        work_seconds: float = 0,
    ) -> dict[Peer, Received[Any] | Failure]:
        """Repeat each order unchanged, through lost messages and restarts, until it is answered."""
        link, waiting = self.link, list(dispatches)
        answers: dict[Peer, Received[Any] | Failure] = dict.fromkeys(
            waiting, Failure(Fault.OFFLINE)
        )
        for number in self.tries(awaited=waiting):
            # Short waits come first, so that a message which a restart swallowed costs little.
            timeout = self.reply_seconds(min(1, number / FEWEST_TRIES)) + work_seconds
            answers |= link.ask(step, {p: dispatches[p] for p in waiting if p.ready}, timeout)
            for peer in waiting:
                # Only its operator can end this wait, so say at once what they must do.
                why = answers[peer]
                if peer.ready and isinstance(why, Failure) and why.cause is Fault.NOT_APPROVED:
                    link.note_failure(peer, step, why)
            waiting[:] = [p for p in waiting if p not in optional and _may_yet_answer(answers[p])]
            if not waiting:
                break
        for peer, answer in answers.items():
            if isinstance(answer, Failure):
                link.note_failure(peer, step, answer, vital=peer not in optional)
        return answers

    def send_probe(self, peers: Iterable[Peer]) -> Trip:
        return self.link.send("greet", {peer: self._greeting for peer in peers if peer.ready})

    def receive_probe(self, trip: Trip, timeout: float) -> dict[Peer, Failure]:
        """Return those that did not answer as themselves."""
        left = timeout - (self.link.transport.now() - trip.started)
        failures = {}
        for peer, answer in self.link.receive(
            trip, max(left, min(timeout, _SHORTEST_PROBE_SECONDS))
        ):
            if isinstance(answer, Received):
                peer.note_hello(answer.result, trip.started, self.link.transport.now())
            else:
                failures[peer] = answer
        return failures

    def _due(self, needed: bool, awaited: Collection[Peer]) -> set[int]:
        self.look()
        return {
            node_id
            for node_id in self._visible
            if (peer := self._by_node_id.get(node_id)) is None
            or peer.standing.is_due(self.link.round, needed=needed or peer in awaited)
        }

    def _note_unreachable(self, peer: Peer, failure: Failure) -> None:
        if failure.signer and not peer.greeting:
            name = self._name_of(failure.signer)
            # A node that cannot read its folder signs with a throwaway identity.
            if failure.cause is not m.Reason.STORAGE or name != short_name(failure.signer):
                peer.note_address(peer.node_id, name)
        if failure.cause is Fault.APP_ERROR and not self._by_identity:
            # The app may only lack a handler for our message type. If not, an error will say so.
            peer.standing.failed("greet", failure, self.link.round, vital=True)
        else:
            self.link.note_failure(peer, "greet", failure, vital=True)

    def _admit(self, node_id: int, hello: m.Hello, asked_at: float) -> None:
        identity, before = hello.card.signer, self._by_node_id[node_id]
        # A node that alternates between two folders may show its first identity again by now.
        changed = before.standing.failure == Failure(Fault.OTHER_IDENTITY)
        if before.greeting and (changed or before.identity != identity) and self._unsettled(before):
            return
        peer = self._by_identity.setdefault(identity, Peer(node_id))
        if peer.node_id != node_id:
            # A restarted node's old id lingers, but only a twin answers on both.
            timeout = min(self.patience, _TWIN_PROBE_SECONDS)
            if peer.ready and not self.receive_probe(self.send_probe([peer]), timeout):
                self._bar_twin(peer, node_id)
                return
            if self._by_node_id.get(peer.node_id) is peer:
                del self._by_node_id[peer.node_id]
        self._by_node_id[node_id] = peer
        peer.note_address(node_id, self._name_of(identity))
        peer.note_hello(hello, asked_at, self.link.transport.now())
        peer.standing.greeted()

    def _unsettled(self, peer: Peer) -> bool:
        """Bar a node that has lost its folder twice within two rounds, or once in a simulation."""
        last = self._identity_changed.get(peer.node_id)
        self._identity_changed[peer.node_id] = self.link.round
        simulated = self.link.transport.simulated
        if not simulated and (last is None or last < self.link.round - 1):
            return False
        failure = Failure(Fault.NO_FOLDER)
        self.link.note_failure(peer, "greet", failure)
        barred = [p for p in self.connected if p.standing.failure == failure]
        # Simulated nodes all run alike, so the others are no better off.
        if simulated or 2 * len(barred) >= len(self._visible):
            raise TrainingError(f"The run cannot go on, because of {peer}: {failure}.")
        return True

    def _bar_twin(self, peer: Peer, node_id: int) -> None:
        twin = self._by_node_id[node_id] = Peer(node_id)
        notice = Dispatch(m.Greet(wants_attachment=False, folder_is_shared=True))
        self.link.ask("greet", {peer: notice, twin: notice}, self.patience)
        self.link.note_failure(twin, "greet", Failure(Fault.TWIN, f"the other is {peer}"))


def _may_yet_answer(answer: Received[Any] | Failure) -> bool:
    if isinstance(answer, Received) or answer.cause is Fault.OTHER_IDENTITY:
        return False
    return isinstance(answer.cause, Fault) or answer.cause is m.Reason.INTERNAL


def left_out(peers: Iterable[Peer]) -> dict[Peer, Failure]:
    return {
        peer: peer.standing.failure
        for peer in peers
        if peer.standing.failure and peer.standing.state is not State.READY
    }
