"""An upload that a node signs, and that the server cannot use."""

from dataclasses import replace

import pytest

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.headers import Encoding
from tests.session.network import Network, Server
from tests.session.nodes import on_body, on_ticket


def on_upload(**changes):
    return lambda upload, bodies: (replace(upload, **changes), bodies)


def of_huge_size(upload, bodies):
    encoding = replace(wire.decode(Encoding, upload.encoding), words=2**31)
    return replace(upload, encoding=wire.encode(encoding)), bodies


def with_public(data):
    return on_upload(records=(m.Outline("metrics", m.RecordKind.METRICS, data, ()),))


MALFORMED = {
    "cut short": on_body(lambda body: body[:-1]),
    "too long": on_body(lambda body: body + body),
    "empty": on_body(lambda body: b""),
    "zero": on_body(lambda body: body[:-512] + bytes(512)),
    "past the modulus": on_body(lambda body: body[:-512] + b"\xff" * 512),
    "no MAC": on_ticket("", macs=()),
    "no weight": on_ticket("member", weight=0.0),
    "another's name": on_ticket("member", identity=bytes(32)),
    "another encoding's ticket": on_ticket("conditions", encoding=bytes(32)),
    "too many factors": on_ticket("conditions", factors=2**40),
    "no encoding": on_upload(encoding=None),
    "huge": of_huge_size,
    "bad metrics": on_upload(blinded_metrics=b"1"),
    "text as a metric": with_public(b'[["a", "text"]]'),
    "deep public values": with_public(b"[" * 100_000),
    "wrong kind": lambda upload, bodies: (m.Done(), bodies),
    "asks for nothing": lambda upload, bodies: (m.Overflow(1.0, False, ()), {}),
}


@pytest.mark.parametrize("cipher", ["paillier", "hybrid"])
@pytest.mark.parametrize("spoil", MALFORMED)
def test_a_malformed_upload_drops_that_node_alone(cipher, spoil):
    network = Network(4)
    network.before["train", 1] = lambda: setattr(network.nodes[3], "tamper", MALFORMED[spoil])
    network.before["unblind-train", 1] = lambda: setattr(network.nodes[3], "tamper", None)
    assert Server(network, cipher=cipher).succeeds(1).cohorts == {1: [0, 1, 2]}
