"""Files that pandas and XlsxWriter wrote give what the frame held."""

import gzip
from datetime import date, datetime, time

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from flower_ppfl.errors import DataError
from flower_ppfl.records import Collector, ReadOptions, read_whole
from tests.records.support import stored

TIMES = np.array(["2025-03-01", "2025-03-01T08:00:00.25", "2025-03-02T09:00"], "datetime64[us]")
VALUES = [[1.125, 1], [np.nan, 0], [-2500.75, 1]]


@pytest.fixture
def frame():
    heat, running = np.array(VALUES).T
    columns = {"time": TIMES, "heat": heat, "running": running == 1, "label": ["ok", None, "worn"]}
    return pd.DataFrame(columns)


def json_lines(frame, path):
    frame.to_json(path, orient="records", lines=True, date_format="iso")


WRITERS = {
    "log.xlsx": lambda frame, path: frame.to_excel(path, engine="xlsxwriter", startrow=2),
    "log.parquet": lambda frame, path: frame.set_axis([7, 3, 9]).to_parquet(path),
    "indexed.PARQUET": lambda frame, path: frame.set_index("time").to_parquet(path),
    "log.csv.gz": lambda frame, path: frame.to_csv(path),
    "log.jsonl": json_lines,
    "log.jsonl.gz": json_lines,
}


def assert_whole(readings):
    assert readings.signals == ("heat", "running")
    np.testing.assert_equal(readings.values, VALUES)
    np.testing.assert_equal(readings.times, TIMES)
    assert readings.labels.tolist() == ["ok", None, "worn"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_saved_frame_reads_back(tmp_path, frame, name):
    WRITERS[name](frame, tmp_path / name)
    assert_whole(read_whole(tmp_path / name))


@pytest.mark.parametrize("name", ["log.xlsx", "log.parquet", "log.csv.gz"])
@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda _: b"time,x\n"])
def test_a_damaged_file_is_refused(tmp_path, frame, name, damage):
    WRITERS[name](frame, path := tmp_path / name)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=f"{name}: this is not a whole"):
        read_whole(path)


def test_a_frame_with_a_zoned_index_is_stored(tmp_path, frame):
    index = pd.DatetimeIndex(TIMES).as_unit("ns").tz_localize("UTC").tz_convert("Asia/Kolkata")
    frame = frame.drop(columns="time").set_axis(index)
    assert_whole(read_whole(frame))
    with Collector(tmp_path) as collector:
        assert collector.ingest(frame, "press", drop_missing=True).stored == 2
    assert stored(tmp_path)[1].values == {"heat": -2500.75, "running": 1}


def test_options_for_text_leave_typed_cells_alone(frame):
    assert_whole(read_whole(frame, ReadOptions(decimal=",", time_format="%Y-%d-%m")))


def test_a_workbook_as_people_keep_it(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "log.xlsx") as book:
        book.add_worksheet("Notes").write("A1", "Kept by the day shift")
        sheet = book.add_worksheet("Press")
        sheet.write_row("A1", ["Line 3"])
        sheet.write_row("A3", ["Date", "Time", "heat", "load", "remarks"])
        for row, (heat, load) in enumerate([("21,5", 1.125), (1.125, 2)], 3):
            sheet.write(row, 0, date(2025, 3, 1), book.add_format({"num_format": "dd/mm/yy"}))
            sheet.write(row, 1, time(row, 30), book.add_format({"num_format": "hh:mm"}))
            sheet.write(row, 2, heat)
            sheet.write_formula(row, 3, f"={load}*1", None, load)
    readings = read_whole(path)
    assert readings.values.tolist() == [[21.5, 1.125], [1.125, 2]]
    assert readings.times.tolist() == [datetime(2025, 3, 1, hour, 30) for hour in (3, 4)]


def test_a_workbook_with_two_tables_is_a_question(tmp_path, frame):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx", engine="xlsxwriter") as book:
        frame[:1].to_excel(book, sheet_name="March")
        frame.to_excel(book, sheet_name="All")
    with pytest.raises(DataError, match=r"'March', 'All'.*--sheet"):
        read_whole(path)
    assert_whole(read_whole(path, ReadOptions(sheet="all")))


def test_json_keys_may_come_late_and_a_bad_line_is_named(tmp_path):
    lines = '{"ts": 1740816000, "x": 1}\n\n{"y": 2, "ts": 1740816001, "x": null}\n'
    (path := tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    np.testing.assert_equal(read_whole(path).values, [[1, np.nan], [np.nan, 2]])
    path.write_bytes(gzip.compress(f"{lines}{'[' * 100_000}\n".encode()))
    with pytest.raises(DataError, match="line 4: this is not a JSON object"):
        read_whole(path)


@pytest.mark.parametrize(("content", "cause"), [('[{"x": 1}]', "on each line"), ("{}", "empty")])
def test_other_json_says_why_it_is_not_read(tmp_path, content, cause):
    (path := tmp_path / "log.json").write_text(content)
    with pytest.raises(DataError, match=cause):
        read_whole(path)
