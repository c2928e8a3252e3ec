"""Run a Flower simulation in a child process that stays on this machine and never outlives us.

Flower and Ray start many processes, leave some behind when they are interrupted, and read their
settings when imported. A separate process, with its own session, answers all three.
"""

import os
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from flower_ppfl.core import storage
from flower_ppfl.errors import TrainingError
from flower_ppfl.offline import offline_environment

LOG_NAME = "flower.log"


@contextmanager
def supervised(
    command: Sequence[str], home: Path, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command with ``home`` as its state, and end all its processes on the way out."""
    # Ray's sockets go in here, and their paths may have only about 100 characters.
    with (
        tempfile.TemporaryDirectory(prefix="ppfl", dir="/tmp") as scratch,
        (storage.private_folder(home) / LOG_NAME).open("ab") as log,
    ):
        settings = offline_environment(Path(scratch)) | {
            "FLOWER_PPFL_HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),  # It would otherwise move with HOME.
            # Flower starts its own commands by name, and our environment may not be activated.
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": scratch,
            "OMP_NUM_THREADS": "1",
        }
        with subprocess.Popen(
            command,
            env=os.environ | variables | settings,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as child:
            try:
                yield child
            finally:
                _end_sessions({child.pid})


def require_success(child: subprocess.Popen[bytes], home: Path) -> None:
    """Wait for a supervised command, and raise if it failed."""
    if child.wait() != 0:
        lines = (home / LOG_NAME).read_text(errors="replace").strip().splitlines()
        raise TrainingError(
            f"The simulation failed: {lines[-1] if lines else 'it was killed.'}\n"
            f"Its log is {home / LOG_NAME}."
        )


def follow_parent() -> None:
    """Stop when the parent's end of the pipe closes, which even SIGKILL cannot prevent."""

    def follow() -> None:
        os.read(sys.stdin.fileno(), 1)
        _end_sessions({os.getsid(0), *_sessions_below(psutil.Process())})
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow, daemon=True).start()


def _end_sessions(sessions: set[int]) -> None:
    """End their processes, and any session that one of those started, as a SuperLink does."""
    # Go on until none is left, as one may have been starting another.
    while members := [p for p in psutil.process_iter() if _session_of(p) in sessions]:
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                sessions |= _sessions_below(process)
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _sessions_below(process: psutil.Process) -> set[int]:
    return set(filter(None, map(_session_of, process.children(recursive=True))))


def _session_of(process: psutil.Process) -> int | None:
    with suppress(OSError, psutil.Error):
        if process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
            return os.getsid(process.pid)
    return None
