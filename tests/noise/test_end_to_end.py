"""Each mechanism through the real strategy and mod, with an eye on what the server gets."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flower_ppfl.clients import BlindedPaillierMod, DpSgd, UpdateNoise, private_batches
from flower_ppfl.errors import TrainingError
from flower_ppfl.noise import DeviceNoise, Ledger, NoisedRecords
from tests.grid import MemoryGrid
from tests.noise.federation import Watching, federate, node_folder, statements

pytestmark = pytest.mark.usefixtures("quick_runs")

COUNT = 123


def app_with(noise, fit, make_model=lambda: nn.Linear(2, 2)):
    app = ClientApp(mods=[BlindedPaillierMod(noise=noise)])

    @app.train()
    def train(message, context):
        model = make_model()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        fit(model, context)
        metrics = MetricRecord({"num-examples": COUNT, "loss": 0.25})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"num-examples": COUNT, "accuracy": 0.75})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def records():
    labels = torch.arange(COUNT) % 2
    return TensorDataset(torch.eye(2)[labels], labels)


def epoch(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def plain_fit(model, _):
    epoch(model, torch.optim.SGD(model.parameters(), lr=1), DataLoader(records(), 41))


def separates(result):
    model = nn.Linear(2, 2)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    return model(torch.eye(2)).argmax(dim=1).tolist() == [0, 1]


def wrong_model():
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": -torch.eye(2) / 4, "bias": torch.zeros(2)})
    return model


def test_update_noise_leaves_the_server_no_count_and_no_metric(seeded):
    noise = UpdateNoise(epsilon=300, delta=1e-5, clip_norm=1, rounds=2)
    inner = Watching()
    result = federate(MemoryGrid(app_with(noise, plain_fit)), wrong_model(), 2, inner)
    assert separates(result)
    assert inner.train == [{"num-examples": 1}] * 6
    assert not inner.evaluate
    assert [s.run_epsilon for s in statements()] == pytest.approx([300] * 3)


def test_dp_sgd_leaves_the_server_a_noised_count_and_what_is_declared_public(seeded):
    def fit(model, _):
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        with private_batches(model, optimizer, DataLoader(records(), 41)) as batches:
            epoch(model, optimizer, batches)

    noise = DpSgd(epsilon=8, delta=1e-5, rounds=2, sample_rate=0.25, public_evaluation=True)
    inner = Watching()
    result = federate(MemoryGrid(app_with(noise, fit)), wrong_model(), 2, inner)
    assert separates(result)
    assert all(seen.keys() == {"num-examples"} for seen in inner.train)
    weights = {seen["num-examples"] for seen in inner.train}
    assert len(weights) == 3
    assert all(0 < abs(weight - COUNT) < 30 for weight in weights)
    assert result.evaluate_metrics_clientapp[2]["accuracy"] == pytest.approx(0.75)
    assert all(7.98 < s.run_epsilon <= 8 for s in statements())


def test_device_noise_in_an_app_is_drawn_and_charged_once():
    bounds = {"sensor": [(0, 1)] * 2}
    noise = DeviceNoise(epsilon=8, delta=1e-5, bounds=bounds, block=10, public_labels=True)
    seen = set()

    def fit(model, context):
        noised = noise.apply_to_dataset(records(), ledger=Ledger.of_node(context.node_config))
        seen.add(noised.tensors[0].numpy().tobytes())
        epoch(model, torch.optim.SGD(model.parameters(), lr=1), DataLoader(noised, 4))

    assert separates(federate(MemoryGrid(app_with(None, fit)), wrong_model(), 2))
    assert len(seen) == 3
    assert [s.lifetime_epsilon for s in statements()] == pytest.approx([8] * 3)


def test_under_device_noise_an_evaluation_of_raw_records_leaves_only_if_declared_public():
    noise = DeviceNoise(epsilon=8, delta=1e-5, bounds={"sensor": [(0, 1)] * 2})

    def fit(_, context):
        noise.apply(np.eye(2), ledger=Ledger.of_node(context.node_config))

    def evaluated(option):
        result = federate(MemoryGrid(app_with(option, fit)), wrong_model(), 1)
        return dict(result.evaluate_metrics_clientapp.get(1, {}))

    assert evaluated(NoisedRecords(public_evaluation=True)) == {"accuracy": pytest.approx(0.75)}
    assert evaluated(None) == {}


def test_a_restarted_node_keeps_its_spending_and_declines_at_its_cap(caplog):
    noise = UpdateNoise(epsilon=4, delta=1e-5, clip_norm=1, rounds=5)
    grid = MemoryGrid(app_with(noise, plain_fit), [{"ppfl-cap-update": 3.6}, {}, {}, {}])
    Ledger(node_folder(0)).start()
    inner, spent = Watching(fraction_evaluate=0), []

    def after_round(server_round, _):
        spent.extend(statement.lifetime_epsilon for statement in statements(1))
        if server_round == 2:
            grid.nodes[0].restart()

    federate(grid, wrong_model(), 5, inner, evaluate_fn=after_round)
    assert np.sign(np.diff(spent)).tolist() == [1, 1, 1, 0]
    assert len(inner.train) == 4 * 4 + 3
    assert "past its cap of 3.6" in caplog.text
    assert b"past its cap" not in grid.traffic


def test_batch_norm_with_noise_and_fedadam_stays_finite(seeded):
    def make_model():
        model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
        model[0].running_var.fill_(0.001)
        return model

    noise = UpdateNoise(epsilon=1, delta=1e-5, clip_norm=1, rounds=3)
    checked = []

    def check(server_round, arrays):
        model = make_model().eval()
        model.load_state_dict(arrays.to_torch_state_dict())
        checked.append(model[0].running_var.min() > 0 and model(torch.eye(2)).isfinite().all())

    grid = MemoryGrid(app_with(noise, plain_fit, make_model))
    federate(grid, make_model(), 3, FedAdam(fraction_evaluate=0), evaluate_fn=check)
    assert checked == [True] * 4


@pytest.mark.parametrize("value", [torch.nan, 1e30])
def test_diverged_training_is_not_reported_to_the_server(value):
    def fit(model, context):
        if context.node_config["partition-id"] == 0:
            nn.init.constant_(model.weight, value)

    noise = UpdateNoise(epsilon=1, delta=1e-5, clip_norm=1, rounds=1)
    inner = Watching(fraction_evaluate=0)
    federate(MemoryGrid(app_with(noise, fit), 4), wrong_model(), 1, inner)
    assert len(inner.train) == 4


def test_shared_noise_has_the_full_variance_without_a_readers_own_share(seeded):
    def make_model():
        return nn.Linear(50, 50, bias=False)

    noise = UpdateNoise(epsilon=1, delta=1e-5, clip_norm=0.5, rounds=1, shared=True)
    grid = MemoryGrid(app_with(noise, lambda *_: None, make_model))
    (mean,) = federate(
        grid, make_model(), 1, FedAvg(fraction_evaluate=0)
    ).arrays.to_numpy_ndarrays()
    assert (3 * mean).var() * 2 / 3 == pytest.approx(3.730632**2, rel=0.1)


def test_forgetting_private_batches_is_blamed_on_the_noise(caplog):
    app = app_with(DpSgd(epsilon=8, delta=1e-5, rounds=1), lambda *_: None)
    with pytest.raises(TrainingError, match="its use of noise is wrong; its log says"):
        federate(MemoryGrid(app), nn.Linear(2, 2), 1, FedAvg(fraction_evaluate=0))
    assert "its use of noise is wrong (The mod is set to DP-SGD" in caplog.text
