import gzip
import os
import pty
import signal
import stat
import subprocess
import sys
import tracemalloc
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flower_ppfl.cli import main
from flower_ppfl.errors import ConfigError, DataError, PpflError, StorageError
from flower_ppfl.records import Collector, Readings, load_dataset, open_store, parse_factory
from tests.records.support import START, stored, table, windows

TWO_DEVICES = {
    "labels": {"classes": ["ok", "worn"]},
    "devices": {
        "left": {"signals": ["x"], "bounds": {"x": [0, 10]}},
        "right": {"signals": ["y"], "bounds": {"y": [0, 100]}},
    },
}


def write_log(path, rows, width=1):
    header = ",".join(["time", *(f"s{n}" for n in range(width))])
    path.write_text(header + "".join(f"\n{1_700_000_000 + n}" + ",1" * width for n in range(rows)))
    return str(path)


def test_the_command_stores_a_file_once_and_for_its_owner_alone(tmp_path, ppfl_home, capsys):
    path = write_log(tmp_path / "log.csv", 3)
    assert main(["ingest", path, path, "--device", "press"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first.endswith("stored 3 records, without noise.")
    assert second.endswith("stored 0 records; 3 already stored.")
    assert stat.S_IMODE((ppfl_home / "nodes/default/records.sqlite").stat().st_mode) == 0o600


def test_the_command_refuses_gaps_unless_told_to_drop_them(tmp_path, capsys):
    (path := tmp_path / "log.csv").write_text("time,x\n2025-03-01,1\n2025-03-02,\n")
    assert main(["ingest", str(path)]) == 2
    assert "line 3: 'x' is missing" in capsys.readouterr().err
    assert main(["ingest", str(path), "--drop-missing"]) == 0
    assert "stored 1 record, without noise; 1 dropped" in capsys.readouterr().out


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stderr, os.fdopen(screen, "rb", 0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        assert main(["ingest", write_log(tmp_path / "[log].csv", 3)]) == 0
        assert b"[log].csv" in shown.read(4096)


def test_other_readings_for_a_stored_time_are_refused_not_lost(tmp_path):
    with Collector(tmp_path) as collector:
        collector.ingest(table([1, 2]))
        with pytest.raises(DataError, match=r"08:00:01Z: .* already has other readings"):
            collector.ingest(table([1, 5, 3]))
        with pytest.raises(DataError, match="the time repeats"):
            collector.ingest(table([1, 2], first=7) + table([3], first=7))
        summary = collector.ingest(table([1, 2], first=7) + table([1], first=7))
    assert (summary.stored, summary.duplicates) == (2, 1)


def test_live_readings_are_on_disk_when_the_call_returns(tmp_path):
    with Collector(tmp_path, windows(2)) as collector:
        assert collector.add({"x": 1}).stored == 0
        with pytest.raises(DataError, match="missing"):
            collector.add({"x": np.nan})
        assert collector.add({"x": np.int64(3)}).stored == 1
        (record,) = stored(tmp_path)
    assert record.values == {"x.mean": 2}
    assert abs(record.time - datetime.now(UTC)) < timedelta(minutes=5)


def test_a_live_reading_that_failed_can_be_sent_again(tmp_path, monkeypatch):
    def outage():
        raise StorageError("The database is down.")

    with Collector(tmp_path, windows(2)) as collector:
        collector.add(table([1]))
        with monkeypatch.context() as patch, pytest.raises(StorageError):
            patch.setattr(collector.store, "writing", outage)
            collector.add(table([2], first=1))
        collector.add(table([2, 3, 4], first=1))
    assert [record.values["x.mean"] for record in stored(tmp_path)] == [1.5, 3.5]


def test_live_readings_keep_their_order_when_the_clock_stands_still(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "flower_ppfl.records.collector.datetime", SimpleNamespace(now=lambda _: START)
    )
    with Collector(tmp_path) as collector:
        for value in range(3):
            collector.add({"x": value})
    assert [record.values["x"] for record in stored(tmp_path)] == [0, 1, 2]


def test_rows_that_cannot_make_windows_are_refused(tmp_path):
    with Collector(tmp_path, windows(4)) as collector:
        with pytest.raises(DataError, match="fill a window"):
            collector.ingest(table(range(3)))
        with pytest.raises(DataError, match="08:00:06Z: windows need readings in order"):
            collector.ingest(table(range(8))[::-1])


def test_rows_without_times_are_dated_by_their_rate(tmp_path):
    with Collector(tmp_path) as collector:
        collector.ingest(Readings(["x"], [[1], [2]], source="run 1", sample_rate=4))
    first, second = stored(tmp_path)
    assert second.time - first.time == timedelta(seconds=0.25)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Readings(["x"], [["hot"]], [START]),
        lambda: Readings(["x"], [[1j]], [START]),
        lambda: Readings(["x"], [[1, 2]], [START]),
        lambda: Readings(["x"], [[1]], [START, START]),
        lambda: Readings(["x"], [[1]], [12345]),
        lambda: Readings(["x"], [[1]], np.array(["NaT"], "datetime64[s]")),
        lambda: Readings(["x"], [[1]]),
        lambda: Readings(["x"], [[1]], source="s", sample_rate=-1),
    ],
)
def test_impossible_readings_are_refused(tmp_path, make):
    with Collector(tmp_path) as collector, pytest.raises(DataError):
        collector.ingest(make())


def test_parts_that_devices_send_separately_are_joined(tmp_path, caplog):
    factory = parse_factory(TWO_DEVICES)
    with Collector(tmp_path, factory) as collector:
        collector.ingest(table([25, 200, 0], signals="y", first=1), "Right")
        collector.ingest(table([1, 5, 10], labels=["ok", "WORN", "ok"]), "left")
        with pytest.raises(ConfigError, match="no device 'middle'"):
            collector.ingest(table([1]), "middle")
        with pytest.raises(ConfigError, match="unprotected = true"):
            collector.ingest(table([1]), "left", test=True)
    data = load_dataset(tmp_path, factory)
    assert (data.x.tolist(), data.y.tolist()) == ([[0, -0.5], [1, 1]], [1, 0])
    assert "Left out 2 records" in caplog.text


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(rows):
        path = write_log(tmp_path / "log.csv", rows, width=63)
        with Collector(tmp_path / str(rows)) as collector:
            tracemalloc.start()
            assert collector.ingest(path).stored == rows
            _, highest = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return highest

    # Once in a while a table of the interpreter's own doubles, which cannot hit two runs in a row.
    assert min(peak(6000), peak(6001)) < 1.2 * peak(1500)


def test_a_killed_ingest_leaves_nothing(tmp_path):
    script = (
        "import os, sys; from flower_ppfl.records import Collector\n"
        "Collector(sys.argv[1]).ingest(sys.argv[2],"
        " progress=lambda share: share > 0.9 and os.kill(os.getpid(), 9))"
    )
    path = write_log(tmp_path / "log.csv", 20_500, width=7)
    result = subprocess.run([sys.executable, "-c", script, tmp_path, path], check=False)
    assert result.returncode == -signal.SIGKILL
    assert stored(tmp_path) == []


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@/db?unix_socket={}/none",
        "postgresql://me@/db?host={}&password=hunter2",
        "mysql+nodriver://me:hunter2@/db?unix_socket={}/none",
        "oracle://me:hunter2@/db",
        "mysql://me:hunter2@:port/db",
    ],
)
def test_a_database_that_cannot_be_opened_is_named_without_its_password(tmp_path, url):
    with pytest.raises(PpflError) as caught:
        open_store(tmp_path, url.format(tmp_path), create=True)
    assert "hunter2" not in str(caught.value)


def test_a_store_on_a_read_only_medium_is_read_without_a_file_beside_it(tmp_path, monkeypatch):
    (medium := tmp_path / "disc #1?").mkdir()
    with Collector(medium) as collector:
        collector.ingest(table([1, 2]))
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not bind a root user.
    with open_store(medium) as store:
        assert len(list(store.records())) == 2
        assert [path.name for path in medium.glob("records*")] == ["records.sqlite"]
    (medium / "records.sqlite-wal").write_bytes(b"recent writes")
    with pytest.raises(StorageError, match="Copy it and records"):
        open_store(medium)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    before = Path(write_log(tmp_path / "log.csv", 99)).read_bytes()
    with pytest.raises(StorageError, match="not a database"):
        open_store(tmp_path, str(tmp_path / "log.csv"), create=True)
    assert (tmp_path / "log.csv").read_bytes() == before


def test_the_frozen_store_still_opens(tmp_path):
    frozen = Path(__file__).parents[1] / "samples/records/store-v1.sqlite.gz"
    (tmp_path / "records.sqlite").write_bytes(gzip.decompress(frozen.read_bytes()))
    records = stored(tmp_path)
    assert [record.values["temp"] for record in records] == [21.5, 0.1 + 0.2, -4]
    assert (records[0].device, records[0].time, records[0].label) == ("press", START, "ok")
