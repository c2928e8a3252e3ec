"""NumPyClient, client_fn and the strategies of flwr.server.strategy."""

import logging

import numpy as np
import pytest
from flwr.app import Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import adaptiveclipping_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import (
    LegacyContext,
    Server,
    ServerAppComponents,
    ServerConfig,
    SimpleClientManager,
)
from flwr.server import strategy as flower
from flwr.server.workflow import DefaultWorkflow

from flower_ppfl import load_model
from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.errors import ConfigError, EncryptedModelError
from flower_ppfl.flower_records import to_arrays
from flower_ppfl.strategies import BlindedPaillierServerApp, BlindedPaillierWorkflow
from tests.apps import BLINDER, assert_same, journal
from tests.grid import MemoryGrid
from tests.network import crash

INITIAL = [np.arange(6.0).reshape(2, 3), np.array([0.5])]
OWN_MODEL = np.array([1234.5678, -8765.4321])


class Client(NumPyClient):
    def __init__(self, partition):
        self.partition = partition

    def get_parameters(self, config):
        return [OWN_MODEL]

    def fit(self, parameters, config):
        step = config.get("step", 1) * (self.partition + 0.37)
        metrics = {"loss": 0.1 * self.partition, "site": "patient 4711"} if config else {}
        return [0.9 * array + step for array in parameters], 10 * (self.partition + 1), metrics

    def evaluate(self, parameters, config):
        loss = float(parameters[0].sum()) + self.partition
        return loss, 5 + self.partition, {"accuracy": self.partition / 4}


def client_app(protected=True):
    def client_fn(context: Context):
        return Client(context.node_config["partition-id"]).to_client()

    return ClientApp(client_fn=client_fn, mods=[BlindedPaillierMod()] if protected else [])


def weighted(results):
    total = sum(count for count, _ in results)
    names = results[0][1].keys() - {"site"}
    return {name: sum(count * m[name] for count, m in results) / total for name in names}


def strategy(kind=flower.FedAvg, **options):
    return kind(
        **{
            "initial_parameters": ndarrays_to_parameters(INITIAL),
            "min_available_clients": 3,
            "min_fit_clients": 3,
            "fit_metrics_aggregation_fn": weighted,
            "evaluate_metrics_aggregation_fn": weighted,
        }
        | options
    )


def serve(grid, inner, workflow, rounds=3):
    context = Context(grid.run_id, 1, {}, RecordDict(), {})
    legacy = LegacyContext(context, ServerConfig(rounds, round_timeout=60), inner)
    DefaultWorkflow(fit_workflow=workflow)(grid, legacy)
    assert legacy.strategy is inner
    return legacy


def blinded(**options):
    return BlindedPaillierWorkflow(**{"key_bits": 2048, "reveal": "final"} | options)


def model_of(context):
    return to_arrays(context.state["parameters"])


def plain(inner, rounds=3):
    with MemoryGrid(client_app(protected=False)) as grid:
        return serve(grid, inner, None, rounds)


@pytest.mark.parametrize("reveal", ["never", "final", "every-round"])
def test_model_and_history_equal_the_plain_workflows(reveal, caplog):
    options = {"on_fit_config_fn": lambda number: {"step": 1 / number}}
    expected = plain(strategy(**options))
    with MemoryGrid(client_app(), [{}, {}, {}, BLINDER]) as grid:
        ours = serve(grid, strategy(**options), blinded(reveal=reveal))

    assert_same(load_model(), model_of(expected))
    if reveal == "never":
        with pytest.raises(EncryptedModelError, match="load_model"):
            model_of(ours)
    else:
        assert_same(model_of(ours), model_of(expected))
    for name in ("losses_distributed", "metrics_distributed", "metrics_distributed_fit"):
        actual, wanted = getattr(ours.history, name), getattr(expected.history, name)
        if isinstance(wanted, dict):
            assert actual.keys() == wanted.keys()
            actual, wanted = list(actual.values()), list(wanted.values())
        np.testing.assert_allclose(actual, wanted, atol=1e-6)
    assert b"patient 4711" not in grid.traffic


class Named(Server):
    def __init__(self, **parts):
        super().__init__(**parts)
        self.name = "a subclass that leaves the rounds alone"


@pytest.mark.parametrize("in_server", [None, Server, Named])
def test_the_server_app_runs_what_server_fn_returns(in_server, caplog):
    def server_fn(context):
        inner = strategy(evaluate_fn=lambda number, *_: seen.append(number))
        server = (in_server or Server)(client_manager=SimpleClientManager(), strategy=inner)
        parts = {"server": server} if in_server else {"strategy": inner}
        return ServerAppComponents(config=ServerConfig(3), **parts)

    seen, app = [], BlindedPaillierServerApp(server_fn=server_fn, reveal="final", key_bits=2048)
    with MemoryGrid(client_app()) as grid:
        app(grid, context := Context(grid.run_id, 1, {}, RecordDict(), {}))
    assert seen == [0, 3]
    assert "flower-ppfl report" in caplog.records[-1].message
    assert "skipping evaluation" not in caplog.text
    assert_same(model_of(context), model_of(plain(strategy())))


def test_the_server_app_refuses_a_bad_option_and_a_loop_that_would_not_run():
    class Own(Server):
        def fit_round(self, server_round, timeout):
            return None

    def server_fn(context):
        return ServerAppComponents(server=Own(client_manager=SimpleClientManager()))

    with pytest.raises(ConfigError, match="reveal"):
        BlindedPaillierServerApp(server_fn, reveal="last")
    remedy = r"(?s)loop of Own.*fit_round.*return ServerAppComponents"
    with MemoryGrid(client_app()) as grid, pytest.raises(ConfigError, match=remedy):
        BlindedPaillierServerApp(server_fn)(grid, Context(grid.run_id, 1, {}, RecordDict(), {}))


def test_adaptive_clipping_matches_itself_once_its_bit_is_public():
    class Equal(Client):
        def fit(self, parameters, config):
            return super().fit(parameters, {})[0], 1, {}

    def run(workflow, *mods):
        def client_fn(context: Context):
            return Equal(context.node_config["partition-id"]).to_client()

        np.random.seed(0)  # Flower draws its central noise from it.
        inner = flower.DifferentialPrivacyClientSideAdaptiveClipping(
            strategy(), 0.1, 3, initial_clipping_norm=3.0, clipped_count_stddev=0.2
        )
        with MemoryGrid(ClientApp(client_fn, mods=[*mods, adaptiveclipping_mod])) as grid:
            return serve(grid, inner, workflow)

    expected = run(None)
    ours = run(blinded(reveal="every-round"), BlindedPaillierMod(public=["norm_bit"]))
    assert_same(model_of(ours), model_of(expected), 1e-6)
    assert ours.strategy.clipping_norm == expected.strategy.clipping_norm != 3
    with pytest.raises(ConfigError, match=r"public=\['norm_bit'\]"):
        run(blinded(reveal="every-round", needs_only_mean=True), BlindedPaillierMod())


def test_a_clean_run_logs_no_warning(caplog):
    with MemoryGrid(client_app()) as grid:
        serve(grid, strategy(), blinded())
    assert [r.message for r in caplog.records if r.levelno >= logging.WARNING] == []


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (flower.FedProx, {"proximal_mu": 0.1}),
        (flower.FedAvgM, {"server_momentum": 0.9}),
        (flower.FedAdam, {}),
        (flower.FedYogi, {}),
        (flower.FedAdagrad, {}),
    ],
)
def test_other_strategies_match_themselves(kind, options):
    with MemoryGrid(client_app()) as grid:
        ours = serve(grid, strategy(kind, **options), blinded(reveal="every-round"))
    assert_same(model_of(ours), model_of(plain(strategy(kind, **options))), 1e-6)


@pytest.mark.parametrize(("reveal", "rounds"), [("final", [0, 3]), ("every-round", [0, 1, 2, 3])])
def test_evaluate_fn_sees_the_models_that_reveal_allows(reveal, rounds):
    def evaluate_fn(server_round, arrays, config):
        return float(arrays[1][0]), {}

    expected = dict(plain(strategy(evaluate_fn=evaluate_fn)).history.losses_centralized)
    with MemoryGrid(client_app()) as grid:
        ours = serve(grid, strategy(evaluate_fn=evaluate_fn), blinded(reveal=reveal))
    assert ours.history.losses_centralized == [(n, pytest.approx(expected[n])) for n in rounds]


@pytest.mark.parametrize(
    ("inner", "remedy"),
    [
        (lambda: strategy(flower.FedMedian), "each node's own update"),
        (lambda: strategy(flower.FedAdam), 'reveal="every-round"'),
        (lambda: strategy(evaluate_fn=lambda *_: None), "evaluate on the nodes"),
        (lambda: strategy(initial_parameters=None), "initial_parameters"),
    ],
)
def test_a_mismatch_is_refused_before_training(inner, remedy):
    with MemoryGrid(client_app()) as grid, pytest.raises(ConfigError, match=remedy):
        serve(grid, inner(), blinded(reveal="never"))
    assert {message.metadata.message_type for message in grid.sent} <= {"get_parameters"}
    assert OWN_MODEL.tobytes() not in grid.traffic


@pytest.mark.parametrize("kind", ["get_parameters", "get_properties", "query.anything"])
def test_no_other_message_gives_a_model_away(kind):
    with MemoryGrid(client_app()) as grid:
        [reply] = grid.send_and_receive([Message(RecordDict(), grid.nodes[0].id, kind)])
    assert "BlindedPaillierMod" in reply.error.reason


def test_a_plain_server_gets_nothing():
    with MemoryGrid(client_app()) as grid:
        context = serve(grid, strategy(), None, rounds=1)
    assert all("BlindedPaillierServerApp" in reply.error.reason for reply in grid.received)
    assert_same(model_of(context), dict(zip("01", INITIAL, strict=True)))


def test_a_crashed_run_is_resumed():
    with MemoryGrid(client_app()) as grid, pytest.raises(KeyboardInterrupt):
        grid.before["unblind-train", 2] = crash
        serve(grid, strategy(), blinded(resume=True))
    with MemoryGrid(client_app()) as grid:
        ours = serve(grid, strategy(), blinded(resume=True))
    assert [entry.number for entry in journal().rounds] == [0, 2, 3]
    assert_same(model_of(ours), model_of(plain(strategy())))


def test_a_node_that_restarts_is_sampled_again():
    with MemoryGrid(client_app()) as grid:
        grid.before["train", 2] = grid.nodes[2].restart
        ours = serve(grid, strategy(), blinded())
    assert len(journal().rounds[3].cohort) == 3
    assert_same(model_of(ours), model_of(plain(strategy(), 3 - bool(journal().rounds[2].failure))))
