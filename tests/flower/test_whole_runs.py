"""A run ends on the right model, and one that is killed and resumed equals one that was not."""

import json
import random
from contextlib import suppress

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server import strategy as older
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM

from flower_ppfl import load_model
from flower_ppfl.cli import main
from flower_ppfl.clients import BlindedPaillierMod, UpdateNoise
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.errors import ConfigError, EncryptedModelError, StorageError, TrainingError
from flower_ppfl.flower_records import to_arrays, to_record
from flower_ppfl.strategies import plain_data
from tests.apps import (
    Toy,
    assert_same,
    folder_of,
    journal,
    no_evaluation,
    request_in,
    step_of,
    train,
)
from tests.flower.cheat import Cheat
from tests.flower.plain import App, assert_same_model
from tests.grid import MemoryGrid
from tests.network import crash

START = {"w": np.zeros(2)}
ROUNDS, BEST = 4, ("loss", "min")


def stepping(mods, losses=(3.0, 1.0, 2.0, 1.0, 4.0)):
    """Each node steps by the config's rate. Round 2 has the best loss, and round 4 ties with it."""
    app = ClientApp(mods=mods)

    @app.train()
    def fit(message, context):
        node, config = context.node_config["partition-id"], message.content["config"]
        w = to_arrays(message.content["arrays"])["w"]
        w = w + config.get("lr", 1.0) * np.sin(w + np.array([1 + node, config["server-round"]]))
        metrics = MetricRecord({"num-examples": 10 + node})
        return Message(RecordDict({"arrays": to_record({"w": w}), "m": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        config = message.content["config"]
        loss = losses[config["server-round"] - 1] * config.get("scale", 1.0)
        metrics = MetricRecord({"num-examples": 5, "loss": loss})
        return Message(RecordDict({"m": metrics}), reply_to=message)

    return app


class Scheduled(FedAvg):
    """Its rate follows from its config, and from a state that each phase changes."""

    def __init__(self):
        super().__init__()
        self.factor, self.calls = 0.9, []

    def configure_train(self, server_round, arrays, config, grid):
        self.calls.append(server_round)
        config["lr"] *= self.factor
        return super().configure_train(server_round, arrays, config, grid)

    def configure_evaluate(self, server_round, arrays, config, grid):
        config["scale"] = config.get("scale", 1.0) * 1.125
        return super().configure_evaluate(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        self.factor -= 0.01
        return super().aggregate_train(server_round, replies)

    def aggregate_evaluate(self, server_round, replies):
        metrics = super().aggregate_evaluate(server_round, replies)
        self.factor -= metrics["loss"] / 100
        return metrics

    def state_dict(self):
        return {"factor": self.factor}

    def load_state_dict(self, state):
        self.factor = state["factor"]


def plain_models(kind, rate=0.5):
    """Return each round's model in plain Flower."""
    models = {}
    with MemoryGrid(stepping([])) as grid:
        kind().start(
            *(grid, to_record(START), ROUNDS),
            train_config=ConfigRecord({"lr": rate}),
            evaluate_fn=lambda number, arrays: models.update({number: to_arrays(arrays)}),
        )
    return models


def run(grid, strategy=None, rate=0.5, **options):
    start = {"train_config": ConfigRecord({"lr": rate})} | options.pop("start", {})
    return train(grid, strategy, **{"rounds": ROUNDS} | options, initial=START, start=start)


def assert_everyone_has(model, grid, result, reveal):
    for node in grid.nodes:
        assert_same(load_model(folder_of(node)), model, 1e-6)
    if reveal != "never":
        assert_same(result.arrays, model, 1e-6)


class Killed(BaseException):
    pass


class Mortal(MemoryGrid):
    """The server dies at one of its calls, and sends nothing more until it is revived."""

    lives = None

    def _live(self):
        if self.lives is not None:
            self.lives -= 1
            if self.lives < 0:
                raise Killed

    def push_messages(self, messages):
        self._live()
        return super().push_messages(messages)

    def pull_messages(self, message_ids):
        self._live()
        return super().pull_messages(message_ids)


CASES = [
    (kind, reveal, keep_best)
    for kind, reveal in [
        (FedAvg, "never"),
        (FedAvg, "final"),
        (FedAdam, "every-round"),
        (Scheduled, "final"),
    ]
    for keep_best in (None, BEST)
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 12))]
)
@pytest.mark.parametrize(("kind", "reveal", "keep_best"), CASES)
def test_a_run_that_is_killed_anywhere_ends_as_one_that_never_stopped(
    kind, reveal, keep_best, seed
):
    generator, result = random.Random(f"{kind.__name__}{reveal}{keep_best}{seed}"), None
    expected = plain_models(kind)[2 if keep_best else ROUNDS]
    with Mortal(stepping([BlindedPaillierMod()])) as grid:
        for grid.lives in (generator.randrange(4, 32), generator.randrange(4, 20), None):
            with suppress(Killed):
                result = run(grid, kind(), reveal=reveal, keep_best=keep_best, resume=True)
                break
    assert_everyone_has(expected, grid, result, reveal)


@pytest.mark.parametrize("kind", [older.FedAdam, older.FedAvgM])
def test_an_optimiser_of_the_older_api_resumes(kind):
    class Stopping(MemoryGrid):
        def __enter__(self):
            self.before["train", 3] = crash
            return super().__enter__()

    def strategy():
        return app.strategy(kind, **{"server_momentum": 0.9} if kind is older.FedAvgM else {})

    app = App(api="older", grid=Stopping)
    with pytest.raises(KeyboardInterrupt):
        app.ours(strategy(), 4, reveal="every-round")
    app.grid = MemoryGrid
    resumed = app.ours(strategy(), 4, reveal="every-round", resume=True)
    assert_same_model(resumed.model, app.plain(strategy(), 4).model)


def test_momentum_resumes():
    def kind():
        return FedAvgM(server_momentum=0.9)

    with MemoryGrid(stepping([BlindedPaillierMod()])) as grid:
        run(grid, kind(), rounds=2, reveal="every-round")
        result = run(grid, kind(), reveal="every-round", resume=journal().training_id)
    assert_same(result.arrays, plain_models(kind)[ROUNDS], 1e-6)


def test_a_changed_starting_value_counts_and_finished_rounds_call_no_code(caplog):
    with MemoryGrid(stepping([BlindedPaillierMod()])) as grid:
        run(grid, first := Scheduled(), rounds=2, reveal="never")
        config = ConfigRecord({"lr": 8.0})
        options = {"reveal": "never", "resume": journal().training_id}
        run(grid, second := Scheduled(), rounds=3, start={"train_config": config}, **options)
    assert second.calls == [3]
    assert config["lr"] == 8.0 * first.factor
    assert "Scheduled's own attributes start afresh, except those in its state_dict" in caplog.text


def test_plain_data_comes_back_as_it_was_and_nothing_else_is_stored():
    state = {1: (None, True, 2**70, float("inf"), "é", b"\0"), "a": [np.float32(0.1), {}]}
    assert repr(plain_data.unpack(plain_data.pack(state))) == repr(state)
    with pytest.raises(ConfigError, match=r"holds a set.*without pickle"):
        plain_data.pack({"seen": {1}})


@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
def test_the_best_model_is_the_only_one_revealed_and_a_resume_trains_on_from_the_newest(reveal):
    models, seen = plain_models(FedAvg), {}
    start = {"evaluate_fn": lambda n, arrays: seen.update({n: arrays})} if reveal == "final" else {}
    with MemoryGrid(stepping([BlindedPaillierMod()])) as grid:
        result = run(grid, rounds=3, reveal=reveal, keep_best=BEST, start=start)
        assert_everyone_has(models[2], grid, result, reveal)
        if reveal == "final":
            orders = [request_in(message).order for message in grid.sent]
            assert len({order.model for order in orders if isinstance(order, m.Close)}) == 1
            assert list(seen) == [0, 2]
            assert_same(seen[2], models[2], 1e-6)
            return
        for node in grid.nodes:
            node.app = stepping([BlindedPaillierMod()], (0, 0, 0, 0.5))
        result = run(grid, reveal=reveal, keep_best=BEST, resume=journal().training_id)
    assert_everyone_has(models[4], grid, result, reveal)


def test_the_older_api_ends_on_the_best_model():
    app = App(api="older")  # Its loss is the same in each round, so the first is best.
    assert_same_model(app.ours(rounds=2, keep_best=BEST).model, app.plain(rounds=1).model)


def test_not_a_number_is_never_best_and_a_missing_metric_is_an_error():
    nan = float("nan")
    with MemoryGrid(stepping([BlindedPaillierMod()], (nan, 5.0, nan))) as grid:
        assert_same(run(grid, rounds=3, keep_best=BEST).arrays, plain_models(FedAvg)[2], 1e-6)
        with pytest.raises(TrainingError, match="none is best"):
            run(grid, rounds=1, keep_best=BEST)
        with pytest.raises(ConfigError, match=r"no number 'accuracy'.*\['loss'\]"):
            run(grid, rounds=1, keep_best=("accuracy", "max"))
        with pytest.raises(ConfigError, match="needs a federated evaluation"):
            run(grid, no_evaluation(), keep_best=BEST)


def test_with_keep_best_the_last_model_cannot_be_read_early():
    class Reading(FedAvg):
        def configure_evaluate(self, server_round, arrays, config, grid):
            arrays.to_numpy_ndarrays()

    grid = MemoryGrid(stepping([BlindedPaillierMod()]))
    with grid, pytest.raises(EncryptedModelError, match="With keep_best"):
        run(grid, Reading(), rounds=1, keep_best=BEST)
    assert "close" not in {step_of(message)[0] for message in grid.sent}


def test_an_older_model_that_was_kept_at_the_end_is_not_trained_on():
    with MemoryGrid(Toy().app) as grid:
        cheat = Cheat(grid)
        (first, body), _, _ = cheat.play(1), cheat.play(2), cheat.play(3)
        final = m.Final(m.Delivery(first.frame), 3, b"{}")
        assert cheat.ask(m.End(final), {m.Body.MODEL: body}) == [m.Done()] * 3
        assert cheat.offer(first.header, body) == [m.Reason.STALE_MODEL] * 3


@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
def test_a_node_that_left_early_has_no_final_model_until_it_is_handed_over(reveal, caplog, capsys):
    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        late = grid.nodes[3]
        grid.before["train", 3] = late.stop
        train(grid, no_evaluation(), rounds=3, reveal=reveal)
        training, folder = journal().training_id, folder_of(late)
        assert "lack the final model: partition-3." in caplog.text
        said = "no model of its newest" if reveal == "every-round" else r"round 1 .*model\.npz"
        with pytest.raises(StorageError, match=said):
            load_model(folder)
        if reveal != "every-round":
            assert_same(load_model(folder / "keys" / training / "model.npz"), toy.mean(1))

        late.restart()
        grid.add_node(toy.app, {"partition-id": 9})
        grid.sent.clear(), toy.calls.clear(), caplog.clear()
        result = train(grid, no_evaluation(), rounds=3, reveal=reveal, resume=training)
    assert not toy.calls
    assert not any(request_in(message).key_grant for message in grid.sent)
    assert not list(folder_of(grid.nodes[4]).glob("keys/*/key.sqlite"))
    assert_same(load_model(folder), to_arrays(load_model(folder_of(grid.nodes[0]))), 0)
    assert f"Taking round 3 of training {training}" in caplog.text
    assert "lack the final model" not in caplog.text
    if reveal != "never":
        assert_same(result.arrays, to_arrays(load_model(folder)), 0)
    assert main(["prune", "--keep", "0", "--node", str(folder)]) == 0
    assert "0 unfinished" in capsys.readouterr().out


@pytest.mark.parametrize("reveal", ["never", "every-round"])
def test_a_model_is_final_until_the_node_works_on_a_newer_one(reveal):
    with MemoryGrid(Toy().app) as grid:
        train(grid, no_evaluation(), rounds=1, reveal=reveal)
        grid.before["unblind-train", 2] = load_model
        grid.before["unblind-train", 3] = crash
        with pytest.raises(KeyboardInterrupt):
            train(grid, no_evaluation(), rounds=3, reveal=reveal, resume=journal().training_id)
    with pytest.raises(StorageError, match="is not final"):
        load_model()


def test_every_node_of_an_earlier_run_gets_the_last_model():
    toy = Toy()
    with MemoryGrid(toy.app, 6) as grid:
        sampled = FedAvg(fraction_train=0.5, fraction_evaluate=0)
        grid.before["end", None] = crash
        with pytest.raises(KeyboardInterrupt):
            train(grid, sampled, rounds=5, reveal="never")
        train(grid, sampled, rounds=5, reveal="never", resume=True)
    assert len({call.partition for call in toy.calls}) == 6
    for node in grid.nodes:
        assert_same(load_model(folder_of(node)), toy.mean(5))


def test_the_command_lists_each_training_with_its_evaluation(capsys):
    with MemoryGrid(stepping([BlindedPaillierMod()])) as grid:
        run(grid, rounds=3, reveal="never", keep_best=BEST)
    assert main(["models", "--node", "1", "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)
    assert (row["id"], row["round"], row["final"]) == (journal().training_id, 2, True)
    assert row["evaluation"] == {"loss": 1.0}
    assert_same(load_model(row["path"]), plain_models(FedAvg)[2], 1e-6)
    assert main(["models"]) == 0
    assert capsys.readouterr().out.count("round 2, final") == 3


def test_a_spent_budget_says_which_num_rounds_finishes(caplog):
    noise = UpdateNoise(epsilon=8, delta=1e-5, clip_norm=1.0, rounds=3)
    with MemoryGrid(Toy(mods=[BlindedPaillierMod(noise=noise)]).app) as grid:
        grid.before["unblind-train", 2] = crash
        with pytest.raises(KeyboardInterrupt):
            train(grid, no_evaluation(), rounds=3)
        caplog.clear()
        with pytest.raises(TrainingError, match=r"budget is spent.*num_rounds=2"):
            train(grid, no_evaluation(), rounds=3, resume=True)
        assert "To go on" not in caplog.text
        assert to_arrays(train(grid, no_evaluation(), rounds=2, resume=True).arrays)


def test_reveal_may_change_to_and_fro_under_a_key_that_hides_nothing():
    toy, resume = Toy(), False
    with MemoryGrid(toy.app) as grid:
        for rounds, reveal in enumerate(["every-round", "never", "every-round", "final"], 1):
            result = train(grid, no_evaluation(), rounds=rounds, reveal=reveal, resume=resume)
            resume = journal().training_id
    assert_same(toy.calls[-1].received, toy.mean(3))
    assert_same(result.arrays, toy.mean(4))


def test_resuming_a_revealed_training_gets_one_true_message(caplog):
    with MemoryGrid(Toy().app) as grid:
        train(grid, no_evaluation(), rounds=1)
        with pytest.raises(TrainingError, match=r"key is closed.*num_rounds=1.*drop resume"):
            train(grid, no_evaluation(), rounds=2, resume=journal().training_id)
    assert "To go on" not in caplog.text
