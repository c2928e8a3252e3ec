import pytest

from flower_ppfl.core.ciphers.streams import Stream
from flower_ppfl.noise import sampling


@pytest.fixture
def seeded(monkeypatch):
    """Make model noise and batch sampling repeatable."""
    stream = Stream(bytes(32))
    monkeypatch.setattr(sampling, "_fresh_stream", lambda: stream)
