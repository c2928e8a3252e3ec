"""A server that departs from the protocol is caught, and no node trains on what it made."""

from dataclasses import replace

import numpy as np
import pytest

from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel, body_digest
from flower_ppfl.errors import TrainingError
from tests.network import step_of
from tests.session.cheat import Cheat
from tests.session.network import Network, Server, assert_close
from tests.session.nodes import INITIAL, on_body, on_ticket

CIPHERS = ["paillier", "hybrid"]


def sum_of(cheat, header, bodies):
    cipher = make_cipher(header.origin.cipher, header.encoding.words, cheat.key)
    total = cipher.start_sum()
    for body in bodies:
        total.add(body)
    return total.unblind([0] * cipher.blinded_count)


def kept_model(network):
    return network.nodes[0].folder.model[1]


def first_upload(cheat, server_round):
    return cheat.transport.bodies(m.Body.UPLOAD, ("train", server_round))[0]


def add_to_one_value(cheat, header, body):
    """Both ciphers let anyone add to a value."""
    if header.origin.cipher == "hybrid":
        return header, bytes([body[0] ^ 1]) + body[1:]
    size, key = cheat.key.ciphertext_size, cheat.key
    first = int.from_bytes(body[:size]) * (1 + key.n * 512) % key.nsquare
    return header, first.to_bytes(size) + body[size:]


def double_the_sum(cheat, header, body):
    return header, sum_of(cheat, header, [body, body])


def add_an_upload_twice(cheat, header, body):
    return header, sum_of(cheat, header, [body, first_upload(cheat, 3)])


def replay_an_upload(cheat, header, body):
    return header, sum_of(cheat, header, [body, first_upload(cheat, 2)])


def lower_the_weights(cheat, header, body):
    cohort = tuple(replace(member, weight=member.weight * 0.99) for member in header.cohort)
    return replace(header, cohort=cohort), body


def hide_a_member(cheat, header, body):
    return replace(header, cohort=header.cohort[1:]), body


def relabel_the_last_aggregate(cheat, header, body):
    return header, cheat.store.body(cheat.session.training.good.model)


def swap_in_the_last_plan(cheat, header, body):
    return replace(header, encoding=cheat.session.training.good.model.header.encoding), body


def rename_the_arrays(cheat, header, body):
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
    network = Network(4)
    cheat = Cheat(network, cipher)
    cheat.play(1), cheat.play(2)
    model, body = cheat.play(3)
    assert cheat.offer(*forge(cheat, model.header, body)) == [m.Reason.CHECK_FAILED] * 4
    assert cheat.offer(model.header, body) == [m.Reason.CHECK_FAILED] * 4
    assert_close(kept_model(network), network.mean(2))


@pytest.mark.parametrize("cipher", CIPHERS)
def test_the_true_sum_is_taken_and_then_no_older_or_plain_model(cipher):
    network = Network(3)
    cheat = Cheat(network, cipher)
    old, newest = cheat.play(1), cheat.play(2)
    assert cheat.offer(newest[0].header, newest[1]) == [m.Done()] * 3
    for model, body in [
        old,
        GlobalModel.plain(INITIAL),
        GlobalModel.plain({"w": network.mean(1)}, 9),
    ]:
        assert cheat.offer(model.header, body) == [m.Reason.STALE_MODEL] * 3
    assert_close(kept_model(network), network.mean(2))


@pytest.mark.parametrize("change", [{"blinders": 1}, {"generation": 9}, {"min_cohort": 2}])
def test_what_a_header_says_of_its_attempt_is_covered_by_the_check(change):
    network = Network(3)
    cheat = Cheat(network)
    model, body = cheat.play(1)
    header = replace(model.header, origin=replace(model.header.origin, **change))
    assert cheat.offer(header, body) == [m.Reason.CHECK_FAILED] * 3


def test_a_key_serves_only_the_starting_model_that_it_was_made_for():
    network = Network(3)
    cheat = Cheat(network)
    model, body = cheat.play(1)
    other = GlobalModel.plain({name: array + 1 for name, array in INITIAL.items()})[0]
    cheat.server.link.terms = replace(cheat.server.terms, start=other.id)
    assert cheat.offer(model.header, body) == [m.Reason.MALFORMED] * 3


def disclose(model, closures=()):
    return m.Disclose(m.Delivery(model.frame), tuple(closures), hash_only=False)


def test_under_never_no_node_closes_the_key_or_reveals_the_model():
    network = Network(3)
    cheat = Cheat(network)
    model, body = cheat.play(1)
    assert cheat.ask(m.Close(model.id)) == [m.Reason.REVEAL] * 3
    assert cheat.ask(disclose(model), {m.Body.MODEL: body}) == [m.Reason.REVEAL] * 3


def test_under_final_a_reveal_needs_every_blinders_closure_and_ends_the_key():
    network = Network(6)
    cheat = Cheat(network, reveal="final")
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


class Sabotaged(Network):
    """One node signs whatever `spoil` makes of its result at one step."""

    def __init__(self, size, spoil, step=("train", 1), who=-1):
        super().__init__(size)
        self.spoil, self.step, self.who = spoil, step, self.nodes[who]

    def handle(self, node, message):
        node.tamper = self.spoil if (node, step_of(message)) == (self.who, self.step) else None
        return super().handle(node, message)


outside_the_subgroup = on_body(lambda body: body[:-512] + (2).to_bytes(512))


def test_a_node_that_always_asks_for_wider_lanes_is_dropped_at_the_widest():
    network = Sabotaged(4, lambda upload, bodies: (m.Overflow(40.0, True, ()), {}))
    assert Server(network).succeeds(1).cohorts == {1: [0, 1, 2]}
    assert len(network.calls) == 4


def test_a_false_weight_fails_the_round_and_bars_the_node():
    network = Sabotaged(4, on_ticket("member", weight=14.0))
    assert m.Reason.BAD_TICKET.value in Server(network).succeeds(2).failed[1]
    assert [call.node.number for call in network.calls if call.round == 2] == [0, 1, 2]


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("reveal", ["final", "every-round"])
def test_a_ciphertext_outside_the_subgroup_fails_the_round(cipher, reveal):
    """A node that answered for it would give the key away."""
    network = Sabotaged(4, outside_the_subgroup)
    server = Server(network, reveal, cipher=cipher).succeeds(2)
    assert m.Reason.CHECK_FAILED.value in server.failed[1]
    assert all(np.array_equal(call.received, INITIAL["w"]) for call in network.calls)
    assert len(network.bodies(m.Body.PLAINTEXTS)) == 2 * (reveal != "final")


@pytest.mark.parametrize("evaluate", [None, "deferred"])
@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
def test_a_spoiled_last_sum_is_neither_saved_nor_revealed(reveal, evaluate):
    network = Sabotaged(3, outside_the_subgroup, ("train", 2))
    with pytest.raises(TrainingError, match="last round, 2, failed"):
        Server(network, reveal, evaluate=evaluate).play(2)
    assert not network.results(m.Closed | m.Disclosed)
    if reveal != "every-round":
        assert_close(kept_model(network), network.mean(1))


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
    told = []
    network = Sabotaged(3, lambda *truth: told.append(truth) or lie(*truth), step, who)
    Server(network, reveal).succeeds(1)
    assert told, "the liar was asked, and its word alone would have been taken"
