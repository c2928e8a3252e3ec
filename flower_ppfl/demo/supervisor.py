"""Run a Flower simulation in a child process that stays on this machine and never outlives us.

Flower's simulation engine leaves threads behind when it is interrupted, Ray starts processes of
its own, and both read their settings when imported. A separate process answers all three.
"""

import os
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from flower_ppfl.core import storage
from flower_ppfl.errors import TrainingError
from flower_ppfl.offline import offline_environment

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp

LOG_NAME = "flower.log"


@contextmanager
def supervised(command: Sequence[str], home: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command with ``home`` as its state, and end all its processes on the way out."""
    # Ray's sockets go in here, and their paths may have only about 100 characters.
    with (
        tempfile.TemporaryDirectory(prefix="ppfl", dir="/tmp") as scratch,
        (storage.private_folder(home) / LOG_NAME).open("ab") as log,
    ):
        settings = offline_environment(Path(scratch)) | {
            "FLOWER_PPFL_HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),  # It would otherwise move with HOME.
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": scratch,
            "OMP_NUM_THREADS": "1",
        }
        with subprocess.Popen(
            command,
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as child:
            try:
                yield child
            finally:
                _end_session(child.pid)


def require_success(child: subprocess.Popen[bytes], home: Path) -> None:
    """Wait for a supervised command, and raise if it failed."""
    if child.wait() != 0:
        lines = (home / LOG_NAME).read_text(errors="replace").strip().splitlines()
        raise TrainingError(
            f"The simulation failed: {lines[-1] if lines else 'it was killed.'}\n"
            f"Its log is {home / LOG_NAME}."
        )


def simulate(server: "ServerApp", client: "ClientApp", nodes: int) -> None:
    """Run the apps on Flower's simulation engine. Call it in the child of `supervised`."""
    from flwr.simulation import run_simulation

    threading.Thread(target=_follow_parent, daemon=True).start()
    run_simulation(
        server,
        client,
        nodes,
        backend_config={
            # More workers than nodes would only cost memory and start-up time.
            "init_args": {"num_cpus": min(nodes, os.cpu_count() or 1), "num_gpus": 0},
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
        },
    )


def _follow_parent() -> None:
    """Stop when the parent's end of the pipe closes, which even SIGKILL cannot prevent."""
    os.read(sys.stdin.fileno(), 1)
    _end_session(os.getsid(0))
    os.kill(os.getpid(), signal.SIGKILL)


def _end_session(session: int) -> None:
    # A session, not a process group: Ray's workers may lead groups of their own. Go on until
    # none is left, as one may have been starting another.
    while members := [process for process in psutil.process_iter() if _runs_in(session, process)]:
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _runs_in(session: int, process: psutil.Process) -> bool:
    try:
        return (
            process.pid != os.getpid()
            and os.getsid(process.pid) == session
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except (OSError, psutil.Error):
        return False
