"""The built-in classifier: what it learns, and what one record can do to it."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from flower_ppfl import load_model
from flower_ppfl.clients import EdgeClient, UpdateNoise, dp_sgd_step, edge_training, starting_model
from flower_ppfl.clients.linear_training import one_full_step, train
from flower_ppfl.core import storage
from flower_ppfl.core.state.models import write_model
from flower_ppfl.detection.classifier import Classifier
from flower_ppfl.detection.network import FaultClassifier
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.linear import LinearClassifier
from flower_ppfl.noise import DpSgd
from flower_ppfl.records import Collector, Dataset, Readings, load_dataset, load_factory
from tests.grid import MemoryGrid
from tests.noise.federation import federate, node_folder, statements
from tests.noise.helpers import arrays_of, ledger, protected

pytestmark = pytest.mark.usefixtures("quick_runs")

CONFIG = """
[labels]
classes = ["normal", "fault"]
public = true
[devices.pump]
signals = ["heat", "hum"]
bounds = { heat = [0, 100], hum = [0, 1] }
[test]
unprotected = true
"""
DP_SGD = "[dp_sgd]\nepsilon = 2\nrounds = 3\nreplacing = true\n"
DEVICE = '[device_noise]\nepsilon = 8\nblock = 100\nreferences = "../../references"\n'
UPDATE = UpdateNoise(epsilon=1000, delta=1e-5, clip_norm=1, rounds=3)
SAMPLE = Path(__file__).parents[1] / "samples" / "detection" / "linear-v1.npz"
NO_REFERENCES = np.empty((0, 2)), np.empty(0, np.int64)


def readings(normal, faults, source, shift=0):
    fault = np.repeat([0, 1], [normal, faults])
    scatter = np.random.default_rng(len(source)).normal(0, 0.02, (len(fault), 2))
    values = (0.4 + shift + 0.1 * fault[:, None] + scatter) * [100, 1]
    labels = np.array(["normal", "fault"])[fault]
    return Readings(["heat", "hum"], values, labels=labels, source=source)


def store(folder, config, *records, test=None):
    (storage.private_folder(folder) / "factory.toml").write_text(CONFIG + config)
    with Collector(folder) as collector:
        collector.ingest(*records)
        if test:
            collector.ingest(test, test=True)
    return folder


def references(normal=5, faults=5):
    """They are of a warmer pump, so the starting model misses many of the factories' faults."""
    return store(storage.home() / "references", "", readings(normal, faults, "public", 0.05))


def run(config="", *, faults=200, noise=None, known=None):
    for node in range(3):
        store(node_folder(node), config, readings(200, faults, "n"), test=readings(50, 50, "test"))
    start = starting_model(node_folder(0), known)
    result = federate(MemoryGrid(EdgeClient(noise=noise)), start, 3)
    final = LinearClassifier.of(load_model(node_folder(0)).to_torch_state_dict(), 2, 2)
    return start, final, result.evaluate_metrics_clientapp[3]["accuracy"]


@pytest.mark.parametrize(
    ("config", "noise"),
    [("", None), (DP_SGD.replace("= 2", "= 8"), None), (DEVICE, None), ("", UPDATE)],
    ids=["none", "dp-sgd", "device", "update"],
)
def test_it_learns_and_detects_with_no_network_named(seeded, config, noise):
    config = config.replace("epsilon = 8\nblock", "epsilon = 50\nblock")  # OpenDP takes no seed.
    start, final, accuracy = run(config, noise=noise, known=references())
    test = load_dataset(node_folder(0), test=True)
    first = LinearClassifier.of(start.to_torch_state_dict(), 2, 2)
    assert edge_training.score(first, test.x, test.y)["accuracy"] < 0.8 < 0.85 < accuracy
    assert torch.equal(final.reference_bits, first.reference_bits)
    found = Classifier(load_factory(node_folder(0)), node_folder(0), None).classify(test.x)
    assert np.mean(found == test.y) == pytest.approx(accuracy)


def test_the_ledger_states_the_budget_for_replacing(seeded):
    run(DP_SGD)
    for statement in statements():
        assert statement.run_replacement_epsilon == pytest.approx(2, rel=1e-3)
        assert statement.run_replacement_epsilon <= 2
        assert statement.run_epsilon == pytest.approx(statement.run_budget)
        assert statement.run_epsilon < 1


def test_sampled_steps_can_be_calibrated_for_replacing():
    noise = DpSgd(epsilon=2, delta=1e-5, rounds=2, sample_rate=0.5, replacing=True)
    assert 1.99 < noise.replacement_epsilon() <= 2


@pytest.mark.parametrize(("config", "noise"), [("", None), (DP_SGD, None), ("", UPDATE)])
def test_a_class_that_no_record_has_is_named(seeded, caplog, config, noise):
    _, final, _ = run(config, faults=0, noise=noise)
    assert "no training record of the class 'fault'" in caplog.text
    assert final.unseen_classes() == ([] if config or noise else [1])
    if config:
        assert not final.seen.any()


def test_a_class_that_one_node_has_is_seen():
    for node, faults in enumerate([0, 0, 1]):
        store(node_folder(node), "", readings(200, faults, "n"))
    result = federate(MemoryGrid(EdgeClient()), starting_model(node_folder(0)), 1)
    final = LinearClassifier.of(result.arrays.to_torch_state_dict(), 2, 2)
    assert final.seen[-1] == 1
    assert final.unseen_classes() == []


def dataset(normal, faults, source):
    found = readings(normal, faults, source)
    x = (2 * found.values / [100, 1] - 1).astype(np.float32)
    return Dataset(x, (found.labels == "fault").astype(np.int64), len(x))


def recalls(model):
    test = dataset(100, 100, "test")
    return (model(torch.tensor(test.x)).argmax(1).numpy() == test.y).reshape(2, -1).mean(axis=1)


def private_round(model, records, noise, class_weights=None):
    def step():
        train(model, records, class_weights)
        return arrays_of(model)

    return protected(noise, step, arrays_of(model)).arrays


def test_one_fault_in_400_records_is_learnt():
    torch.manual_seed(0)
    records = dataset(3990, 10, "n")
    linear, network = LinearClassifier(*NO_REFERENCES, 2, 1), torch.nn.Linear(2, 2)
    train(linear, records, None)
    schedule = {"epochs": 4, "batch_size": 32, "learning_rate": 0.05, "momentum": 0.9}
    edge_training.train(network, records.x, records.y, **schedule)
    assert min(*recalls(linear), *recalls(network)) > 0.9


def test_under_dp_sgd_it_takes_the_configs_weights(seeded):
    records = dataset(3990, 10, "n")
    noise = one_full_step(DpSgd(epsilon=100, delta=1e-5, rounds=8, public_size=4000))
    for weights, learnt in ((None, False), (np.array([1.0, 400.0]), True)):
        model = LinearClassifier(*NO_REFERENCES, 2, 1)
        for _ in range(8):
            private_round(model, records, noise, weights)
        ledger().path.unlink()
        assert (recalls(model).min() > 0.8) == learnt


@pytest.mark.parametrize("kind", ["linear", "network"])
@pytest.mark.parametrize("weights", [None, np.array([7.0, 1.0, 300.0])])
@pytest.mark.parametrize("scale", [1, 1e-8, 1e30])
def test_a_replaced_record_moves_the_noised_sum_by_two_at_most(monkeypatch, kind, weights, scale):
    """The references are the server's choice, and the new record is the first of its class."""
    sums = []
    monkeypatch.setattr(dp_sgd_step, "add_gaussian", lambda v, s: sums.append((v, s)) or v)
    generator = np.random.default_rng(0)
    known, x = scale * generator.normal(size=(4, 2)), generator.normal(size=(30, 2))
    noise = one_full_step(DpSgd(epsilon=1, delta=1e-5, rounds=9, replacing=True, public_size=30))
    for record, label, nodes in (([1e30, 0], 0, 1), ([-1e30, 0], 2, 5000), ([1e30, 0], 1, 3)):
        values, labels = np.vstack([record, x[1:]]), np.append(label, np.arange(29) % 2)
        if kind == "linear":
            model = LinearClassifier(known, np.arange(4) % 2, 3, nodes)
            private_round(model, Dataset(values.astype(np.float32), labels, 30), noise, weights)
        else:
            torch.manual_seed(0)
            model = torch.nn.Linear(2, 3)
            schedule = {"epochs": 1, "batch_size": 1, "learning_rate": 1, "momentum": 0}
            step = partial(edge_training.train, model, values.clip(-9, 9), labels, **schedule)
            protected(
                noise,
                lambda m=model, s=step: s(class_weights=weights) and arrays_of(m),
                arrays_of(model),
            )
    (first, sigma), *others = sums
    moved = max(np.linalg.norm(other - first) for other, _ in others)
    assert 0 < moved <= 2 + 1e-5
    # 3.7306 is Balle and Wang's deviation for epsilon 1 and delta 1e-5, at sensitivity 1.
    assert sigma == pytest.approx(2 * 3.7306 * 9**0.5, rel=1e-3)
    assert {other for _, other in others} == {sigma}


@pytest.mark.parametrize(
    "change",
    [
        {"reference_labels": torch.tensor([0, 2])},
        {"reference_bits": torch.full([2, 2], torch.nan).view(torch.int32)},
        {"reference_bits": torch.zeros(2, 3)},
        {"nodes": torch.tensor([0])},
        {"weight": torch.full([2, 3], torch.inf)},
        {"weight": torch.zeros(3, 3)},
        {"more": torch.zeros(1)},
    ],
)
def test_a_model_that_does_not_fit_is_refused(change):
    state = LinearClassifier(np.eye(2), np.arange(2), 2, 3).state_dict()
    with pytest.raises(DataError, match="starting_model"):
        LinearClassifier.of(state | change, 2, 2)


def test_what_a_starting_model_or_a_ball_lacks_is_named(tmp_path):
    (tmp_path / "factory.toml").write_text(CONFIG.replace("bounds", "# bounds"))
    with pytest.raises(ConfigError, match="reference records, or give each device its bounds"):
        starting_model(tmp_path)
    references(faults=0)
    with pytest.raises(DataError, match="no reference record of the class 'fault'"):
        store(node_folder(0), DEVICE, readings(100, 0, "n"))
    with pytest.raises(ConfigError, match="the node's own folder"):
        store(node_folder(0), DEVICE.replace("../../references", "."), readings(100, 0, "n"))
    assert not statements(1)


def test_saved_models_load_with_no_network_named(tmp_path):
    (tmp_path / "factory.toml").write_text(CONFIG)
    factory, test, network = load_factory(tmp_path), dataset(5, 5, "test"), FaultClassifier(2, 2)
    assert Classifier(factory, SAMPLE, None).classify(test.x) == test.y.tolist()
    write_model(tmp_path / "network.npz", b"", arrays_of(network))
    expected = network(torch.tensor(test.x)).argmax(1).tolist()
    assert Classifier(factory, tmp_path / "network.npz", None).classify(test.x) == expected
