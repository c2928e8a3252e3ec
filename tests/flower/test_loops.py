"""Subclasses and loops of the user's own run as they are, with the model hidden."""

import copy
import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import parameters_to_ndarrays
from flwr.server import strategy as older
from flwr.serverapp.strategy import FedAvg, Result, Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from flower_ppfl import load_model
from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.errors import ConfigError, EncryptedModelError, HiddenValueError
from flower_ppfl.flower_records import to_arrays, to_record
from flower_ppfl.strategies import BlindedPaillierStrategy
from tests.apps import INITIAL, Toy, assert_same, journal, nudge, step_of, train
from tests.flower.plain import (
    QUICK,
    App,
    assert_same_history,
    assert_same_model,
    assert_same_outcome,
    warnings_in,
)
from tests.grid import MemoryGrid
from tests.network import crash


class Loop(FedAvg):
    """Each hook is one way in which people change Flower's loop."""

    first, stop_after = 1, None

    def start(self, grid, initial_arrays, num_rounds=3):
        result, arrays = Result(), initial_arrays
        for number in range(self.first, self.first + num_rounds):
            messages = self.configure_train(number, arrays, ConfigRecord(), grid)
            new, metrics = self.aggregate_train(number, self.exchange(grid, messages))
            if new is not None:
                arrays, result.train_metrics_clientapp[number] = new, metrics
            messages = self.configure_evaluate(number, arrays, ConfigRecord(), grid)
            if metrics := self.aggregate_evaluate(number, self.exchange(grid, messages)):
                result.evaluate_metrics_clientapp[number] = metrics
            self.keep(result, number, arrays)
            if number == self.stop_after:
                break
        self.end(result)
        return result

    def exchange(self, grid, messages):
        return grid.send_and_receive(messages, timeout=30)

    def keep(self, result, number, arrays):
        result.arrays = arrays

    def end(self, result):
        pass


class FromZero(Loop):
    first = 0


class Stopping(Loop):
    stop_after = 2


class Copying(Loop):
    def keep(self, result, number, arrays):
        result.arrays = copy.deepcopy(arrays)

    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, ArrayRecord(dict(arrays)), config, grid)


class ReadingAtTheEnd(Loop):
    def end(self, result):
        result.arrays = to_record(to_arrays(result.arrays))


class KeepingTheBest(Loop):
    def keep(self, result, number, arrays):
        if number == 2:
            result.arrays = arrays


class PassingOn(FedAvg):
    def start(self, *args, **kwargs):
        return super().start(*args, **kwargs)


class PassingKeywords(FedAvg):
    def start(self, **kwargs):
        return super().start(**kwargs)


class Idling(FedAvg):
    """Stops early inside Flower's own loop."""

    def configure_train(self, server_round, *args):
        return super().configure_train(server_round, *args) if server_round < 2 else []


class Delegating(Strategy):
    def __init__(self):
        self._inner = FedAvg()

    def configure_train(self, *args):
        return self._inner.configure_train(*args)

    def aggregate_train(self, *args):
        return self._inner.aggregate_train(*args)

    def configure_evaluate(self, *args):
        return self._inner.configure_evaluate(*args)

    def aggregate_evaluate(self, *args):
        return self._inner.aggregate_evaluate(*args)

    def summary(self):
        self._inner.summary()


@pytest.mark.parametrize(
    "kind",
    [
        *(FromZero, Stopping, Copying, ReadingAtTheEnd),
        *(PassingOn, PassingKeywords, Idling, Delegating),
    ],
)
def test_a_loop_runs_with_the_model_hidden(kind):
    ours = App().ours(kind(), 3)
    assert_same_outcome(ours, App().plain(kind(), 3))
    assert_same_model(to_arrays(load_model()), ours.model)
    assert journal().status == "finished"


def test_a_strategy_that_only_evaluates():
    ours, plain = (run(FedAvg(fraction_train=0)) for run in (App().ours, App().plain))
    assert_same_history(ours.evaluate, plain.evaluate)


def test_the_best_model_can_be_kept_where_it_may_be_read():
    plain = App().plain(KeepingTheBest(), 3)
    assert_same_outcome(App().ours(KeepingTheBest(), 3, reveal="every-round"), plain)
    ours = App().ours(KeepingTheBest(), 3)
    with pytest.raises(EncryptedModelError, match=r'round 2.*"every-round"'):
        assert_same_outcome(ours, plain)


def test_a_loop_without_num_rounds_reveals_nothing_before_its_end():
    class Endless(FedAvg):
        def start(self, grid, arrays, evaluate_fn):
            return super().start(grid, arrays, 4, evaluate_fn=evaluate_fn)

    toy, seen = Toy(), []
    with MemoryGrid(toy.app) as grid:
        strategy = BlindedPaillierStrategy(Endless(), **QUICK)
        result = strategy.start(grid, to_record(INITIAL), lambda number, _: seen.append(number))
    assert seen == [0, 4]
    assert_same(result.arrays, toy.mean(4))


def test_a_loop_that_pulls_its_replies_is_told_to_give_a_timeout():
    class Quorum(Loop):
        def exchange(self, grid, messages):
            ids, replies = grid.push_messages(messages), []
            while len(replies) < 4:
                replies += grid.pull_messages(ids)
            return replies

    toy = Toy()
    remedy = r"send_and_receive\(messages, timeout="
    with MemoryGrid(toy.app, 5) as grid, pytest.raises(ConfigError, match=remedy):
        BlindedPaillierStrategy(Quorum(), **QUICK).start(grid, to_record(INITIAL))
    assert toy.calls == []


def test_a_loops_own_timeout_holds():
    class Late(MemoryGrid):
        def replies(self, node, request, reply):
            return [(100 * (node is self.nodes[3] and step_of(request) == ("train", 1)), reply)]

    App((1, 2, 3, 4), grid=Late).ours(Loop(), 1)
    assert len(journal().rounds[1].cohort) == 3


@pytest.mark.parametrize("reveal", ["final", "every-round"])
def test_a_loop_is_resumed(reveal):
    class Crashing(MemoryGrid):
        def __init__(self, *args):
            super().__init__(*args)
            self.before["unblind-train", 3] = crash

    with pytest.raises(KeyboardInterrupt):
        App(grid=Crashing).ours(Loop(), 4, reveal=reveal)

    class Brittle(Loop):
        def keep(self, result, number, arrays):
            result.train_metrics_clientapp[number]["loss"] += 1

    with pytest.raises(ConfigError, match=r"Brittle\.start cannot be resumed"):
        App().ours(Brittle(), 4, reveal=reveal, resume=True)
    ours = App().ours(Loop(), 4, reveal=reveal, resume=True)
    assert list(ours.train) == list(ours.evaluate) == [3, 4]
    assert_same_model(ours.model, App().plain(Loop(), 4).model)


class Counting(FedAvg):
    counts = ()

    def aggregate_train(self, server_round, replies):
        self.counts += (len(replies),)
        return super().aggregate_train(server_round, replies)


class OlderCounting(older.FedAvg):
    counts = ()

    def configure_fit(self, parameters, **others):
        return super().configure_fit(parameters=parameters, **others)

    def aggregate_fit(self, server_round, results, failures):
        self.counts += (len(results),)
        return super().aggregate_fit(server_round, results, failures)


@pytest.mark.parametrize(("api", "kind"), [("message", Counting), ("older", OlderCounting)])
def test_an_aggregation_that_counts_needs_no_model(api, kind):
    app = App(api=api)
    app.ours(strategy := app.strategy(kind), reveal="never")
    assert (strategy.counts, type(strategy)) == ((3, 3), kind)
    assert_same_model(
        dict(zip(INITIAL, load_model().to_numpy_ndarrays(), strict=True)), app.plain().model
    )


class Checkpoints:
    """Each copy of the strategy is of its class, with its own variables and none of ours."""

    def checkpoint(self, server_round):
        self.round, self.itself = server_round, self.checkpoint
        for twin in (pickle.loads(pickle.dumps(self)), copy.deepcopy(self)):  # noqa: S301
            assert type(twin) in (Pickling, OlderPickling)
            assert (twin.round, twin.itself.__self__) == (server_round, twin)
            assert vars(twin).keys() == vars(self).keys()
            assert vars(twin).get("min_train_nodes", vars(twin).get("min_fit_clients")) == 2


class Pickling(Checkpoints, FedAvg):
    def aggregate_train(self, server_round, replies):
        aggregated = super().aggregate_train(server_round, replies)
        self.checkpoint(server_round)
        return aggregated


class OlderPickling(Checkpoints, older.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        aggregated = super().aggregate_fit(server_round, results, failures)
        self.checkpoint(server_round)
        return aggregated


@pytest.mark.parametrize(("api", "kind"), [("message", Pickling), ("older", OlderPickling)])
def test_a_strategy_pickles_and_copies_itself_as_it_aggregates(api, kind):
    app = App(api=api)
    ours, plain = (app.strategy(kind) for _ in range(2))
    if api == "older":
        ours.on_fit_config_fn = plain.on_fit_config_fn = round_config  # A lambda has no pickle.
    assert_same_outcome(app.ours(ours), app.plain(plain))
    assert (ours.round, type(ours), vars(ours).keys()) == (2, kind, vars(plain).keys())


def round_config(number):
    return {"server-round": number}


class Saving(FedAvg):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.saved = pickle.loads(pickle.dumps(arrays)).to_numpy_ndarrays()  # noqa: S301
        return arrays, metrics


class OlderSaving(older.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        parameters, metrics = super().aggregate_fit(server_round, results, failures)
        self.saved = parameters_to_ndarrays(parameters)
        return parameters, metrics


@pytest.mark.parametrize(("api", "kind"), [("message", Saving), ("older", OlderSaving)])
def test_saving_each_model_needs_every_round_and_gets_its_dtype(api, kind):
    def update(*args):
        return {name: array.astype(np.float32) for name, array in nudge(*args).items()}

    app = App(update=update, initial=update(0, 0, INITIAL), api=api)
    with pytest.raises(EncryptedModelError, match='pass reveal="every-round"'):
        app.ours(app.strategy(kind))
    app.ours(strategy := app.strategy(kind), reveal="every-round")
    assert [array.dtype for array in strategy.saved] == [np.float32] * 2
    assert_same_model(dict(zip(INITIAL, strategy.saved, strict=True)), app.plain().model)


@pytest.mark.parametrize(
    "read",
    [
        lambda arrays, grid: arrays.to_numpy_ndarrays(),
        lambda arrays, grid: arrays == to_record(INITIAL),
        lambda arrays, grid: grid.send_and_receive(
            [Message(RecordDict({"a": arrays}), 1, "query")]
        ),
    ],
)
def test_reading_the_model_in_configure_train_advises_every_round(read):
    class Reading(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            if server_round == 2:
                read(arrays, grid)
            return super().configure_train(server_round, arrays, config, grid)

    with pytest.raises(EncryptedModelError, match='pass reveal="every-round"'):
        App().ours(Reading())


def test_an_own_mean_of_arrays_needs_the_promise_which_names_what_does_not_qualify():
    class Averaging(FedAvg):
        def aggregate_train(self, server_round, replies):
            return aggregate_arrayrecords([r.content for r in replies], "num-examples"), None

    with pytest.raises(EncryptedModelError, match=r"needs_only_mean=True.*unweighted mean"):
        App().ours(Averaging(), reveal="every-round")
    ours = App().ours(Averaging(), reveal="every-round", needs_only_mean=True)
    assert_same_outcome(ours, App().plain(Averaging()))


def test_dropping_a_reply_is_an_error():
    class Choosy(FedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies[1:])

    with pytest.raises(HiddenValueError, match="dropped or reweighted"):
        App().ours(Choosy())


@pytest.mark.parametrize("reveal", ["final", "every-round"])
def test_an_app_with_only_a_named_train_action(reveal, caplog):
    class Finetuning(FedAvg):
        def configure_train(self, *args):
            return [
                Message(message.content, message.metadata.dst_node_id, "train.finetune")
                for message in super().configure_train(*args)
            ]

    app = ClientApp(mods=[BlindedPaillierMod()])

    @app.train("finetune")
    def finetune(message, context):
        model, node = to_arrays(message.content["arrays"]), context.node_config["partition-id"]
        arrays = to_record({name: array + node for name, array in model.items()})
        content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    with MemoryGrid(app) as grid:
        result = train(grid, Finetuning(fraction_evaluate=0), reveal=reveal)
    assert_same(result.arrays, {name: array + 2 for name, array in INITIAL.items()})
    assert warnings_in(caplog) == []


class Counted(MemoryGrid):
    """Notes each trip: whatever is sent before the server next waits."""

    def __init__(self, *args):
        super().__init__(*args)
        self.trips, self._waited = [], True

    def push_messages(self, messages):
        if messages and self._waited:
            self.trips.append([])
        self.trips[-1] += [step_of(message) for message in messages[:1]]
        self._waited = self._waited and not messages
        return super().push_messages(messages)

    def pull_messages(self, message_ids):
        self._waited = True
        return super().pull_messages(message_ids)


def trips_of_round_2(app, strategy, reveal):
    ours = replace(app, grid=Counted).ours(strategy(), 3, reveal=reveal)
    assert_same_outcome(ours, app.plain(strategy(), 3))
    later = itertools.dropwhile(lambda trip: ("train", 2) not in trip, ours.grid.trips)
    return len(list(itertools.takewhile(lambda trip: ("train", 3) not in trip, later)))


@pytest.mark.parametrize(
    ("api", "reveal"),
    [
        ("message", "every-round"),
        ("older", "final"),
        pytest.param("message", "final", marks=pytest.mark.long),
        pytest.param("older", "every-round", marks=pytest.mark.long),
    ],
)
def test_an_evaluation_takes_no_trip_unless_its_function_can_act_on_the_run(api, reveal):
    def strategy(function):
        if api == "older":
            return lambda: app.strategy(function=function)
        return lambda: FedAvg(min_available_nodes=3, evaluate_metrics_aggr_fn=function)

    app, function = App(api=api), weighted_average if api == "older" else weighted_records
    assert trips_of_round_2(app, app.strategy, reveal) == 2
    assert trips_of_round_2(app, strategy(function), reveal) == 2
    assert (
        trips_of_round_2(app, strategy(lambda *_: print() or MetricRecord({"n": 1})), reveal) == 4
    )


def weighted_average(metrics):
    return {"loss": sum(n * float(m["loss"]) for n, m in metrics) / sum(n for n, _ in metrics)}


def weighted_records(contents, key):
    records = [content["metrics"] for content in contents]
    total = sum(r[key] for r in records)
    return MetricRecord({"loss": sum(float(r["loss"]) * r[key] / total for r in records)})
