"""Terms, attempts and nodes for tests of one part of the protocol."""

from dataclasses import dataclass

from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.core.protocol.node.context import Node
from flower_ppfl.core.protocol.node.policy import Policy
from flower_ppfl.core.state.node import NodeStore

DEADLINE = 1000
TERMS = m.Terms(bytes(16), 1, False, m.Reveal.NEVER, 3, "paillier", 2048, bytes(32), None)
SIZING = choose_sizing(Width.PLANNED, [10.0] * 5)
ATTEMPT = m.Attempt(TERMS, bytes(16), 1, m.Phase.TRAIN, 0, bytes(32), 1, (), SIZING, DEADLINE)
CONDITIONS = m.Conditions(bytes(32), 2, bytes(32), False, 1.0)


@dataclass
class Clock:
    time: float = 0

    def now(self):
        return self.time


def node_in(folder, terms=TERMS):
    return Node(Identity.generate(), Policy(), NodeStore(folder, terms), Clock(), terms)
