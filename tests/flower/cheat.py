"""The cheating server, on a Grid whose nodes run the real mod and keep real files."""

from flwr.app import ConfigRecord, Message, RecordDict

from flower_ppfl.strategies.transport import GridTransport
from tests.apps import INITIAL
from tests.session import cheat


class Cheat(cheat.Cheat):
    initial = INITIAL

    def __init__(self, grid, cipher="paillier", reveal="never"):
        self.grid = grid
        super().__init__(GridTransport(grid, 1), cipher, reveal, grid.run_id)

    def peer(self, partition):
        return self.server.directory.at(self.grid.nodes[partition].id)

    def carrier(self, number, kind, peer):
        content = RecordDict({"config": ConfigRecord({"server-round": number})})
        return Message(content, peer.node_id, kind)
