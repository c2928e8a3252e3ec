"""The experiments' command, and the demo's accuracy by their plain loop."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from experiments.plain import federate
from flower_ppfl.demo import ROUNDS, learning
from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.source import open_source
from flower_ppfl.demo.split import pooled, split
from flower_ppfl.detection.network import FaultClassifier
from flower_ppfl.records import parse_factory


def run_quickly(out, *names, options=(), data="simulated"):
    command = [sys.executable, "-m", "experiments", *names, "--quick", "--out", out, *options]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    for name in names:
        assert imread(out / f"{name}.png").std() > 0
        assert f"Data: {data}" in (out / f"{name}.md").read_text()
    return [json.loads((out / f"{name}.json").read_text())["results"] for name in names]


@pytest.fixture
def accuracy():
    def run(source, scenario):
        data, tables = split(source), scenario.factory_config(source)
        factory = parse_factory(tables)
        *_, model = federate(data, tables, scenario.rounds, learning.pretrain(factory, data.server))
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        return learning.accuracy(model, learning.scaled(factory, pooled(data.test)))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def test_the_default_settings_reach_their_accuracy(accuracy):
    assert accuracy(open_source(None, print), Scenario("device", ROUNDS)) >= 0.9


@pytest.mark.parametrize(
    ("noise", "floor"), [("none", 0.97), pytest.param("dp-sgd", 0.95, marks=pytest.mark.long)]
)
def test_the_settings_reach_their_accuracy_on_real_recordings(accuracy, shared_data, noise, floor):
    source = open_source(str(shared_data / "cwru"), print)
    assert accuracy(source, Scenario(noise, ROUNDS)) >= floor


def test_the_input_scaling_is_that_of_the_servers_records_and_survives_update_noise():
    source = open_source(None, print)
    data, scenario = split(source), Scenario("update", 1)
    tables = scenario.factory_config(source)
    factory = parse_factory(tables)
    start = learning.pretrain(factory, data.server)
    by_class = factory.scale(data.server.values).reshape(4, 10, 8)
    expected = np.sqrt(by_class.var(axis=1).mean(axis=0) * 40 / 39)
    assert start.scatter.numpy() / 1000 == pytest.approx(expected, abs=6e-4)
    [model] = federate(data, tables, 1, start, scenario.update_noise())
    assert torch.equal(model.scatter, start.scatter)


def test_a_model_saved_without_its_scaling_gets_the_one_that_it_was_trained_with():
    saved, x = FaultClassifier(), torch.rand(3, 8)
    loaded = FaultClassifier()
    loaded.load_state_dict({f"bearing.{k}": v for k, v in saved.bearing.state_dict().items()})
    expected = saved.bearing(0.4 * x / torch.tensor([0.03, 0.06, 0.1, 0.03] * 2))
    assert torch.allclose(loaded(x), expected, atol=1e-5)


def test_overwhelming_noise_spoils_the_model_without_making_it_diverge(accuracy):
    assert accuracy(open_source(None, print), Scenario("device", 1, epsilon=0.001)) < 0.9


def test_the_southeast_university_layout_trains(accuracy, seu_folder):
    assert accuracy(open_source(str(seu_folder), print), Scenario("device", 1)) > 0.9


@pytest.mark.long
def test_the_experiments_without_flower_run(tmp_path):
    centralised, noise, anchoring = run_quickly(tmp_path, "centralised", "noise", "anchoring")
    assert min(centralised["centralised"][0][0]) > 0.9
    assert len(noise["mechanisms"]) == 4
    assert anchoring["build"][0] > 0


@pytest.mark.long
def test_the_other_experiments_run(tmp_path):
    _, encrypted, traffic = run_quickly(tmp_path, "schedule", "encrypted", "traffic")
    assert encrypted["largest_parameter_difference"] < 1e-6
    assert traffic["blinded"]["2"] > 2 * 3 * traffic["model_bytes"]


@pytest.mark.long
def test_the_pump_experiment_runs(tmp_path, shared_data):
    options = "--skab", shared_data / "skab"
    [pump] = run_quickly(tmp_path, "pump", options=options, data="the Skoltech")
    assert pump['Always "normal"'] == pytest.approx([0.635], abs=5e-4)
