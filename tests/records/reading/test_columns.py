"""Long files are read in whole columns, with the result of reading them cell by cell."""

from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_ppfl.errors import DataError
from flower_ppfl.records import ReadOptions, read_whole
from flower_ppfl.records.reading import delimited, reader, table
from flower_ppfl.records.reading.time_column import TimeColumn

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(table, "_FIRST_CHARACTERS", 64)
    monkeypatch.setattr(delimited, "BLOCK_CELLS", 40)
    monkeypatch.setattr(reader, "_FEW_ROWS", 0)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%f%z",
        "%d.%m.%Y %H:%M:%S,%f",
        "%m/%d/%Y %I:%M:%S %p",
        "%d %b %Y %H:%M",
    ],
)
@pytest.mark.parametrize("first", ["2025-06-30 20:00", "2025-10-25 20:00"], ids=["June", "autumn"])
def test_times_are_those_that_pandas_wrote(tmp_path, spelling, first):
    step = "433123ms" if "%f" in spelling else "433s" if "%S" in spelling else "7min"
    times = pd.date_range(first, periods=90, freq=step, tz=BERLIN)
    pd.DataFrame({"time": times.strftime(spelling), "x": 1}).to_csv(path := tmp_path / "log.csv")
    expected = times.tz_convert(None).to_numpy()
    for options in ({}, {"time_format": spelling}):
        assert (read_whole(path, ReadOptions(timezone=BERLIN, **options)).times == expected).all()


def test_plain_columns_are_not_read_cell_by_cell(tmp_path, monkeypatch):
    rng, calls = np.random.default_rng(0), []
    values = rng.normal(size=(400, 2)) * 10.0 ** rng.integers(-20, 20, (400, 2))
    values[rng.random((400, 2)) < 0.1] = np.nan
    frame = pd.DataFrame(values, 1_740_816_000.125 + np.arange(400), ["a", "b"])
    frame.to_csv(path := tmp_path / "log.csv", sep=";", decimal=".", index_label="time")
    monkeypatch.setattr(
        reader, "parse_number", lambda *a, f=reader.parse_number: calls.append(1) or f(*a)
    )
    monkeypatch.setattr(
        TimeColumn, "parse", lambda *a, f=TimeColumn.parse: calls.append(1) or f(*a)
    )
    readings = read_whole(path)
    np.testing.assert_equal(readings.values, values)
    assert (readings.times.view(np.int64) == (frame.index * 1e6).astype(np.int64)).all()
    assert len(calls) < 40


ODD_CELLS = ["", " 7 ", "NA", "None", "1_0", "1,5", "2.5", "1e3", "+4", "ON", "0x10", "inf", "é"]
ODD_CELLS += ['"8"', '"9"1', ' "6"', '"a\nb"', '""', "08:61", "2025-03-01 08:00:60", "2025-03-02"]
ODD_CELLS += ["2025-03-01T08+01:00", "2025-03-01 8:05", "2025-03-01 08:05.5", "#", "time"]
ODD_LINES = [
    "",
    "# note|a|b",
    "time|x|label",
    " time | x |label",
    "||",
    '""|""|""',
    "1|2",
    "1|2|3|4",
]


@settings(max_examples=300)
@given(
    st.sampled_from(",;\t"),
    st.lists(
        st.tuples(st.integers(8, 39), st.integers(0, 2), st.sampled_from(ODD_CELLS)), max_size=2
    ),
    st.lists(st.tuples(st.integers(8, 39), st.sampled_from(ODD_LINES)), max_size=1),
    st.sampled_from(["\n", ""]),
)
def test_any_odd_cell_or_line_reads_alike_in_both_ways(tmp_path, separator, cells, lines, end):
    rows = [[f"2025-03-01 08:00:{n:02}", f"{n}.5", "ok"] for n in range(40)]
    for row, column, cell in cells:
        rows[row][column] = cell
    text = ["time|x|label", *map("|".join, rows)]
    for row, line in lines:
        text.insert(row, line)
    (path := tmp_path / "log.csv").write_text("\n".join(text).replace("|", separator) + end)

    def outcome():
        try:
            found = read_whole(path)
        except DataError as error:
            return str(error).replace(" ", "") if len(cells) + len(lines) == 1 else "refused"
        return repr(
            [
                x.tolist()
                for x in (found.times, found.values, found.labels, found.lines, found.doubt)
            ]
        )

    in_columns = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited.DelimitedFile, "blocks", table.CellTable.blocks)
        patch.setattr(reader, "_FEW_ROWS", 1000)
        assert in_columns == outcome()
