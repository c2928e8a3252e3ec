"""Files that a logger is still writing."""

import gzip

import pytest

from flower_ppfl.errors import DataError
from flower_ppfl.records import ReadOptions
from flower_ppfl.records.reading.growing import GrowingFile

ROWS = [[7, 1480.5], [8, 1481.25], [9, 95]]
LOGS = {
    "log.csv": "Presse Ä\r\nDate;Time;°C;rpm\r\n"
    + "".join(f"14.03.2025;08:00:0{a};{a};{b}\r\n".replace("0.5", "0,5") for a, b in ROWS).replace(
        ".25", ",25"
    ),
    "log.jsonl": "".join(f'{{"t": 174081600{a}, "a": {a}, "b": {b}}}\n' for a, b in ROWS),
    "tags.csv": "time,tag,value\n"
    + "".join(f"174081600{a},a,{a}\n174081600{a},b,{b}\n" for a, b in ROWS),
}


def new_rows(file):
    return [row for readings in file.read() for row in readings.values.tolist()]


@pytest.mark.parametrize("name", LOGS)
def test_a_file_that_grows_by_the_byte_gives_each_row_once(tmp_path, name):
    options = {"tag_column": "tag", "signals": ["a", "b"]} if "tags" in name else {}
    file, data = GrowingFile(tmp_path / name, ReadOptions(**options)), LOGS[name].encode()
    found = new_rows(file)
    for size in range(len(data) + 1):
        file.path.write_bytes(data[:size])
        found += new_rows(file)
    assert (found, file.starts) == (ROWS, 1)


def test_a_bad_row_is_reported_and_passed(tmp_path):
    file = GrowingFile(tmp_path / "log.csv", ReadOptions(source="s"))
    file.path.write_text("x,y\n1,1\n2,2\n3,oops\n4,4\n")
    found = []
    with pytest.raises(DataError, match=r"log\.csv: line 4: 'oops'"):
        found.extend(file.read())
    found.extend(file.read())
    readings = found[0].joined(found[1:])
    assert (readings.values[:, 0].tolist(), readings.positions.tolist()) == ([1, 2, 4], [0, 1, 2])


def test_a_renamed_file_goes_on_and_a_replaced_one_starts_again(tmp_path):
    file = GrowingFile(tmp_path / "log.csv", ReadOptions(source="s"))
    file.path.write_text("x,y\n1,1\n")
    assert new_rows(file) == [[1, 1]]
    file.path = file.path.rename(tmp_path / "old.csv")
    file.path.write_text("x,y\n1,1\n2,2\n")
    assert (new_rows(file), file.starts) == ([[2, 2]], 1)
    file.path.write_text("x,y\n3,3\n4,4\n5,5\n")
    assert (new_rows(file), file.starts) == ([[3, 3], [4, 4], [5, 5]], 2)


def test_a_compressed_file_gives_the_rows_that_are_new(tmp_path):
    file = GrowingFile(tmp_path / "log.csv.gz", ReadOptions(source="s"))
    file.path.write_bytes(gzip.compress(b"x,y\n1,1\n2,2"))
    assert (new_rows(file), new_rows(file)) == ([[1, 1]], [])
    file.path.write_bytes(gzip.compress(b"x,y\n1,1\n2,25\n"))
    assert new_rows(file) == [[2, 25]]
