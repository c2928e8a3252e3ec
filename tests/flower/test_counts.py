"""A node says which of its metrics are counts. Nothing else shows that a value is an integer."""

import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.errors import ConfigError, TrainingError
from tests.apps import no_evaluation, reply_in, train
from tests.grid import MemoryGrid


def reporting(value, counts=()):
    app = ClientApp(mods=[BlindedPaillierMod(counts=counts)])

    @app.train()
    def work(message, context):
        metrics = MetricRecord({"num-examples": 10, "errors": value})
        content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def results_on(grid):
    return [reply_in(message).result for message in grid.received]


def test_an_integer_among_floats_does_not_show():
    with MemoryGrid(reporting(0.75)) as grid:
        grid.nodes[1].app = reporting(0)
        result = train(grid, no_evaluation(), rounds=1)
    assert result.train_metrics_clientapp[1]["errors"] == 0.5
    assert len({u.metrics for u in results_on(grid) if isinstance(u, m.Upload)}) == 1


def test_nodes_that_name_other_counts_are_refused_before_any_unblinding():
    with MemoryGrid(reporting(1, ["errors"])) as grid:
        grid.nodes[1].app = reporting(1)
        with pytest.raises(ConfigError, match=r"'errors' as a count.*same counts"):
            train(grid, no_evaluation(), rounds=1)
    assert not any(isinstance(result, m.Unblinded) for result in results_on(grid))


def test_a_count_must_be_an_integer(caplog):
    with MemoryGrid(reporting(1.0, ["errors"])) as grid, pytest.raises(TrainingError):
        train(grid, no_evaluation(), rounds=1)
    assert "'errors' is in the mod's counts, so it must be an integer" in caplog.text
