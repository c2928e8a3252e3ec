from pathlib import Path

import pytest

from flower_ppfl.core import storage
from flower_ppfl.core.state.models import write_model
from flower_ppfl.records import load_factory
from tests.detection.pump import CONFIG, WEIGHTS


@pytest.fixture
def pump(tmp_path, monkeypatch):
    """Set up the default node, and return a function that gives it another config and model."""
    folder = storage.private_folder(storage.node_folder({}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("pump_app.py").write_text("import torch\nNet = lambda: torch.nn.Linear(2, 2, False)\n")

    def train(config=CONFIG, weights=WEIGHTS):
        (folder / "factory.toml").write_text(config)
        write_model(folder / "model.npz", b"", weights, inputs=load_factory(folder).inputs())
        return folder

    train()
    return train
