"""Run Flower apps with ``flwr run``, on a SuperLink that lives only as long as they do."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import psutil
import tomli_w

from flower_ppfl.core import storage
from flower_ppfl.demo.supervisor import follow_parent

_HOST, _CONNECTION = "127.0.0.1", "demo"
_START_SECONDS = 300


def command_for(
    module: str, nodes: int, run_config: Mapping[str, object], client: str = "client"
) -> list[str]:
    """Return the command for `supervised` that simulates a module's ``server`` and ``client``.

    If the run does not complete, the command fails with the cause as its last line.
    """
    return [sys.executable, "-P", "-m", __name__, json.dumps([module, nodes, run_config, client])]


def _run_apps(module: str, nodes: int, run_config: Mapping[str, object], client: str) -> None:
    follow_parent()
    flwr_home = storage.private_folder(Path(os.environ["FLWR_HOME"]))
    app = _write_app(flwr_home / "app", module, run_config, client)
    connection = {"address": f"{_HOST}:{_start_superlink()}", "insecure": True}
    (flwr_home / "config.toml").write_text(tomli_w.dumps({"superlink": {_CONNECTION: connection}}))
    # More workers than nodes would only cost memory and start-up time.
    federation = (
        f"num-supernodes={nodes} init-args-num-cpus={min(nodes, os.cpu_count() or 1)} "
        "init-args-num-gpus=0 client-resources-num-cpus=1"
    )
    command = ["flwr", "run", str(app), _CONNECTION, "--stream", "--federation-config", federation]
    if subprocess.run(command, check=False).returncode:
        sys.exit("`flwr run` could not start or follow the run.")
    # It exits with 0 even if the ServerApp raised.
    command = ["flwr", "list", _CONNECTION, "--format", "json"]
    runs = json.loads(subprocess.run(command, check=False, stdout=subprocess.PIPE).stdout)
    if not runs.get("runs"):
        sys.exit("The SuperLink stopped before the run ended.")
    [run] = runs["runs"]
    if run["status"] != "finished:completed":
        sys.exit(" ".join(f"The run is {run['status']}. {run['status-details']}".split()))


def _write_app(folder: Path, module: str, run_config: Mapping[str, object], client: str) -> Path:
    # Flower looks for an assignment of each name in the source, before it imports anything.
    source = f"import {module} as apps\nclient = apps.{client}\nserver = apps.server\n"
    (storage.private_folder(folder) / "demo_apps.py").write_text(source)
    components = {"serverapp": "demo_apps:server", "clientapp": "demo_apps:client"}
    app = {"publisher": "flower-ppfl", "components": components, "config": dict(run_config)}
    project = {"project": {"name": "demo", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project))
    return folder


def _start_superlink() -> int:
    """Return its port, once it is our SuperLink that listens there. `supervised` ends it."""
    with socket.create_server((_HOST, 0)) as placeholder:
        port: int = placeholder.getsockname()[1]
    superlink = psutil.Popen(
        ["flower-superlink", "--simulation", "--insecure", "--host", _HOST, "--port", str(port)],
        stdin=subprocess.DEVNULL,
    )
    deadline = time.monotonic() + _START_SECONDS
    while superlink.poll() is None and time.monotonic() < deadline:
        sockets = superlink.net_connections()
        if any(s.status == psutil.CONN_LISTEN and s.laddr[1:] == (port,) for s in sockets):
            return port
        time.sleep(0.2)
    sys.exit("The SuperLink did not start.")


if __name__ == "__main__":
    _run_apps(*json.loads(sys.argv[1]))
