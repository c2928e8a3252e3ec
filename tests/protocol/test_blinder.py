"""A blinder gives one sum for each round, over a cohort that proves itself."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import Member
from flower_ppfl.core.protocol.node import grants
from flower_ppfl.core.protocol.node.blinder import Blinder
from flower_ppfl.core.protocol.node.policy import Policy, Refused
from tests.protocol.scene import ATTEMPT, CONDITIONS, DEADLINE, node_in


class Scene:
    def __init__(self, folder, key):
        self.folder, self.key, self.node = folder / "blinder", key, node_in(folder / "blinder")
        self.members = [node_in(folder / str(number)) for number in range(5)]
        secret_id, granted = Blinder(self.node).issue(map(grants.card, self.members))
        self.secrets = [
            grants.accept(member, secret_id, grant)
            for member, grant in zip(self.members, granted, strict=True)
        ]
        blinders = (m.BlinderId(self.node.identity.public, secret_id),)
        self.attempt = replace(ATTEMPT, key_id=blinding.key_id(key), blinders=blinders)

    def question(self, numbers, weights=(10,) * 5, first=CONDITIONS, **changes):
        attempt, tickets = replace(self.attempt, **changes), []
        for number, weight in zip(numbers, weights, strict=False):
            member = Member(self.members[number].identity.public, os.urandom(16), float(weight))
            conditions = CONDITIONS if tickets else first
            mac = blinding.ticket_mac(self.secrets[number], attempt, member, conditions)
            tickets.append(m.Ticket(member, conditions, (mac,)))
        return m.Question(attempt, tuple(tickets), (m.Opening("errors", None),))

    def ask(self, question):
        try:
            return Blinder(self.node).answer(question, self.key)
        except Refused as refusal:
            return refusal.reason

    def answers(self, question):
        return isinstance(self.ask(question), tuple)


@pytest.fixture
def scene(tmp_path, first_key):
    return Scene(tmp_path, first_key.public)


def test_the_same_question_gets_the_same_sum_of_exactly_that_cohorts_factors(scene):
    question, n = scene.question([0, 2, 4]), scene.key.n
    answer = scene.ask(question)
    assert scene.ask(question) == answer
    own = [
        blinding.summed_factors([(secret, ticket.member.nonce)], scene.attempt, "model", 2, n)
        for secret, ticket in zip(scene.secrets[::2], question.tickets, strict=True)
    ]
    assert blinding.unpack_residues(answer[1], 2, n) == [sum(c) % n for c in zip(*own, strict=True)]


def test_a_second_cohort_is_refused_even_as_another_attempt(scene):
    first = scene.question([0, 1, 2, 3])
    assert scene.answers(first)
    for second in [
        replace(first, tickets=first.tickets[:3]),
        replace(first, openings=()),
        scene.question([0, 1, 2, 3]),
        scene.question([0, 1, 2], number=1),
    ]:
        assert scene.ask(second) is m.Reason.ANSWERED
    assert scene.answers(scene.question([0, 1, 2], round=2))


def test_of_cohorts_asked_at_once_only_one_is_answered(scene):
    questions = [scene.question([0, 1, 2 + number % 3]) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(scene.ask, questions)).count(m.Reason.ANSWERED) == 7


def test_an_end_in_the_midst_of_an_answer_does_not_erase_the_record(scene):
    """Another process ends the session as soon as this one lets go of the session's table."""
    assert scene.answers(scene.question([0, 1, 2, 3]))
    store, table_of = scene.node.store, scene.node.store.session_table

    @contextmanager
    def then_ended():
        with table_of() as table:
            yield table
        store.erase_session()

    store.session_table = then_ended
    assert scene.ask(scene.question([0, 1, 2])) is m.Reason.ANSWERED


@pytest.mark.parametrize(
    ("weights", "phase", "answered"),
    [
        ((50, 40, 2), m.Phase.TRAIN, False),
        ((57, 40, 3), m.Phase.TRAIN, True),
        ((50, 40, 2), m.Phase.EVALUATE, True),
    ],
)
def test_no_member_is_left_with_nearly_one_update_once_it_takes_its_own_out(
    scene, weights, phase, answered
):
    demand, sizing = replace(CONDITIONS, max_share=0.95), choose_sizing(Width.PLANNED, weights)
    question = scene.question([0, 1, 2], weights, demand, phase=phase, sizing=sizing)
    assert scene.answers(question) == answered


def test_the_same_cohort_may_evaluate_a_model_again_a_few_times(scene):
    again = [scene.question([0, 1, 2], round=n, phase=m.Phase.EVALUATE) for n in range(4)]
    assert list(map(scene.answers, again)) == [True, True, True, False]
    assert scene.answers(again[0])


def test_a_model_is_evaluated_once_whatever_the_round_is_called(scene):
    evaluating = {"phase": m.Phase.EVALUATE}
    assert scene.answers(scene.question([0, 1, 2, 3], **evaluating))
    assert scene.ask(scene.question([0, 1, 2], round=2, **evaluating)) is m.Reason.ANSWERED
    assert scene.answers(scene.question([0, 1, 2], round=3, model=b"m" * 32, **evaluating))


@pytest.mark.parametrize("members", [[], [0], [0, 1], [0, 1, 1]])
def test_a_small_or_padded_cohort_is_refused_and_uses_nothing_up(scene, members):
    assert scene.ask(scene.question(members)) is m.Reason.BAD_COHORT
    assert scene.answers(scene.question([0, 1, 2]))


def test_a_step_that_would_round_the_lighter_nodes_to_zero_is_refused(scene):
    coarse = choose_sizing(Width.PLANNED, [1e12] * 3)
    assert scene.ask(scene.question([0, 1, 2], sizing=coarse)) is m.Reason.BAD_COHORT


@pytest.mark.parametrize(
    ("demand", "reason"),
    [
        ({"max_share": 0.3}, m.Reason.DOMINATED),
        ({"one_config": True, "config": b"c" * 32}, m.Reason.MIXED_CONFIG),
        ({"encoding": b"e" * 32}, m.Reason.BAD_COHORT),
        ({"noise": 1.0, "shares_noise": True}, m.Reason.TOO_LITTLE_NOISE),
        ({"factors": 1}, m.Reason.BAD_COHORT),
    ],
)
def test_each_members_conditions_hold(scene, demand, reason):
    assert scene.ask(scene.question([0, 1, 2], first=replace(CONDITIONS, **demand))) is reason


def test_a_marked_blinder_has_demands_of_its_own(scene):
    roster = frozenset(member.identity.public for member in scene.members)
    mixed = scene.question([0, 1, 2], first=replace(CONDITIONS, config=b"c" * 32))
    scene.node = replace(scene.node, policy=Policy(marked_blinder=True, roster=roster))
    assert scene.ask(scene.question([0, 1, 2], (49, 1, 1))) is m.Reason.DOMINATED
    assert scene.ask(mixed) is m.Reason.MIXED_CONFIG
    scene.node = replace(scene.node, policy=replace(scene.node.policy, allow_mixed_config=True))
    assert scene.answers(mixed)


def test_a_ticket_holds_for_one_attempt_weight_model_and_conditions(scene):
    question = scene.question([0, 1, 2])
    wider = replace(scene.attempt.sizing, width=Width.WORD)
    for change in [
        {"round": 2},
        {"number": 1},
        {"model": b"m" * 32},
        {"deadline": 10**9},
        {"sizing": wider},
    ]:
        assert (
            scene.ask(replace(question, attempt=replace(scene.attempt, **change)))
            is m.Reason.BAD_TICKET
        )
    first, *rest = question.tickets
    changes = [
        {"weight": 11.0},
        {"nonce": bytes(16)},
        {"identity": scene.members[4].identity.public},
    ]
    forgeries = [replace(first, member=replace(first.member, **change)) for change in changes]
    for forged in [*forgeries, replace(first, conditions=replace(CONDITIONS, max_share=0.9))]:
        assert scene.ask(replace(question, tickets=(forged, *rest))) is m.Reason.BAD_TICKET


def test_no_answer_comes_past_the_deadline(scene):
    question, scene.node.host.time = scene.question([0, 1, 2]), DEADLINE
    assert scene.answers(question)
    scene.node.host.time += 1
    assert scene.ask(question) is m.Reason.TOO_LATE


def test_a_node_outside_the_roster_does_not_count(scene):
    roster = frozenset(member.identity.public for member in scene.members[:2])
    scene.node = replace(scene.node, policy=Policy(roster=roster))
    assert scene.ask(scene.question([0, 1, 2])) is m.Reason.ROSTER


def test_losing_the_record_of_answers_loses_the_secrets(scene):
    assert scene.answers(scene.question([0, 1, 2, 3]))
    [record] = scene.folder.glob("sessions/*/*.sqlite")
    record.unlink()
    assert scene.ask(scene.question([0, 1, 2])) is m.Reason.NO_SECRETS
    Blinder(scene.node).issue([])
    assert scene.ask(scene.question([0, 1, 2])) is m.Reason.NO_SECRETS
