"""What can be read from a record of all that the server sent and received."""

import dataclasses
import json
import random
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest
import torch
from phe import PaillierPrivateKey, PaillierPublicKey

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.cipher import blinded_count, make_cipher
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.errors import VerificationError
from tests.apps import (
    BLINDER,
    CIPHERS,
    INITIAL,
    Toy,
    assert_same,
    body_in,
    folder_of,
    identity_of,
    no_evaluation,
    reply_in,
    request_in,
    step_of,
    train,
)
from tests.grid import MemoryGrid


def shelved(node, pattern, name):
    values = []
    for path in folder_of(node).glob(pattern):
        with closing(sqlite3.connect(path)) as shelf:
            values += [v for (v,) in shelf.execute("SELECT value FROM shelf WHERE name=?", [name])]
    return values


def secrets_of(grid, key):
    numbers = [number for factor in key.factors for number in dataclasses.astuple(factor)]
    found = [n.to_bytes((n.bit_length() + 7) // 8, o) for n in numbers for o in ("big", "little")]
    found += [str(number).encode() for number in numbers]
    for node in grid.nodes:
        found += shelved(node, "keys/*/key.sqlite", "group-secret")
        found += shelved(node, "blinder/*/blinder.sqlite", "master-secret")
        seed = json.loads((folder_of(node) / "identity.json").read_text())["seed"]
        found.append(bytes.fromhex(seed))
    return found + [secret.hex().encode() for secret in found]


def spellings(arrays, weight=1):
    """Each value as it would look in a float or in the fixed-point encoding."""
    for value in np.concatenate([array.ravel() for array in arrays.values()]):
        yield struct.pack("<d", value)
        yield struct.pack(">d", value)
        yield round(value * weight * 2**23).to_bytes(8, "little", signed=True)
    for array in arrays.values():
        yield array.astype(np.float32).tobytes()


@pytest.mark.parametrize("cipher", CIPHERS)
def test_the_server_sees_no_update_model_metric_or_key(cipher, first_key, caplog):
    caplog.set_level("DEBUG", "flwr")
    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        result = train(grid, rounds=3, cipher=cipher, reveal="never")
    stored = [path.read_bytes() for path in storage.server_folder().rglob("*") if path.is_file()]
    printed = caplog.text + repr([result, first_key, identity_of(grid.nodes[0])])
    printed += repr([request_in(message) for message in grid.sent])
    seen = b"".join([grid.traffic, *stored, printed.encode()])

    assert INITIAL["weight"].tobytes() in seen, "the search must be able to find a plain model"
    hidden = secrets_of(grid, first_key)
    assert len(hidden) == 2 * (6 * 3 + 4 + 2 + 4)
    for call in toy.calls:
        hidden += [*spellings(call.returned, call.weight), *spellings(toy.mean(call.round))]
        hidden.append(struct.pack("<d", 0.123 + call.partition))
    assert [secret for secret in hidden if secret in seen] == []


class Eavesdropper:
    """Holds the private key, the group secret, the traffic, and whichever secrets it is told."""

    def __init__(self, grid, key):
        self.key, self.node = key, grid.nodes[0]
        [order] = [
            message
            for message in grid.sent
            if step_of(message) == ("train", 1) and message.metadata.dst_node_id == self.node.id
        ]
        [reply] = [
            message
            for message in grid.received
            if message.metadata.reply_to_message_id == order.metadata.message_id
        ]
        self.work, self.body = request_in(order).order, body_in(reply)
        self.share = reply_in(reply).result.ticket.share
        attempt = self.work.attempt
        self.secrets = [
            grants.accept(identity_of(self.node), attempt.terms, blinder.epoch, grant)
            for blinder, grant in zip(attempt.blinders, self.work.secret_grants, strict=True)
        ]

    def stripped(self, secrets):
        attempt = self.work.attempt
        cipher = make_cipher(attempt.terms.cipher, Layout.of(INITIAL), self.key.public)
        total = cipher.start_sum()
        total.add(self.body)
        sources = [(secret, self.share.nonce) for secret in secrets]
        z = blinding.summed_factors(
            sources, attempt, "model", cipher.blinded_count, self.key.public.n
        )
        return cipher, total.unblind(z)

    def plaintexts(self, secrets):
        """What `phe` makes of the upload's Paillier part."""
        cipher, body = self.stripped(secrets)
        size, public = self.key.public.ciphertext_size, PaillierPublicKey(self.key.public.n)
        oracle = PaillierPrivateKey(public, self.key.p, self.key.q)
        starts = range(len(body) - cipher.blinded_count * size, len(body), size)
        return [oracle.raw_decrypt(int.from_bytes(body[at : at + size])) for at in starts]

    def open(self, secrets):
        cipher, body = self.stripped(secrets)
        attempt = self.work.attempt
        [group_secret] = shelved(self.node, "keys/*/key.sqlite", "group-secret")
        return cipher.decrypt(
            self.key,
            body,
            [self.share.weight],
            context=attempt.id,
            check_key=blinding.check_key(group_secret, attempt),
            pad=blinding.check_pad(group_secret, attempt, [self.share]),
        )


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("marked", [0, 3])
def test_an_upload_opens_only_with_the_key_and_every_blinder(cipher, marked, first_key):
    toy = Toy()
    with MemoryGrid(toy.app, [{}] * 3 + [BLINDER] * marked) as grid:
        train(grid, no_evaluation(), rounds=1, cipher=cipher, reveal="never")
    spy = Eavesdropper(grid, first_key)
    assert len(spy.secrets) == (marked or 2)
    assert_same(spy.open(spy.secrets), toy.mean(1, [0]))

    truth, n = spy.plaintexts(spy.secrets), first_key.public.n
    all_but_one = [[s for s in spy.secrets if s != honest] for honest in spy.secrets]
    for known in [[], *all_but_one]:
        with pytest.raises(VerificationError):
            spy.open(known)
        offsets = [(a - b) % n for a, b in zip(spy.plaintexts(known), truth, strict=True)]
        assert len(set(offsets)) == len(offsets), "a shared factor would leak differences"
        assert all(n >> 40 < offset < n - (n >> 40) for offset in offsets)


@pytest.mark.parametrize("cipher", CIPHERS)
def test_resetting_every_seed_repeats_no_blinding_factor(cipher, first_key):
    def same_update(*_):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return INITIAL

    with MemoryGrid(Toy(same_update, lambda _: 1).app, run_id=7) as grid:
        train(grid, no_evaluation(), rounds=2, cipher=cipher)
    uploads = [r for r in grid.received if isinstance(reply_in(r).result, m.Upload)]
    size = first_key.public.ciphertext_size
    count = blinded_count(cipher, Layout.of(INITIAL).size, first_key.public)
    last = {first_key.raw_decrypt(int.from_bytes(body_in(r)[-size:])) for r in uploads}
    first = {
        first_key.raw_decrypt(int.from_bytes(body_in(r)[-count * size :][:size])) for r in uploads
    }
    assert len(uploads) == len(last) == len(first) == 6
    assert len({body_in(reply)[:8] for reply in uploads}) == 6
    assert len({reply_in(reply).result.blinded_metrics for reply in uploads}) == 6


def test_every_stored_file_is_the_owners_alone(ppfl_home):
    with MemoryGrid(Toy().app) as grid:
        train(grid)
    paths = [ppfl_home, *ppfl_home.rglob("*")]
    assert len(paths) > 20
    assert [path for path in paths if path.stat().st_mode & 0o077] == []
