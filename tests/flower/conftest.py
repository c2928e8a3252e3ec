import pytest


@pytest.fixture(autouse=True)
def _quick_runs(quick_runs):
    pass
