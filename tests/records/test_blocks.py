"""What `ingest` refuses, holds back and clips under device noise."""

import pytest

from flower_ppfl.cli import main
from flower_ppfl.errors import DataError
from flower_ppfl.noise import Ledger
from flower_ppfl.records import Collector, Readings, load_factory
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


def test_rows_without_a_label_are_stored_when_they_come_with_one(ingest, node):
    _, shown = ingest([(71, 0), (72, 0), (95, ""), (96, "")])
    assert "2 left out until they come with a label" in shown
    ingest([(71, 0), (72, 0), (95, 1), (96, 1)])
    assert [record.label for record in stored(node)] == ["0", "1"]


def test_a_rare_fault_fills_its_block_across_files(ingest, node):
    day = [(71, 0), (72, 0), (99, 1)]
    assert "1 held back, as they fill no block (1 of label '1')" in ingest(day)[1]
    assert "held back" not in ingest(day, day)[1]
    assert [(r.label, r.block) for r in stored(node)] == [("0", 2), ("1", 2), ("0", 2)]
    assert ingest(day, day)[1].count("3 already stored") == 2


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


def test_clipping_is_told_to_the_operator_and_to_no_file(ingest, node, caplog):
    def kept():
        with Collector(node) as collector, collector.store.reading() as connection:
            tables = connection.exec_driver_sql("SELECT name FROM sqlite_master WHERE type='table'")
            rows = {
                name: [row._asdict() for row in connection.exec_driver_sql(f"SELECT * FROM {name}")]
                for name in tables.scalars().all()
            }
        for table_rows in rows.values():
            for row in table_rows:
                row.update(dict.fromkeys(("id", "readings", "salt", "file")))
        return rows, sorted(path.name for path in node.iterdir())

    assert "2 values outside the bounds clipped (2 of 'x')" in ingest([(2150, 0), (2160, 0)])[1]
    clipped = kept()
    (node / "records.sqlite").unlink()
    assert "clipped" not in ingest([(21, 0), (22, 0)])[1]
    assert kept() == clipped
    assert "clip" not in caplog.text + Ledger(node).path.read_text()


def test_a_dry_run_counts_as_the_real_one_and_changes_no_file(node, tmp_path):
    def run(folder, dry_run):
        with Collector(folder, load_factory(node), dry_run=dry_run) as collector:
            return [collector.ingest(table([200] * n, labels="1")) for n in (5, 8)]

    assert run(tmp_path / "absent", True) == run(tmp_path / "real", False)
    assert not (tmp_path / "absent").exists()
    with Collector(node) as collector:
        collector.ingest(table([1, 2], labels="1"))
    before = {path: path.read_bytes() for path in node.iterdir()}
    dry = run(node, True)
    assert {path: path.read_bytes() for path in node.iterdir()} == before
    assert dry == run(node, False)
