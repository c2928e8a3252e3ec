"""What a round costs in the real strategy and mod, and the command that says so."""

import gc
import json
import logging
import re
import tracemalloc

import numpy as np
import pytest

from flower_ppfl import load_model
from flower_ppfl.cli import main
from flower_ppfl.cli.bench import count
from flower_ppfl.cli.bench_app import make_app, play, random_model, random_step
from flower_ppfl.cli.bench_grid import MeteredGrid, scratch_run
from flower_ppfl.flower_records import to_arrays, to_record
from tests.apps import Toy, no_evaluation, train
from tests.grid import MemoryGrid

pytestmark = pytest.mark.usefixtures("quick_runs")

MILLION = 10**6


def test_forced_paillier_logs_the_expected_time_and_then_progress(caplog, monkeypatch):
    monkeypatch.setattr("flower_ppfl.logs._PROGRESS_SECONDS", 0)
    with MemoryGrid(Toy().app) as grid, caplog.at_level(logging.INFO, "flwr"):
        train(grid, no_evaluation(), rounds=1, initial={"w": np.zeros(3000)}, cipher="paillier")
    assert re.search(
        r"Cipher: paillier.*3,000 parameters.* s of CPU.*Encrypting the update: 50%"
        r".*Decrypting the global model: 50%",
        caplog.text,
        re.DOTALL,
    )


def a_tenth_trains(name, array):
    return random_step(name, array) if name == "0" else array


@pytest.mark.parametrize(
    ("nodes", "update", "evaluate", "most"),
    [
        (5, random_step, False, 4.1),
        (5, random_step, True, 4.1),
        (5, a_tenth_trains, True, 0.5),
        pytest.param(100, random_step, False, 6.2, marks=pytest.mark.long),
    ],
)
def test_bytes_a_parameter(nodes, update, evaluate, most):
    """With evaluation, a node gets the model in the round that made it, and not again."""
    grid = MeteredGrid(make_app(update), nodes)
    with scratch_run():
        play(grid, random_model(MILLION, MILLION // 10), evaluate=evaluate)
    uploads = [cost.sent_bytes for n in (2, 3) for cost in grid.rounds[n].nodes.values()]
    downloads = [cost.received_bytes for cost in grid.rounds[3].nodes.values()]
    print("Bytes a parameter, up and down:", max(uploads) / MILLION, max(downloads) / MILLION)
    assert len(uploads) == 2 * len(downloads) == 2 * nodes
    assert (
        most / 2 < min(uploads + downloads) / MILLION <= max(uploads + downloads) / MILLION <= most
    )


@pytest.mark.no_shortcuts
def test_a_node_and_the_server_hold_few_copies_of_the_model(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("flower_ppfl.strategies.transport._PULL_BYTES", 1)  # As for a large model.
    size, grid = 4 * MILLION, MeteredGrid(make_app(), 3)
    gc.disable()  # A copy that waits in a reference cycle must count.
    tracemalloc.start()
    try:
        with scratch_run():
            play(grid, to_record(random_model(size, size // 20)), key_bits=2048)
    finally:
        tracemalloc.stop()
        gc.enable()
    costs = grid.rounds[3]
    for party in (costs.server, *costs.nodes.values()):
        assert 3 < party.peak_bytes / (4 * size) < 4.5


def test_the_metered_rounds_are_true_rounds():
    model = random_model(100, 30)
    with scratch_run():
        play(MeteredGrid(make_app(lambda _, array: array + 1), 3), model)
        final = to_arrays(load_model())
    assert list(final) == list(model)
    for name, array in model.items():
        np.testing.assert_allclose(final[name], array + 3, atol=1e-6)


@pytest.mark.no_shortcuts
def test_bench_reports_each_partys_costs_and_leaves_nothing(capsys, ppfl_home):
    options = ["bench", "--parameters", "70k", "--nodes", "4", "--key-bits", "2048"]
    assert main([*options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    node, server, blinder = (report[party] for party in ("node", "server", "blinder"))
    assert (report["parameters"], report["nodes"], report["cipher"]) == (70_000, 4, "hybrid")
    body = 4 * 70_000 + 35 * 512
    for traffic in ("sent_bytes", "received_bytes"):
        assert body < node[traffic] < body + 3000
    assert 35 * 256 < blinder["sent_bytes"] < 35 * 256 + 500
    assert server["received_bytes"] == 4 * node["sent_bytes"] + 3 * blinder["sent_bytes"]
    assert node["peak_bytes"] > 2 * node["sent_bytes"]
    assert min(node["cpu_seconds"], server["cpu_seconds"], blinder["cpu_seconds"]) > 0

    assert main(["bench", "--parameters", "100", "--nodes", "2", "--key-bits", "2048"]) == 0
    assert re.search(
        r"on 2 nodes \(paillier cipher.*\nnode +[\d.]+ s +[\d.]+ s +[\d.]+ kB +[\d.]+ kB",
        capsys.readouterr().out,
        re.DOTALL,
    )
    assert not ppfl_home.exists()


@pytest.mark.parametrize("text", ["11700000", "11,700,000", "11.7M", "11700k", "1.17e7"])
def test_counts_may_be_written_in_several_ways(text):
    assert count(text) == 11_700_000


@pytest.mark.parametrize("text", ["", "many", "1.5", "11,7M", "nan", "inf"])
def test_bench_refuses_what_is_no_count(text, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--parameters", text])
    assert "such as 24604 or 11.7M" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "value", "limits"),
    [
        ("--parameters", "0", "1 to 2,147,483,648"),
        ("--parameters", "3000M", "1 to 2,147,483,648"),
        ("--nodes", "1", "2 to 1,024"),
        ("--nodes", "1025", "2 to 1,024"),
        ("--key-bits", "1024", "2048 to 8192"),
    ],
)
def test_bench_names_its_limits(option, value, limits, capsys):
    assert main(["bench", option, value]) == 2
    assert limits in capsys.readouterr().err
