"""The demo as a user runs it, on Flower's simulation engine."""

import ipaddress
import json
import os
import re
import shlex
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from flower_ppfl.cli import main

pytestmark = pytest.mark.long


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


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return run_demo(tmp_path_factory.mktemp("demo"), "--rounds", 2)


def test_it_runs_the_whole_system_with_device_noise(demo):
    found = results(demo)
    assert (found["noise"], found["epsilon"], found["rounds"]) == ("device", 8, 2)
    assert found["epsilon_for_replacing"] == pytest.approx(8)
    assert "simulated" in found["data"]
    assert found["starting_accuracy"] < found["accuracy"] <= 1
    # The nodes' blinded metrics, against the saved model scored outside the simulation.
    assert found["accuracy_by_round"][-1] == pytest.approx(found["accuracy"], abs=1e-3)
    assert len(found["accuracy_alone"]) == 5
    assert found["window"] == 1024
    assert found["training_records"] == {f"factory-{index}": 1000 for index in range(5)}
    assert list(found["balances"].values()) == [2000] * 5
    assert "records were changed" in found["edit_caught"][0]
    assert found["detected"]["inner"] >= 8
    assert demo.err.endswith(f"\nReport: {found['report']}\n")
    assert "WARNING" not in demo.err


def test_it_stays_on_loopback_and_leaves_no_process(demo):
    addresses = [ipaddress.ip_address(peer.removeprefix("::ffff:")) for peer in demo.peers]
    assert addresses
    assert all(address.is_loopback for address in addresses)
    assert len(demo.processes) > 3
    assert not demo.survivors()


def test_the_commands_that_it_suggests_work_on_its_folder(demo, monkeypatch, capsys):
    folder = results(demo)["folder"]
    [setting] = re.findall(r"export (.*)", demo.err)
    assert shlex.split(setting) == [f"FLOWER_PPFL_HOME={folder}"]
    monkeypatch.setenv("FLOWER_PPFL_HOME", folder)
    statuses, printed = [], []
    for command in re.findall(r"^   (?:sealed=\$\()?flower-ppfl (.*?)\)?$", demo.err, re.MULTILINE):
        statuses.append(main([os.path.expandvars(word) for word in shlex.split(command)]))
        printed.append(capsys.readouterr().out.strip())
        monkeypatch.setenv("sealed", printed[-1])
    assert statuses == [0, 0, 0, 1, 0, 0]
    expected = ["2000", "epsilon 8 of 8", "Intact", "NOT INTACT", ".sealed", "factory-1"]
    assert all(text in output for text, output in zip(expected, printed, strict=True)), printed


def test_the_report_command_gives_the_demos_page(demo, monkeypatch, tmp_path):
    found = results(demo)
    monkeypatch.setenv("FLOWER_PPFL_HOME", found["folder"])
    assert main(["report", "--out", str(tmp_path / "again.html")]) == 0
    page = Path(found["report"]).read_text()
    assert (tmp_path / "again.html").read_text() == page
    assert f"{found['accuracy']:.1%}" in page
    assert not re.search(r"\d\.\d{10}", page), "a stored reading is on the page"


@pytest.mark.parametrize("noise", ["dp-sgd", "device"])
def test_the_linear_classifier_trains_on_real_recordings(shared_data, tmp_path, noise):
    options = "--data", shared_data / "cwru", "--noise", noise, "--epsilon", 1, "--rounds", 2
    found = results(run_demo(tmp_path, *options))
    assert found["accuracy_by_round"][-1] == pytest.approx(found["accuracy"], abs=1e-3)
    assert 0.99 < found["epsilon_for_replacing"] <= 1
    assert sum(found["training_records"].values()) == 998


def test_update_noise_on_the_southeast_university_layout(seu_folder, tmp_path):
    options = "--data", seu_folder, "--noise", "update", "--epsilon", 3, "--rounds", 1
    found = results(run_demo(tmp_path, *options))
    assert "Southeast University" in found["data"]
    assert "in 1 of 1 rounds" in Path(found["report"]).read_text()


@pytest.mark.parametrize(
    ("event", "status"),
    [
        (lambda demo: demo.send_signal(signal.SIGINT), 130),
        (lambda demo: demo.terminate(), 143),
        (lambda demo: demo.children()[0].kill(), 2),
    ],
    ids=["ctrl-c", "terminated", "simulation killed"],
)
def test_an_interrupted_demo_fails_and_leaves_no_process(tmp_path, event, status):
    watched = run_demo(tmp_path, at_first_round=event)
    assert (watched.status, watched.out) == (status, "")
    assert "Traceback" not in watched.err
    assert not watched.survivors()
