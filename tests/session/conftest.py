import pytest

from flower_ppfl.core.protocol.node import key_holder
from tests import shortcuts
from tests.session.nodes import KEYS


@pytest.fixture(autouse=True)
def _quicker(request, monkeypatch):
    monkeypatch.setattr(key_holder, "generate_key", KEYS.take)
    shortcuts.take(request, shortcuts.CACHES, shortcuts.PLAIN_GRANTS)
