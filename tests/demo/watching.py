"""Running the demo's command, and watching its processes."""

import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil


@dataclass
class Watched:
    status: int = 0
    out: str = ""
    err: str = ""
    processes: set = field(default_factory=set)
    peers: set = field(default_factory=set)

    def survivors(self):
        alive = []
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


def run_demo(folder, *options, at_first_round=None):
    """Run it to its end, and note each process that it starts and each host that they talk to."""
    watched, out, err = Watched(), folder / "out", folder / "err"
    with out.open("w") as stdout, err.open("w") as stderr:
        demo = psutil.Popen(
            ["flower-ppfl", "demo", "--json", *map(str, options)],
            env=os.environ | {"FLOWER_PPFL_HOME": str(folder / "my home")},
            cwd=folder,
            stdout=stdout,
            stderr=stderr,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    while demo.poll() is None:
        with suppress(psutil.Error):
            family = [demo, *demo.children(recursive=True)]
            watched.processes.update(family[1:])
            for process in family:
                sockets = process.net_connections()
                watched.peers.update(c.raddr.ip for c in sockets if c.raddr)
                if "superlink" in process.name():
                    watched.peers.update(c.laddr.ip for c in sockets)
        if at_first_round and "round 1/" in err.read_text():
            at_first_round, _ = None, at_first_round(demo)
        time.sleep(1)
    watched.status, watched.out, watched.err = demo.returncode, out.read_text(), err.read_text()
    return watched


def results(watched):
    assert watched.status == 0, watched.err
    return json.loads(watched.out)
