import shutil

import pytest

from flower_ppfl.audit import anchor, export
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.core import storage
from flower_ppfl.records import Collector
from tests.records.support import table


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    """A chain, and a node that anchored three records in each of three hours and exported them."""
    home = tmp_path_factory.mktemp("history")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOWER_PPFL_HOME", str(home))
        folder = storage.node_folder({})
        values = [(20.5 + n, (n + 1) / 7) for n in range(9)]
        with Collector(folder) as collector:
            readings = table(values, signals=("temp", "wear"), seconds=1201.25, labels="größer")
            collector.ingest(readings, "press")
        anchor(folder)
        export(folder, home / "all.csv")
    return home


@pytest.fixture(scope="session")
def chain(history):
    """That chain, for tests that only read it."""
    return open_chain(history / "chain")


@pytest.fixture
def node(history, ppfl_home):
    """The folder of that node, in a copy of the whole history."""
    shutil.copytree(history, ppfl_home)
    return storage.node_folder({})
