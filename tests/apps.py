"""A toy app whose every update is known, and float64 FedAvg to hold its results against."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.paillier.keys import generate_key
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.identity import verified
from flower_ppfl.core.protocol.models import bodies_digest
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.journal import load_journals
from flower_ppfl.flower_records import PACKET_RECORD, find_packet, packet_record, to_arrays
from flower_ppfl.flower_records import to_record as record_of
from flower_ppfl.strategies import BlindedPaillierStrategy
from tests import network

INITIAL = {"weight": np.linspace(-1, 1, 12).reshape(3, 4), "bias": np.array([0.5, -0.25])}
BLINDER = {"ppfl-role": "blinder"}
CIPHERS = ["paillier", "hybrid"]


@cache
def pooled_key(bits, number):
    return generate_key(bits)


def nudge(partition, server_round, model):
    generator = np.random.default_rng([partition, server_round])
    return {name: array + generator.normal(size=array.shape) for name, array in model.items()}


@dataclass
class Call:
    partition: int
    round: int
    received: dict
    returned: dict
    weight: float


class Toy:
    """A ClientApp that notes what its train function was given and what it returned."""

    def __init__(self, update=nudge, weight=lambda partition: 10 * (partition + 1), mods=None):
        self.calls, self.evaluated = [], []
        self.app = ClientApp(mods=[BlindedPaillierMod()] if mods is None else mods)

        @self.app.train()
        def train(message, context):
            partition, server_round, model = _unpacked(message, context)
            arrays = update(partition, server_round, model)
            self.calls.append(Call(partition, server_round, model, arrays, weight(partition)))
            metrics = MetricRecord({"num-examples": weight(partition), "loss": 0.123 + partition})
            content = RecordDict({"arrays": record_of(arrays), "metrics": metrics})
            return Message(content, reply_to=message)

        @self.app.evaluate()
        def evaluate(message, context):
            partition, server_round, model = _unpacked(message, context)
            self.evaluated.append((server_round, model))
            metrics = {"num-examples": 5 + partition, "recall": [partition / 7, 0.321 * partition]}
            return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)

    def mean(self, server_round, partitions=None):
        """Float64 FedAvg of a round's updates; of the last ones where the round was repeated."""
        calls = {call.partition: call for call in self.calls if call.round == server_round}
        chosen = [calls[partition] for partition in (calls if partitions is None else partitions)]
        weights = [float(call.weight) for call in chosen]
        return {
            name: np.average(
                [call.returned[name].astype(np.float64) for call in chosen], 0, weights
            )
            for name in chosen[0].returned
        }


def _unpacked(message, context):
    server_round = message.content["config"]["server-round"]
    return context.node_config["partition-id"], server_round, to_arrays(message.content["arrays"])


def train(grid, inner=None, *, rounds=2, initial=INITIAL, start=None, **options):
    """Run to the end. Unless told otherwise, the key is small and the last model revealed."""
    strategy = BlindedPaillierStrategy(
        inner or FedAvg(), **{"reveal": "final", "key_bits": 2048, "patience": 20} | options
    )
    return strategy.start(grid, record_of(initial), rounds, **{"timeout": 60} | (start or {}))


def no_evaluation():
    return FedAvg(fraction_evaluate=0)


def assert_same(actual, expected, tolerance=1e-7):
    actual = to_arrays(actual) if isinstance(actual, ArrayRecord) else actual
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert actual[name].shape == array.shape
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, err_msg=name)


def journal():
    return load_journals(storage.server_folder())[-1]


def folder_of(node):
    return storage.node_folder(node.config)


def identity_of(node):
    return load_identity(folder_of(node))


def cohort(grid, server_round):
    """The partitions that the server says a round's mean is of."""
    [entry] = [entry for entry in journal().rounds if entry.number == server_round]
    return [
        node.config["partition-id"]
        for node in grid.nodes
        if identity_of(node).public.hex() in entry.cohort
    ]


def request_in(message):
    return network.request_in(find_packet(message.content))


def step_of(message):
    return network.step_of(find_packet(message.content))


def reply_in(message):
    return verified(m.Reply, wire.decode(m.Signed, find_packet(message.content).head))


def bodies_in(message):
    return find_packet(message.content).bodies


def resigned(node, message, result, bodies):
    """Change a reply as the node itself could."""
    reply = m.Reply(reply_in(message).request, bodies_digest(bodies), result)
    packet = m.Packet(wire.encode(identity_of(node).state(reply)), bodies)
    message.content[PACKET_RECORD] = packet_record(packet)
    return message
