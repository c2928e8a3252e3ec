"""Small apps in the manner of Flower's examples give what they give without flower-ppfl."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, Result
from opacus import PrivacyEngine
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.demo.superlink import command_for
from flower_ppfl.demo.supervisor import require_success, supervised
from flower_ppfl.errors import HiddenValueError
from flower_ppfl.flower_records import to_arrays
from flower_ppfl.strategies import BlindedPaillierStrategy, secure_sum
from tests.flower import adapters
from tests.flower.plain import QUICK, assert_same_history, assert_same_model, close
from tests.grid import MemoryGrid


def network(arrays=None):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
    if arrays:
        net.load_state_dict(arrays.to_torch_state_dict())
    return net


def data(node, rows):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(node))
    return x, (x[:, 0] + 0.3 * node > x[:, 1]).long()


def fit(net, optimiser, batches):
    for x, y in batches:
        optimiser.zero_grad()
        cross_entropy(net(x), y).backward()
        optimiser.step()


def reply(message, net, **records):
    arrays = {"arrays": ArrayRecord(net.state_dict())} if net else {}
    return Message(RecordDict(arrays | records), reply_to=message)


def run(make_client, strategy, mod=None, nodes=3, start=None, **options):
    """Without ``mod``, this is plain Flower."""
    with MemoryGrid(make_client([mod] if mod else []), nodes) as grid:
        strategy = BlindedPaillierStrategy(strategy, **QUICK | options) if mod else strategy
        return strategy.start(grid, ArrayRecord(network().state_dict()), 3, **start or {})


def assert_same_result(ours, plain):
    assert_same_model(to_arrays(ours.arrays), to_arrays(plain.arrays))
    for name in (
        "train_metrics_clientapp",
        "evaluate_metrics_clientapp",
        "evaluate_metrics_serverapp",
    ):
        assert_same_history(getattr(ours, name), getattr(plain, name))


def test_a_loop_that_schedules_logs_and_saves_its_best_checkpoint(tmp_path):
    def make_client(mods):
        app = ClientApp(mods=mods)

        @app.train()
        def train(message, context):
            node, net = context.node_config["partition-id"], network(message.content["arrays"])
            optimiser = torch.optim.SGD(net.parameters(), message.content["config"]["lr"])
            fit(net, optimiser, [data(node, 30 + node)] * 3)
            return reply(message, net, metrics=MetricRecord({"num-examples": 30 + node}))

        @app.evaluate()
        def evaluate(message, context):
            x, y = data(context.node_config["partition-id"], 20)
            loss = cross_entropy(network(message.content["arrays"])(x), y).item()
            return reply(message, None, metrics=MetricRecord({"loss": loss, "num-examples": 20}))

        return app

    class Checkpointing(FedAvg):
        def set_folder(self, folder):
            self.folder = folder
            folder.mkdir()

        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] *= 0.5
            return super().configure_train(server_round, arrays, config, grid)

        def start(self, grid, initial_arrays, num_rounds=3, timeout=3600, evaluate_fn=None):
            result, arrays, config, best = Result(), initial_arrays, ConfigRecord({"lr": 1.0}), 9
            for number in range(1, num_rounds + 1):
                messages = self.configure_train(number, arrays, config, grid)
                arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
                messages = self.configure_evaluate(number, arrays, ConfigRecord(), grid)
                metrics = self.aggregate_evaluate(number, grid.send_and_receive(messages))
                result.arrays, result.evaluate_metrics_clientapp[number] = arrays, metrics
                result.evaluate_metrics_serverapp[number] = central = evaluate_fn(number, arrays)
                (self.folder / f"{number}.json").write_text(json.dumps(dict(metrics)))
                if central["loss"] < best:
                    best = central["loss"]
                    torch.save(arrays.to_torch_state_dict(), self.folder / "best.pt")
            return result

    def central(server_round, arrays):
        x, y = data(1, 50)
        return MetricRecord({"loss": cross_entropy(network(arrays)(x), y).item()})

    results, best = [], []
    for name, mod in (("ours", BlindedPaillierMod()), ("plain", None)):
        (strategy := Checkpointing()).set_folder(tmp_path / name)
        results.append(
            run(make_client, strategy, mod, start={"evaluate_fn": central}, reveal="every-round")
        )
        best.append(to_arrays(ArrayRecord(torch.load(tmp_path / name / "best.pt"))))
    assert_same_result(*results)
    assert_same_model(*best)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_opacus_reports_its_largest_epsilon():
    def make_client(mods):
        app = ClientApp(mods=mods)

        @app.train()
        def train(message, context):
            node, net = context.node_config["partition-id"], network(message.content["arrays"])
            engine, rows = PrivacyEngine(accountant="rdp"), 16 * (node + 1)
            fit(
                *engine.make_private(
                    module=net,
                    optimizer=torch.optim.SGD(net.parameters(), 0.1),
                    data_loader=DataLoader(TensorDataset(*data(node, rows)), 8),
                    noise_multiplier=1.5,
                    max_grad_norm=1,
                )
            )
            metrics = {"epsilon": float(engine.get_epsilon(1e-5)), "num-examples": rows}
            return reply(message, net, metrics=MetricRecord(metrics))

        return app

    def worst(contents, weight_key):
        return MetricRecord({"epsilon": max(c["metrics"]["epsilon"] for c in contents)})

    ours, plain = (
        run(make_client, FedAvg(fraction_evaluate=0, train_metrics_aggr_fn=worst), mod)
        for mod in (BlindedPaillierMod(public=["epsilon"]), None)
    )
    assert_same_result(ours, plain)


def test_a_strategy_that_keeps_only_the_nodes_which_say_that_they_trained():
    def make_client(mods):
        app = ClientApp(mods=mods)

        @app.train()
        def train(message, context):
            node, net = context.node_config["partition-id"], network(message.content["arrays"])
            rows = (8, 16, 24, 3)[node]
            fit(net, torch.optim.SGD(net.parameters(), 0.1), [data(node, 8)] * (rows // 8))
            used = MetricRecord({"num-examples": rows // 8 * 8 if counts_used else rows})
            return reply(message, net, metrics=used, status=ConfigRecord({"trained": rows >= 8}))

        return app

    class OnlyTrained(FedAvg):
        def aggregate_train(self, server_round, replies):
            trained = [r for r in replies if r.has_content() and r.content["status"]["trained"]]
            return super().aggregate_train(server_round, trained)

    def outcome(mod, nodes):
        return run(make_client, OnlyTrained(fraction_evaluate=0), mod, nodes)

    counts_used, mod = False, BlindedPaillierMod(public=["status"])
    assert_same_result(outcome(mod, 3), outcome(None, 3))
    with pytest.raises(HiddenValueError, match="with 0 to stay out"):
        outcome(mod, 4)
    counts_used = True
    assert_same_result(outcome(mod, 4), outcome(None, 4))


def test_histograms_of_data_frames():
    def make_client(mods):
        app = ClientApp(mods=mods)

        @app.query()
        def query(message, context):
            node = context.node_config["partition-id"]
            frame = pd.DataFrame(data(node, 40 + node)[0].numpy(), columns=list("abcd"))
            figures = {"rows": len(frame)}
            for name, column in frame.items():
                figures[name] = np.histogram(column, np.linspace(-2, 2, 9))[0].tolist()
                figures[f"{name}-total"] = float(column.sum())
            return reply(message, None, query_results=MetricRecord(figures))

        return app

    def questions(grid):
        return [Message(RecordDict(), node_id, "query") for node_id in grid.get_node_ids()]

    with MemoryGrid(make_client([])) as grid:
        each = [r.content["query_results"] for r in grid.send_and_receive(questions(grid))]
    with MemoryGrid(make_client([BlindedPaillierMod(sums=["query"])])) as grid:
        total = secure_sum(grid, questions(grid), key_bits=2048)["query_results"]
    assert dict(total) == {n: close(np.sum([r[n] for r in each], 0).tolist()) for n in each[0]}


def plain_adapters():
    with MemoryGrid(adapters.make_client([])) as grid:
        outcome = adapters.serve(grid, lambda strategy: strategy)
    return {name: pytest.approx(value, abs=1e-6) for name, value in outcome.items()}


def test_adapters_with_a_count_of_their_traffic():
    with MemoryGrid(adapters.client) as grid:
        ours = adapters.serve(grid, lambda strategy: BlindedPaillierStrategy(strategy, **QUICK))
    assert ours == plain_adapters()


@pytest.mark.long
def test_the_same_through_flwr_run(ppfl_home, tmp_path):
    output = tmp_path / "outcome.json"
    command = command_for(adapters.__name__, 3, {"output": str(output)})
    with supervised(command, ppfl_home, PYTHONPATH=str(Path(__file__).parents[2])) as child:
        require_success(child, ppfl_home)
    assert json.loads(output.read_text()) == plain_adapters()
