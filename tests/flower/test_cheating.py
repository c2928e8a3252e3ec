"""A server that departs from the protocol is caught, and no node trains on what it made."""

import dataclasses

import numpy as np
import pytest

from flower_ppfl import load_model
from flower_ppfl.core.ciphers.pad import Masked
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.server import rounds
from flower_ppfl.core.protocol.server.ending import NotDisclosed
from flower_ppfl.core.protocol.server.lineage import Lineage, Snapshot
from flower_ppfl.core.protocol.server.link import Response
from flower_ppfl.errors import TrainingError
from flower_ppfl.strategies.run import Run
from tests.apps import (
    CIPHERS,
    INITIAL,
    Toy,
    assert_same,
    journal,
    no_evaluation,
    reply_in,
    resigned,
    step_of,
    train,
)
from tests.grid import MemoryGrid


def on_ciphertexts(trial, body, change):
    size, square = trial._key.ciphertext_size, trial._key.nsquare
    start = len(body) - trial._cipher.blinded_count * size
    numbers = [int.from_bytes(body[at : at + size]) for at in range(start, len(body), size)]
    return body[:start] + b"".join((c % square).to_bytes(size) for c in change(numbers))


def add_to_one_value(trial, model):
    """Both ciphers let anyone add to a value, here about 1e-6 to the first one's mean."""
    if trial._cipher.name == "hybrid":
        body = bytearray(model.body)
        Masked.view(body, trial._cipher.parameters).low[0] ^= 1 << 21
        return model.header.origin, bytes(body)
    shift = 1 + trial._key.n * 512
    return model.header.origin, on_ciphertexts(trial, model.body, lambda c: [c[0] * shift, *c[1:]])


def double_the_sum(trial, model):
    total = trial._cipher.start_sum()
    total.add(model.body), total.add(model.body)
    return model.header.origin, total.unblind([0] * trial._cipher.blinded_count)


def halve_the_weights(trial, model):
    origin = model.header.origin
    cohort = tuple(dataclasses.replace(share, weight=share.weight / 2) for share in origin.cohort)
    return m.Origin(origin.attempt, cohort), model.body


def hide_a_member(trial, model):
    return m.Origin(model.header.origin.attempt, model.header.origin.cohort[1:]), model.body


def relabel_the_last_aggregate(trial, model):
    return model.header.origin, trial._model.body or model.body[::-1]


def cheat_on_sum(monkeypatch, forge, server_round=2):
    honest = rounds._Trial.unblind

    def unblind(trial):
        tally = honest(trial)
        if tally.aggregate and trial._attempt.round == server_round:
            origin, body = forge(trial, tally.aggregate)
            tally.aggregate = GlobalModel.of(tally.aggregate.header.layout, origin, body)
        return tally

    monkeypatch.setattr(rounds._Trial, "unblind", unblind)


def assert_only_round_two_was_lost(toy, result):
    assert "not that of their uploads" in journal().rounds[2].failure
    for call in toy.calls:
        assert_same(call.received, INITIAL if call.round == 1 else toy.mean(1))
    for server_round, model in toy.evaluated:
        assert_same(model, toy.mean({2: 1}.get(server_round, server_round)))
    assert_same(result.arrays, toy.mean(3))


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize(
    "forge",
    [
        add_to_one_value,
        double_the_sum,
        halve_the_weights,
        hide_a_member,
        relabel_the_last_aggregate,
    ],
)
def test_a_forged_sum_costs_its_round_and_no_more(cipher, forge, monkeypatch, caplog):
    cheat_on_sum(monkeypatch, forge)
    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        result = train(grid, rounds=3, cipher=cipher)
    assert_only_round_two_was_lost(toy, result)
    assert "Round 2 failed" in caplog.text


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("trick", ["double", "replay", "swap"])
def test_a_misused_upload_is_caught(cipher, trick, monkeypatch):
    honest, bodies = rounds._Trial._fold, {}

    def fold(trial, peer, response):
        number = trial._attempt.round
        bodies.setdefault(number, []).append(response.body)
        if trial._sum and number == 2 and len(bodies[2]) == 2:
            if trick == "double":
                trial._sum.add(response.body)
            else:
                response = Response(
                    response.result, bodies[1][1] if trick == "replay" else bodies[2][0]
                )
        return honest(trial, peer, response)

    monkeypatch.setattr(rounds._Trial, "_fold", fold)
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        result = train(grid, no_evaluation(), rounds=3, cipher=cipher)
    assert_only_round_two_was_lost(toy, result)


@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
def test_a_forged_last_sum_is_neither_saved_nor_revealed(reveal, monkeypatch):
    cheat_on_sum(monkeypatch, add_to_one_value)
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        result = train(grid, no_evaluation(), reveal=reveal)
    assert journal().rounds[2].failure
    assert_same(load_model() if reveal == "never" else result.arrays, toy.mean(1))


def test_a_run_whose_only_sum_is_forged_raises(monkeypatch):
    cheat_on_sum(monkeypatch, add_to_one_value, server_round=1)
    with MemoryGrid(Toy().app) as grid, pytest.raises(TrainingError, match="No round succeeded"):
        train(grid, rounds=1)


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("old", [0, 1], ids=["a plain model", "an older aggregate"])
def test_an_old_model_is_refused(cipher, old, monkeypatch):
    honest, history = Run.play, []

    def play(run, number):
        history.append(run._lineage.newest)
        if number == 3:
            run._lineage.good, run._lineage.candidate = history[old], None
        honest(run, number)

    monkeypatch.setattr(Run, "play", play)
    toy = Toy()
    with MemoryGrid(toy.app) as grid, pytest.raises(TrainingError):
        train(grid, rounds=3, cipher=cipher, reveal="never")
    assert {call.round for call in toy.calls} == {1, 2}
    assert m.Reason.STALE_MODEL.value in journal().rounds[3].failure
    assert_same(load_model(), toy.mean(2))


def test_a_node_judges_one_sum_for_each_attempt(monkeypatch):
    """Each verdict on an altered sum would tell the server something about the plaintext."""
    honest, true_sums = Lineage.propose, []

    def propose(lineage, candidate):
        true_sums.append(candidate)
        model = candidate.model
        forged = GlobalModel.of(model.header.layout, model.header.origin, model.body[::-1])
        honest(lineage, Snapshot(candidate.round, forged))

    def finish(run, num_rounds):
        assert run._ending.save_on_nodes() == 0
        honest(run._lineage, true_sums[0])
        assert run._ending.save_on_nodes() == 0

    monkeypatch.setattr(Lineage, "propose", propose)
    monkeypatch.setattr(Run, "finish", finish)
    with MemoryGrid(Toy().app) as grid:
        train(grid, no_evaluation(), rounds=1)
    assert [reply_in(r).result for r in grid.received[-3:]] == [
        m.Refusal(m.Reason.CHECK_FAILED)
    ] * 3


def test_under_never_no_node_reveals_the_model(monkeypatch):
    def finish(run, num_rounds):
        with pytest.raises(TrainingError, match="reveal does not allow"):
            run._ending.close(run._lineage.newest.model)
        run._reveal_newest()

    monkeypatch.setattr(Run, "finish", finish)
    with MemoryGrid(Toy().app) as grid, pytest.raises(TrainingError, match="reveal does not allow"):
        train(grid, reveal="never")


def test_under_final_a_reveal_needs_every_blinders_close_and_ends_the_key(monkeypatch):
    honest = Run.play

    def play(run, number):
        honest(run, number)
        if number == 1:
            model = run._lineage.newest.model
            closures = run._ending.close(model)
            for too_few in [(), closures[:1], closures[:1] * 2]:
                with pytest.raises(NotDisclosed, match="lacks a blinder"):
                    run._ending.disclose(model, too_few)
            assert_same(run._ending.disclose(model, closures), toy.mean(1))

    monkeypatch.setattr(Run, "play", play)
    toy = Toy()
    with MemoryGrid(toy.app, 6) as grid:
        result = train(grid, no_evaluation())
    assert m.Reason.CLOSED.value in journal().rounds[2].failure
    assert_same(result.arrays, toy.mean(1))


class _Saboteur(MemoryGrid):
    """The last node signs whatever `spoil` makes of its upload in round 1."""

    def deliver(self, node, message):
        reply = self.handle(node, message)
        if node is self.nodes[-1] and step_of(message) == ("train", 1):
            body = reply.content["flower-ppfl"]["body"].data
            reply = resigned(node, reply, *self.spoil(reply_in(reply).result, body))
        return [(0, reply)]


def with_ticket(upload, **changes):
    return dataclasses.replace(upload, ticket=dataclasses.replace(upload.ticket, **changes))


def with_share(upload, **changes):
    return with_ticket(upload, share=dataclasses.replace(upload.ticket.share, **changes))


MALFORMED = {
    "cut short": lambda upload, body: (upload, body[:-1]),
    "too long": lambda upload, body: (upload, body + body),
    "empty": lambda upload, body: (upload, b""),
    "zero": lambda upload, body: (upload, body[:-512] + bytes(512)),
    "past the modulus": lambda upload, body: (upload, body[:-512] + b"\xff" * 512),
    "no MAC": lambda upload, body: (with_ticket(upload, macs=()), body),
    "no weight": lambda upload, body: (with_share(upload, weight=0.0), body),
    "another's name": lambda upload, body: (with_share(upload, identity=bytes(32)), body),
    "bad metrics": lambda upload, body: (dataclasses.replace(upload, blinded_metrics=b"1"), body),
    "wrong kind": lambda upload, body: (m.Saved(), body),
}


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("spoil", MALFORMED)
def test_a_malformed_upload_drops_that_node_alone(cipher, spoil):
    toy = Toy()
    with _Saboteur(toy.app, 4) as grid:
        grid.spoil = MALFORMED[spoil]
        result = train(grid, no_evaluation(), rounds=1, cipher=cipher)
    assert_same(result.arrays, toy.mean(1, [0, 1, 2]))


def test_a_bad_mac_fails_the_round_and_bars_the_node():
    toy = Toy()
    with _Saboteur(toy.app, 4) as grid:
        grid.spoil = lambda upload, body: (with_share(upload, weight=999.0), body)
        result = train(grid, no_evaluation())
    assert m.Reason.BAD_TICKET.value in journal().rounds[1].failure
    assert [call.partition for call in toy.calls if call.round == 2 and call.partition == 3] == []
    assert_same(result.arrays, toy.mean(2))


@pytest.mark.parametrize("cipher", CIPHERS)
def test_a_ciphertext_outside_the_subgroup_fails_the_round(cipher):
    """A node that answered for it would give the key away."""
    toy = Toy()
    with _Saboteur(toy.app, 4) as grid:
        grid.spoil = lambda upload, body: (upload, body[:-512] + (2).to_bytes(512))
        result = train(grid, no_evaluation(), cipher=cipher, reveal="every-round")
    assert m.Reason.CHECK_FAILED.value in journal().rounds[1].failure
    assert all(np.array_equal(call.received["bias"], INITIAL["bias"]) for call in toy.calls)
    assert_same(result.arrays, toy.mean(2))
