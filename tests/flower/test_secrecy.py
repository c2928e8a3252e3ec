"""What can be read from a record of all that the server sent and received."""

import dataclasses
import json
import os
import random
import shutil
import sqlite3
import struct
import time
from contextlib import closing, suppress

import numpy as np
import pytest
from flwr.app import Message, RecordDict
from phe import PaillierPrivateKey, PaillierPublicKey

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.protocol import blinding, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.group_secret import GroupSecret
from flower_ppfl.core.protocol.headers import AggregateHeader, Encoding
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.context import Node
from flower_ppfl.core.protocol.node.policy import Policy, Refused
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.node import NodeStore
from flower_ppfl.errors import TrainingError, VerificationError
from tests.apps import (
    BLINDER,
    CIPHERS,
    INITIAL,
    Toy,
    assert_same,
    bodies_in,
    folder_of,
    identity_of,
    journal,
    no_evaluation,
    nudge,
    reply_in,
    request_in,
    step_of,
    train,
)
from tests.grid import MemoryGrid
from tests.network import crash

pytestmark = pytest.mark.no_shortcuts


def stored(folder, pattern, name):
    values = []
    for path in folder.glob(pattern):
        with closing(sqlite3.connect(path)) as table:
            values += [v for (v,) in table.execute("SELECT value FROM shelf WHERE name=?", [name])]
    return values


def secrets_of(grid, key):
    numbers = [number for factor in key.factors for number in dataclasses.astuple(factor)]
    found = [n.to_bytes((n.bit_length() + 7) // 8, o) for n in numbers for o in ("big", "little")]
    found += [str(number).encode() for number in numbers]
    for folder in grid.copies:
        found += stored(folder, "keys/*/key.sqlite", "group-secret")
        found += stored(folder, "sessions/*/session.sqlite", "master-secret")
        found += stored(folder, "sessions/*/session.sqlite", "exchange-key")
        seed = json.loads((folder / "identity.json").read_text())["seed"]
        found.append(bytes.fromhex(seed))
    return found + [secret.hex().encode() for secret in found]


def spellings(arrays):
    """Each value as it would look in a float."""
    for value in np.concatenate([array.ravel() for array in arrays.values()]):
        yield struct.pack("<d", value)
        yield struct.pack(">d", value)
    for array in arrays.values():
        yield array.astype(np.float32).tobytes()


@pytest.mark.parametrize("cipher", CIPHERS)
def test_the_server_sees_no_update_model_metric_or_key(cipher, first_key, caplog):
    caplog.set_level("DEBUG", "flwr")
    toy = Toy()
    with Copying(toy.app, 4) as grid:
        result = train(grid, rounds=3, cipher=cipher, reveal="never")
    files = [path.read_bytes() for path in storage.server_folder().rglob("*") if path.is_file()]
    printed = caplog.text + repr([result, first_key, identity_of(grid.nodes[0])])
    printed += repr([request_in(message) for message in grid.sent])
    seen = b"".join([grid.traffic, *files, printed.encode()])

    assert INITIAL["weight"].tobytes() in seen, "the search must be able to find a plain model"
    hidden = secrets_of(grid, first_key)
    assert len(hidden) == 2 * (6 * 3 + 4 + 3 + 4 + 4)
    for call in toy.calls:
        hidden += [*spellings(call.returned), *spellings(toy.mean(call.round))]
        hidden.append(struct.pack("<d", 0.123 + call.partition))
    assert [secret for secret in hidden if secret in seen] == []


class Copying(MemoryGrid):
    """Copies every node's folder just before the run ends, as a thief might."""

    def push_messages(self, messages):
        if step_of(messages[0])[0] == "end" and not hasattr(self, "copies"):
            self.copies = [
                shutil.copytree(folder_of(node), folder_of(node).with_suffix(".copy"))
                for node in self.nodes
            ]
        return super().push_messages(messages)


class Eavesdropper:
    """Holds the traffic, the first node's folder, and whichever of its secrets it is told."""

    def __init__(self, grid, key, folder):
        self.key, node = key, grid.nodes[0]
        [order] = [
            message
            for message in grid.sent
            if step_of(message) == ("train", 1) and message.metadata.dst_node_id == node.id
        ]
        [reply] = [
            message
            for message in grid.received
            if message.metadata.reply_to_message_id == order.metadata.message_id
        ]
        self.work, self.body = request_in(order).order, bodies_in(reply)[m.Body.UPLOAD]
        upload, terms = reply_in(reply).result, self.work.attempt.terms
        self.member, self.encoding = upload.ticket.member, wire.decode(Encoding, upload.encoding)
        self.node = Node(load_identity(folder), Policy(), NodeStore(folder, terms), None, terms)
        self.group = GroupSecret(*stored(folder, "keys/*/key.sqlite", "group-secret"))

    @property
    def secrets(self):
        pairs = zip(self.work.attempt.blinders, self.work.secret_grants, strict=True)
        return [grants.accept(self.node, blinder.secret_id, grant) for blinder, grant in pairs]

    def stripped(self, secrets):
        attempt = self.work.attempt
        cipher = make_cipher(attempt.terms.cipher, self.encoding.words, self.key.public)
        total = cipher.start_sum()
        total.add(self.body)
        sources = [(secret, self.member.nonce) for secret in secrets]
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
        header = AggregateHeader(self.work.attempt, (self.member,), self.encoding, b"")
        check = self.group.check_of(header)
        return cipher.decrypt(
            self.key,
            self.group.plan(header),
            INITIAL,
            body,
            [self.member.weight],
            context=header.origin.id,
            check_key=check.key,
            check_mask=check.mask,
        )


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("marked", [0, 2])
def test_an_upload_opens_only_with_the_key_and_every_blinder(cipher, marked, first_key):
    toy = Toy()
    with Copying(toy.app, [{}] * 3 + [BLINDER] * marked) as grid:
        train(grid, no_evaluation(), rounds=1, cipher=cipher, reveal="never")
    spy = Eavesdropper(grid, first_key, grid.copies[0])
    assert len(spy.secrets) == (marked or 3)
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
        random.seed(0), np.random.seed(0)
        return INITIAL

    with MemoryGrid(Toy(same_update, lambda _: 1).app, run_id=7) as grid:
        train(grid, no_evaluation(), rounds=2, cipher=cipher)
    uploads = [r for r in grid.received if isinstance(reply_in(r).result, m.Upload)]
    size = first_key.public.ciphertext_size
    bodies = [bodies_in(reply)[m.Body.UPLOAD] for reply in uploads]
    counts = [reply_in(reply).result.ticket.conditions.factors for reply in uploads]
    last = {first_key.raw_decrypt(int.from_bytes(body[-size:])) for body in bodies}
    first = {
        first_key.raw_decrypt(int.from_bytes(body[-count * size :][:size]))
        for body, count in zip(bodies, counts, strict=True)
    }
    assert len(uploads) == len(last) == len(first) == 6
    assert len({body[:8] for body in bodies}) == 6
    assert len({reply_in(reply).result.blinded_metrics for reply in uploads}) == 6


def test_every_stored_file_is_the_owners_alone(ppfl_home):
    with MemoryGrid(Toy().app) as grid:
        train(grid)
    paths = [ppfl_home, *ppfl_home.rglob("*")]
    assert len(paths) > 20
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("ending", ["finished", "failed"])
@pytest.mark.parametrize("cipher", CIPHERS)
def test_folders_that_are_copied_after_a_run_open_no_recorded_upload(cipher, ending, first_key):
    def update(partition, server_round, model):
        assert ending == "finished" or server_round == 1
        return nudge(partition, server_round, model)

    toy = Toy(update)
    with Copying(toy.app, [{}, {}, {}, BLINDER]) as grid, suppress(TrainingError):
        train(grid, cipher=cipher)
    assert journal().status == ending

    # In release 0.1 a folder kept all of this for good.
    spy = Eavesdropper(grid, first_key, grid.copies[0])
    assert_same(spy.open(spy.secrets), toy.mean(1, [0]))
    secrets = [
        secret
        for folder in grid.copies
        for name in ("exchange-key", "master-secret")
        for secret in stored(folder, "sessions/*/session.sqlite", name)
    ]
    assert len(secrets) == 5

    with pytest.raises(Refused):
        _ = Eavesdropper(grid, first_key, folder_of(grid.nodes[0])).secrets
    files = [path for node in grid.nodes for path in folder_of(node).rglob("*") if path.is_file()]
    left = b"".join(path.read_bytes() for path in files)
    updates = [call.returned["weight"].tobytes() for call in toy.calls]
    assert [secret for secret in [*secrets, *spy.secrets, *updates] if secret in left] == []


def test_any_message_erases_the_secrets_of_a_session_that_never_ended():
    with MemoryGrid(Toy().app) as grid:
        grid.before["unblind-train", 1] = grid.before["end", None] = crash
        with pytest.raises(KeyboardInterrupt):
            train(grid)
        sessions = [next(folder_of(node).glob("sessions/*")) for node in grid.nodes[:2]]
        assert (sessions[0] / "train.arrays").exists()
        os.utime(sessions[0], (0, time.time() - 25 * 3600))
        for node in grid.nodes:
            grid.handle(node, Message(RecordDict(), node.id, "train"))
    assert [session.exists() for session in sessions] == [False, True]


def test_a_kept_update_is_erased_once_its_round_is_evaluated():
    kept = []
    with MemoryGrid(Toy().app) as grid:
        folder = folder_of(grid.nodes[0])
        for step in ("unblind-train", "unblind-evaluate"):
            grid.before[step, 1] = lambda: kept.append(bool([*folder.rglob("train.arrays")]))
        train(grid, rounds=1)
    assert kept == [True, False]
