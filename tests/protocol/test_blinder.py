"""A blinder gives one sum for each round, over a cohort that proves itself."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.blinder import Issuer
from flower_ppfl.core.protocol.node.policy import Policy, Refused
from flower_ppfl.core.state.node import NodeStore

TERMS = m.Terms(bytes(16), 1, m.Reveal.NEVER, 3, "paillier", 2048, 40, bytes(32))
DEADLINE = 1000


class Scene:
    def __init__(self, folder, key):
        self.folder, self.key = folder, key
        self.identity, self.policy = Identity.generate(), Policy()
        self.nodes = [Identity.generate() for _ in range(5)]
        cards = [node.state(m.Card(node.exchange_public)) for node in self.nodes]
        epoch, granted = self.restarted().issue(cards)
        self.secrets = [
            grants.accept(node, TERMS, epoch, grant)
            for node, grant in zip(self.nodes, granted, strict=True)
        ]
        blinders = (m.Blinder(self.identity.public, epoch),)
        self.attempt = m.Attempt(
            TERMS, blinding.key_id(key), 1, m.Phase.TRAIN, 0, bytes(32), 1, blinders, DEADLINE
        )

    def restarted(self):
        return Issuer(self.identity, self.policy, NodeStore(self.folder), TERMS)

    def question(self, members, weight=10.0, **changes):
        attempt, tickets = dataclasses.replace(self.attempt, **changes), []
        for member in members:
            share = m.Share(self.nodes[member].public, os.urandom(16), weight)
            mac = blinding.ticket_mac(self.secrets[member], attempt, share, 1.0)
            tickets.append(m.Ticket(share, 1.0, (mac,)))
        return m.Question(attempt, self.key.to_bytes(), tuple(tickets), (m.Metric("loss", None),))

    def ask(self, question, now=0):
        try:
            return self.restarted().answer(question, now)
        except Refused as refusal:
            return refusal.reason


@pytest.fixture
def scene(tmp_path, first_key):
    return Scene(tmp_path, first_key.public)


def test_the_same_question_gets_the_same_sum_of_exactly_that_cohorts_factors(scene):
    question, n = scene.question([0, 2, 4]), scene.key.n
    answer = scene.ask(question)
    assert scene.ask(question) == answer
    own = [
        blinding.summed_factors([(secret, ticket.share.nonce)], scene.attempt, "model", 2, n)
        for secret, ticket in zip(scene.secrets[::2], question.tickets, strict=True)
    ]
    assert blinding.unpack_residues(answer[1], 2, n) == [sum(c) % n for c in zip(*own, strict=True)]


def test_a_second_cohort_is_refused_even_as_another_attempt(scene):
    first = scene.question([0, 1, 2, 3])
    assert isinstance(scene.ask(first), tuple)
    for second in [
        dataclasses.replace(first, tickets=first.tickets[:3]),
        dataclasses.replace(first, metrics=()),
        scene.question([0, 1, 2, 3]),
        scene.question([0, 1, 2], number=1),
    ]:
        assert scene.ask(second) is m.Reason.OTHER_COHORT
    assert isinstance(scene.ask(scene.question([0, 1, 2], round=2)), tuple)


def test_of_cohorts_asked_at_once_only_one_is_answered(scene):
    questions = [scene.question([0, 1, 2 + number % 3]) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(scene.ask, questions)).count(m.Reason.OTHER_COHORT) == 7


@pytest.mark.parametrize(
    ("members", "weight"),
    [([], 1), ([0], 1), ([0, 1], 1), ([0, 1, 1], 1), ([0, 1, 2], 0.5), ([0, 1, 2], 4e9)],
)
def test_a_small_padded_light_or_heavy_cohort_is_refused_and_uses_nothing_up(
    scene, members, weight
):
    assert scene.ask(scene.question(members, float(weight))) is m.Reason.BAD_COHORT
    assert isinstance(scene.ask(scene.question([0, 1, 2])), tuple)


def test_a_ticket_holds_for_one_attempt_weight_and_model(scene):
    question = scene.question([0, 1, 2])
    for change in [{"round": 2}, {"number": 1}, {"model": b"m" * 32}, {"deadline": 10**9}]:
        moved = dataclasses.replace(question, attempt=dataclasses.replace(scene.attempt, **change))
        assert scene.ask(moved) is m.Reason.BAD_TICKET
    first, *rest = question.tickets
    for change in [{"weight": 11.0}, {"nonce": bytes(16)}, {"identity": scene.nodes[4].public}]:
        forged = dataclasses.replace(first, share=dataclasses.replace(first.share, **change))
        forgery = dataclasses.replace(question, tickets=(forged, *rest))
        assert scene.ask(forgery) is m.Reason.BAD_TICKET


def test_no_answer_comes_past_the_deadline(scene):
    question = scene.question([0, 1, 2])
    assert isinstance(scene.ask(question, DEADLINE), tuple)
    assert scene.ask(question, DEADLINE + 1) is m.Reason.TOO_LATE


def test_a_node_outside_the_roster_does_not_count(scene):
    scene.policy = Policy(roster=frozenset(node.public for node in scene.nodes[:2]))
    assert scene.ask(scene.question([0, 1, 2])) is m.Reason.ROSTER


def test_losing_the_record_of_answers_loses_the_secrets(scene):
    assert isinstance(scene.ask(scene.question([0, 1, 2, 3])), tuple)
    [record] = [path for path in scene.folder.rglob("*") if path.is_file() and path.stat().st_size]
    record.unlink()
    assert scene.ask(scene.question([0, 1, 2])) is m.Reason.LOST_SECRETS
    scene.restarted().issue([])
    assert scene.ask(scene.question([0, 1, 2])) is m.Reason.LOST_SECRETS
