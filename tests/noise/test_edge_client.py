import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedProx
from ray import cloudpickle
from torch import nn

from flower_ppfl.clients import EdgeClient, UpdateNoise, edge_training
from flower_ppfl.core import storage
from flower_ppfl.core.state.journal import load_journals
from flower_ppfl.core.state.models import read_about
from flower_ppfl.detection.classifier import Classifier
from flower_ppfl.errors import ConfigError, TrainingError
from flower_ppfl.noise import Account
from flower_ppfl.quality import assess
from flower_ppfl.records import Collector, Readings, load_factory
from tests.grid import MemoryGrid
from tests.noise.federation import federate, node_folder, statements

pytestmark = pytest.mark.usefixtures("quick_runs")

CONFIG = """
[labels]
classes = ["normal", "worn"]
public = true
[devices.pump]
signals = ["heat", "hum"]
bounds = { heat = [0, 100], hum = [0, 1] }
[training]
learning_rate = 0.5
"""
TEST = "[test]\nunprotected = true\n"
DEVICE = "[device_noise]\nepsilon = 8\nblock = 20\n"
DP_SGD = "[dp_sgd]\nepsilon = 8\nrounds = 2\nsample_rate = 0.25\npublic_size = 250\n"
UPDATE = UpdateNoise(epsilon=1000, delta=1e-5, clip_norm=2, rounds=2)


def readings(count, source):
    worn = np.arange(count) % 2
    values = (0.2 + 0.6 * worn[:, None] + np.linspace(-0.1, 0.1, count)[:, None]) * [100, 1]
    return Readings(
        ["heat", "hum"], values, labels=np.array(["normal", "worn"])[worn], source=source
    )


def factories(*configs, records=200):
    for partition, config in enumerate(configs):
        folder = storage.private_folder(node_folder(partition))
        (folder / "factory.toml").write_text(CONFIG + config)
        with Collector(folder) as collector:
            if records:
                collector.ingest(readings(records, "train"))
            if TEST in config:
                collector.ingest(readings(40, "test"), test=True)


def wrong_model():
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.tensor([[0.2] * 2, [-0.2] * 2]), "bias": torch.zeros(2)})
    return model


@pytest.mark.parametrize(
    ("config", "noise", "accounts", "weight", "metrics"),
    [
        ("", None, [], 200, {"train_loss"}),
        (DEVICE, None, [Account.DEVICE], 200, {"train_loss"}),
        (DP_SGD, None, [Account.DP_SGD], 250, set()),
        ("", UPDATE, [Account.UPDATE], 1, set()),
        (DEVICE + DP_SGD, None, [Account.DEVICE, Account.DP_SGD], 250, set()),
    ],
    ids=["none", "device", "dp-sgd", "update", "device and dp-sgd"],
)
def test_it_learns_from_the_store(seeded, config, noise, accounts, weight, metrics):
    factories(*[config + TEST] * 3)
    result = federate(MemoryGrid(EdgeClient(wrong_model, noise=noise)), wrong_model(), 2)
    if len(accounts) < 2:  # Ten block means are too few for DP-SGD.
        assert result.evaluate_metrics_clientapp[2]["accuracy"] > 0.95
    [journal] = load_journals(storage.server_folder())
    assert [*journal.rounds[2].cohort.values()] == [weight] * 3
    assert journal.rounds[2].metrics.get("train", {}).keys() == metrics
    assert [statement.account for statement in statements()] == accounts * 3


def test_only_nodes_with_an_unprotected_test_set_evaluate():
    factories(TEST, TEST, TEST, "")
    app = cloudpickle.loads(cloudpickle.dumps(EdgeClient(wrong_model())))
    result = federate(MemoryGrid(app, 4), wrong_model(), 1)
    assert result.evaluate_metrics_clientapp[1]["accuracy"] == pytest.approx(1)
    assert result.evaluate_metrics_clientapp[1]["confusion"] == pytest.approx([0.5, 0, 0, 0.5])


def test_the_server_can_set_the_learning_rate_where_the_config_lets_it():
    factories(*["server_sets_rate = true"] * 3)
    grid, config = MemoryGrid(EdgeClient(wrong_model)), ConfigRecord({"lr": 0.0})
    result = federate(grid, wrong_model(), 1, FedProx(proximal_mu=0.1), train_config=config)
    start = ArrayRecord(wrong_model().state_dict())
    assert result.arrays["weight"].numpy() == pytest.approx(start["weight"].numpy())


@pytest.mark.parametrize("asked", [{"lr": 0.0}, {"proximal-mu": 1e5}])
def test_otherwise_the_server_cannot_stop_a_node_from_learning(seeded, caplog, asked):
    factories(*[TEST] * 3)
    grid = MemoryGrid(EdgeClient(wrong_model))
    result = federate(grid, wrong_model(), 4, train_config=ConfigRecord(asked))
    assert result.evaluate_metrics_clientapp[4]["accuracy"] > 0.95
    assert "server_sets_rate" in caplog.text


def test_the_server_reads_the_confusion_matrix_of_all_test_records():
    factories(*["server_sets_rate = true\n" + TEST] * 3)
    with Collector(node_folder(0)) as collector:  # Worn, but with a normal pump's readings.
        collector.ingest(
            Readings(["heat", "hum"], [[20, 0.2]] * 30, labels="worn", source="more"), test=True
        )
    grid = MemoryGrid(EdgeClient(wrong_model))
    result = federate(grid, wrong_model(), 1, train_config=ConfigRecord({"lr": 0.0}))
    metrics = result.evaluate_metrics_clientapp[1]
    assert metrics["confusion"] == pytest.approx(np.array([0, 60, 60, 30]) / 150)
    assert [one.name for one in assess(metrics).classes] == ["normal", "worn"]


DIFFERENCES = [
    ("classes", '"normal", "worn"', '"worn", "normal"'),
    ("bounds", "[0, 100]", "[0, 1000]"),
    ("signals", '"heat", "hum"', '"hum", "heat"'),
    ("steps", "bounds =", 'steps = [{ step = "clip", low = 0, high = 90 }]\nbounds ='),
]


@pytest.mark.parametrize(("setting", "old", "new"), DIFFERENCES)
def test_a_factory_with_other_inputs_stops_a_training_of_three(caplog, setting, old, new):
    factories("", "")
    (storage.private_folder(node_folder(2)) / "factory.toml").write_text(CONFIG.replace(old, new))
    with Collector(node_folder(2)) as collector:
        collector.ingest(readings(200, "train"))
    with pytest.raises(TrainingError) as refusal:
        federate(MemoryGrid(EdgeClient(wrong_model)), wrong_model(), 1)
    assert "partition-2" in str(refusal.value)
    assert setting in str(refusal.value)
    assert not list(node_folder(0).rglob("model.npz"))


def test_among_more_it_is_left_out_and_cannot_use_their_model(seeded, caplog):
    factories(*[TEST] * 4)
    swapped = CONFIG.replace('"normal", "worn"', '"worn", "normal"')
    (node_folder(0) / "factory.toml").write_text(swapped + TEST)
    result = federate(MemoryGrid(EdgeClient(wrong_model), 4), wrong_model(), 2)
    assert result.evaluate_metrics_clientapp[2]["accuracy"] > 0.95
    assert assess(result.evaluate_metrics_clientapp[2]).classes[0].name == "normal"
    assert any("partition-0" in line and "classes" in line for line in caplog.messages)
    assert any('"worn": recall' in line for line in caplog.messages)
    for model in storage.home().rglob("model.npz"):
        assert read_about(model).inputs == load_factory(node_folder(1)).inputs()
    with pytest.raises(ConfigError, match="The classes of the factory config"):
        Classifier(load_factory(node_folder(0)), node_folder(1), wrong_model())


def test_a_frozen_backbone_stays_in_its_mode():
    backbone = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).requires_grad_(False)
    model = nn.Sequential(backbone, nn.Dropout(), nn.Linear(2, 2)).eval()
    x, y = np.eye(2, dtype=np.float32), np.arange(2)
    edge_training.train(model, x, y, epochs=1, batch_size=2, learning_rate=0.5, momentum=0)
    assert [layer.training for layer in (*backbone, *model[1:])] == [False, False, True, True]


def test_the_proximal_term_is_that_of_fedprox():
    x, y = np.eye(2, dtype=np.float32), np.arange(2)
    ours, theirs, start = wrong_model(), wrong_model(), wrong_model()
    edge_training.train(
        ours, x, y, epochs=5, batch_size=2, learning_rate=0.5, momentum=0, proximal_mu=0.7
    )
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    for _ in range(5):
        optimizer.zero_grad()
        pairs = zip(theirs.parameters(), start.parameters(), strict=True)
        term = 0.7 / 2 * sum((p - p0).square().sum() for p, p0 in pairs)
        (nn.functional.cross_entropy(theirs(torch.eye(2)), torch.arange(2)) + term).backward()
        optimizer.step()
    assert torch.allclose(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    ("config", "records", "app", "message"),
    [
        ("", 0, EdgeClient(wrong_model), "no labelled records"),
        (DP_SGD, 2, EdgeClient(wrong_model, noise=UPDATE), "Remove one of them"),
        ("", 2, EdgeClient(nn.Sequential(wrong_model())), '"0.weight", "0.bias"'),
        ("", 2, EdgeClient(wrong_model, "missing.toml"), "no factory config at missing.toml"),
    ],
)
def test_the_node_log_says_what_is_wrong(caplog, config, records, app, message):
    factories(*[config] * 3, records=records)
    with pytest.raises(TrainingError):
        federate(MemoryGrid(app), wrong_model(), 1)
    assert message in caplog.text
