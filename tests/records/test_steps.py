import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from flower_ppfl.errors import DataError
from flower_ppfl.records import Readings, model_inputs, parse_factory, window_features
from flower_ppfl.records.steps import Pipeline
from tests.records.support import table


def pipeline(*steps, rate=None):
    device = parse_factory({"devices": {"d": {"signals": ["x"], "steps": steps}}}).devices[0]
    return Pipeline(device.signals, device.steps, rate)


def run(line, *chunks):
    return [row for chunk in chunks for rows in line.run(chunk) for row in rows.values.tolist()]


def test_features_of_a_sine_and_against_scipy():
    sine = 3 + 2 * np.sin(2 * np.pi * 50 * np.arange(1000) / 1000)
    expected = [np.log10(2**0.5), np.log10(1.5), 2**0.5, 50]
    assert window_features(sine, 1000) == pytest.approx(expected)
    noise = np.random.default_rng(0).laplace(size=(3, 256))
    found = window_features(noise, 1, ["log_kurtosis", "rms"])
    assert 10 ** found[:, 0] == pytest.approx(stats.kurtosis(noise, axis=1, fisher=False))
    assert found[:, 1] == pytest.approx(noise.std(axis=1))


@pytest.mark.parametrize("window", [[0.0] * 8, [0.1] * 7, [1e-200, 0, 0], [1e200, 0, -3e200]])
def test_no_reading_makes_a_feature_vanish(window):
    assert np.isfinite(window_features(window, 100)).all()


@given(st.integers(2, 6), st.integers(1, 9), st.lists(st.integers(0, 40)), st.integers(0, 40))
def test_windows_do_not_depend_on_chunks_and_never_span_a_pause(size, hop, cuts, pause):
    whole = table(range(pause)) + table(range(pause, 40), first=1000)
    edges = [0, *sorted(cuts), 40]
    chunks = [whole[edges[n] : edges[n + 1]] for n in range(len(edges) - 1)]
    starts = [*range(0, pause - size + 1, hop), *range(pause, 40 - size + 1, hop)]
    line = pipeline({"step": "window", "size": size, "hop": hop}, rate=1)
    assert run(line, *chunks) == [list(range(start, start + size)) for start in starts]


@pytest.mark.parametrize("seconds", [0.01, 1, 60])
@given(st.integers(3, 6), st.lists(st.integers(0, 40)), st.integers(0, 40))
def test_without_a_sample_rate_no_window_spans_a_stop(seconds, size, cuts, pause):
    stop = round(3 * 86_400 / seconds)
    whole = table(range(pause), seconds=seconds) + table(
        range(pause, 40), first=stop, seconds=seconds
    )
    edges = [0, *sorted(cuts), 40]
    chunks = [whole[edges[n] : edges[n + 1]] for n in range(len(edges) - 1)]
    starts = [*range(0, pause - size + 1, size), *range(pause, 40 - size + 1, size)]
    found = run(pipeline({"step": "window", "size": size}), *chunks)
    assert found == [list(range(start, start + size)) for start in starts]


def test_a_coarse_or_uneven_clock_makes_no_pause():
    minutes = np.datetime64("2025-03-01T08:00") + np.arange(60) // 6
    uneven = np.datetime64("2025-03-01T08:00:00") + np.cumsum([40, 60, 200] * 20)
    for times in (minutes, uneven):
        rows = Readings(["x"], np.zeros((60, 1)), times)
        assert len(run(pipeline({"step": "window", "size": 10}), rows)) == 6


@given(st.lists(st.integers(1, 199)))
def test_a_grid_takes_each_signal_s_first_reading_as_pandas_does(cuts):
    rng = np.random.default_rng(3)
    times = np.datetime64("2025-03-01", "ms") + np.cumsum(rng.integers(1, 900, 200))
    values = np.where(rng.random((200, 2)) < 0.5, np.nan, rng.random((200, 2)))
    values[-1] = 1
    steps = [{"step": "grid", "seconds": 2}, {"step": "fill-missing", "value": -1}]
    device = parse_factory({"devices": {"d": {"signals": ["a", "b"], "steps": steps}}}).devices[0]
    line, whole = Pipeline(device.signals, device.steps, None), Readings("ab", values, times)
    edges = [0, *sorted(cuts), 200]
    parts = [out for n in range(len(edges) - 1) for out in line.run(whole[edges[n] : edges[n + 1]])]
    found, expected = parts[0].joined(parts[1:]), pd.DataFrame(values, times).resample("2s").first()
    assert found.values.tolist() == expected.fillna(-1).to_numpy().tolist()
    assert (found.times == expected.index.to_numpy()).all()


def test_cleaning_steps():
    rows, window = table([1, np.nan, 3, 99]), {"step": "window", "size": 2}
    drop, fill = {"step": "drop-missing"}, {"step": "fill-missing", "value": 0}
    assert run(pipeline(drop), rows) == [[1], [3], [99]]
    assert run(pipeline(fill, {"step": "clip", "low": 0, "high": 5}), rows) == [[1], [0], [3], [5]]
    assert run(pipeline(window, drop, {"step": "remove-mean"}), rows) == [[-48, 48]]
    with pytest.raises(DataError, match="08:00:01Z: 'x' is missing"):
        run(pipeline(window), rows)


def test_a_wrong_or_unknown_sample_rate_is_refused():
    steps = {"step": "window", "size": 2}, {"step": "features"}
    with pytest.raises(DataError, match="needs a sample_rate"):
        run(pipeline(*steps), table([1, 2]))
    with pytest.raises(DataError, match="12000 Hz and the device at 100 Hz"):
        run(pipeline(*steps, rate=100), Readings(["x"], [[1]], sample_rate=12_000))


def test_model_inputs_joins_devices_whose_windows_differ(tmp_path):
    def device(signal, size):
        steps = [{"step": "window", "size": size}, {"step": "features", "names": ["mean"]}]
        return {"signals": [signal], "steps": steps, "bounds": {"mean": [0, 20_000]}}

    factory = parse_factory({"devices": {"a": device("x", 1000), "b": device("y", 3000)}})
    path = tmp_path / "fresh.csv"
    path.write_text("y,time,x\n" + "".join(f"0,{1_700_000_000 + n},{n}\n" for n in range(24_000)))
    inputs = list(model_inputs(factory, path))
    positions = np.concatenate([part.positions for part in inputs])
    assert positions.tolist() == list(range(0, 24_000, 3000))
    expected = np.column_stack([np.minimum((positions + 499.5) / 10_000 - 1, 1), [-1] * 8])
    assert np.vstack([part.x for part in inputs]) == pytest.approx(expected)
    assert list(tmp_path.iterdir()) == [path]
    path.write_text("x,y\n" + "0,0\n" * 3000)
    assert [part.times for part in model_inputs(factory, path)] == [None]


def held(steps, *chunks):
    device = parse_factory({"devices": {"d": {"signals": ["x"], "steps": steps}}}).devices[0]
    pipeline = Pipeline(device.signals, device.steps, None)
    tables = (table(chunk, first=10 * n) for n, chunk in enumerate(chunks))
    return [row for rows in tables for out in pipeline.run(rows) for row in out.values.tolist()]


def test_hold_carries_a_reading_across_chunks_but_not_across_windows():
    hold, drop, gap = {"step": "hold"}, {"step": "drop-missing"}, np.nan
    assert held([hold, drop], [gap, 1, gap], [gap, 2]) == [[1], [1], [1], [2]]
    window = {"step": "window", "size": 3}
    assert held([window, hold, drop], [1, gap, 2, gap, 3, gap], [gap] * 3) == [[1, 1, 2], [3, 3, 3]]
