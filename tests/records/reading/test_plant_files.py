"""Files in the forms that historians, OPC servers and MQTT clients write."""

import json
from datetime import datetime, timedelta

import pandas as pd
import pytest
import xlsxwriter

from flower_ppfl.errors import DataError
from flower_ppfl.records import ReadOptions, read_whole
from tests.records.support import START, log, stored

GRID = """[devices.d]
signals = ["speed", "load"]
steps = [{ step = "grid", seconds = 1 }]
"""


def held(node):
    return [(*record.values.items(), record.label) for record in stored(node)]


@pytest.mark.parametrize(
    ("column", "good", "bad", "options"),
    [
        ("Quality", "Good", "Bad", ()),
        ("quality", "GOOD (non-specific)", "Uncertain_LastUsableValue", ()),
        ("Status", "Good", "BadNoCommunication", ()),
        ("OPC Quality", "192", "28", ()),
        ("quality", "216.0", "0.0", ("--good", "192,216")),
        ("Validity", "1", "2", ()),
        ("Questionable", "False", "True", ()),
        ("speed_quality", "Good", "Bad", ()),
        ("StatusCode", "0", "2147483648", ("--good", "0")),
        ("Q", "fine", "stale", ("--quality-column", "Q", "--good", "fine")),
    ],
)
def test_a_flagged_reading_is_missing(ingest, node, column, good, bad, options):
    content = log(f"speed,{column}", f"980,{good}", f"0,{bad}", f"Comm Fail,{bad}", f"990,{good}")
    assert "line 3: 'speed' is missing, flagged as bad" in ingest(content, *options, status=2)
    assert "2 readings flagged as bad" in ingest(content, *options, "--drop-missing")
    assert held(node) == [(("speed", 980), None), (("speed", 990), None)]


def test_a_flag_is_for_its_own_tag_or_signal(ingest, node):
    config = GRID.replace('"grid", seconds = 1', '"fill-missing", value = -1')
    tags = "t,tag,value,quality\n1740816000,speed,7,Good\n1740816000,load,0,Bad\n"
    ingest(tags, "--tag-column", "tag", "--finished", "--machine", "a", config=config)
    ingest(log("speed,speed.Quality,load,load.Quality", "7,192,0,Bad"), "--machine", "b")
    ingest(log("speed,Status,load,Status", "7,Good,0,Bad"), "--machine", "c")
    assert held(node) == [(("speed", 7), ("load", -1), None)] * 3


@pytest.mark.parametrize("flags", [("0", "1"), ("Good", "meh")])
def test_a_flag_that_could_mean_either_is_a_question(ingest, flags):
    assert "--good" in ingest(log("x,quality", *(f"1,{flag}" for flag in flags)), status=2)


def test_what_only_looks_like_a_flag_is_a_signal_or_a_label(ingest, node):
    config = 'labels.classes = ["good", "bad"]'
    ingest(log("x,quality,air quality,status", "1,6.5,3,Bad"), config=config)
    assert held(node) == [(("x", 1), ("quality", 6.5), ("air quality", 3), "bad")]


def test_a_year_of_two_digits_may_be_of_the_last_century(ingest, node):
    ingest("time,x\n7/23/94 6:10,1\n7/23/24 6:10,2\n")
    assert [record.time.year for record in stored(node)] == [1994, 2024]


def test_a_column_of_milliseconds_belongs_to_the_time(ingest, node):
    content = log("x,Millitm", "1,0", "2,40")
    ingest(content)
    assert [(r.time - START).total_seconds() for r in stored(node)] == [0, 1.04]
    assert list(stored(node)[0].values) == ["x"]
    assert "--signals" in ingest(content.replace(",40", ",4000"), status=2)


@pytest.mark.parametrize("wrap", [dict, json.dumps], ids=["object", "text"])
def test_a_payload_is_read_and_its_envelope_is_not(ingest, node, wrap):
    payload = {"speed": 980, "motor": {"heat": 61.5}}
    line = {"topic": "a/b", "time": "2025-03-01", "qos": 1, "retain": 0, "payload": wrap(payload)}
    ingest(json.dumps(line) + "\n", name="log.jsonl")
    assert held(node) == [(("speed", 980), ("motor.heat", 61.5), None)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"t": 1740816000, "n": 1, "v": [1, 2]}\n', "'v' holds nested values"),
        ("a.csv", log("n,body", '1,"{""x"": 2}"'), "'body' holds nested values"),
        ("a.json", '[\n {"t": 1740816000, "x": 1}\n]', "a JSON array"),
        ("a.tdms", "TDSm", "TDMS (.tdms) is not read"),
        ("a.H5", "HDF", "HDF5"),
    ],
)
def test_what_is_not_read_is_refused_by_name(ingest, name, content, cause):
    assert cause in ingest(content, name=name, status=2)


def test_tags_that_are_logged_at_different_moments_need_a_grid(ingest, node):
    moments = ((f"174081600{n}.0{m}", tag, n) for n in range(3) for m, tag in enumerate("sl", 2))
    content = "time,tag,value\n" + "".join(
        f"{time},{'speed' if tag == 's' else 'load'},{n}\n" for time, tag, n in moments
    )
    said = ingest(content, "--tag-column", "tag", "--drop-missing", status=2)
    assert "nothing was stored" in said
    assert "grid" in said
    growing = content[: content.rindex("174")]
    assert "stored 2 records" in ingest(growing, "--tag-column", "tag", config=GRID)
    assert "stored 1 record" in ingest(content, "--tag-column", "tag")
    assert held(node) == [(("speed", n), ("load", n), None) for n in range(3)]
    assert [record.time for record in stored(node)] == [START + timedelta(0, n) for n in range(3)]


def test_rows_that_fill_no_block_store_nothing(ingest):
    config = """device_noise = { epsilon = 8, block = 5 }
    devices.d = { signals = ["x"], bounds = { x = [0, 9] } }"""
    assert "Nothing was stored. 2 held back" in ingest(log("x", 1, 2), config=config, status=2)


def test_a_wincc_archive(ingest, node):
    content = """"VarName";"TimeString";"VarValue";"Validity";"Time_ms"
"speed";"01.03.2025 08:00:00";980,5;1;45717333333,3333
"load";"01.03.2025 08:00:00";0,75;1;45717333333,3333
"$RT_OFF$";"01.03.2025 08:00:02";0;2;45717333356,4815
"$RT_COUNT$";4;;;;
"""
    assert "'VarName'. Name that column" in ingest(content, status=2)
    ingest(content, "--tag-column", "VarName")
    assert held(node) == [(("speed", 980.5), ("load", 0.75), None)]


def test_influxdb_s_annotated_tables(ingest, node):
    notes = "#datatype,string,long,dateTime:RFC3339,double,string\n#default,_result,,,,\n"
    content = "\n".join(
        f"{notes},result,table,_time,_value,_field\n,,{n},2025-03-01T08:00:00Z,{n}.5,{field}\n"
        for n, field in enumerate(["speed", "load"])
    )
    ingest(content, "--tag-column", "_field")
    assert held(node) == [(("speed", 0.5), ("load", 1.5), None)]


def test_a_class_that_numpy_wrote_is_a_whole_number(ingest, node):
    ingest(log("x,class", "1,0.000000e+00", "1,1.010000e+02", "1,3.00", "1,1.50", "1,007", "1,2E3"))
    assert [r.label for r in stored(node)] == ["0", "101", "3", "1.50", "007", "2E3"]


def test_a_row_that_lost_cells_can_be_dropped(ingest, node):
    content = log("x,y", "1,2", "3", "4,5")
    assert "--drop-missing" in ingest(content, status=2)
    assert "1 row with too few cells" in ingest(content, "--drop-missing")
    assert [record.values["x"] for record in stored(node)] == [1, 4]


def test_a_row_of_any_separators_is_empty(ingest, node):
    ingest("time;x;;,\n2025-03-01;1,5;;,\n;;;,\n;;;\n")
    assert held(node) == [(("x", 1.5), None)]


@pytest.mark.parametrize("form", ["parquet", "xlsx", "csv", "frame"])
def test_elapsed_times_that_are_durations(tmp_path, form):
    lengths = [timedelta(0), timedelta(seconds=1.5), timedelta(hours=30)]
    frame = pd.DataFrame({"elapsed": pd.to_timedelta(lengths).as_unit("ns"), "x": [1, 2, 3]})
    source = frame if form == "frame" else tmp_path / f"log.{form}"
    if form == "xlsx":
        with xlsxwriter.Workbook(source) as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["time", "x"])
            for row, length in enumerate(lengths, 1):
                sheet.write(
                    row, 0, length / timedelta(1), book.add_format({"num_format": "[h]:mm:ss"})
                )
                sheet.write(row, 1, row)
    elif form != "frame":
        getattr(frame, f"to_{form}")(source)
    with pytest.raises(DataError, match="--start"):
        read_whole(source)
    start = datetime(2025, 3, 1)
    assert read_whole(source, ReadOptions(start=start)).times.tolist() == [
        start + x for x in lengths
    ]


def test_another_duration_is_a_signal_in_seconds_or_is_ignored(tmp_path):
    uptime = pd.to_timedelta([1_500_000_001])
    frame = pd.DataFrame({"time": [START], "x": [1.0], "uptime": uptime})
    frame.to_parquet(path := tmp_path / "log.parquet")
    assert read_whole(path).values.tolist() == [[1, 1.5]]
    assert read_whole(path, ReadOptions(ignore=["uptime"])).signals == ("x",)
