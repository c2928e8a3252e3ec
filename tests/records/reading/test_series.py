"""Several tags or machines in one file, and times that repeat."""

from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from flower_ppfl.errors import DataError
from flower_ppfl.records import ReadOptions, model_inputs, parse_factory, read_file, read_whole


@pytest.fixture
def log(tmp_path):
    def write(header, *rows):
        """Each row begins with its second."""
        lines = (f"2025-03-01 08:{s // 60:02}:{s % 60:02},{cells}\n" for s, cells in rows)
        (path := tmp_path / "log.csv").write_text(f"time,{header}\n{''.join(lines)}")
        return path

    return write


IN_TURNS = [(0, "A,1"), (1, "B,50"), (2, "A,2"), (3, "B,51")]
ONE_AFTER_THE_OTHER = [(0, "A,1"), (2, "A,2"), (1, "B,50"), (3, "B,51")]
AT_ONE_TIME = [(0, "A,1"), (0, "B,50")]


@pytest.mark.parametrize("name", ["Point", "tagpath", "asset", "Anlage"])
@pytest.mark.parametrize("rows", [IN_TURNS, ONE_AFTER_THE_OTHER, AT_ONE_TIME])
@pytest.mark.parametrize("options", [{}, {"signals": ["value"], "duplicates": "last"}])
def test_tags_and_machines_never_merge(log, name, rows, options):
    with pytest.raises(DataError, match=f"'{name}'.*--device-column or --tag-column"):
        read_whole(log(f"{name},value", *rows), ReadOptions(**options))


@pytest.mark.parametrize("name", ["machine", "machineID", "pump_id"])
def test_numbered_machines_never_merge(log, name):
    with pytest.raises(DataError, match="--device-column"):
        read_whole(log(f"{name},x", (0, "1,5"), (1, "2,6"), (2, "1,7")))


def test_other_text_is_left_out(log):
    rows = [(n, f"{'day' if n // 30 % 2 else 'night'},e{n},{'GB'[n % 2]},{n}") for n in range(90)]
    assert read_whole(log("shift,event,quality,x", *rows)).signals == ("x",)
    assert len(read_whole(log("operator,x", *IN_TURNS), ReadOptions(ignore=["operator"]))) == 4


@pytest.mark.parametrize("order", [["time"], ["tag"], ["value"]])
def test_tags_become_signals_as_pandas_pivots_them(order):
    rng = np.random.default_rng(1)
    times = pd.date_range("2025-03-01", periods=2000, freq="s")
    index = pd.MultiIndex.from_product([["m1", "m2"], ["a", "b", "c"], times])
    frame = index.to_frame(index=False, name=["machine", "tag", "time"])
    frame = frame.assign(value=rng.normal(size=len(frame)), quality=192, unit=frame.tag + "/s")
    frame = frame.sample(frac=0.8, random_state=1).sort_values(order)
    found = list(read_file(frame, ReadOptions(tag_column="tag", device_column="machine")))
    for machine, own in frame.groupby("machine"):
        first, *later = (part for part in found if part.device == machine)
        readings = first.joined(later).select(["a", "b", "c"])
        expected = own.pivot(index="time", columns="tag", values="value")
        np.testing.assert_equal(readings.values, expected.to_numpy())
        np.testing.assert_equal(readings.times, expected.index.to_numpy())
        assert readings.positions.tolist() == list(range(len(expected)))


def test_tags_are_chosen_by_signals_and_keep_their_label(log):
    path = log("tag,value,label", (0, "a,1,"), (0, "B,2,ok"), (0, "c,3,ok"), (1, "c,4,ok"))
    readings = read_whole(path, ReadOptions(tag_column="tag", signals=["b", "a"]))
    assert (readings.values.tolist(), readings.labels.tolist()) == ([[2, 1]], ["ok"])
    with pytest.raises(DataError, match="no row has the tag 'd'"):
        read_whole(path, ReadOptions(tag_column="tag", signals=["a", "d"]))


@pytest.mark.parametrize("second", ["a,2,ok", "b,1,worn"])
def test_tags_that_disagree_about_one_time_are_refused(log, second):
    with pytest.raises(DataError, match=r"line 3: .*line 2.*--duplicates"):
        read_whole(
            log("tag,value,label", (0, "a,1,ok"), (0, second)), ReadOptions(tag_column="tag")
        )


def test_each_tag_passes_through_the_repeated_hour_by_itself(tmp_path):
    rows = (f"2025-10-26 02:30,{tag},{n}\n" for n, tag in enumerate("abab"))
    (path := tmp_path / "log.csv").write_text("time,tag,value\n" + "".join(rows))
    readings = read_whole(path, ReadOptions(tag_column="tag", timezone=ZoneInfo("Europe/Berlin")))
    assert readings.values.tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("keep", ["first", "last"])
def test_duplicates_are_dropped_as_pandas_drops_them_however_far_apart(keep):
    seconds = np.random.default_rng(2).integers(15_000, size=20_000)
    frame = pd.DataFrame({"time": pd.to_datetime(seconds + 1.7e9, unit="s"), "x": range(20_000)})
    expected = frame.drop_duplicates("time", keep=keep).sort_values("time")
    readings = read_whole(frame, ReadOptions(duplicates=keep))
    assert readings.values.ravel().tolist() == expected.x.tolist()


def test_a_model_gets_each_devices_rows_joined_by_time(log):
    devices = {"A": {"signals": ["x"]}, "B": {"signals": ["x"]}}
    factory = parse_factory({"devices": devices, "reading": {"device_column": "asset"}})
    path = log("asset,x", (0, "A,1"), (1, "A,2"), (1, "C,9"), (1, "B,3"), (2, "B,4"))
    assert [part.x.tolist() for part in model_inputs(factory, path)] == [[[2, 3]]]
    with pytest.raises(DataError, match="the devices 'C', not 'A', 'B'"):
        list(model_inputs(factory, log("asset,x", (0, "C,1"))))
