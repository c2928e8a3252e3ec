"""A SuperLink and SuperNodes on loopback, with TLS and node authentication."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import psutil
from certificates import write_node_key, write_tls_files

from flower_ppfl.offline import offline_environment

Config = Mapping[str, str | int | float | bool]


class FederationError(Exception):
    pass


class Federation:
    """Keeps everything under ``folder``, and stops what it started when its block ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._port = _free_port()
        self._env = os.environ | offline_environment(folder / "home")
        self._env["FLOWER_PPFL_HOME"] = str(folder / "ppfl")
        self._env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self._env['PATH']}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for name in reversed(list(self.processes)):
            self.kill(name)

    def start_superlink(self) -> None:
        """Start it, or start it again. Its database keeps the registered nodes."""
        if not (self.folder / "ca.crt").exists():
            write_tls_files(self.folder)
        connections = Path(self._env["FLWR_HOME"]) / "config.toml"
        connections.parent.mkdir(exist_ok=True)
        connections.write_text(
            f'[superlink]\ndefault = "example"\n[superlink.example]\n'
            f'address = "127.0.0.1:{self._port}"\n'
            f"root-certificates = {json.dumps(str(self.folder / 'ca.crt'))}\n"
        )
        self._start(
            "superlink",
            *("flower-superlink", "--host", "127.0.0.1", "--port", str(self._port)),
            *("--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "server.pem"),
            *("--ssl-keyfile", "server.key", "--enable-supernode-auth"),
            *("--database", "superlink.db", "--disable-runtime-dependency-installation"),
        )
        self.wait_until(lambda: _is_listening(self._port), "the SuperLink to listen")

    def start_node(self, name: str, node_config: Config, *, approved_only: bool = False) -> None:
        key = self.folder / f"{name}.key"
        if not key.exists():
            self._flwr("supernode", "register", str(write_node_key(key)), "example")
        self._start(
            name,
            *(("flower-ppfl", "supernode") if approved_only else ("flower-supernode",)),
            *("--superlink", f"127.0.0.1:{self._port}"),
            *("--host", "127.0.0.1", "--port", str(_free_port())),
            *("--root-certificates", "ca.crt", "--auth-supernode-private-key", str(key)),
            *("--node-config", _config_text(node_config)),
        )

    def wait_for_nodes(self, count: int) -> None:
        def online() -> int:
            nodes = self._flwr("supernode", "list", "example")["nodes"]
            return sum(node["status"] == "online" for node in nodes)

        self.wait_until(lambda: online() == count, f"{count} nodes to be online", interval=2)

    def submit(self, app: Path, run_config: Config) -> str:
        run = self._flwr("run", str(app), "example", "--run-config", _config_text(run_config))
        return str(run["run-id"])

    def wait_for_run(self, run_id: str, seconds: float = 600) -> str:
        """Return the run's last status. `flwr run` exits with 0 even when the run fails."""

        def status() -> str:
            return str(self._flwr("list", "example", "--run-id", run_id)["runs"][0]["status"])

        self.wait_until(lambda: status().startswith("finished"), "the run to end", seconds, 5)
        return status()

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def run_log(self, run_id: str) -> str:
        return self.command("flwr", "log", run_id, "example", "--show")

    def kill(self, name: str) -> None:
        """End a process that we started, and those that it started."""
        process = self.processes.pop(name)
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            parent.suspend()  # So that it starts no more while we list them.
            family = [*parent.children(recursive=True), parent]
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()

    def wait_until(
        self, done: Callable[[], object], what: str, seconds: float = 180, interval: float = 0.2
    ) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            for name, process in self.processes.items():
                if process.poll() is not None:
                    raise FederationError(f"{name} stopped:\n{self.log(name)[-3000:]}")
            if time.monotonic() > deadline:
                raise FederationError(f"Gave up waiting for {what} after {seconds} s.")
            time.sleep(interval)

    def command(self, *command: str) -> str:
        done = subprocess.run(
            command, env=self._env, cwd=self.folder, capture_output=True, text=True, timeout=180
        )
        if done.returncode:
            raise FederationError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def _flwr(self, *arguments: str) -> Any:
        answer = json.loads(self.command("flwr", *arguments, "--format", "json"))
        if not answer["success"]:
            raise FederationError(f"flwr {' '.join(arguments)} failed: {answer}")
        return answer

    def _start(self, name: str, *command: str) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                command,
                env=self._env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches us alone, and we stop the rest.
            )


def _config_text(config: Config) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
