"""An unmodified SuperLink and SuperNodes, with TLS and node authentication."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.journal import load_journals

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "deployment"


def test_the_example_matches_fedavg_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = subprocess.run([sys.executable, EXAMPLE / "run.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "of plain FedAvg's" in done.stdout
    warnings = [line for line in done.stdout.splitlines() if "WARNING" in line or "ERROR" in line]
    assert ["fraction_evaluate" in line for line in warnings] == [True], "only FedAvg's own"
    left = [
        process.info["name"]
        for process in psutil.process_iter(["name", "environ"])
        if (process.info["environ"] or {}).get("FLWR_HOME", "").startswith(str(tmp_path))
    ]
    assert left == []


def test_nodes_with_the_config_of_flowers_guide_are_a_deployment(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    example, output = importlib.import_module("run"), tmp_path / "model.npy"
    with example.Federation(tmp_path) as federation:
        federation.start_superlink()
        for number in range(2):
            federation.start_node(f"node-{number}", {"partition-id": number, "num-partitions": 3})
        run_id = federation.submit(example.APP, {"rounds": 2, "output": str(output)})
        # A simulation would not wait for the third.
        federation.wait_until(lambda: "Waiting for" in federation.run_log(run_id), "it", interval=3)
        federation.start_node("node-2", {"partition-id": 2, "num-partitions": 3})
        assert federation.wait_for_run(run_id) == "finished:completed", federation.run_log(run_id)
    np.testing.assert_allclose(np.load(output), example.plain_fedavg(2), rtol=0, atol=2e-7)


# Appended to the app: from round 2, training waits while the file "hold" exists.
HOLD = """

def fit(weights, x, y, fit=fit):
    import pathlib, time

    folder = pathlib.Path({folder!r})
    while weights.any() and (folder / "hold").exists():
        (folder / f"held-{{len(x)}}").touch()
        time.sleep(0.2)
    return fit(weights, x, y)
"""
ROUNDS = 3


@pytest.mark.parametrize("victim", ["factory-1", "blinder", "ServerApp", "superlink"])
def test_a_kill_in_mid_round_loses_at_most_that_round(victim, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    example = importlib.import_module("run")
    app = shutil.copytree(example.APP, tmp_path / "app")
    with (app / "regression" / "task.py").open("a") as task:
        task.write(HOLD.format(folder=str(tmp_path)))
    settings = {"rounds": ROUNDS, "output": str(tmp_path / "model.npy")}
    (tmp_path / "hold").touch()

    with example.Federation(tmp_path) as federation:
        federation.start_superlink()
        configs = example.start_nodes(federation)
        run_id = federation.submit(app, settings)
        federation.wait_until(lambda: len(list(tmp_path.glob("held-*"))) == 3, "round 2", 400)
        if victim == "ServerApp":
            family = psutil.Process(federation.processes["superlink"].pid).children(recursive=True)
            [server] = [p for p in family if "flwr-serverapp" in " ".join(p.cmdline()[:2])]
            server.kill()
            (tmp_path / "hold").unlink()
            run_id = federation.submit(app, settings)
        elif victim == "superlink":
            federation.kill(victim)  # The ServerApp goes with it.
            federation.start_superlink()
            (tmp_path / "hold").unlink()
            run_id = federation.submit(app, settings)
        else:
            federation.kill(victim)
            (tmp_path / "hold").unlink()
            federation.wait_for_nodes(3)  # Until then, the SuperLink would refuse its key.
            federation.start_node(victim, configs[victim])
        assert federation.wait_for_run(run_id) == "finished:completed", federation.run_log(run_id)
        print(federation.run_log(run_id))

    journals = load_journals(tmp_path / "ppfl" / "server")
    cohorts = {e.number: e.cohort for journal in journals for e in journal.rounds if e.cohort}
    assert list(cohorts) in ([1, 3], [1, 2, 3])
    everyone = {load_identity(tmp_path / f"factory-{i}").public.hex() for i in range(3)}
    assert all(set(cohort) == everyone for cohort in cohorts.values())
    expected = example.plain_fedavg(len(cohorts))
    np.testing.assert_allclose(np.load(tmp_path / "model.npy"), expected, rtol=0, atol=3e-7)
