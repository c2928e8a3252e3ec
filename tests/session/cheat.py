"""A server that plays honest rounds, and can send any order besides."""

from dataclasses import replace

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel, body_digest
from flower_ppfl.core.protocol.server.context import Server, SessionSettings
from flower_ppfl.core.protocol.server.link import Dispatch, Received
from flower_ppfl.core.protocol.server.phases import Job, Task
from flower_ppfl.core.protocol.server.session import Session
from flower_ppfl.core.protocol.server.training import MemoryStore, Training
from tests.session.nodes import INITIAL


class Archive(MemoryStore):
    """Keeps every model that it has had."""

    def save(self, training):
        pass


class Cheat:
    initial = INITIAL

    def __init__(self, transport, cipher="paillier", reveal="never", run_id=1):
        self.transport, self.store = transport, Archive()
        self.settings = SessionSettings(run_id, m.Reveal(reveal), 3, cipher, 2048, 20, 60)
        self.training = Training.begin(self.initial, self.store)
        self.begin_session()
        self.session.enrol(3)
        self.peers, self.key = self.session.trainers(), self.server.link.public_key

    def begin_session(self, terms=None):
        """Forget all nodes, and greet them under these terms or new ones."""
        self.server = server = Server(self.settings, self.transport, self.training)
        server.terms = server.link.terms = terms or server.terms
        self.session = Session(server)
        server.directory.refresh()
        self.peers = [peer for peer in server.directory.ready if not peer.hello.marked]

    def carrier(self, number, kind, peer):
        """Return the app's message for a node, where there is an app."""

    def job(self, number, kind="train", peers=None, weight_key="num-examples"):
        peers = peers or self.peers
        tasks = {p.node_id: Task(self.carrier(number, kind, p), "arrays") for p in peers}
        return Job(number, tasks, weight_key, 60)

    def play(self, number, peers=None):
        """Return the round's aggregate and its body, which no node has seen yet."""
        self.tally = self.session.play_round(self.job(number, peers=peers))
        self.session.accept()
        model = self.training.newest.model
        return model, self.store.body(model)

    def ask(self, order, bodies=None, peers=None):
        dispatches = dict.fromkeys(peers or self.peers, Dispatch(order, bodies or {}))
        answers = self.server.link.ask("cheat", dispatches, 60).values()
        return [a.result if isinstance(a, Received) else a.cause for a in answers]

    def offer(self, header, body):
        model = GlobalModel.of(replace(header, body=body_digest(body)))
        return self.ask(m.Save(m.Delivery(model.frame)), {m.Body.MODEL: body})
