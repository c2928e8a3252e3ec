"""The experiments' command, and the demo's accuracy by their plain loop."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

from experiments.plain import accuracies
from flower_ppfl.demo import ROUNDS, learning
from flower_ppfl.demo.factories import store_references
from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.source import open_source
from flower_ppfl.demo.split import split
from flower_ppfl.detection.network import FaultClassifier
from flower_ppfl.records import parse_factory


@pytest.fixture
def accuracy():
    def run(source, scenario, draws=1):
        source = source.under(scenario.noise, scenario.epsilon)
        tables, start = scenario.factory_config(source), partial(learning.first_model, source)
        return fmean(accuracies(split(source), tables, scenario, start, draws))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def test_the_default_settings_reach_their_accuracy(accuracy):
    assert accuracy(open_source(None, print), Scenario("device", ROUNDS)) >= 0.9


def test_without_noise_real_recordings_are_told_apart(accuracy, shared_data):
    assert accuracy(open_source(str(shared_data / "cwru"), print), Scenario("none", ROUNDS)) >= 0.99


@pytest.mark.long
@pytest.mark.parametrize(("noise", "floor"), [("dp-sgd", 0.93), ("device", 0.81)])
def test_the_mean_of_many_draws_at_epsilon_1(accuracy, shared_data, noise, floor):
    """Each floor is over five standard errors below the mean."""
    source = open_source(str(shared_data / "cwru"), print)
    assert accuracy(source, Scenario(noise, ROUNDS, epsilon=1), draws=20) >= floor


def test_the_networks_input_scaling_is_that_of_the_servers_records(tmp_path):
    source = open_source(None, print)
    data, tables = split(source), Scenario("none", 1).factory_config(source)
    factory = parse_factory(tables)
    store_references(tmp_path, tables, data.server)
    by_class = factory.scale(data.server.values).reshape(4, 10, 8)
    expected = np.sqrt(by_class.var(axis=1).mean(axis=0) * 40 / 39)
    scatter = learning.first_model(source, factory, tmp_path).scatter
    assert scatter.numpy() / 1000 == pytest.approx(expected, abs=6e-4)


def test_a_model_saved_without_its_scaling_gets_the_one_that_it_was_trained_with():
    saved, x = FaultClassifier(), torch.rand(3, 8)
    loaded = FaultClassifier()
    loaded.load_state_dict({f"bearing.{k}": v for k, v in saved.bearing.state_dict().items()})
    expected = saved.bearing(0.4 * x / torch.tensor([0.03, 0.06, 0.1, 0.03] * 2))
    assert torch.allclose(loaded(x), expected, atol=1e-5)


def test_overwhelming_noise_spoils_the_model(accuracy):
    assert accuracy(open_source(None, print), Scenario("device", 1, epsilon=0.001)) < 0.9


def test_the_southeast_university_layout_trains(accuracy, seu_folder):
    assert accuracy(open_source(str(seu_folder), print), Scenario("device", 1)) > 0.9


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "data", "row"),
    [
        ("bearings", "cwru", "| Update noise |"),
        ("unknown-bearings", "cwru", "| 0.021 in |"),
        ("pump", "skab", '| Always "normal" | 63.5 |'),
    ],
)
def test_the_experiments_run(shared_data, name, data, row):
    options = [name, "--data", shared_data / data, "--draws", "1"]
    command = [sys.executable, "-m", "experiments", *options]
    assert row in subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
