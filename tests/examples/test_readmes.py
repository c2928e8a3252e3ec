"""Run the shell blocks of each example's README as they stand, on a copy of the example."""

import os
import re
import runpy
import shutil
import socket
import subprocess
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from flower_ppfl.core.state.journal import load_journals
from flower_ppfl.offline import offline_environment

EXAMPLES = Path(__file__).parents[2] / "examples"


def blocks(example, language):
    text = (EXAMPLES / example / "README.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture
def follow(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    environment = offline_environment(tmp_path / "home")
    environment |= {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": port, "OMP_NUM_THREADS": "1"}

    def run(example, **extra):
        ignored = shutil.ignore_patterns("state", "readings", "healthy", "incoming", "*.pt")
        folder = shutil.copytree(EXAMPLES / example, tmp_path / example, ignore=ignored)
        script = "".join(blocks(example, "sh"))
        with (tmp_path / "output").open("w+") as output:
            status = subprocess.call(
                ["bash", "-e", "-c", script],
                cwd=folder,
                env=os.environ | environment | extra,
                stdout=output,
                stderr=output,
                timeout=600,
            )
            output.seek(0)
            text = output.read()
        assert status == 0, text
        return folder, text

    yield run
    # `flwr run` leaves its SuperLink running. Only this test's processes have its FLWR_HOME.
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("FLWR_HOME") == environment["FLWR_HOME"]:
                process.kill()


def finished_run(home, output):
    journals = load_journals(home / "server")
    assert [journal.status for journal in journals] == ["finished"], output
    assert all(len(entry.cohort) == 3 for entry in journals[0].rounds[1:])
    return journals[0]


def last_metrics(home, output):
    return finished_run(home, output).rounds[-1].metrics["evaluate"]


@pytest.mark.long
def test_quickstart_saves_a_model_that_has_learnt(follow, ppfl_home):
    folder, output = follow("quickstart")
    reported = last_metrics(ppfl_home, output)["accuracy"]
    task = runpy.run_path(folder / "quickstart" / "task.py")
    model = task["Net"]()
    model.load_state_dict(torch.load(folder / "final_model.pt"))
    scores = [task["score"](model, task["load_data"](node)[1])[0] for node in range(3)]
    assert reported == pytest.approx(sum(scores) / 3, abs=1e-6)
    assert reported > 0.9


@pytest.mark.long
def test_numpy_only_finds_the_coefficients_without_any_extra(follow, ppfl_home, tmp_path):
    (tmp_path / "absent").mkdir()
    for name in ("torch", "web3", "scipy", "opendp"):
        (tmp_path / "absent" / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r})")
    _, output = follow("numpy-only", PYTHONPATH=str(tmp_path / "absent"))
    assert last_metrics(ppfl_home, output)["squared-error"] < 0.02
    assert output.endswith("[ 2.  -3.   0.5]\n")


@pytest.mark.long
def test_legacy_app_finds_the_mean(follow, ppfl_home):
    _, output = follow("legacy")
    finished_run(ppfl_home, output)
    assert "The sites' mean temperature is about 65." in output


@pytest.mark.long
def test_statistics_are_those_of_the_pooled_readings(follow):
    folder, output = follow("statistics")
    load = runpy.run_path(folder / "site_statistics" / "client_app.py")["load_temperatures"]
    pooled = np.concatenate([load(site) for site in range(3)])
    [shown] = blocks("statistics", "text")
    assert shown in output
    assert (
        f"{len(pooled)} readings, with mean {pooled.mean():.2f} and variance {pooled.var():.2f}"
        in shown
    )
    assert f"60 to 70: {np.sum((pooled >= 60) & (pooled < 70))}\n" in shown


@pytest.mark.long
@pytest.mark.parametrize("real", [False, True])
def test_factory_goes_from_readings_to_a_report_and_a_detector(follow, request, real):
    data = request.getfixturevalue("shared_data") / "skab" if real else ""
    folder, output = follow("factory", DATA=str(data))
    accuracy = last_metrics(folder / "state", output)["accuracy"]
    assert accuracy >= 0.88
    page = (folder / "report.html").read_text()
    assert all(text in page for text in (f"right on {accuracy:.1%}", ">west<", "Tokens", "Anchors"))
    first_day, with_model = output.split("The detector", 1)[0].split("stored", 1)
    for pump in ("pump-a", "pump-b"):
        assert re.search(rf"UNUSUAL .*score .*machine '{pump}'", first_day)
        assert re.search(rf'FAULT    "1".*machine \'{pump}\'', output)
    assert re.search(r"UNUSUAL .*Volume Flow.*machine 'pump-a'", first_day)
    assert "FAULT" not in first_day
    assert "UNUSUAL" in with_model
    assert "The detector stopped with status 1." in output
    assert "SENSOR" not in output
    assert re.search(r"north, machine 'pump-b', .*\n(.*\n)+  from \S+ \d+ \"1\"", output)


def test_the_factory_app_packs_no_key_even_outside_git(tmp_path):
    ignored = shutil.ignore_patterns(".gitignore")
    folder = shutil.copytree(EXAMPLES / "factory", tmp_path / "factory", ignore=ignored)
    (folder / "state").mkdir(exist_ok=True)
    (folder / "state" / "identity.json").write_text("{}")
    subprocess.run(["flwr", "build"], cwd=folder, check=True, capture_output=True)
    [bundle] = folder.glob("*.fab")
    with zipfile.ZipFile(bundle) as packed:
        assert {"pumps/client_app.py", "factory.toml"} <= {*packed.namelist()}
        assert not [name for name in packed.namelist() if name.startswith("state")]


@pytest.mark.parametrize(("index", "name"), [(0, "server_app.py"), (1, "client_app.py")])
def test_the_quickstart_readme_shows_every_line_that_differs(index, name):
    lines = (EXAMPLES / "quickstart" / "quickstart" / name).read_text().splitlines()
    shown = [
        line[1:] for line in blocks("quickstart", "diff")[index].splitlines() if line[0] == "+"
    ]
    assert shown == [line for line in lines if re.search("flower_ppfl|BlindedPaillier", line)]


@pytest.mark.parametrize(
    "path", sorted(EXAMPLES.rglob("pyproject.toml")), ids=lambda p: p.parent.name
)
def test_no_example_lists_the_package_by_its_bare_name(path):
    for requirement in tomllib.loads(path.read_text())["project"]["dependencies"]:
        assert "@" in requirement or not re.match("flower.ppfl", requirement, re.IGNORECASE)
