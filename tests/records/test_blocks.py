"""What `ingest` refuses, holds back and clips under device noise."""

import pytest

from flower_ppfl.cli import main
from flower_ppfl.errors import DataError
from flower_ppfl.noise import Ledger
from flower_ppfl.records import Collector, Readings
from tests.records.support import stored, table

CONFIG = """labels = { classes = ["0", "1"], public = true }
device_noise = { epsilon = 8, block = 2 }
devices.d = { signals = ["x"], bounds = { x = [0, 120] } }"""


@pytest.fixture
def node(tmp_path):
    (folder := tmp_path / "node").mkdir()
    (folder / "factory.toml").write_text(CONFIG)
    return folder


@pytest.fixture
def ingest(node, tmp_path, capsys):
    """Run the command on a log for each list of (value, label), each of another day."""

    def ingest(*logs, column="label"):
        paths = [tmp_path / f"{day}.csv" for day in range(len(logs))]
        for day, (path, log) in enumerate(zip(paths, logs, strict=True), 13):
            rows = (f"2025-03-{day} 08:00:0{n},{x},{y}\n" for n, (x, y) in enumerate(log))
            path.write_text(f"time,x,{column}\n{''.join(rows)}")
        status = main(["ingest", *map(str, paths), "--node", str(node)])
        return status, "".join(capsys.readouterr())

    return ingest


def test_a_forgotten_label_column_stores_and_charges_nothing(ingest, node):
    status, shown = ingest([(71, 0), (72, 0), (95, 1), (96, 1)], column="anomaly")
    assert status == 2
    assert "the config lists classes, and no row has a label" in shown
    assert (stored(node), Ledger(node).statements()) == ([], [])


def test_private_labels_cannot_be_forgotten_either(node):
    (node / "factory.toml").write_text(CONFIG.replace("true", "false").replace("= 2", "= 1"))
    with Collector(node) as collector, pytest.raises(DataError, match="no row has a label"):
        collector.add({"x": 1})


def test_a_block_may_span_recordings_without_times(node):
    with Collector(node) as collector:
        results = [collector.ingest(Readings(["x"], [[9]], None, "1", name)) for name in "aabab"]
    assert [(r.stored, r.duplicates) for r in results] == [(0, 0), (0, 1), (1, 0), (0, 1), (0, 1)]


def test_a_row_that_waited_while_another_writer_stored_it_is_not_noised_again(node):
    with Collector(node) as first, Collector(node) as second:
        first.ingest(table([1], labels="1"))
        second.ingest(table([1, 2], labels="1"))
        summary = first.ingest(table([3], first=2, labels="1"))
    assert (summary.stored, summary.held_back) == (0, 1)


def test_a_refused_file_leaves_no_row_waiting(node, monkeypatch):
    with Collector(node) as collector:
        collector.ingest(table([1], labels="1"))
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr("flower_ppfl.records.writer.Writer.add_noised", None)
            collector.ingest(table([2, 3], first=1, labels="1"))
        summary = collector.ingest(table([2], first=1, labels="1"))
    assert (summary.stored, summary.held_back) == (1, 0)
