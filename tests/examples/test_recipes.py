"""The recipes and the statistics example, in memory, against plain Flower, SciPy and NumPy."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, QFedAvg
from scipy import stats

from flower_ppfl import load_model
from flower_ppfl.flower_records import to_arrays
from tests.apps import assert_same
from tests.grid import MemoryGrid
from tests.scaffold import Scaffold, StatefulGrid, scaffold_client

EXAMPLES = Path(__file__).parents[2] / "examples"
CONFIG = {"num-sites": 3, "num-rounds": 3}


@pytest.fixture(autouse=True)
def _examples(monkeypatch, quick_runs):
    for name in ("recipes", "statistics"):
        monkeypatch.syspath_prepend(EXAMPLES / name)


def recipe(name):
    return importlib.import_module(f"recipes.{name}")


def run(client, server, config=CONFIG):
    with StatefulGrid(client, run_config=config) as grid:
        server(grid, Context(grid.run_id, 1, {}, RecordDict(), config))


def test_scaffold_equals_the_usual_one_in_plain_flower():
    ours, task = recipe("scaffold"), recipe("regression")
    run(ours.client, ours.server)
    twin = Scaffold(task.FEATURES)
    with StatefulGrid(scaffold_client(task.fit, task.STEPS * task.LEARNING_RATE)) as grid:
        result = twin.start(grid, ArrayRecord([np.zeros(task.FEATURES)]), 3)
    expected = {"weights": result.arrays["0"].numpy(), "control": twin.control}
    assert_same(load_model(), expected, 1e-6)


def test_qfedavg_equals_flowers_own():
    ours, task, plain = recipe("qfedavg"), recipe("regression"), ClientApp()

    @plain.train()
    def train(message, context):
        trained, loss = task.fit(context, message.content["arrays"]["0"].numpy())
        metrics = MetricRecord({"num-examples": 100, "train_loss": loss})
        content = RecordDict({"arrays": ArrayRecord([trained]), "metrics": metrics})
        return Message(content, reply_to=message)

    run(ours.client, ours.server)
    with MemoryGrid(plain) as grid:
        twin = QFedAvg(task.LEARNING_RATE, ours.Q, fraction_evaluate=0)
        result = twin.start(grid, ArrayRecord([np.zeros(task.FEATURES)]), 3)
    assert_same(load_model(), to_arrays(result.arrays), 1e-6)


def test_kaplan_meier_equals_scipys_on_the_pooled_pumps(capsys):
    ours = recipe("kaplan_meier")
    run(ours.client, ours.server)
    shown = [float(x) for x in re.findall(r"Month \d+: (\S+) survive", capsys.readouterr().out)]
    last_seen, failed = map(np.concatenate, zip(*map(ours.load_pumps, range(3)), strict=True))
    curve = stats.ecdf(stats.CensoredData.right_censored(last_seen, ~failed)).sf
    assert shown == pytest.approx(curve.evaluate(list(ours.MONTHS)), abs=1e-6)


@pytest.mark.long
def test_lora_equals_plain_fedavg(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for package in ("transformers", "peft"):
        pytest.importorskip(package, reason="it needs `pip install --group lora`")
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip("it needs `hf download distilbert/distilgpt2`, with HF_HOME set for both")
    config = {"base-model": str(Path(weights).parent), "num-rounds": 2}
    ours, plain = recipe("lora"), ClientApp()
    plain.train()(ours.train)

    torch.manual_seed(0)
    run(ours.client, ours.server, config)
    torch.manual_seed(0)
    model = ours.with_adapters(Context(1, 1, {}, RecordDict(), config))
    with MemoryGrid(plain, run_config=config) as grid:
        initial = ArrayRecord(ours.get_peft_model_state_dict(model))
        result = FedAvg(fraction_evaluate=0).start(grid, initial, 2)
    assert_same(load_model(), to_arrays(result.arrays), 1e-5)
    losses = result.train_metrics_clientapp
    assert losses[2]["loss"] < losses[1]["loss"]


def test_the_statistics_example_keeps_a_small_variance_of_large_readings(monkeypatch, capsys):
    from site_statistics import client_app, server_app

    pressures = np.random.default_rng(0).normal(101_325, 0.05, (3, 400))
    monkeypatch.setattr(client_app, "load_temperatures", pressures.__getitem__)
    run(client_app.app, server_app.app)
    assert f"mean {pressures.mean():.2f} and variance {pressures.var():.4g}\n" in (
        capsys.readouterr().out
    )
