"""A supervised command, and all that it starts, ends however its parent does."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from flower_ppfl.demo.superlink import command_for
from flower_ppfl.demo.supervisor import LOG_NAME, require_success, supervised
from flower_ppfl.errors import TrainingError
from flower_ppfl.offline import offline_environment

# Like Ray, it starts a worker in a process group of its own, and like a SuperLink, in a session.
CHILD = """
import os, subprocess, time
from flower_ppfl.demo.supervisor import follow_parent
follow_parent()
worker = subprocess.Popen(["sleep", "600"], process_group=0)
detached = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(os.getpid(), worker.pid, detached.pid, flush=True)
time.sleep(600)
"""
PARENT = f"""
import pathlib, signal, sys
from flower_ppfl.demo.supervisor import supervised
signal.signal(signal.SIGINT, signal.default_int_handler)
with supervised([sys.executable, "-c", {CHILD!r}], pathlib.Path(sys.argv[1])) as child:
    child.wait()
"""


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_parent(tmp_path, ending):
    (log := tmp_path / LOG_NAME).touch()
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path]) as parent:
        pids = eventually(lambda: log.read_text().endswith("\n") and log.read_text().split())
        assert [has_ended(int(pid)) for pid in pids] == [False] * 3
        parent.send_signal(ending)
    eventually(lambda: all(has_ended(int(pid)) for pid in pids))


def test_the_child_is_offline_whatever_the_parent_was_told(tmp_path, monkeypatch):
    wanted = offline_environment(tmp_path / "elsewhere")
    for name in wanted:
        monkeypatch.delenv(name)
    code = "import json, os; print(json.dumps([dict(os.environ), os.listdir(os.environ['HOME'])]))"
    with supervised([sys.executable, "-c", code], tmp_path) as child:
        require_success(child, tmp_path)
    found, in_home = json.loads((tmp_path / LOG_NAME).read_text())
    assert "ray_bootstrap_config.yaml" in in_home
    assert all(found[name] == value for name, value in wanted.items() if "HOME" not in name)


def test_a_failure_is_raised_with_its_cause(tmp_path):
    with (
        supervised([sys.executable, "-c", "raise OSError('disk full')"], tmp_path) as child,
        pytest.raises(TrainingError, match=f"(?s)disk full.*{LOG_NAME}"),
    ):
        require_success(child, tmp_path)


FAILING_APPS = """
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
client, server = ClientApp(), ServerApp()
@server.main()
def main(grid, context):
    raise OSError(context.run_config["cause"])
"""


@pytest.mark.long
def test_a_server_app_that_raises_fails_the_run(tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text(FAILING_APPS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with (
        supervised(command_for("failing", 2, {"cause": "disk full"}), tmp_path) as child,
        pytest.raises(TrainingError, match=r"finished:failed.*disk full"),
    ):
        require_success(child, tmp_path)
