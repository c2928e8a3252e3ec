"""Ways round the blinding. Each test first takes the secret where a rule is off, then fails to."""

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.clients import BlindedPaillierMod, UpdateNoise
from flower_ppfl.core import storage
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.state.saved_models import find_model
from flower_ppfl.errors import ConfigError, TrainingError
from flower_ppfl.flower_records import to_record
from tests.apps import (
    INITIAL,
    Toy,
    assert_same,
    cohort,
    folder_of,
    journal,
    no_evaluation,
    reply_in,
    step_of,
    train,
)
from tests.grid import MemoryGrid

SECRET = "patient 4711"


def app_reporting(metrics_of, protected=True, **options):
    app = ClientApp(mods=[BlindedPaillierMod(**options)] if protected else [])

    @app.train()
    @app.evaluate()
    def report(message, context):
        metrics = MetricRecord(metrics_of(context.node_config["partition-id"], message))
        return Message(
            RecordDict({"arrays": message.content["arrays"], "m": metrics}), reply_to=message
        )

    return app


def uploads(grid):
    results = (reply_in(reply).result for reply in grid.received)
    return [result for result in results if isinstance(result, m.Upload)]


def test_the_server_cannot_choose_which_metric_it_reads_as_the_weight():
    def weights_seen(**options):
        app = app_reporting(lambda node, _: {"num-examples": 9, "defects": 3 + node}, **options)
        with MemoryGrid(app) as grid:
            try:
                train(grid, FedAvg(weighted_by_key="defects", fraction_evaluate=0), rounds=1)
            except TrainingError as error:
                assert "public" in str(error)
        return [upload.ticket.member.weight for upload in uploads(grid)]

    assert weights_seen(public=["defects"]) == [3, 4, 5]
    assert weights_seen() == []


def test_a_cohort_that_is_nearly_one_node_is_not_unblinded():
    def toy(**options):
        return Toy(
            weight=lambda node: (100_000, 50, 50)[node], mods=[BlindedPaillierMod(**options)]
        )

    with MemoryGrid((careless := toy(max_share=1)).app) as grid:
        assert_same(train(grid, rounds=1).arrays, careless.mean(1, [0]), 0.01)
    with MemoryGrid(toy().app) as grid, pytest.raises(TrainingError) as error:
        train(grid, rounds=5)
    assert all(word in str(error.value) for word in ("partition-0", "smaller weight", "max_share"))
    assert [step_of(message) for message in grid.sent].count(("train", 2)) == 0
    assert not any(step_of(message)[0].startswith("unblind") for message in grid.sent)


def test_the_log_does_not_promise_secrecy_in_a_cohort_of_two(caplog):
    caplog.set_level("INFO", "flwr")
    with MemoryGrid(Toy().app, 2) as grid:
        train(grid, rounds=1, min_cohort=2)
    assert "each node can work out the other's update" in caplog.text
    assert "stays hidden" not in caplog.text


def test_a_model_is_not_evaluated_again_after_a_failed_round():
    losses = [0.25, 0.5, 0.75, 0.8125]

    def metrics(node, message):
        failing = message.content["config"]["server-round"] == 2
        assert not failing or (message.metadata.message_type == "evaluate" and node != 3)
        return {"num-examples": 1, "loss": losses[node]}

    with MemoryGrid(app_reporting(metrics, protected=False), 4) as grid:
        means = FedAvg().start(grid, to_record(INITIAL), 3).evaluate_metrics_clientapp
    assert 4 * means[1]["loss"] - 3 * means[2]["loss"] == pytest.approx(losses[3])

    with MemoryGrid(app_reporting(metrics), 4) as grid:
        assert list(train(grid, rounds=3).evaluate_metrics_clientapp) == [1, 3]
    assert ("evaluate", 2) not in map(step_of, grid.sent)


def test_an_unchanged_model_keeps_the_result_of_its_one_evaluation():
    with MemoryGrid((toy := Toy()).app) as grid:
        means = train(grid, FedAvg(fraction_train=0), rounds=3).evaluate_metrics_clientapp
    assert len(toy.evaluated) == 3
    assert means[1] == means[2] == means[3]


def solvable_nodes(grid, values):
    """Return the nodes whose value follows from the journal, and check that it does."""
    rounds = journal().rounds[1:]
    cohorts = np.array(
        [[node in cohort(grid, r.number) for node in range(12)] for r in rounds], float
    )
    sums = np.array([r.metrics["train"]["secret"] * len(r.cohort) for r in rounds])
    inverse = np.linalg.pinv(cohorts)
    solved = np.flatnonzero(np.isclose(np.diag(inverse @ cohorts), 1))
    assert (inverse @ sums)[solved] == pytest.approx(values[solved])
    return list(solved)


@pytest.mark.parametrize(("fixed_groups", "exposed"), [(False, 12), (True, 0)])
def test_sampling_half_of_the_nodes_exposes_none_of_them(fixed_groups, exposed):
    values = np.random.default_rng(0).random(12)
    app = app_reporting(lambda node, _: {"num-examples": 1, "secret": float(values[node])})
    with MemoryGrid(app, 12) as grid:
        half = FedAvg(fraction_train=0.5, fraction_evaluate=0)
        train(grid, half, rounds=30, fixed_groups=fixed_groups, reveal="never")
    assert {len(entry.cohort) for entry in journal().rounds[1:]} == {6}
    assert len(solvable_nodes(grid, values)) == exposed


def test_groups_are_shared_by_both_phases_and_outlast_the_run():
    def cohorts(grid):
        index = {node.id: number for number, node in enumerate(grid.nodes)}
        asked = {}
        for message in grid.sent:
            if (step := step_of(message))[0] in ("train", "evaluate"):
                asked.setdefault(step, set()).add(index[message.metadata.dst_node_id])
        return set(map(frozenset, asked.values()))

    seen, training = set(), False
    for rounds in (3, 6):
        with MemoryGrid(Toy().app, 9) as grid:
            third = FedAvg(fraction_train=0.34, fraction_evaluate=0.34)
            train(grid, third, rounds=rounds, reveal="never", resume=training)
        seen, training = seen | cohorts(grid), journal().training_id
    assert sum(map(len, seen)) == len(frozenset().union(*seen))


@pytest.mark.no_shortcuts
def test_an_error_from_outside_the_mod_is_not_repeated(caplog):
    caplog.set_level("DEBUG", "flwr")
    broken = Toy().app

    @broken.lifespan()
    def lifespan(context):
        raise ValueError(SECRET)
        yield

    with MemoryGrid(Toy().app, 5) as grid:
        grid.nodes[3].app = broken
        grid.before["train", 2] = lambda: setattr(grid.nodes[4], "app", broken)
        train(grid)
    assert SECRET.encode() in grid.traffic, "Flower itself sends it"
    files = [
        path.read_text("latin-1") for path in storage.server_folder().rglob("*") if path.is_file()
    ]
    assert SECRET not in caplog.text + "".join(files)


class TestInputs:
    """The server learns whose inputs differ and in which part, and nothing of what they are."""

    @staticmethod
    def toy(odd_ones):
        def inputs(context):
            odd = context.node_config["partition-id"] in odd_ones
            return {"classes": "fault, normal" if odd else "normal, fault", "signals": SECRET}

        return Toy(mods=[BlindedPaillierMod(inputs=inputs)])

    @pytest.mark.parametrize("reveal", ["never", "every-round"])
    def test_a_node_that_differs_is_left_out_and_the_rest_are_saved(self, reveal, caplog):
        toy = self.toy([1])
        with MemoryGrid(toy.app, 4) as grid:
            train(grid, rounds=4, reveal=reveal)
        assert [cohort(grid, number) for number in range(1, 5)] == [[0, 2, 3]] * 4
        assert [call.round for call in toy.calls if call.partition == 1] == [1]
        assert "classes: fault, normal here, normal, fault there" in caplog.text
        assert SECRET.encode() not in grid.traffic
        saved = find_model(folder_of(grid.nodes[0])).inputs
        assert saved == {"classes": "normal, fault", "signals": SECRET}

    def test_too_few_that_agree_stop_the_run(self):
        with MemoryGrid(self.toy([2]).app) as grid, pytest.raises(TrainingError, match="'classes'"):
            train(grid)


def test_a_node_cannot_take_itself_out_of_the_mean_and_keep_anothers_update():
    toy = Toy(weight=[5000, 4000, 20].__getitem__)
    with MemoryGrid(toy.app) as grid:
        with pytest.raises(TrainingError, match=r"99.6% .* takes its own out.*max_share"):
            train(grid, no_evaluation())
        assert not [message for message in grid.sent if step_of(message)[0] == "unblind-train"]
        assert_same(train(grid, no_evaluation(), min_cohort=2).arrays, toy.mean(2))


@pytest.mark.parametrize(
    ("theirs", "members"), [(1, [0, 1, 2, 3]), (8, [1, 2, 3]), (None, [1, 2, 3])]
)
def test_a_node_shares_noise_only_with_enough_that_add_as_much(theirs, members, caplog):
    def noise(context):
        epsilon = theirs if context.node_config["partition-id"] else 1
        settings = {"delta": 1e-5, "clip_norm": 1.0, "rounds": 1, "shared": True}
        return epsilon and UpdateNoise(epsilon=epsilon, **settings)

    toy = Toy(weight=lambda partition: 1, mods=[BlindedPaillierMod(noise=noise)])
    with MemoryGrid(toy.app, 4) as grid:
        train(grid, no_evaluation(), rounds=1)
        assert cohort(grid, 1) == members
        named = f"(node {grid.nodes[0].id}) at 'train': it shares its update noise"
        assert (named in caplog.text) == (theirs != 1)
        if theirs != 1:
            with pytest.raises(TrainingError, match="shares its update noise"):
                train(grid, no_evaluation(), rounds=1, min_cohort=4)


def test_a_strategy_that_swaps_the_starting_model_is_told_the_remedy():
    class Swapping(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            own = to_record({name: array + 1 for name, array in INITIAL.items()})
            return super().configure_train(server_round, own, config, grid)

    with MemoryGrid(Toy().app) as grid, pytest.raises(ConfigError, match=r"pass that to start"):
        train(grid, Swapping())
