import pytest

from tests import shortcuts


@pytest.fixture(autouse=True)
def _quicker(request, first_key):
    shortcuts.take(request, shortcuts.CACHES, shortcuts.PLAIN_GRANTS, shortcuts.QUICK_FILES)
