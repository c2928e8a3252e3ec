import atexit
import gc
import itertools
import os
import random
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from flower_ppfl.offline import offline_environment

# Flower reads these when it is imported, and child processes inherit them.
_scratch = Path(tempfile.mkdtemp(prefix="ppfl-tests-"))
atexit.register(shutil.rmtree, _scratch, ignore_errors=True)
os.environ.update(offline_environment(_scratch), FLOWER_PPFL_HOME=str(_scratch / "ppfl"))
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--base-install", action="store_true", help="skip the tests that import an extra's package"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "no_shortcuts: runs without the patches of shortcuts.py")


def pytest_collection_modifyitems(items):
    """Tests that start real processes take minutes, so none may be left to run alone at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("demo", "deployment", "examples"))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk through PyTorch, web3 and Flower.


def _skipped_for_an_extra(report, error, node):
    """It stays a failure if the core or an adapter wanted the package: they must do without."""
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__
    if node.config.getoption("--base-install") and isinstance(error, ModuleNotFoundError):
        callers = [
            frame.f_globals.get("__name__", "")
            for frame, _ in traceback.walk_tb(error.__traceback__)
        ]
        base = ("flower_ppfl.core", "flower_ppfl.strategies", "flower_ppfl.clients")
        is_extra = not error.name.startswith(("flwr", "flower_ppfl", "tests"))
        if is_extra and not any(caller.startswith(base) for caller in callers):
            report.outcome = "skipped"
            report.longrepr = (str(node.path), 0, f"the base install has no {error.name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    raised = report.call.excinfo if report.failed else None
    return _skipped_for_an_extra(report, raised and raised.value, collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skipped_for_an_extra((yield), call.excinfo and call.excinfo.value, item)


@pytest.fixture(autouse=True)
def ppfl_home(tmp_path, monkeypatch):
    home = tmp_path / "ppfl-home"
    monkeypatch.setenv("FLOWER_PPFL_HOME", str(home))
    return home


@pytest.fixture(autouse=True)
def _seeded_sampling():
    random.seed(0)  # Flower and the server draw their nodes with it.


@pytest.fixture(scope="session")
def shared_data():
    """The folder of third-party recordings and test vectors, which we may not redistribute."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the third-party data is not in ../shared/data")
    return folder


@pytest.fixture
def first_key(monkeypatch):
    """Have nodes take their keys from a pool, which spares each test the search for primes."""
    from tests.apps import pooled_key  # It loads Flower, which must see the environment first.

    numbers = itertools.count()
    monkeypatch.setattr(
        "flower_ppfl.core.protocol.node.key_holder.generate_key",
        lambda bits: pooled_key(bits, next(numbers)),
    )
    return pooled_key(2048, 0)


@pytest.fixture
def quick_runs(request, first_key):
    """For a test that plays whole runs on a `MemoryGrid`."""
    from tests import shortcuts

    shortcuts.take(request, shortcuts.CACHES, shortcuts.PLAIN_GRANTS, shortcuts.QUICK_FILES)
