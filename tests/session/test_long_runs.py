"""A run ends honestly, and no single node stops the others without being named."""

from dataclasses import replace

import pytest

from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.node.policy import Policy
from flower_ppfl.core.protocol.server.training import Stage
from flower_ppfl.errors import TrainingError
from tests.session.network import Network, Server, assert_close, set_policy
from tests.session.nodes import Folder, flip_a_bit

REVEALS = ["never", "final", "every-round"]


def set_all(nodes, **values):
    for node in nodes:
        vars(node).update(values)


def asked(network, step):
    return [[node.number for node in nodes] for name, nodes in network.trips if name == step]


@pytest.mark.parametrize("evaluate", [None, "at once", "deferred"])
@pytest.mark.parametrize("reveal", REVEALS)
def test_a_lasting_fault_stops_the_run_soon_and_it_resumes(reveal, evaluate):
    network = Network(3)
    network.before["train", 3] = lambda: network.after(6, lambda: set_all(network.nodes, broken=1))
    server = Server(network, reveal, evaluate=evaluate)
    with pytest.raises(TrainingError, match=r"3 rounds in a row failed.* n\d .*ClientApp failed"):
        server.play(200)
    good = server.training.good.round
    assert list(server.failed) == [good + 1, good + 2, good + 3]
    assert good <= 3
    assert server.training.key.stage is Stage.OPEN
    assert not asked(network, ("close", None))
    set_all(network.nodes, broken=False)
    assert list(server.succeeds(5).cohorts) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("reveal", REVEALS)
def test_an_earlier_model_does_not_pass_for_that_of_a_last_round_that_failed(reveal):
    network = Network(3)
    network.before["train", 2] = lambda: set_all(network.nodes[2:], broken=True)
    server = Server(network, reveal, evaluate="at once")
    with pytest.raises(TrainingError, match=r"last round, 2, failed.*only 2 nodes.* n2 "):
        server.play(2)
    assert not asked(network, ("unblind-train", 2)) + asked(network, ("evaluate", 2))
    network.nodes[2].broken = False
    server.succeeds(2)


def test_a_deferred_evaluation_shares_the_next_rounds_trip_to_the_blinders():
    network = Network(4)
    server = Server(network, evaluate="deferred").succeeds(3)
    assert [step for step, _ in network.trips if step[0].startswith("unblind")] == [
        *(("unblind-train", number) for number in (1, 2, 3)),
        ("unblind-evaluate", 3),
    ]
    for collection in server.tallies["evaluate"].values():
        assert collection.totals["loss"].value == pytest.approx((5 + 16.5 + 30 + 45.5) / 46)


@pytest.mark.parametrize("large_state", [False, True])
def test_work_is_not_queued_behind_the_evaluation_of_a_node_with_a_large_state(large_state):
    network, times = Network(3), []
    network.nodes[1].large_state = large_state
    for step in ("evaluate", 1), ("train", 2):
        network.before[step] = lambda: times.append(network.time)
    Server(network, evaluate="deferred").succeeds(2)
    assert (times[1] - times[0] >= network.nodes[1].seconds) == large_state


def test_a_deferred_evaluation_stands_if_the_server_then_alters_the_model():
    def halve(number):
        server.session.accept({"w": server.training.read()["w"] / 2})

    server = Server(Network(3), "every-round", evaluate="deferred", each_round=halve)
    server.play(2)
    assert all(collection.totals for collection in server.tallies["evaluate"].values())
    assert len(asked(server.network, ("train", 2))) == 1


def refuse_questions(result, bodies):
    if isinstance(result, m.Unblinded):
        return m.Unblinded((m.Refusal(m.Reason.INTERNAL),) * len(result.answers), None), {}
    return result, bodies


def cut_factors(result, bodies):
    return result, {
        name: body[: -1 if name is m.Body.FACTORS else None] for name, body in bodies.items()
    }


def accuse_everyone(node):
    def tamper(result, bodies):
        if isinstance(result, m.Unblinded):
            refusal = m.Refusal(m.Reason.BAD_TICKET, tuple(node.network.names))
            return m.Unblinded((refusal,), None), {}
        return result, bodies

    node.tamper = tamper


def ask_for_room(result, bodies):
    return (
        (m.Overflow(10.0, False, ("x",)), {}) if isinstance(result, m.Upload) else (result, bodies)
    )


def grow_heavier(node):
    def tamper(result, bodies):
        if isinstance(result, m.Upload):
            node.weight *= 3
            return m.Overflow(node.weight, True, ()), {}
        return result, bodies

    node.tamper = tamper


def reject_models(result, bodies):
    return (
        (m.Refusal(m.Reason.CHECK_FAILED), {}) if isinstance(result, m.Upload) else (result, bodies)
    )


# What goes wrong with a node, the words that the log has for it, and the rounds that it may cost.
TROUBLES = {
    "full disk": (lambda node: setattr(node.folder, "full", True), "folder is full", 0),
    "min_cohort": (lambda node: set_policy(node, min_cohort=50), "ppfl-min-cohort", 0),
    "reveal": (lambda node: set_policy(node, max_reveal=m.Reveal.NEVER), "ppfl-max-reveal", 0),
    "share": (lambda node: set_policy(node, max_share=0.05), "ppfl-max-share", 0),
    "pin": (lambda node: set_policy(node, blinders=frozenset([bytes(32)])), "ppfl-blinders", 0),
    "roster": (lambda node: set_policy(node, roster=frozenset([node.identity])), "ppfl-roster", 1),
    "slow": (lambda node: setattr(node, "seconds", 700), "not answer in time", 0),
    "stuck": (lambda node: setattr(node, "seconds", 10**6), "not answer in time", 0),
    "app": (lambda node: setattr(node, "broken", True), "ClientApp failed", 0),
    "lanes": (lambda node: setattr(node, "tamper", ask_for_room), "asks for lanes", 0),
    "weight": (grow_heavier, "malformed", 0),
    "rejects": (lambda node: setattr(node, "tamper", reject_models), "failed its check", 0),
}


@pytest.mark.parametrize("number", [0, 4], ids=["a blinder", "a plain node"])
@pytest.mark.parametrize("when", [("greet", None), ("train", 2)], ids=["at the start", "later"])
@pytest.mark.parametrize("trouble", TROUBLES)
def test_one_troubled_node_is_left_out_by_name(trouble, when, number, caplog):
    begin, words, lost = TROUBLES[trouble]
    network = Network(5)
    network.before[when] = lambda: begin(network.nodes[number])
    server = Server(network).succeeds(4)
    assert len(server.failed) <= lost
    assert server.cohorts[4] == sorted({0, 1, 2, 3, 4} - {number})
    [listed] = [line for line in caplog.messages if line.startswith("Left out to the end")]
    assert f" n{number} " in listed or f" node {network.nodes[number].id}:" in listed
    warnings = [line for line in caplog.messages if line.startswith("Leaving out")]
    assert len(warnings) <= 4
    assert words in listed


@pytest.mark.parametrize(
    "begin",
    [
        lambda node: setattr(node, "tamper", refuse_questions),
        lambda node: setattr(node, "tamper", cut_factors),
        accuse_everyone,
    ],
    ids=["refuses", "garbles", "accuses"],
)
def test_a_blinder_that_gives_no_answer_costs_one_round_and_is_replaced(begin):
    network = Network(5)
    begin(network.nodes[1])
    server = Server(network).succeeds(4)
    assert list(server.failed) == [1]
    assert "the blinder n1 " in server.failed[1]
    assert (server.blinders(4), server.barred) == ([0, 2, 3], [])


@pytest.mark.parametrize(
    ("marked", "bad", "failed"), [(False, 3, [1]), (False, 1, [1, 2]), (True, 1, [1])]
)
def test_a_bad_mac_bars_a_node_on_the_word_of_two_blinders_or_a_marked_one(marked, bad, failed):
    def forge(result, bodies):
        if isinstance(result, m.Upload):
            macs = (bytes(32),) * bad + result.ticket.macs[bad:]
            result = replace(result, ticket=replace(result.ticket, macs=macs))
        return result, bodies

    network = Network(5)
    set_policy(network.nodes[0], marked_blinder=marked)
    network.nodes[4].tamper = forge
    server = Server(network).succeeds(3)
    assert (list(server.failed), server.barred) == (failed, [4])


@pytest.mark.parametrize("hours", [2, -2])
@pytest.mark.parametrize("when", [("greet", None), ("train", 2)], ids=["at the start", "later"])
def test_a_wrong_clock_costs_no_round(when, hours):
    network = Network(5)
    network.before[when] = lambda: setattr(network.nodes[0], "clock", hours * 3600)
    server = Server(network).succeeds(3)
    assert not server.failed
    assert server.cohorts[3] == [0, 1, 2, 3, 4]
    if hours > 0:
        assert server.blinders(3) == [1, 2, 3]


def test_a_weight_that_dwarfs_the_others_is_named_at_once_and_nothing_is_unblinded():
    network = Network(10)
    network.nodes[7].weight = 1e10
    with pytest.raises(TrainingError, match=r"Round 1 .* n7 .* 100.0% .*smaller weight.*max_share"):
        Server(network).play(200)
    assert not asked(network, ("unblind-train", 1))


def test_a_slow_node_is_backed_off_after_two_misses_and_tried_now_and_then():
    network = Network(4)
    network.nodes[3].seconds = 601
    network.before["train", 11] = lambda: setattr(network.nodes[3], "seconds", 5)
    server = Server(network).succeeds(20)
    tried = [n for n in range(1, 21) if 3 in asked(network, ("train", n))[0]]
    assert tried[:2] == [1, 2]
    assert 1 <= len([n for n in tried if 2 < n < 11]) <= 2
    assert server.cohorts[20] == [0, 1, 2, 3]


def test_a_node_does_not_train_for_an_order_that_has_expired():
    network = Network(4)
    late = network.nodes[3]
    network.before["train", 1] = lambda: setattr(late, "busy_until", network.time + 610)
    server = Server(network).succeeds(2)
    assert [call.round for call in network.calls if call.node is late] == [2]
    assert server.cohorts[2] == [0, 1, 2, 3]


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_round_waits_for_nodes_that_restart_and_they_still_judge_the_model(spoiled):
    def outage():
        for node in network.nodes:
            node.stop()
            node.tamper = None
            network.after(30, node.restart)

    network = Network(3)
    network.nodes[2].tamper = flip_a_bit if spoiled else None
    network.before["train", 2] = outage
    assert list(Server(network).succeeds(2).cohorts) == ([2] if spoiled else [1, 2])


def test_a_node_that_restarts_while_its_old_id_lingers_is_taken_back():
    class Lingering(Network):
        def node_ids(self):
            return [*super().node_ids(), old_id]

    network = Lingering(4)
    old_id = network.nodes[3].id
    network.before["train", 1] = lambda: network.nodes[3].restart()
    assert Server(network).succeeds(2).cohorts == {1: [0, 1, 2], 2: [0, 1, 2, 3]}


@pytest.mark.parametrize("hosts", [2, 10**6], ids=["two hosts", "a pod for each message"])
@pytest.mark.parametrize("simulated", [False, True], ids=["deployed", "simulated"])
def test_nodes_whose_folders_do_not_last_stop_the_run_with_the_remedy(hosts, simulated):
    class Wandering(Network):
        def requests(self, node, packet):
            turn[node] = (turn.get(node, 0) + 1) % hosts
            node.folder = folders.setdefault((node, turn[node]), Folder())
            return [packet]

    turn, folders, network = {}, {}, Wandering(4)
    network.simulated = simulated
    with pytest.raises(TrainingError, match=r"identity keeps changing.*shared volume"):
        Server(network).play(3)
    assert not network.calls
    assert network.elapsed < 60


def test_only_the_nodes_that_took_part_get_the_last_model():
    network = Network(100)
    server = Server(network, "never", sample=5).succeeds(3)
    took_part = {number for cohort in server.cohorts.values() for number in cohort}
    assert len(took_part) < 25
    assert {node.number for node in network.nodes if node.folder.model} == took_part
    for number in took_part:
        assert_close(network.nodes[number].folder.model[1], server.models()[3])
        assert not network.nodes[number].folder.sessions


@pytest.mark.long
def test_all_of_4300_nodes_are_enrolled():
    server = Server(Network(4300), sample=5).succeeds(1)
    assert len(server.context.enrolment.trainers) == 4300


@pytest.mark.long
def test_of_1100_nodes_as_many_train_and_evaluate_as_a_cohort_holds():
    server = Server(Network(1100), evaluate="at once").succeeds(1)
    evaluation = server.tallies["evaluate"][1]
    assert MAX_NODES - 3 < len(evaluation.uploads) <= MAX_NODES
    assert MAX_NODES - 3 < len(server.cohorts[1]) <= MAX_NODES
    assert "loss" in evaluation.totals


def test_a_slow_decryption_is_given_as_long_as_the_encryption_took():
    class Slow(Network):
        def replies(self, node, request, reply):
            return [(400 * bool({m.Body.UPLOAD, m.Body.PLAINTEXTS} & reply.bodies.keys()), reply)]

    network = Slow(4)
    network.nodes[3].policy = Policy(marked_blinder=True)
    assert not Server(network, "every-round").succeeds(1).failed
