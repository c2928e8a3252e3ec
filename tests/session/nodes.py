"""Nodes without Flower or files: the real responder, a store in memory, and a known update."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from flower_ppfl.core.ciphers.paillier.keys import generate_key
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.identity import Identity, verified
from flower_ppfl.core.protocol.models import bodies_digest
from flower_ppfl.core.protocol.node.policy import Policy, Refused
from flower_ppfl.core.protocol.node.responder import respond
from flower_ppfl.core.protocol.outcome import Outcome
from flower_ppfl.errors import StorageError
from tests.network import Endpoint

INITIAL = {"w": np.array([0.5, -0.25, 2.0])}


class KeyPool:
    """Every network gets the same keys, in the same order."""

    def __init__(self):
        self._keys, self.taken = [], 0

    def take(self, bits):
        if self.taken == len(self._keys):
            self._keys.append(generate_key(bits))
        self.taken += 1
        return self._keys[self.taken - 1]


KEYS = KeyPool()


class Folder:
    """A node's `Store`."""

    def __init__(self):
        self.identity, self.full = Identity.generate(), False
        self.sessions, self.keys = defaultdict(dict), defaultdict(dict)

    def open(self, terms):
        self._id = terms.session
        return self

    def require_room(self):
        if self.full:
            raise StorageError("The disk is full.")

    def session_table(self):
        return contextlib.nullcontext(self.sessions[self._id])

    def keep_update(self, phase, outcome):
        self.sessions[self._id]["update", phase] = outcome

    def kept_update(self, phase):
        return self.sessions[self._id].get(("update", phase))

    def erase_update(self, phase):
        self.sessions[self._id].pop(("update", phase), None)

    def erase_session(self):
        self.sessions.pop(self._id, None)

    def key_table(self, key_id):
        return contextlib.nullcontext(self.keys[key_id])

    def save_start(self, key_id, arrays):
        self.keys[key_id]["start arrays"] = arrays

    def saved_start(self, key_id):
        return self.keys[key_id].get("start arrays")

    def save_model(self, key_id, model_id, arrays, server_round, inputs):
        self.require_room()
        self.keys[key_id]["model"] = model_id, dict(arrays), server_round

    def saved_model(self, key_id, model_id):
        saved = self.keys[key_id].get("model")
        return dict(saved[1]) if saved and saved[0] == model_id else None

    def mark_final(self, key_id, model_id, last_round, evaluation):
        self.keys[key_id]["final"] = model_id

    def note_round(self, key_id, model_round):
        pass

    def model_location(self, key_id):
        return "memory"

    @property
    def model(self):
        """The round and the values of the model that it keeps."""
        saved = [table["model"] for table in self.keys.values() if "model" in table]
        return (saved[-1][2], saved[-1][1]["w"]) if saved else None


@dataclass(eq=False)
class Call:
    node: "Node"
    phase: m.Phase
    round: int
    received: np.ndarray
    returned: np.ndarray
    weight: float
    finished: bool = False


@dataclass(eq=False, repr=False)
class Node(Endpoint):
    """A node's `Host`. Its fields are the ways in which it can be unusual."""

    number: int
    network: object
    policy: Policy = field(default_factory=Policy)
    folder: Folder = field(default_factory=Folder)
    weight: float = 0
    scale: float = 1
    """The size of its step. A large one poisons the model."""
    seconds: float = 5
    """How long its app takes."""
    clock: float = 0
    broken: bool = False
    """Whether its app raises."""
    tamper: object = None
    """A function from a result and its bodies to what the node signs instead."""
    large_state: bool = False

    def __post_init__(self):
        self.weight = self.weight or 10 + self.number % 7
        super().__init__(self.network)

    def __repr__(self):
        return f"n{self.number}"

    @property
    def identity(self):
        return self.folder.identity.public

    def handle(self, packet):
        identity = self.folder.identity
        self.network.names[identity.public] = self
        reply = respond(packet, identity, self.policy, self.folder.open, self)
        if self.tamper:
            stated = verified(m.Reply, wire.decode(m.Signed, reply.head))
            result, bodies = self.tamper(stated.result, dict(reply.bodies))
            stated = m.Reply(stated.request, bodies_digest(bodies), result)
            reply = m.Packet(wire.encode(identity.state(stated)), bodies)
        return reply

    def now(self):
        return self.network.time + self.clock

    def inputs(self):
        return {}

    def config_digest(self, order):
        return bytes(32)

    def work(self, order, model):
        if self.broken:
            raise Refused(m.Reason.APP_FAILED)
        phase, number = order.attempt.phase, order.attempt.round
        step = np.sin(np.arange(1, 4) * (1 + self.number * 0.7317 + number * 1.9373))
        call = Call(self, phase, number, model["w"], model["w"] + self.scale * step, self.weight)
        self.network.calls.append(call)
        self.busy_until, stops = self.busy_until + self.seconds, self.stops
        self.network.after(self.seconds, lambda: setattr(call, "finished", self.stops == stops))
        arrays = {"w": call.returned} if phase is m.Phase.TRAIN else {}
        return Outcome(self.weight, 1, arrays, {"loss": self.number + 0.5})

    def greeting_attachment(self):
        return b""

    def receive(self, attachment):
        pass


def flip_a_bit(result, bodies):
    """Spoil each upload, and sign it."""
    if upload := bodies.get(m.Body.UPLOAD):
        bodies[m.Body.UPLOAD] = upload[:100] + bytes([upload[100] ^ 1]) + upload[101:]
    return result, bodies


def on_body(change):
    return lambda result, bodies: (result, {m.Body.UPLOAD: change(bodies[m.Body.UPLOAD])})


def on_ticket(part, **changes):
    def spoil(upload, bodies):
        ticket = upload.ticket
        changed = {part: replace(getattr(ticket, part), **changes)} if part else changes
        return replace(upload, ticket=replace(ticket, **changed)), bodies

    return spoil
