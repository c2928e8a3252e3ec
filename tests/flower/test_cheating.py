"""A server that departs from the protocol is caught, and no node trains on what it made."""

from dataclasses import replace

import numpy as np
import pytest

from flower_ppfl import load_model
from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel, body_digest
from flower_ppfl.errors import TrainingError
from tests.apps import (
    CIPHERS,
    INITIAL,
    Toy,
    assert_same,
    bodies_in,
    journal,
    no_evaluation,
    reply_in,
    resigned,
    step_of,
    train,
)
from tests.flower.cheat import Cheat
from tests.grid import MemoryGrid
from tests.session.nodes import on_body, on_ticket


def sum_of(cheat, header, bodies):
    cipher = make_cipher(header.origin.cipher, header.encoding.words, cheat.key)
    total = cipher.start_sum()
    for body in bodies:
        total.add(body)
    return total.unblind([0] * cipher.blinded_count)


def kept_model():
    """These trainings do not end, so the node's file has to be named."""
    [path] = storage.home().glob("nodes/partition-0/keys/*/model.npz")
    return load_model(path)


def uploads(grid, server_round):
    asked = {s.metadata.message_id for s in grid.sent if step_of(s) == ("train", server_round)}
    replies = [r for r in grid.received if r.metadata.reply_to_message_id in asked]
    return [bodies_in(reply)[m.Body.UPLOAD] for reply in replies]


def add_to_one_value(cheat, grid, header, body):
    """Both ciphers let anyone add to a value."""
    if header.origin.cipher == "hybrid":
        return header, bytes([body[0] ^ 1]) + body[1:]
    size, key = cheat.key.ciphertext_size, cheat.key
    first = int.from_bytes(body[:size]) * (1 + key.n * 512) % key.nsquare
    return header, first.to_bytes(size) + body[size:]


def double_the_sum(cheat, grid, header, body):
    return header, sum_of(cheat, header, [body, body])


def add_an_upload_twice(cheat, grid, header, body):
    return header, sum_of(cheat, header, [body, uploads(grid, 3)[0]])


def replay_an_upload(cheat, grid, header, body):
    return header, sum_of(cheat, header, [body, uploads(grid, 2)[0]])


def lower_the_weights(cheat, grid, header, body):
    cohort = tuple(replace(member, weight=member.weight * 0.99) for member in header.cohort)
    return replace(header, cohort=cohort), body


def hide_a_member(cheat, grid, header, body):
    return replace(header, cohort=header.cohort[1:]), body


def relabel_the_last_aggregate(cheat, grid, header, body):
    return header, cheat.store.body(cheat.session.training.good.model)


def swap_in_the_last_plan(cheat, grid, header, body):
    return replace(header, encoding=cheat.session.training.good.model.header.encoding), body


def rename_the_arrays(cheat, grid, header, body):
    layout = header.encoding.layout
    renamed = replace(layout, arrays=tuple(replace(s, name=s.name + "2") for s in layout.arrays))
    return replace(header, encoding=replace(header.encoding, layout=renamed)), body


FORGERIES = [
    *(add_to_one_value, double_the_sum, add_an_upload_twice, replay_an_upload, lower_the_weights),
    *(hide_a_member, relabel_the_last_aggregate, swap_in_the_last_plan, rename_the_arrays),
]


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("forge", FORGERIES)
def test_a_forged_sum_is_refused_and_uses_up_the_nodes_one_verdict(cipher, forge):
    """Each verdict on an altered sum would tell the server something about the plaintext."""
    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        cheat = Cheat(grid, cipher)
        cheat.play(1), cheat.play(2)
        model, body = cheat.play(3)
        assert cheat.offer(*forge(cheat, grid, model.header, body)) == [m.Reason.CHECK_FAILED] * 4
        assert cheat.offer(model.header, body) == [m.Reason.CHECK_FAILED] * 4
    assert_same(kept_model(), toy.mean(2))


@pytest.mark.parametrize("cipher", CIPHERS)
def test_the_true_sum_is_taken_and_then_no_older_or_plain_model(cipher):
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        cheat = Cheat(grid, cipher)
        old, newest = cheat.play(1), cheat.play(2)
        assert cheat.offer(newest[0].header, newest[1]) == [m.Done()] * 3
        for model, body in [old, GlobalModel.plain(INITIAL), GlobalModel.plain(toy.mean(1), 9)]:
            assert cheat.offer(model.header, body) == [m.Reason.STALE_MODEL] * 3
    assert_same(kept_model(), toy.mean(2))


@pytest.mark.parametrize("change", [{"blinders": 1}, {"generation": 9}, {"min_cohort": 2}])
def test_what_a_header_says_of_its_attempt_is_covered_by_the_check(change):
    with MemoryGrid(Toy().app) as grid:
        cheat = Cheat(grid)
        model, body = cheat.play(1)
        header = replace(model.header, origin=replace(model.header.origin, **change))
        assert cheat.offer(header, body) == [m.Reason.CHECK_FAILED] * 3


def test_a_key_serves_only_the_starting_model_that_it_was_made_for():
    with MemoryGrid(Toy().app) as grid:
        cheat = Cheat(grid)
        model, body = cheat.play(1)
        other = GlobalModel.plain({name: array + 1 for name, array in INITIAL.items()})[0]
        cheat.server.link.terms = replace(cheat.server.terms, start=other.id)
        assert cheat.offer(model.header, body) == [m.Reason.MALFORMED] * 3


def disclose(model, closures=()):
    return m.Disclose(m.Delivery(model.frame), tuple(closures), hash_only=False)


@pytest.mark.parametrize("reveal", ["never", "final"])
@pytest.mark.parametrize("claimed", ["the same", "every-round", "a sum"])
def test_a_key_that_hides_the_model_decrypts_nothing_for_the_server(reveal, claimed):
    with MemoryGrid(Toy().app, [{"ppfl-allow-loosening": True}] * 3) as grid:
        cheat = Cheat(grid, reveal=reveal)
        model, body = cheat.play(1)
        link = cheat.server.link
        if claimed != "the same":
            link.terms = replace(
                link.terms, reveal=m.Reveal.EVERY_ROUND, summing=claimed == "a sum"
            )
        header = replace(model.header, origin=replace(model.header.origin, terms=link.terms.id))
        order = m.Unblind(cheat.key.to_bytes(), (), m.Decrypt(header))
        answers = cheat.ask(order, {m.Body.CIPHERTEXTS: body})
    reason = m.Reason.NO_KEY if claimed == "a sum" else m.Reason.REVEAL
    assert [answer.decrypted for answer in answers] == [m.Refusal(reason)] * 3


def test_under_never_no_node_closes_the_key_or_reveals_the_model():
    with MemoryGrid(Toy().app) as grid:
        cheat = Cheat(grid)
        model, body = cheat.play(1)
        assert cheat.ask(m.Close(model.id)) == [m.Reason.REVEAL] * 3
        assert cheat.ask(disclose(model), {m.Body.MODEL: body}) == [m.Reason.REVEAL] * 3


def test_under_final_a_reveal_needs_every_blinders_closure_and_ends_the_key():
    with MemoryGrid(Toy().app, 6) as grid:
        cheat = Cheat(grid, reveal="final")
        model, body = cheat.play(1)
        blinders, others = cheat.peers[:3], cheat.peers[3:]
        closures = [closed.closure for closed in cheat.ask(m.Close(model.id), peers=blinders)]
        for too_few in [(), closures[:2], closures[:1] * 3]:
            assert (
                cheat.ask(disclose(model, too_few), {m.Body.MODEL: body}, others)
                == [m.Reason.BLINDERS] * 3
            )
        [answer] = cheat.ask(disclose(model, closures), {m.Body.MODEL: body}, others[:1])
        assert isinstance(answer, m.Disclosed)
        assert cheat.ask(m.Close(bytes(32)), peers=blinders) == [m.Reason.CLOSED] * 3
        cheat.play(2)
    assert cheat.tally.problem
    assert m.Reason.CLOSED in {failure.cause for failure in cheat.tally.dropped.values()}


class _Saboteur(MemoryGrid):
    """One node signs whatever `spoil` makes of its result at one step."""

    step, who = ("train", 1), -1

    def replies(self, node, request, reply):
        if node is self.nodes[self.who] and step_of(request) == self.step:
            reply = resigned(node, reply, *self.spoil(reply_in(reply).result, bodies_in(reply)))
        return [(0, reply)]


def test_a_node_that_always_asks_for_wider_lanes_is_dropped_at_the_widest():
    toy = Toy()
    with _Saboteur(toy.app, 4) as grid:
        grid.spoil = lambda upload, bodies: (m.Overflow(40.0, True, ()), {})
        result = train(grid, no_evaluation(), rounds=1)
    assert len(toy.calls) == 4
    assert_same(result.arrays, toy.mean(1, [0, 1, 2]))


def test_a_bad_mac_fails_the_round_and_bars_the_node():
    toy = Toy()
    with _Saboteur(toy.app, 4) as grid:
        grid.spoil = on_ticket("member", weight=99.0)
        result = train(grid, no_evaluation())
    assert m.Reason.BAD_TICKET.value in journal().rounds[1].failure
    assert [call.partition for call in toy.calls if call.round == 2] == [0, 1, 2]
    assert_same(result.arrays, toy.mean(2))


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("reveal", ["final", "every-round"])
def test_a_ciphertext_outside_the_subgroup_fails_the_round(cipher, reveal):
    """A node that answered for it would give the key away."""
    toy = Toy()
    with _Saboteur(toy.app, 4) as grid:
        grid.spoil = on_body(lambda body: body[:-512] + (2).to_bytes(512))
        result = train(grid, no_evaluation(), cipher=cipher, reveal=reveal)
    assert m.Reason.CHECK_FAILED.value in journal().rounds[1].failure
    assert all(np.array_equal(call.received["bias"], INITIAL["bias"]) for call in toy.calls)
    assert sum(m.Body.PLAINTEXTS in bodies_in(r) for r in grid.received) == 2 * (reveal != "final")
    assert_same(result.arrays, toy.mean(2))


@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
def test_a_spoiled_last_sum_is_neither_saved_nor_revealed(reveal):
    toy = Toy()
    with _Saboteur(toy.app) as grid, pytest.raises(TrainingError, match="last round, 2, failed"):
        grid.step, grid.spoil = ("train", 2), on_body(lambda body: body[:-512] + (2).to_bytes(512))
        train(grid, no_evaluation(), reveal=reveal)
    assert not any(isinstance(reply_in(r).result, m.Closed | m.Disclosed) for r in grid.received)
    if reveal != "every-round":
        assert_same(kept_model(), toy.mean(1))


def false_mean(result, bodies):
    lie = bytes(sum(array.nbytes for array in INITIAL.values()))
    return m.Disclosed(body_digest(lie)), {m.Body.MODEL: lie} if bodies else {}


def false_plaintexts(result, bodies):
    return result, {**bodies, m.Body.PLAINTEXTS: bytes(len(bodies.get(m.Body.PLAINTEXTS, b"")))}


@pytest.mark.parametrize("who", [0, 1])
@pytest.mark.parametrize(
    ("reveal", "step", "lie"),
    [
        ("final", ("end", None), false_mean),
        ("every-round", ("unblind-train", 1), false_plaintexts),
    ],
)
def test_one_node_cannot_reveal_a_false_mean(who, reveal, step, lie):
    toy, told = Toy(), []
    with _Saboteur(toy.app) as grid:
        grid.who, grid.step = who, step
        grid.spoil = lambda *truth: told.append(truth) or lie(*truth)
        result = train(grid, no_evaluation(), rounds=1, reveal=reveal)
    assert told, "the liar was asked, and its word alone would have been taken"
    assert_same(result.arrays, toy.mean(1))
