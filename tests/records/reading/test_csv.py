from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import ReadOptions, read_whole

HEADER = "time,temp,load,label"
ROWS = ["2025-03-01 08:00:00,21.5,-1250.25,ok", "2025-03-14 13:05:09,22,0.5,worn"]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
TIMES = ["2025-03-01T08:00:00", "2025-03-14T13:05:09"]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_whole(path, ReadOptions(**options))

    return read


def times(readings):
    return readings.times.astype("datetime64[s]").astype(str).tolist()


def with_times(first, second, name="time"):
    return f'{name},x\n"{first}",1\n"{second}",2\n'


SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "German": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "French": CLEAN.replace(",", ";").replace(".", ",").replace("1250", "1\u00a0250"),
    "thousands": CLEAN.replace("-1250.25", '"-1,250.25"'),
    "typographic minus": CLEAN.replace("-1250", "\u22121250"),
    "title": f"Line 3 report,,,\n,,,\nDate,2025-03-15\nRate,100\n{CLEAN}",
    "comments": f"# logger 7\n# {HEADER}\n{ROWS[0]}\n# paused\n{ROWS[1]}\n",
    "units": f"{HEADER}\nUTC,°C,N,\n" + "\n".join(ROWS),
    "groups above names": f",Values,,\n{CLEAN}",
    "empty rows": f"\n{HEADER}\n\n{ROWS[0]}\n  \n{ROWS[1]}\n,,,\n",
    "joined logs": f"{HEADER}\n{ROWS[0]}\n{HEADER}\n{ROWS[1]}\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "capitals": CLEAN.replace(HEADER, "Timestamp (UTC) ,TEMP, Load,Label"),
    "foreign time name": CLEAN.replace("time", "Zeit"),
    "date and clock": CLEAN.replace("time", "Date,Time").replace(" ", ","),
    "row numbers": f",{HEADER}\n0,{ROWS[0]}\n1,{ROWS[1]}\n",
    "remarks": f'{HEADER},remarks\n{ROWS[0]},"oiled;\nchecked"\n{ROWS[1]},\n',
    "padded signs": CLEAN.replace(",-", ",-  ").replace(",22", ",+ 22"),
    "end mark": CLEAN + "//END\n",
    "status": CLEAN.replace("label", "Status"),
    "one machine": f"machine,{HEADER}\nM1,{ROWS[0]}\nM1,{ROWS[1]}\n",
    "offset in the header": CLEAN.replace("time", '"Date Time, GMT-05:00"')
    .replace(" 08:", " 03:")
    .replace(" 13:", " 08:"),
    "half of the day": CLEAN.replace("time", "Date,Time,AM/PM")
    .replace(" 08:00:00", ",8:00:00,AM")
    .replace(" 13:05:09", ",1:05:09,PM"),
    "offset in the row of units": f"{HEADER}\nUTC+02:00,°C,N,\n"
    + "\n".join(ROWS).replace(" 08:", " 10:").replace(" 13:", " 15:"),
    "dotted clock": CLEAN.replace("time", "Date,Time").replace(" ", ",").replace(":", "."),
    "row names of R": f'{HEADER}\n"1",{ROWS[0]}\n"2",{ROWS[1]}\n',
    "spaces": CLEAN.replace(" ", "T").replace(",", "   "),
    "reversed": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_as_users_save_it_reads_like_the_clean_one(read, content):
    readings = read(content)
    assert len(readings.signals) == 2
    assert readings.select(["temp", "load"]).values.tolist() == [[21.5, -1250.25], [22, 0.5]]
    assert times(readings) == TIMES
    assert readings.labels.tolist() == ["ok", "worn"]


@pytest.mark.parametrize(
    "cells",
    [
        ("2025-03-01T09:00:00+01:00", "2025-03-14T13:05:09Z"),
        ("01/03/2025 08:00", "14/03/2025 13:05:09"),
        ("3/1/2025 8:00 AM", "3/14/2025 1:05:09 PM"),
        ("01.03.2025 08:00", "14.03.25 13:05:09"),
        ("3/1/25 8:00", "3/14/25 13:05:09"),
        ("01.03.2025 08.00", "14.03.2025 13.05.09"),
        ("2025-03-01_08-00", "2025-03-14T13-05-09"),
        ("2025/3/1 8:00", "2025/03/14 13:05:09"),
        ("01 03 2025 08:00", "14 03 2025 13:05:09"),
        ("1 Mar 2025 08:00", "Friday, March 14, 2025 1:05:09 pm"),
        ("2025-03-01 08:00:00 UTC", "2025-03-14 15:05:09 GMT+2"),
        ("20250301080000", "20250314T130509"),
        ("1740816000", "1741957509.0"),
        ("1740816000000", "1741957509000"),
        ("1740816000000000000", "1741957509000000000"),
    ],
)
def test_spellings_of_times(read, cells):
    assert times(read(with_times(*cells))) == TIMES


@pytest.mark.parametrize(
    ("content", "remedy", "options", "expected"),
    [
        (with_times("01/03/2025", "02/03/2025"), "--date-order", {"date_order": "dmy"}, "03-01"),
        (with_times("25/03/01", "25/03/02"), "--date-order", {"date_order": "ymd"}, "03-01"),
        (with_times(0, 5, "t (ms)"), "--start", {"start": datetime(2025, 3, 1)}, "03-01"),
        (with_times(45717.5, 45718), "--time-unit excel", {"time_unit": "excel"}, "03-01"),
        (with_times("060 2025", "061 2025"), "--time-format", {"time_format": "%j %Y"}, "03-01"),
        ("time_cet,x\n2025-03-02,1\n", "--timezone", {"timezone": ZoneInfo("CET")}, "03-01"),
        ("Time (CET),x\n2025-03-02,1\n", "--timezone", {"timezone": ZoneInfo("CET")}, "03-01"),
        ("date,time,x\n2025-03-01,0800,1\n", "--time-column", {"time_column": "date"}, "03-01"),
        ("time;x\n2025-03-01;1,250\n", "--decimal", {"decimal": ","}, "03-01"),
        ("time;x\n2025-03-01;1.250\n", "--decimal", {"decimal": "."}, "03-01"),
        ("on,off,x\n2025-03-02,2025-03-01,1\n", "--time-column", {"time_column": "off"}, "03-01"),
        (b"time,\xb0C\n2025-03-01,1\n", "--encoding", {"encoding": "cp1252"}, "03-01"),
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}, "03-01"),
    ],
)
def test_what_is_ambiguous_is_asked_for(read, content, remedy, options, expected):
    with pytest.raises(DataError, match=remedy):
        read(content)
    if options:
        assert times(read(content, **options))[0].startswith(f"2025-{expected}")


def test_switches_and_numbered_states_are_signals_and_na_is_no_label(read):
    readings = read("time,on,state,sensor,class\n2025-03-01,TRUE,3,1,none\n2025-03-02,False,4,2,NA")
    assert readings.values.tolist() == [[1, 3, 1], [0, 4, 2]]
    assert readings.labels.tolist() == ["none", None]


def test_on_and_off_are_a_signal_unless_the_column_is_named_like_a_label(read):
    readings = read("time,valve,state\n2025-03-01,ON,on\n2025-03-02,Off,off\n")
    assert readings.values.tolist() == [[1], [0]]
    assert readings.labels.tolist() == ["on", "off"]


@pytest.mark.parametrize(
    ("header", "second"),
    [
        ("Time [ms],x", "00:00:00.250"),
        ("t (msec),x", "00:00:00.250"),
        ("ElapsedMs,x", "00:00:00.250"),
        ("TimeMs,x", "00:00:00.250"),
        ("Time,x\nms,g", "00:00:00.250"),
        ("time_s,x", "00:04:10"),
        ("Time (minutes),x", "04:10"),
    ],
)
def test_elapsed_time_takes_its_unit_from_the_header(read, header, second):
    readings = read(f"{header}\n0,1\n250,2\n", start=datetime(2025, 3, 1))
    assert readings.times[1] == np.datetime64(f"2025-03-01T{second}")


def test_hours_are_hours(read):
    readings = read("Time (hours),x\n0,1\n1.5,2\n", start=datetime(2025, 3, 1, 8))
    assert times(readings)[1] == "2025-03-01T09:30:00"


@pytest.mark.parametrize(
    "header", ["time,x", "ts,x", "Time (ticks),x", "Time (10 ms),x", "Time (s),x\nms,g"]
)
def test_an_unknown_unit_is_a_question(read, header):
    content, start = f"{header}\n0,1\n250,2\n", datetime(2025, 3, 1)
    with pytest.raises(DataError, match="--time-unit"):
        read(content, start=start)
    assert times(read(content, start=start, time_unit="min"))[1] == "2025-03-01T04:10:00"


def test_a_long_uptime_is_no_unix_time(read):
    readings = read("t (ms),x\n864000000,1\n", start=datetime(2025, 3, 1))
    assert times(readings) == ["2025-03-11T00:00:00"]


def test_a_spreadsheets_day_numbers_are_local_times_as_exact_as_their_digits(read):
    content = with_times(45717.333333, "45717.3333362269")
    readings = read(content, time_unit="excel", timezone=ZoneInfo("Europe/Berlin"))
    assert readings.times.astype(str).tolist() == [
        "2025-03-01T07:00:00.000000",
        "2025-03-01T07:00:00.250000",
    ]


def test_a_column_that_could_be_a_clock_is_a_question(read):
    content = "Dato;Klokken;x\n13.03.2025;06.15;1\n14.03.2025;21.40;2\n"
    with pytest.raises(DataError, match="--time-column 'Dato,Klokken'"):
        read(content)
    readings = read(content, time_column="Dato,Klokken")
    assert times(readings) == ["2025-03-13T06:15:00", "2025-03-14T21:40:00"]
    assert read(content, time_column="Dato").signals == ("Klokken", "x")


@pytest.mark.parametrize(
    "pattern", ["%H:%M", "%d/%m %H", "%Y-%m-%d %I", "%Y-%m-%d %Z", "%Q", "%d%d"]
)
def test_a_time_format_that_would_leave_something_to_guess_is_refused(read, pattern):
    with pytest.raises(ConfigError, match="whole date"):
        read(CLEAN, time_format=pattern)


def test_named_words_and_numbers_are_missing(read):
    content = "time;x;y;label\n2025-03-01;Comm Fail;-99,0;?\n2025-03-02;2,5;?;0\n"
    with pytest.raises(DataError, match=r"line 2: 'Comm Fail'.*--missing"):
        read(content)
    readings = read(content, missing=["comm fail", "?", -99, "0"])
    np.testing.assert_equal(readings.values, [[np.nan, np.nan], [2.5, np.nan]])
    assert readings.labels.tolist() == [None, "0"]


def test_a_sensor_that_starts_late_is_not_left_out_as_text(read):
    content = "time,x,y\n" + "2025-03-01,1,Offline\n" * 400 + "2025-03-02,1,2\n"
    with pytest.raises(DataError, match=r"line 402: .*'y'.*--missing"):
        read(content)
    assert read(content, missing=["Offline"]).values[-1].tolist() == [1, 2]
    assert read(content, ignore=["y"]).signals == ("x",)


def test_a_labview_file(read):
    settings = "Date\t2025/03/01\t2025/03/01\nDelta_X\t0.5\t0.5\n***End_of_Header***\t\t\t\n"
    table = "X_Value\tA\tB\tComment\n0.0\t1.5\t2\tstart\n0.5\t3\t4\n"
    content = f"LabVIEW Measurement\t\nWriter_Version\t2\n{settings}{table}"
    with pytest.raises(DataError, match=r"--time-unit.*--start"):
        read(content)
    readings = read(content, start=datetime(2025, 3, 1), time_unit="s")
    assert (readings.signals, readings.values.tolist()) == (("A", "B"), [[1.5, 2], [3, 4]])


def test_the_hour_that_repeats_in_autumn_is_read_in_order(read):
    rows = "".join(f"2025-10-26 {clock},1\n" for clock in ("01:30", "02:30", "02:00", "02:30"))
    found = times(read(f"time,x\n{rows}", timezone=ZoneInfo("Europe/Berlin")))
    assert [time[11:16] for time in found] == ["23:30", "00:30", "01:00", "01:30"]


def test_the_hour_that_repeats_is_read_in_a_file_with_the_newest_row_first(read):
    rows = "".join(f"2025-10-26 {clock},1\n" for clock in ("03:00", "02:30", "02:30", "02:00"))
    found = times(read(f"time,x\n{rows}", timezone=ZoneInfo("Europe/Berlin")))
    assert [time[11:16] for time in found] == ["02:00", "01:30", "00:30", "00:00"]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("2025-03-15 00:00,warm,1,ok", "'warm' in column 'temp' is not a number"),
        ("2025-03-15 00:00,1_0,1,ok", "'1_0'"),
        ('2025-03-15 00:00,"1,5",1,ok', "'1,5'"),
        ("2025-03-15 00:00,1,5,1,ok", "5 cells"),
        ("2025-03-15 00:00,1", "2 cells"),
        ("Total,43.5,1,", "'Total' is not a date"),
        ("#####,1,1,ok", "'#####' is not a date"),
        ("2025-13-01 00:00,1,1,ok", "not a date"),
        ("March 2025,1,1,ok", "not a date"),
        ("08:00:00,1,1,ok", "not a date"),
        ("2025-03-15 00:00 IST,1,1,ok", "time zone 'IST' is ambiguous"),
        ('2025-03-15 00:00,1,1,"ok', "quotes"),
        ("2025-03-15 00:00,1,1,\x1b[31m", "unreadable"),
    ],
)
def test_a_bad_row_is_reported_by_line(read, row, complaint):
    with pytest.raises(DataError, match=rf"log\.csv: line 5: .*{complaint}"):
        read(f"{CLEAN}\n{row}\n{ROWS[0]}\n")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "empty"),
        (HEADER, "no row holds a number"),
        ("\n".join(ROWS), "no header"),
        ("a,b\n1,2\n", "--source"),
        ("time,x\n08:00,1\n", "no dates"),
        ("time,x,X\n2025-03-01,1,2\n", "Two signals"),
        ("time,x\n2025-03-01,12 kg\n", "'12 kg'"),
        ("time,device,x\n2025-03-01,a,1\n2025-03-02,b,1\n", "line 3: a second machine"),
        ("time,x,y\n" + "2025-03-01,1,\n" * 400 + "2025-03-02,1,2\n", "line 402.*--signals"),
        ("time,tag,value\n2025-03-01,heat,1\n2025-03-02,load,1\n", "line 3: a second machine or"),
        ("x" * 2_000_000, "characters long"),
    ],
    ids=range(11),
)
def test_a_file_that_cannot_be_read_says_why(read, content, complaint):
    with pytest.raises(DataError, match=complaint):
        read(content)


CELLS = ["time", "x", "label", "", "1", "1,5", "2.5", "2025-03-01", "1/2/2025", "8:00", '"', "#"]
CELLS += ["8.00", "machine", "id", "on"]


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(CELLS), max_size=4), max_size=5), st.sampled_from(",;"))
def test_any_table_is_read_or_refused_cleanly(read, rows, separator):
    try:
        readings = read("\n".join(separator.join(row) for row in rows), source="s")
    except DataError as error:
        assert "log.csv" in str(error)
    else:
        assert 1 <= len(readings) < len(rows)
