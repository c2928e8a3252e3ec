"""Each refusal of the threat model, tried in the session itself and by each way round it.

Nodes pin a roster, a marked blinder, min_cohort and reveal. A second marked blinder is dishonest.
"""

import sqlite3
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Context, RecordDict

from flower_ppfl import load_model
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel
from flower_ppfl.core.protocol.server.training import Evaluated, Snapshot
from flower_ppfl.errors import TrainingError
from flower_ppfl.flower_records import to_record
from tests.apps import BLINDER, INITIAL, Toy, assert_same, folder_of, reply_in, request_in
from tests.flower.cheat import Cheat
from tests.flower.test_policy import pin_roster
from tests.grid import MemoryGrid

pytestmark = pytest.mark.no_shortcuts

PINNED, DISHONEST = 4, 5


class Federation(MemoryGrid):
    """The server can send a node's messages in another run, with that run's id and config."""

    def __init__(self, toy):
        super().__init__(toy.app, [{}] * 4 + [BLINDER] * 2)
        self.toy, self.other_runs = toy, {}

    def handle(self, node, message):
        if node is self.nodes[DISHONEST]:
            for path in folder_of(node).glob("sessions/*/session.sqlite"):
                forget(path, "answered/%")
            for path in folder_of(node).glob("keys/*/key.sqlite"):
                forget(path, "closed"), forget(path, "evaluated/%")
        return super().handle(node, message)

    def context_of(self, node):
        run_id, config = self.other_runs.get(node.id, (self.run_id, self.run_config))
        return Context(run_id, node.id, node.config, RecordDict(), config)

    def results(self, kind):
        return [r.result for r in map(reply_in, self.received) if isinstance(r.result, kind)]


def forget(path, pattern):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM shelf WHERE name LIKE ?", [pattern])


# The ways round. Each leaves the server with a session in which to go on.


def same_session(cheat, **changes):
    cheat.begin_session(replace(cheat.server.terms, **changes))


def second_session(cheat, **changes):
    same_session(cheat, session=bytes(range(16)), **changes)


def summing_session(cheat, **changes):
    second_session(cheat, summing=True, **changes)


def after_an_end(cheat, **changes):
    cheat.ask(m.End(None), peers=cheat.server.directory.ready)
    same_session(cheat, **changes)


def after_the_blinders_end(cheat, **changes):
    cheat.ask(m.End(None), peers=[cheat.peer(PINNED)])
    same_session(cheat, **changes)


WAYS = [same_session, second_session, summing_session, after_an_end, after_the_blinders_end]


def try_phase(cheat, job, *, evaluating=False):
    """Return the totals of a phase, or nothing if the nodes do not let it come about."""
    with suppress(TrainingError):
        cheat.session.enrol(cheat.server.terms.min_cohort)
        if not evaluating:
            return cheat.session.play_round(job).totals
        cheat.training.evaluated = Evaluated()
        cheat.session.evaluate(job)
        cheat.session.flush()
        return cheat.session.evaluations.pop().totals
    return {}


def go_back_to(cheat, model):
    cheat.training.good = Snapshot(model.round, model)
    cheat.training.pending = cheat.training.candidate = None


def refused(answers):
    return answers and all(isinstance(answer, m.Reason) for answer in answers)


# What the server tries.


def alter_a_sum(cheat, way):
    model, body = cheat.play(1)
    way(cheat)
    cohort = tuple(replace(member, weight=member.weight * 0.99) for member in model.header.cohort)
    assert refused(cheat.offer(replace(model.header, cohort=cohort), body))


def send_an_older_model(cheat, way):
    first = cheat.play(1)
    cheat.play(2), cheat.play(3)
    way(cheat)
    for model, body in (first, GlobalModel.plain(INITIAL)):
        assert refused(cheat.offer(model.header, body))


def send_a_plain_model_of_its_own(cheat, way):
    """With these, it could move a lane's limit until it has measured a node's change."""
    way(cheat)
    cheat.training.replace_good({name: array + 0.01 for name, array in INITIAL.items()})
    assert not try_phase(cheat, cheat.job(1))
    assert not cheat.grid.toy.calls


def put_a_plain_model_where_the_app_looks(cheat, way):
    way(cheat)
    job = cheat.job(1)
    for task in job.tasks.values():
        task.carrier.content["arrays"] = to_record({n: a + 0.01 for n, a in INITIAL.items()})
    tasks = {node: replace(task, record_name="unused") for node, task in job.tasks.items()}
    assert not try_phase(cheat, replace(job, tasks=tasks))
    assert not cheat.grid.toy.calls


def read_a_metric_as_the_weight(cheat, way):
    way(cheat)
    assert not try_phase(cheat, cheat.job(1, weight_key="loss"))
    assert not cheat.grid.results(m.Upload)


def ask_about_other_cohorts(cheat, way):
    cheat.play(1)
    [order, _] = [
        r.order for r in map(request_in, cheat.grid.sent) if isinstance(r.order, m.Unblind)
    ]
    way(cheat)
    with suppress(TrainingError):
        cheat.session.enrol(3)
    [question], now = order.questions, cheat.server
    relabelled = replace(question.attempt, terms=now.terms, blinders=now.enrolment.blinder_ids)
    for attempt in (question.attempt, relabelled):
        for count in (1, 3):
            other = replace(question, attempt=attempt, tickets=question.tickets[:count])
            [result] = cheat.ask(replace(order, questions=(other,)), peers=[cheat.peer(PINNED)])
            assert isinstance(result.answers[0], m.Refusal)


def have_the_updates_sent_again(cheat, way):
    cheat.play(1)
    way(cheat)
    go_back_to(cheat, cheat.training.start)
    if try_phase(cheat, cheat.job(1, peers=cheat.peers[:3])):
        # Nothing stops a new round. But it is one, and each node has been charged for it.
        assert len(cheat.grid.toy.calls) == 4 + 3


def evaluate_a_model_twice(cheat, way):
    cheat.play(1)
    assert try_phase(cheat, cheat.job(1, "evaluate"), evaluating=True)
    way(cheat)
    assert not try_phase(cheat, cheat.job(2, "evaluate", cheat.peers[:3]), evaluating=True)


def tell_one_node_otherwise(cheat, way, run_id=None, config=None):
    way(cheat)
    grid = cheat.grid
    grid.other_runs[grid.nodes[0].id] = run_id or grid.run_id, config or {"learning-rate": 0.1}
    with pytest.MonkeyPatch.context() as patch:  # An honest server would leave that node out.
        patch.setattr("flower_ppfl.core.protocol.server.agreement.other_config", lambda *_: {})
        assert not try_phase(cheat, cheat.job(1))


def put_one_node_in_another_run(cheat, way):
    cheat.grid.run_config = {"learning-rate": 0.1}
    tell_one_node_otherwise(cheat, way, run_id=99)


def invent_a_node(cheat, way):
    grid = cheat.grid
    grid.add_node(grid.toy.app)
    way(cheat)
    cards = (cheat.peer(-1).hello.card,)
    for peer, order in [
        (0, m.Enrol(False, False, cards, ())),
        (PINNED, m.Enrol(False, True, (), cards)),
    ]:
        [answer] = cheat.ask(order, peers=[cheat.peer(peer)])
        assert refused([answer]) or answer.key_grants + answer.secret_grants == (None,)


def ask_for_a_smaller_cohort(cheat, way):
    way(cheat, min_cohort=2)
    assert not cheat.server.directory.ready


def ask_for_a_looser_reveal(cheat, way):
    model, body = cheat.play(1)
    peers = cheat.peers
    way(cheat, reveal=m.Reveal.EVERY_ROUND)
    order = m.Disclose(m.Delivery(model.frame), (), hash_only=False)
    assert refused(cheat.ask(order, {m.Body.MODEL: body}, peers))


def reveal_two_models(cheat, way):
    """Each is shown to a node that has seen no newer one."""
    terms, spare, revealed = cheat.server.terms, cheat.peers[3], 0
    models = [cheat.play(number, cheat.peers[:3]) for number in (1, 2)]
    for (model, body), witness in zip(models, [spare, cheat.peers[0]], strict=True):
        way(cheat)
        closed = cheat.ask(m.Close(model.id), peers=[cheat.peer(PINNED), cheat.peer(DISHONEST)])
        cheat.server.link.terms = cheat.server.terms = terms
        closures = tuple(answer.closure for answer in closed if isinstance(answer, m.Closed))
        delivery = m.Delivery(model.frame, cheat.training.start.frame)
        bodies = {m.Body.MODEL: body, m.Body.START: cheat.store.body(cheat.training.start)}
        [answer] = cheat.ask(m.Disclose(delivery, closures, False), bodies, [witness])
        revealed += isinstance(answer, m.Disclosed)
    assert revealed == (way is not summing_session)


ATTEMPTS = [
    *(alter_a_sum, send_an_older_model, send_a_plain_model_of_its_own, read_a_metric_as_the_weight),
    *(ask_about_other_cohorts, have_the_updates_sent_again, evaluate_a_model_twice),
    *(tell_one_node_otherwise, put_one_node_in_another_run, invent_a_node),
    *(ask_for_a_smaller_cohort, ask_for_a_looser_reveal, reveal_two_models),
    put_a_plain_model_where_the_app_looks,
]


@pytest.fixture
def cheat(tmp_path):
    with Federation(Toy()) as grid:
        pins = {"ppfl-blinders": f"node-{PINNED}", "ppfl-min-cohort": 3, "ppfl-max-reveal": "final"}
        pin_roster(grid.nodes, tmp_path / "roster.json", **pins)
        yield Cheat(grid, reveal="final")


def case(number, attempt, way):
    """Every run tries each attempt in the session, and by one other way, taken in turn."""
    usual = way in (same_session, WAYS[1 + number % (len(WAYS) - 1)])
    return pytest.param(attempt, way, marks=[] if usual else pytest.mark.long)


@pytest.mark.parametrize(
    ("attempt", "way"), [case(*numbered, way) for numbered in enumerate(ATTEMPTS) for way in WAYS]
)
def test_it_is_refused_and_the_guarantees_hold(cheat, attempt, way):
    grid, toy = cheat.grid, cheat.grid.toy
    attempt(cheat, way)

    # No update passed in the clear, and no blinding was used twice.
    traffic = grid.traffic
    assert not any(call.returned["bias"].tobytes() in traffic for call in toy.calls)
    nonces = [upload.ticket.member.nonce for upload in grid.results(m.Upload)]
    assert len(set(nonces)) == len(nonces)
    # A model that a node keeps is the true mean of a round.
    means = [toy.mean(number) for number in {call.round for call in toy.calls}]
    for path in folder_of(grid.nodes[0]).glob("keys/*/model.npz"):
        kept = load_model(path)["bias"].numpy()
        assert any(np.allclose(kept, mean["bias"], rtol=0, atol=1e-7) for mean in means)
    # Once a node has heard the end of each session, none of their secrets is left.
    for terms in {request_in(message).terms for message in grid.sent}:
        cheat.server.link.terms = terms
        cheat.ask(m.End(None), peers=cheat.server.directory.connected)
    assert not [path for node in grid.nodes for path in folder_of(node).glob("sessions/*/*")]


@pytest.mark.parametrize(
    "way", [same_session, second_session, after_an_end, after_the_blinders_end]
)
def test_an_honest_round_still_works_after_each_way_round(cheat, way):
    """So the refusals above are of what was tried, and not of the session."""
    cheat.play(1)
    way(cheat)
    assert try_phase(cheat, cheat.job(2))
    assert try_phase(cheat, cheat.job(2, "evaluate"), evaluating=True)
    assert_same(cheat.session.reveal(), cheat.grid.toy.mean(2))


def test_a_key_that_was_made_for_a_looser_reveal_is_not_taken():
    with MemoryGrid((toy := Toy()).app, [{}] * 3 + [{"ppfl-max-reveal": "final"}]) as grid:
        cheat = Cheat(grid, reveal="every-round")
        second_session(cheat, reveal=m.Reveal.FINAL)
        assert try_phase(cheat, cheat.job(1))
    assert [call.partition for call in toy.calls] == [0, 1, 2]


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
