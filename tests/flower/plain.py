"""One app on either of Flower's APIs, with and without flower-ppfl, to hold the two together."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as older
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.flower_records import to_arrays, to_record
from flower_ppfl.strategies import BlindedPaillierStrategy, BlindedPaillierWorkflow
from tests.apps import INITIAL, nudge
from tests.grid import MemoryGrid

APIS = ["message", "older"]
QUICK = {"key_bits": 2048, "cipher": "hybrid", "reveal": "final", "patience": 20}


@dataclass
class Outcome:
    arrays: object
    """By name, or a function that raises if the server may not read them."""
    train: dict
    evaluate: dict
    central: dict
    grid: MemoryGrid

    @property
    def model(self):
        return self.arrays()


@dataclass
class App:
    """``metrics`` and ``weights`` have an entry for each node. Text goes in a ConfigRecord."""

    weights: tuple = (300, 300, 400)
    metrics: tuple = ()
    update: object = nudge
    initial: dict = field(default_factory=lambda: INITIAL)
    public: tuple = ()
    counts: tuple = ()
    record: str = "metrics"
    api: str = "message"
    grid: object = MemoryGrid

    def strategy(self, kind=None, *, function=None, evaluate=True, **options):
        """``function`` gets (weight, metrics) pairs, as on the older API, in both phases."""
        count = len(self.weights)
        options = {"fraction_evaluate": float(evaluate)} | options
        if self.api == "older":
            return (kind or older.FedAvg)(
                initial_parameters=ndarrays_to_parameters(list(self.initial.values())),
                on_fit_config_fn=lambda number: {"server-round": number},
                min_available_clients=count,
                fit_metrics_aggregation_fn=function,
                evaluate_metrics_aggregation_fn=function,
                **options,
            )

        def on_records(contents, key):
            records = [content[self.record] for content in contents]
            return MetricRecord(function([(record[key], record) for record in records]))

        if function:
            options |= {"train_metrics_aggr_fn": on_records, "evaluate_metrics_aggr_fn": on_records}
        return (kind or FedAvg)(min_available_nodes=count, **options)

    def plain(self, strategy=None, rounds=2, **start):
        return self._run(strategy or self.strategy(), rounds, start, None)

    def ours(self, strategy=None, rounds=2, start=None, **options):
        return self._run(strategy or self.strategy(), rounds, start or {}, QUICK | options)

    def client(self, protected):
        mods = [BlindedPaillierMod(public=self.public, counts=self.counts)] if protected else []
        if self.api == "older":
            return ClientApp(client_fn=self._older_client, mods=mods)
        app = ClientApp(mods=mods)

        @app.train()
        @app.evaluate()
        def work(message, context):
            node, content = context.node_config["partition-id"], {}
            if message.metadata.message_type == "train":
                number = message.content["config"].get("server-round", 0)
                model = to_arrays(message.content["arrays"])
                content["arrays"] = to_record(self.update(node, number, model))
            own = self._metrics_of(node)
            texts = {name: own.pop(name) for name in list(own) if isinstance(own[name], str)}
            content[self.record] = MetricRecord(own | {"num-examples": self.weights[node]})
            content |= {"notes": ConfigRecord(texts)} if texts else {}
            return Message(RecordDict(content), reply_to=message)

        return app

    def _metrics_of(self, node):
        return dict(self.metrics[node]) if self.metrics else {"loss": 0.25 + node}

    def _older_client(self, context: Context):
        app, node = self, context.node_config["partition-id"]

        class Client(NumPyClient):
            def fit(self, parameters, config):
                model = dict(zip(app.initial, parameters, strict=False))
                arrays = app.update(node, config["server-round"], model)
                return list(arrays.values()), app.weights[node], app._metrics_of(node)

            def evaluate(self, parameters, config):
                return 0.5 + node, app.weights[node], app._metrics_of(node)

        return Client().to_client()

    def _run(self, strategy, rounds, start, options):
        with self.grid(self.client(options is not None), len(self.weights)) as grid:
            if self.api == "older":
                return self._run_older(grid, strategy, rounds, options)
            strategy = BlindedPaillierStrategy(strategy, **options) if options else strategy
            result = strategy.start(
                grid=grid, initial_arrays=to_record(self.initial), num_rounds=rounds, **start
            )
        histories = [
            {number: dict(metrics) for number, metrics in history.items()}
            for history in (
                result.train_metrics_clientapp,
                result.evaluate_metrics_clientapp,
                result.evaluate_metrics_serverapp,
            )
        ]
        return Outcome(lambda: to_arrays(result.arrays), *histories, grid)

    def _run_older(self, grid, strategy, rounds, options):
        context = Context(grid.run_id, 1, {}, RecordDict(), {})
        context = LegacyContext(context, ServerConfig(rounds, round_timeout=60), strategy)
        DefaultWorkflow(options and BlindedPaillierWorkflow(**options))(grid, context)
        history = context.history

        def model():
            arrays = context.state["parameters"].to_numpy_ndarrays()
            return dict(zip(self.initial, arrays, strict=False))

        return Outcome(
            model,
            _by_round(history.metrics_distributed_fit),
            _by_round(history.metrics_distributed | {"the loss": history.losses_distributed}),
            _by_round(history.metrics_centralized | {"the loss": history.losses_centralized}),
            grid,
        )


def _by_round(series):
    rounds = {}
    for name, entries in series.items():
        for number, value in entries:
            rounds.setdefault(number, {})[name] = value
    return rounds


def warnings_in(caplog):
    return [r.message for r in caplog.records if r.name == "flwr.ppfl" and r.levelname != "INFO"]


def close(value):
    return pytest.approx(value, rel=1e-6, abs=1e-9, nan_ok=True)


def assert_same_history(actual, expected):
    assert list(actual) == list(expected)
    for number, metrics in expected.items():
        assert dict(actual[number]) == {name: close(value) for name, value in metrics.items()}


def assert_same_model(actual, expected, rtol=1e-6, atol=1e-6):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert actual[name].shape == array.shape, name
        np.testing.assert_allclose(actual[name], array, rtol=rtol, atol=atol, err_msg=name)


def assert_same_outcome(ours, plain):
    assert_same_model(ours.model, plain.model)
    assert_same_history(ours.train, plain.train)
    assert_same_history(ours.evaluate, plain.evaluate)
