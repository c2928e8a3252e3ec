"""Whatever goes wrong, nothing readable leaves a node."""

import subprocess
import sys

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.errors import ConfigError, TrainingError
from flower_ppfl.flower_records import to_record
from tests.apps import INITIAL, Toy, no_evaluation, step_of, train
from tests.grid import MemoryGrid

pytestmark = pytest.mark.no_shortcuts

SECRET = "patient 4711"
SECRET_ARRAY = np.array([1234.5678, -8765.4321])


def holds_secret(grid):
    return SECRET.encode() in grid.traffic or SECRET_ARRAY.tobytes() in grid.traffic


def app_that(handler, kind="train", **mod_options):
    app = ClientApp(mods=[BlindedPaillierMod(**mod_options)])
    getattr(app, kind)()(handler)
    return app


def ask(grid, kind):
    [reply] = grid.send_and_receive([Message(RecordDict(), grid.nodes[0].id, kind)])
    return reply


def test_a_plain_server_gets_an_error_that_names_the_strategy():
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        FedAvg().start(grid, to_record(INITIAL), 1)
    assert toy.calls == toy.evaluated == []
    assert len(grid.received) == 6
    assert all("BlindedPaillierStrategy" in reply.error.reason for reply in grid.received)


def test_nodes_without_the_mod_never_get_a_model_to_train():
    toy = Toy(mods=[])
    with (
        MemoryGrid(toy.app) as grid,
        pytest.raises(TrainingError, match="Put BlindedPaillierMod") as error,
    ):
        train(grid)
    assert "Add nodes" not in str(error.value)
    assert toy.calls == []


def test_a_node_that_answers_in_the_clear_is_left_out_before_training(caplog):
    careless = ClientApp()
    careless.train()(lambda message, context: Message(RecordDict(), reply_to=message))
    toy = Toy()
    with MemoryGrid(toy.app, 4) as grid:
        grid.nodes[3].app = careless
        train(grid)
    assert {step_of(m)[0] for m in grid.sent if m.metadata.dst_node_id == grid.nodes[3].id} == {
        "greet"
    }
    assert "does not have BlindedPaillierMod" in caplog.text


def raises(message, context):
    raise ValueError(SECRET)


def exits(message, context):
    sys.exit(SECRET)


def replies_with_an_error(message, context):
    return Message(Error(0, SECRET), reply_to=message)


@pytest.mark.parametrize("handler", [raises, exits, replies_with_an_error])
def test_an_error_stays_in_the_nodes_log(handler, caplog):
    with MemoryGrid(app_that(handler)) as grid, pytest.raises(TrainingError) as failure:
        train(grid, no_evaluation(), rounds=1)
    assert "The last round, 1, failed" in str(failure.value)
    assert "its ClientApp failed" in str(failure.value)
    assert not holds_secret(grid)
    assert SECRET in caplog.text


def test_a_stray_array_is_not_sent_in_the_clear():
    def handler(message, context):
        content = {
            "arrays": message.content["arrays"],
            "gradients": ArrayRecord([SECRET_ARRAY]),
            "metrics": MetricRecord({"num-examples": 1}),
        }
        return Message(RecordDict(content), reply_to=message)

    with MemoryGrid(app_that(handler)) as grid, pytest.raises(ConfigError, match="several"):
        train(grid, no_evaluation(), rounds=1)
    assert not holds_secret(grid)


def test_text_and_arrays_beside_the_metrics_stay_on_the_node(caplog):
    caplog.set_level("DEBUG", "flwr")

    def handler(message, context):
        evaluating = message.metadata.message_type == "evaluate"
        content = {
            "arrays": ArrayRecord([SECRET_ARRAY]) if evaluating else message.content["arrays"],
            "notes": ConfigRecord({"who": SECRET}),
            "metrics": MetricRecord({"num-examples": 1, "loss": 2.0}),
        }
        return Message(RecordDict(content), reply_to=message)

    app = app_that(handler)
    app.evaluate()(handler)
    with MemoryGrid(app) as grid:
        result = train(grid, rounds=1)
    assert result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(2)
    assert not holds_secret(grid)
    assert "'notes' stays on the node" in caplog.text


def status(message, context):
    return Message(RecordDict({"status": ConfigRecord({"disk": "ok"})}), reply_to=message)


def gives_an_array(message, context):
    return Message(RecordDict({"arrays": ArrayRecord([SECRET_ARRAY])}), reply_to=message)


def test_another_message_type_passes_only_when_it_is_named():
    with MemoryGrid(app_that(status, "query")) as grid:
        assert "allow" in ask(grid, "query").error.reason
    with MemoryGrid(app_that(status, "query", allow=["query"])) as grid:
        assert ask(grid, "query").content["status"]["disk"] == "ok"


@pytest.mark.parametrize("handler", [gives_an_array, raises, replies_with_an_error])
def test_a_named_type_still_gives_no_array_and_no_error_text(handler):
    with MemoryGrid(app_that(handler, "query", allow=["query"])) as grid:
        assert ask(grid, "query").has_error()
    assert not holds_secret(grid)


@pytest.mark.parametrize("kind", ["train", "train.default", "evaluate", "get_parameters"])
def test_the_protected_types_cannot_be_named(kind):
    for option in ("allow", "sums"):
        with pytest.raises(ConfigError, match="Remove it"):
            BlindedPaillierMod(**{option: [kind]})


def test_a_type_that_is_summed_never_leaves_alone():
    with pytest.raises(ConfigError, match="both sums and allow"):
        BlindedPaillierMod(allow=["query"], sums=["query.default"])
    with MemoryGrid(app_that(gives_an_array, "query", sums=["query"])) as grid:
        assert "secure_sum" in ask(grid, "query").error.reason
    assert not holds_secret(grid)


def test_importing_the_mod_loads_no_heavy_library():
    code = "import sys, flower_ppfl.clients; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, text=True
    )
    assert {"flwr", "gmpy2"} <= set(loaded.stdout.split())
    heavy = {"torch", "web3", "opacus", "opendp", "scipy", "eth_account", "eth_keys", "ray"}
    assert heavy.isdisjoint(loaded.stdout.split())
