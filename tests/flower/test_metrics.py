"""Every number that a strategy gets is plain Flower's, or reading it is an error."""

import copy
import itertools
import json
import logging
import math
import pickle
import threading
import time

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.server import strategy as older
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.errors import HiddenValueError
from flower_ppfl.strategies.hidden_metrics import Hidden, HidingDict, HidingMetrics
from tests.apps import journal
from tests.flower.plain import (
    APIS,
    App,
    assert_same_history,
    assert_same_outcome,
    close,
)

both_apis = pytest.mark.parametrize("api", APIS)
log = logging.getLogger("flwr")


def column(name, *values):
    return tuple({name: value} for value in values)


def mean(rows, name):
    return sum(weight * metrics[name] for weight, metrics in rows) / sum(w for w, _ in rows)


@both_apis
def test_a_maximum_is_an_error_until_its_metric_is_public(api):
    def function(rows):
        return {"worst": max(m["epsilon"] for _, m in rows), "mean": mean(rows, "epsilon")}

    app = App(metrics=column("epsilon", 9.0, 1.0, 1.0), api=api)
    with pytest.raises(HiddenValueError, match=r"public=\['epsilon'\]"):
        app.ours(app.strategy(function=function))

    app.public = ["epsilon"]
    ours = app.ours(app.strategy(function=function))
    assert ours.train[2]["worst"] == 9
    assert_same_outcome(ours, app.plain(app.strategy(function=function)))


@both_apis
def test_counts_are_added_exactly_in_both_phases(api):
    def function(rows):
        errors = sum(m["errors"] for _, m in rows)
        return {"errors": errors, "rate": errors / sum(w for w, _ in rows), "sites": len(rows)}

    app = App((20, 200, 70), column("errors", 5, 5, 0), api=api)
    with pytest.raises(HiddenValueError, match=r"counts=\['errors'\]"):
        app.ours(app.strategy(function=function))
    app.counts = ["errors"]
    ours = app.ours(app.strategy(function=function))
    assert repr(ours.train[1]["errors"]) == repr(ours.evaluate[2]["errors"]) == "10"
    assert_same_outcome(ours, app.plain(app.strategy(function=function)))


def test_a_count_has_no_mean_for_flowers_own_aggregation_or_under_the_promise():
    app = App(metrics=column("accuracy", 5, 6, 0), counts=["accuracy"])
    with pytest.raises(HiddenValueError, match=r"sum of \['accuracy'\].*train_metrics_aggr_fn"):
        app.ours()
    with pytest.raises(HiddenValueError, match=r"sum of 'accuracy'.*out of the mod's counts"):
        app.ours(app.strategy(Recording, function=lambda rows: {}), needs_only_mean=True)


@both_apis
def test_counting_the_perfect_sites_is_an_error_that_names_public(api):
    def function(rows):
        return {"perfect": sum(m["correct"] == weight for weight, m in rows)}

    app = App(metrics=column("correct", 300, 150, 333), counts=["correct"], api=api)
    with pytest.raises(HiddenValueError, match=r"public=\['correct'\]"):
        app.ours(app.strategy(function=function))


class Recording(FedAvg):
    def aggregate_evaluate(self, server_round, replies):
        self.seen = [reply.content["metrics"]["accuracy"] for reply in replies]
        return super().aggregate_evaluate(server_round, replies)


class OlderRecording(older.FedAvg):
    def aggregate_evaluate(self, server_round, results, failures):
        self.seen = [result.metrics["accuracy"] for _, result in results]
        return super().aggregate_evaluate(server_round, results, failures)


@pytest.mark.parametrize(("api", "kind"), [("message", Recording), ("older", OlderRecording)])
def test_one_nodes_metric_is_an_error_that_names_public(api, kind):
    app = App(metrics=column("accuracy", 0.1, 0.9, 0.9), api=api)
    with pytest.raises(HiddenValueError, match=r"public=\['accuracy'\].*gives wrong numbers"):
        app.ours(app.strategy(kind), 1)
    app.public = ["accuracy"]
    app.ours(strategy := app.strategy(kind), 1)
    assert sorted(strategy.seen) == [0.1, 0.9, 0.9]


def test_an_own_weighted_mean_needs_the_promise_and_no_reveal():
    class Averaging(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            records = [reply.content["metrics"] for reply in replies]
            return MetricRecord({"loss": mean([(r["num-examples"], r) for r in records], "loss")})

    with pytest.raises(HiddenValueError, match="needs_only_mean=True"):
        App().ours(Averaging(), 1)
    ours = App().ours(Averaging(), reveal="never", needs_only_mean=True)
    assert_same_history(ours.evaluate, App().plain(Averaging()).evaluate)


def test_a_metric_record_keeps_its_name():
    app = App(record="train_metrics")
    ours, plain = (
        run(app.strategy(function=lambda rows: {"loss": mean(rows, "loss")}))
        for run in (app.ours, app.plain)
    )
    assert_same_outcome(ours, plain)


class Siting(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.sites = [next(iter(r.content.config_records.values()))["site"] for r in replies]
        return super().aggregate_train(server_round, replies)


class OlderSiting(older.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        self.sites = [result.metrics["site"] for _, result in results]
        return super().aggregate_fit(server_round, results, failures)


@pytest.mark.parametrize(
    ("api", "kind", "name"), [("message", Siting, "notes"), ("older", OlderSiting, "site")]
)
def test_text_is_an_error_that_names_it_until_it_is_public(api, kind, name):
    app = App(metrics=column("site", "east", "west", "north"), api=api)
    with pytest.raises(HiddenValueError, match=rf"public=\['{name}'\]"):
        app.ours(app.strategy(kind), 1)
    assert b"north" not in app.ours(rounds=1).grid.traffic
    app.public = [name]
    app.ours(strategy := app.strategy(kind), 1)
    assert sorted(strategy.sites) == ["east", "north", "west"]


def test_flowers_own_function_gets_lists_and_public_metrics_and_no_uneven_one():
    metrics = [
        {"recall": [n / 7, 0.5], "shown": [n, 2], "steps": 3 + n, "none": []} for n in range(3)
    ]
    plain = App(metrics=metrics).plain(rounds=1)
    metrics[0]["extra"] = 1.5
    assert_same_outcome(App(metrics=metrics, public=["shown"]).ours(rounds=1), plain)
    assert_same_history({1: journal().rounds[1].metrics["train"]}, plain.train)


@both_apis
def test_a_function_that_remembers_prints_and_logs_does_so_once_and_truly(api, capsys, caplog):
    def run(method):
        history, best = [], 0.0

        def function(rows):
            nonlocal best
            accuracy = sum(m["correct"] for _, m in rows) / sum(w for w, _ in rows)
            history.append({"accuracy": round(accuracy, 6), "at": time.perf_counter()})
            best = max(best, accuracy)
            print(f"accuracy {accuracy:.4f}")
            log.warning("best %.4f", best)
            return {"best": best, "calls": len(history)}

        caplog.clear()
        outcome = method(app.strategy(function=function))
        logged = [record.message for record in caplog.records if record.message.startswith("best")]
        return outcome, ([entry["accuracy"] for entry in history], capsys.readouterr().out, logged)

    app = App(metrics=column("correct", 200, 150, 333), counts=["correct"], api=api)
    (ours, our_traces), (plain, traces) = run(app.ours), run(app.plain)
    assert_same_outcome(ours, plain)
    assert our_traces == traces


class Watcher:
    """Acts on the mean in each of the ways that a second call, or a false value, would show."""

    best = 0

    def __init__(self, path):
        self.path, self.rounds, self.reached = path, itertools.count(1), threading.Event()
        self.history, self.shared = [], []
        type(self).best = 0

    def __call__(self, rows):
        accuracy = mean(rows, "accuracy")
        with self.path.open("a") as file:
            file.write(f"{accuracy:.6f}\n")
        type(self).best = max(self.best, accuracy)
        self.history.append([round(mean(rows, f"m{i}"), 6) for i in range(40)])
        if accuracy > 0.95:
            self.reached.set()
        if mean(rows, "m39") > 100:
            raise SystemExit
        other = threading.Thread(target=self.shared.append, args=["another thread's"])
        other.start()
        other.join()
        return {"best": self.best, "round": next(self.rounds)}

    @property
    def traces(self):
        return self.path.read_text(), self.history, self.reached.is_set(), self.shared


@both_apis
def test_a_function_with_side_effects_acts_once_on_the_true_mean(api, tmp_path):
    metrics = [{"accuracy": a} | {f"m{i}": i * a for i in range(40)} for a in (0.5, 0.74, 0.7)]
    app = App(metrics=metrics, api=api)
    ours = app.ours(app.strategy(function=(watcher := Watcher(tmp_path / "ours"))))
    plain = app.plain(app.strategy(function=(expected := Watcher(tmp_path / "plain"))))
    assert_same_outcome(ours, plain)
    assert ours.evaluate[2]["best"] == close(0.652)
    assert watcher.traces == expected.traces
    assert watcher.traces[0] == "0.652000\n" * 4


def test_a_function_that_exits_on_a_large_loss_ends_the_run():
    def function(rows):
        raise SystemExit(mean(rows, "loss"))

    with pytest.raises(SystemExit) as ending:
        App().ours(App().strategy(function=function))
    assert ending.value.code == close(1.35)


def test_a_scheduler_is_stepped_once_a_round():
    torch = pytest.importorskip("torch")

    def run(method):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)

        def function(rows):
            scheduler.step(mean(rows, "loss"))
            return {"rate": optimizer.param_groups[0]["lr"]}

        return method(App().strategy(function=function, evaluate=False), 3).train

    assert run(App().ours) == run(App().plain) == {1: {"rate": 1}, 2: {"rate": 1}, 3: {"rate": 0.1}}


@both_apis
def test_numpy_takes_a_weighted_mean_with_no_option(api):
    def function(rows):
        weights, losses = np.array([w for w, _ in rows]), [m["loss"] for _, m in rows]
        return {
            "sum": float(np.sum(weights * losses) / np.sum(weights)),
            "average": float(np.average(losses, weights=weights)),
        }

    app = App(api=api)
    ours, plain = (run(app.strategy(function=function), 1) for run in (app.ours, app.plain))
    assert_same_outcome(ours, plain)


@both_apis
def test_a_caught_refusal_and_a_stored_term_give_no_number(api):
    def catching(rows):
        try:
            return {"site": len(rows[0][1].get("site") or str(rows[0][1]["loss"]))}
        except Exception:
            return {}

    def storing(rows):
        stored.extend(m["loss"] for _, m in rows)
        return {}

    app, stored = App(api=api), []
    with pytest.raises(HiddenValueError, match="'loss' cannot be printed"):
        app.ours(app.strategy(function=catching), 1)
    app.ours(app.strategy(function=storing), 1)
    with pytest.raises(HiddenValueError, match="'loss' cannot be compared"):
        max(stored)


def test_a_function_sees_the_replies_in_the_order_that_the_subclass_gave():
    class Sorting(FedAvg):
        def aggregate_train(self, server_round, replies):
            replies = sorted(replies, key=lambda r: -r.content["metrics"]["num-examples"])
            return super().aggregate_train(server_round, replies=replies)

    def function(rows):
        return {"weights": [weight for weight, _ in rows], "loss": mean(rows, "loss")}

    app = App((20, 50, 10, 40, 30))
    ours, plain = (
        run(app.strategy(Sorting, function=function, evaluate=False), 1)
        for run in (app.ours, app.plain)
    )
    assert_same_outcome(ours, plain)


def test_a_method_that_keeps_totals_on_its_strategy():
    class Keeping(FedAvg):
        def __init__(self):
            super().__init__(fraction_evaluate=0, train_metrics_aggr_fn=self.add)
            self.seen, self.rounds = np.zeros(2), 0

        def add(self, contents, key):
            total = np.sum([content["metrics"]["classes"] for content in contents], 0)
            self.seen += np.asarray(total, float)
            self.rounds += 1
            return MetricRecord({"seen": self.seen.tolist()})

    app = App(metrics=column("classes", [1, 2], [30, 0], [5, 5]), counts=["classes"])
    assert app.ours(strategy := Keeping()).train == {1: {"seen": [36, 7]}, 2: {"seen": [72, 14]}}
    assert strategy.rounds == 2


def test_a_metric_that_is_not_finite_spoils_only_itself():
    app = App(metrics=[{"a": value, "b": 0.5} for value in (math.inf, 1.0, 2.0)])

    def function(rows):
        return {"a": mean(rows, "a"), "b": mean(rows, "b")}

    ours = app.ours(app.strategy(function=function, evaluate=False), 1)
    assert ours.train[1] == {"a": close(math.nan), "b": 0.5}


@pytest.mark.parametrize("kind", [HidingMetrics, HidingDict])
@pytest.mark.parametrize(
    "read",
    [
        lambda r: r.get("loss", 1),
        lambda r: r.pop("loss"),
        lambda r: r.setdefault("loss", 1),
        lambda r: list(r.values()),
        lambda r: json.dumps({**r}),
        lambda r: MetricRecord(r)["loss"],
        lambda r: copy.deepcopy(r)["loss"],
        lambda r: pickle.loads(pickle.dumps(r))["loss"],  # noqa: S301
        lambda r: copy.copy(r).update(loss=1) or r["loss"],
        lambda r: np.mean(list(dict(r).values())),
        lambda r: r == {"loss": 0, "rows": 5},
    ],
)
def test_no_way_of_reading_a_record_gives_a_placeholder(kind, read):
    record = kind.of({"rows": 5}, {"loss": Hidden("loss")})
    assert "0" not in repr(record)
    with pytest.raises(HiddenValueError):
        read(record)
