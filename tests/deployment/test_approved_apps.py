"""`flower-ppfl supernode` on a real SuperLink."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from flower_ppfl.supernode.fab import hash_of
from flower_ppfl.supernode.flower_internals import build_fab

EXAMPLE = Path(__file__).parents[2] / "examples" / "deployment"

# The first of the app's code that a node runs. The SuperLink's processes have another FLWR_HOME.
ON_IMPORT = """
import os, pathlib
MARK = "original"
with (pathlib.Path(os.environ["FLWR_HOME"]).parent / f"imported-{MARK}").open("a") as file:
    file.write("x")
"""
# Appended to the app: training waits while the file "hold" exists.
HOLD = """

def fit(weights, x, y, fit=fit):
    import pathlib, time

    folder = pathlib.Path({folder!r})
    while (folder / "hold").exists():
        (folder / f"held-{{len(x)}}").touch()
        time.sleep(0.2)
    return fit(weights, x, y)
"""


@pytest.mark.long
def test_only_an_approved_app_runs_and_only_while_it_is_approved(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    example, output = importlib.import_module("run"), tmp_path / "model.npy"
    app = shutil.copytree(example.APP, tmp_path / "app")
    (app / "regression" / "__init__.py").write_text(ON_IMPORT)
    with (app / "regression" / "task.py").open("a") as task:
        task.write(HOLD.format(folder=str(tmp_path)))
    changed = shutil.copytree(app, tmp_path / "changed")
    (changed / "regression" / "__init__.py").write_text(ON_IMPORT.replace("original", "changed"))
    app_hash, changed_hash = hash_of(build_fab(app)), hash_of(build_fab(changed))
    nodes = [tmp_path / f"node-{number}" for number in range(3)]
    settings = {"rounds": 1, "output": str(output)}

    with example.Federation(tmp_path) as federation:
        federation.start_superlink()
        for number, node in enumerate(nodes):
            federation.command("flower-ppfl", "approve", str(app), "--node", str(node))
            config = {"partition-id": number, "ppfl-home": str(node)}
            federation.start_node(node.name, config, approved_only=True)
        federation.wait_for_nodes(3)

        run_id = federation.submit(changed, settings)
        assert federation.wait_for_run(run_id) == "finished:failed"
        log = federation.run_log(run_id)
        for place in ("Leaving out", "is left out"):  # The warning, and the error.
            assert re.search(f"{place}.*has not approved.*flower-ppfl approve {changed_hash}", log)
        for node in nodes:
            assert list(node.glob("imported-*")) == list(node.glob("approved-apps/apps/*")) == []
        show = re.search("To see what it holds: (.*)", federation.log("node-0"))[1]
        assert changed_hash in federation.command(*shlex.split(show))

        (tmp_path / "hold").touch()
        run_id = federation.submit(app, settings)
        federation.wait_until(lambda: len(list(tmp_path.glob("held-*"))) == 3, "training", 400)
        federation.command("flower-ppfl", "approve", "--revoke", app_hash, "--node", str(nodes[0]))
        imports = (nodes[0] / "imported-original").read_text()
        (tmp_path / "hold").unlink()
        federation.wait_until(lambda: f"approve {app_hash}" in federation.log("node-0"), "refusal")
        assert (nodes[0] / "imported-original").read_text() == imports

        approve = re.findall("To approve it: (.*)", federation.log("node-0"))[-1]
        federation.command(*shlex.split(approve))
        assert federation.wait_for_run(run_id) == "finished:completed", federation.run_log(run_id)

    assert list(tmp_path.glob("node-*/imported-changed")) == []
    np.testing.assert_allclose(np.load(output), example.plain_fedavg(1), rtol=0, atol=2e-7)
