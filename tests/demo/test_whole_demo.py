"""The demo as a user runs it, on Flower's simulation engine."""

import ipaddress
import os
import re
import shlex
from pathlib import Path

import pytest

from flower_ppfl.cli import main
from tests.demo.watching import results, run_demo

pytestmark = pytest.mark.long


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
