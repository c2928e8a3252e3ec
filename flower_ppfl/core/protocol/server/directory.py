"""Who is out there: greeting new and restarted nodes, and telling them apart."""

from collections import Counter
from collections.abc import Iterable

from flower_ppfl.core.protocol.messages import Greet, Hello, Reason
from flower_ppfl.core.protocol.server.link import Errand, Failure, Lapse, Link, Peer, Response
from flower_ppfl.errors import TrainingError
from flower_ppfl.logs import logger

# Before training, one such answer stops the run. Later, only that node is left out.
_OBJECTIONS = (
    Lapse.UNPROTECTED,
    Reason.BAD_CONFIG,
    Reason.MIN_COHORT,
    Reason.REVEAL,
    Reason.LOOSENED,
)
_PROBE_SECONDS = 30


class Directory:
    def __init__(self, link: Link, patience: float, wants_accounts: bool) -> None:
        self._link = link
        self._patience = patience
        self._greeting = Greet(wants_accounts)
        self._peers: dict[bytes, Peer] = {}
        self._misses: Counter[int] = Counter()
        self._next_try: dict[int, int] = {}
        self._impostors: set[int] = set()
        self._visible: set[int] = set()
        self._unreachable: dict[int, Failure] = {}
        self.round = 0
        self.training_began = False

    @property
    def online(self) -> list[Peer]:
        """The usable nodes, in the order in which they joined."""
        return [peer for peer in self._peers.values() if peer.online and not peer.barred]

    @property
    def is_complete(self) -> bool:
        """Whether waiting cannot bring more nodes: the number is fixed, or no app works."""
        broken = [f for f in self._unreachable.values() if f.cause is Lapse.APP_ERROR]
        if self._visible and len(broken) == len(self._visible) and not self._peers:
            return True
        sizes = {peer.introduction.population for peer in self._peers.values()}
        return sizes == {sum(peer.online for peer in self._peers.values())}

    @property
    def left_out(self) -> dict[int, str]:
        """Why each connected node that cannot be used is not."""
        barred = {peer.node_id: peer.barred for peer in self._peers.values() if peer.barred}
        return {node_id: str(why) for node_id, why in self._unreachable.items()} | barred

    def find(self, identity: bytes) -> Peer | None:
        return self._peers.get(identity)

    def refresh(self, *, insist: bool = False) -> None:
        """Note who left, and greet who came.

        Greeting a silent node holds up the round, so it is tried ever more rarely, unless the
        caller cannot go on without more nodes.
        """
        greeted: set[int] = set()
        while strangers := self._strangers(insist) - greeted:
            greeted |= strangers
            errands = {Peer(node_id): Errand(self._greeting) for node_id in sorted(strangers)}
            answers = self._link.ask("greet", errands, Hello, self._patience, rolling=True)
            for stranger, answer in list(answers):
                if isinstance(answer, Response):
                    self._admit(stranger, answer.result)
                else:
                    self._note_unreachable(stranger, answer)

    def probe(self, peers: Iterable[Peer], timeout: float) -> set[Peer]:
        """Return those that still answer as themselves. It also delivers their receipts."""
        errands = {peer: Errand(self._greeting) for peer in peers if peer.online}
        alive = set()
        for peer, answer in self._link.ask("greet", errands, Hello, timeout, rolling=True):
            if isinstance(answer, Response):
                _update(peer, answer.result)
                alive.add(peer)
        return alive

    def set_aside(self, peer: Peer) -> None:
        """Do without a node that has failed us, until a later round greets it."""
        peer.mark_lost()
        self._next_try[peer.node_id] = self.round + 1

    def object_if_early(self, peer: Peer, failure: Failure) -> None:
        if not self.training_began and failure.cause in _OBJECTIONS:
            raise TrainingError(
                f"The run cannot start, because of {peer}: {failure}. "
                "Change the run's options, or that node's app or config."
            )

    def _strangers(self, insist: bool) -> set[int]:
        self._visible = self._link.courier.node_ids()
        for peer in self._peers.values():
            if peer.node_id not in self._visible:
                peer.mark_lost()
        self._unreachable = {n: f for n, f in self._unreachable.items() if n in self._visible}
        known = {peer.node_id for peer in self._peers.values() if peer.online} | self._impostors
        return {
            node_id
            for node_id in self._visible - known
            if insist or self._next_try.get(node_id, 0) <= self.round
        }

    def _note_unreachable(self, stranger: Peer, failure: Failure) -> None:
        self.object_if_early(stranger, failure)
        node_id = stranger.node_id
        if self._unreachable.get(node_id) != failure:
            logger.warning("Leaving out %s: %s.", stranger, failure)
        self._unreachable[node_id] = failure
        self._next_try[node_id] = self.round + 2 ** min(self._misses[node_id], 6)
        self._misses[node_id] += 1

    def _admit(self, stranger: Peer, hello: Hello) -> None:
        self._unreachable.pop(stranger.node_id, None)
        self._misses.pop(stranger.node_id, None)
        peer = self._peers.setdefault(hello.card.signer, stranger)
        # A restarted node has a new id while its old one lingers, but only a twin answers on both.
        if peer.node_id != stranger.node_id and self.probe(
            [peer], min(self._patience, _PROBE_SECONDS)
        ):
            self._report_twins(peer, stranger)
            return
        peer.node_id, peer.online = stranger.node_id, True
        _update(peer, hello)

    def _report_twins(self, peer: Peer, twin: Peer) -> None:
        notice = Errand(Greet(wants_account=False, folder_is_shared=True))
        list(self._link.ask("greet", {peer: notice, twin: notice}, Hello, self._patience))
        problem = (
            f"Nodes {peer.node_id} and {twin.node_id} have the same identity, so they share a "
            "folder. Give each its own ppfl-home or partition-id in node config."
        )
        if not self.training_began:
            raise TrainingError(problem)
        logger.error("%s Leaving out the second.", problem)
        self._impostors.add(twin.node_id)


def _update(peer: Peer, hello: Hello) -> None:
    peer.hello, peer.holds_key, peer.epoch = hello, hello.holds_key, hello.epoch
