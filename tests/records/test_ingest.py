"""The ``ingest`` command: what it says, its options, and what it leaves for later."""

import json
from contextlib import suppress

import pandas
import pytest

from flower_ppfl.cli import main
from flower_ppfl.errors import DataError
from flower_ppfl.records import Collector, ReadOptions, parse_factory, read_whole
from tests.records.support import log, stored

NOISE = """
devices.d = { signals = ["x"], bounds = { x = [0, 2000] } }
device_noise = { epsilon = 8 }
"""


def values(node):
    return [record.values for record in stored(node)]


def test_it_says_how_it_read_the_file(ingest):
    content = (
        "Zeit;x;Schicht;class\n;bar;;\n01.03.2025 08:00;1,5;früh;ok\n01.03.2025 09:00;;früh;\n"
    )
    said = ingest(content, "--timezone", "Europe/Berlin", "--drop-missing")
    assert said.partition("log.csv: ")[2].splitlines() == [
        "stored 1 record, without noise; 1 dropped for missing readings.",
        "  Rows: 2, from 2025-03-01T07:00:00Z to 2025-03-01T08:00:00Z",
        "  Time: 'Zeit', day first, in Europe/Berlin",
        "  Signals: 'x'",
        "  Label: 'class'",
        "  Columns left out: 'Schicht'",
        "  Left out: 1 row of units",
    ]
    assert "in UTC (assumed" in ingest(log("x", 1))
    assert "as milliseconds since 2025-01-01" in ingest(
        "t/ms,x\n0,1\n", "--start", "2025-01-01", "--time-column", "t/ms"
    )


@pytest.mark.parametrize("config", ["version = 1", NOISE], ids=["raw", "noised"])
def test_a_dry_run_shows_the_first_rows_and_changes_nothing(ingest, node, config):
    said = ingest(log("x", *range(100, 109)), "--dry-run", config=config)
    assert "would store 9 records" in said
    assert "2025-03-01T08:00:04Z  x=104.0" in said
    assert "x=105" not in said
    assert [path.name for path in node.iterdir()] == ["factory.toml"]
    ingest(log("x", *range(100, 104)))
    before = stored(node), [path.read_bytes() for path in node.glob("ledger*")]
    said = ingest(log("x", *range(100, 109)), "--dry-run")
    assert "would store 5 records" in said
    assert (stored(node), [path.read_bytes() for path in node.glob("ledger*")]) == before


def test_the_config_holds_the_options_and_the_command_line_comes_first(ingest, node):
    config = """[reading]
    time_format = "%d%m%Y-%H%M"
    timezone = "Asia/Tokyo"
    missing = [-9999, "Bad"]
    drop_missing = true
    decimal = "comma"
    label_column = "anomaly"
    ignore = ["y"]
    """
    content = "time;x;y;anomaly\n01032025-0900;1,250;5;1\n01032025-1000;-9999,0;5;0\n"
    ingest(content, config=config)
    [record] = stored(node)
    assert (record.values, record.label, record.time.hour) == ({"x": 1.25}, "1", 0)
    assert "line 3: 'x' is missing" in ingest(content, "--no-drop-missing", status=2)
    assert "T09:00:00Z to" in ingest(content, "--timezone", "UTC", "--dry-run")
    assert "T09:00:00Z to" in ingest(content.replace("time", "time (UTC)"), "--dry-run")


def test_columns_that_the_config_names_for_all_files_may_be_absent(ingest):
    config = 'reading = { label_column = "anomaly", ignore = ["y"] }'
    assert "Label: none" in ingest(log("x", 1), config=config)
    for option in ("--label-column", "--ignore"):
        assert "no columns are called 'y'" in ingest(log("x", 1), option, "y", status=2)


@pytest.mark.parametrize("steps", ["[]", '[{ step = "hold" }]'])
def test_the_newest_time_may_still_lack_a_tag(ingest, node, steps):
    config = f'reading.tag_column = "tag"\ndevices.d = {{ signals = ["a", "b"], steps = {steps} }}'
    content = "t,tag,value\n1740816000,a,1\n1740816000,b,2\n1740816000,c,RUN\n1740816001,a,3\n"
    assert "1 row of other tags" in ingest(content, config=config)
    ingest(f"{content}1740816001,b,4\n")
    assert values(node) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


def test_missing_readings_by_name(ingest, node):
    content = log("x,y", "1,2", "Bad,3", "4,I/O Timeout", "-200,5", "?,?", "6,7")
    assert "--missing" in ingest(content, "--drop-missing", status=2)
    ingest(content, "--drop-missing", "--missing=-200,Bad,I/O Timeout,?")
    assert values(node) == [{"x": 1, "y": 2}, {"x": 6, "y": 7}]


@pytest.mark.parametrize("signals", ["Heat, C (probe 2),x", '"Heat, C (probe 2)",x'])
def test_signals_can_name_a_column_with_a_comma(ingest, node, signals):
    ingest(log('"Heat, C (probe 2)",x,y', "1,2,3"), "--signals", signals)
    assert values(node) == [{"Heat, C (probe 2)": 1, "x": 2}]


@pytest.mark.parametrize(("keep", "expected"), [("first", [1, 2, 4]), ("last", [3, 2, 4])])
def test_a_clock_that_was_set_back(ingest, node, keep, expected):
    content = log("x", 1, 2, 3, 4).replace(":02,", ":00,")
    assert "--duplicates" in ingest(content, status=2)
    assert "1 row whose time repeats" in ingest(content, "--duplicates", keep)
    assert [record["x"] for record in values(node)] == expected


def test_a_device_column_keeps_devices_apart(ingest, node):
    content = log("machineID,x", "1,10", "2,20", "1,11")
    said = ingest(content, "--device-column", "machineID", "--device", "2")
    assert "2 rows of other devices" in said
    ingest(content, "--device-column", "machineID")
    found = [(record.device, record.values) for record in stored(node)]
    assert found == [("1", {"x": 10}), ("2", {"x": 20}), ("1", {"x": 11})]
    assert "not '3'" in ingest(content, "--device-column", "machineID", "--device", "3", status=2)


def test_a_log_of_changes_is_filled_by_holding(ingest, node):
    content = log("x,y", "1,5", "2,", ",6", "3,")
    assert "hold" in ingest(content, status=2)
    ingest(content, config='devices.d = { signals = ["x", "y"], steps = [{ step = "hold" }] }')
    assert [list(record.values()) for record in values(node)] == [[1, 5], [2, 5], [2, 6], [3, 6]]


def test_detect_has_the_same_reading_options(capsys):
    def options(command):
        with suppress(SystemExit):
            main([command, "--help"])
        group = capsys.readouterr().out.partition("what a file may not say")[2]
        return {line.split()[0] for line in group.splitlines() if line.startswith("  --")}

    pytest.importorskip("torch")
    only_for_storing = {"--signals", "--label", "--source", "--finished,"}
    assert options("ingest") - options("detect") == only_for_storing


GROWING = {
    "number": log("x,speed", "1.5,980", "2.5,1481", "3.5,1482.5"),
    "label": log("x,label", "1,worn", "2,ok", "3,worn"),
    "quoted": log("x,label", '1,"ok"', '2,"worn"'),
    "time": "x,t\n1,1740816000.25\n2,1740816001.25\n",
    "jsonl": "".join(json.dumps({"t": 1740816000 + n, "x": 100 + n}) + "\n" for n in range(2)),
}


@pytest.mark.parametrize("kind", GROWING)
@pytest.mark.parametrize("classes", [[], ["ok", "worn"]])
def test_wherever_a_log_is_cut_the_store_ends_up_right(tmp_path, kind, classes):
    content, path = GROWING[kind], tmp_path / f"log.{kind}"
    second_row = content.index("\n", content.index("\n") + 1) + 1
    with Collector(tmp_path, parse_factory({"labels": {"classes": classes}})) as collector:
        for size in range(second_row, len(content) + 1):
            path.write_text(content[:size])
            collector.ingest(path)
    whole = read_whole(path)
    assert [list(record.values()) for record in values(tmp_path)] == whole.values.tolist()
    assert [record.label for record in stored(tmp_path)] == whole.labels.tolist()


def test_a_complete_file_without_a_last_line_end_gives_every_row(ingest, node):
    assert "may be half written" in ingest(log("x", 1480, 14).rstrip())
    assert values(node) == [{"x": 1480}, {"x": 14}]


@pytest.mark.parametrize("last", [14, 1481])
def test_under_noise_a_reading_without_a_line_end_waits_whatever_it_is(ingest, node, last):
    assert "Held back: line 3" in ingest(log("x", 1480, last).rstrip(), config=NOISE)
    assert len(stored(node)) == 1
    ingest(log("x", 1480, last).rstrip(), "--finished")
    assert len(stored(node)) == 2


@pytest.mark.parametrize(("last", "count"), [("2,", 1), ("2,wo", 1), ("2,worn", 2)])
def test_under_noise_a_whole_class_ends_a_line(ingest, node, last, count):
    config = f'{NOISE}labels = {{ classes = ["ok", "worn"], public = true }}'
    ingest(log("x,label", "1,ok", last).rstrip(), config=config)
    assert len(stored(node)) == count


def test_a_finished_file_with_a_bad_last_line_is_refused(tmp_path):
    (path := tmp_path / "log.csv").write_text(log("x,y", "1,2", "3").rstrip())
    assert len(read_whole(path)) == 1
    with pytest.raises(DataError, match="line 3: the row has 2 cells"):
        read_whole(path, ReadOptions(finished=True))


def test_a_real_pump_log(shared_data, node):
    path = shared_data / "skab/valve1/0.csv"
    options = ["--label-column", "anomaly", "--ignore", "changepoint"]
    assert main(["ingest", str(path), "--node", str(node), *options]) == 0
    frame = pandas.read_csv(path, sep=";")
    assert values(node) == frame.iloc[:, 1:9].to_dict("records")
    assert [int(record.label) for record in stored(node)] == frame.anomaly.tolist()
