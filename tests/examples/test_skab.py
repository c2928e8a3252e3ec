"""The factory example's config on a real pump, without Flower's engine."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from flower_ppfl.cli import main
from flower_ppfl.clients import EdgeClient, starting_model
from flower_ppfl.core import storage
from flower_ppfl.quality import assess
from flower_ppfl.records import Collector
from tests.grid import MemoryGrid
from tests.noise.federation import federate, node_folder

pytestmark = pytest.mark.usefixtures("quick_runs")

EXAMPLE = Path(__file__).parents[2] / "examples" / "factory"
FACTORIES = [("valve1", range(7)), ("valve1", range(8, 15)), ("valve2", range(4))]


def test_three_factories_find_each_fresh_fault_once(shared_data, capsys):
    skab = shared_data / "skab"
    for partition, (valve, numbers) in enumerate(FACTORIES):
        folder = storage.private_folder(node_folder(partition))
        shutil.copy(EXAMPLE / "factory.toml", folder)
        with Collector(folder) as collector:
            for number in numbers:
                collector.ingest(skab / valve / f"{number}.csv", test=number == numbers[-1])
    result = federate(MemoryGrid(EdgeClient()), starting_model(EXAMPLE / "factory.toml"), 6)
    quality = assess(result.evaluate_metrics_clientapp[6])
    assert quality.accuracy >= 0.88
    assert quality.warning() is None

    for fresh in (skab / "valve1" / "7.csv", skab / "valve1" / "15.csv"):
        capsys.readouterr()
        command = ["detect", str(fresh), "--node", "0", "--json"]
        assert main(command) == 0
        raised, cleared, _ = map(json.loads, capsys.readouterr().out.splitlines())
        assert (raised["event"], cleared["event"]) == ("fault", "fault-cleared")
        table = np.loadtxt(fresh, str, delimiter=";", skiprows=1)
        faulty = table[table[:, 9] == "1.0", 0].astype("datetime64[us]")
        assert faulty[0] <= np.datetime64(raised["at"].removesuffix("Z")) <= faulty[-1]
