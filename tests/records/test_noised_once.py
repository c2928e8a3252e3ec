"""An epsilon covers each reading once, however windows are cut and times are read."""

import gzip
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

from flower_ppfl.cli import main
from flower_ppfl.errors import ConfigError
from flower_ppfl.noise import Ledger
from flower_ppfl.noise.dp_sgd import protecting_records
from flower_ppfl.records import Collector, Readings, load_dataset, load_factory, parse_factory
from flower_ppfl.records.release import state_overlap
from tests.records.support import START, stored, table

NOISE = {"device_noise": {"epsilon": 8}}
DP_SGD = {"dp_sgd": {"epsilon": 8, "rounds": 1}}
CONFIG = """device_noise = { epsilon = 8 }
devices.d = { signals = ["x"], bounds = { x = [0, 1] } }"""


def windowed(size=8, hop=2, **tables):
    """A factory that stores each window's readings."""
    device = {"signals": ["x"], "steps": [{"step": "window", "size": size, "hop": hop}]}
    if "device_noise" in tables:
        device["bounds"] = {"x": [0, 1]}
    labels = {"classes": ["ok", "worn"], "public": True}
    return parse_factory({"devices": {"d": device}, "labels": labels, **tables})


def ingest(folder, factory, readings, **options):
    with Collector(folder, factory) as collector:
        return collector.ingest(readings, **options)


def copies(folder):
    """The noised copies of each reading, by its second."""
    found = defaultdict(list)
    for record in stored(folder):
        for offset, value in enumerate(record.values.values()):
            found[(record.time - START).seconds + offset].append(value)
    return found


def spent(folder):
    (statement,) = Ledger(folder).statements()
    return statement.lifetime_epsilon


def test_overlapping_windows_no_longer_average_the_noise_away(tmp_path, monkeypatch):
    def error(folder):
        summary = ingest(folder, windowed(hop=1, **NOISE), table([0.5] * 800, labels="ok"))
        return summary, np.std([np.mean(values) for values in copies(folder).values()])

    with monkeypatch.context() as patch:
        patch.setattr("flower_ppfl.records.feed.steps_without_overlap", lambda d: d.steps)
        _, averaged = error(tmp_path / "all windows")
    summary, single = error(tmp_path / "thinned")
    assert averaged < 0.5 * single
    assert {len(values) for values in copies(tmp_path / "thinned").values()} == {1}
    assert (summary.stored, summary.thinned) == (100, True)


def test_windows_that_were_cut_elsewhere_may_not_overlap_either(tmp_path):
    factory = windowed(**NOISE)
    finished = table([0.5] * 8, signals=factory.devices[0].outputs, labels="ok")
    with pytest.raises(ConfigError, match="windows overlap"):
        ingest(tmp_path, factory, finished, processed=True)


@pytest.mark.parametrize("first", [1, 7, 9, 15])
@pytest.mark.parametrize("block", [1, 2], ids=["stored", "held back"])
def test_a_second_log_shares_not_even_one_reading(tmp_path, first, block):
    noise = {"device_noise": {"epsilon": 8, "block": block}}
    with Collector(tmp_path, windowed(hop=8, **noise)) as collector:
        collector.ingest(table([0.5] * 8, first=8, labels="ok"))
        summary = collector.ingest(table([0.5] * 8, first=first, labels="ok"))
    assert (summary.stored, summary.duplicates) == (0, 1)


def test_windows_that_touch_on_a_coarse_clock_are_all_kept(tmp_path):
    times = np.datetime64("2025-03-01") + np.arange(48) // 3 * np.timedelta64(1, "s")
    readings = Readings(["x"], [[0.5]] * 48, times, "ok")
    with Collector(tmp_path, windowed(hop=8, **NOISE)) as collector:
        assert sum(collector.add(readings[n : n + 8]).stored for n in range(0, 24, 8)) == 3
        assert collector.ingest(readings).stored == 3


def test_readings_that_were_noised_alone_go_into_no_window(tmp_path):
    alone = {"d": {"signals": ["x"], "bounds": {"x": [0, 1]}}}
    ingest(tmp_path, parse_factory({"devices": alone, **NOISE}), table([0.5] * 7, first=1))
    with pytest.raises(ConfigError, match="noised twice"):
        ingest(tmp_path, windowed(hop=8, **NOISE), table([0.5] * 8, labels="ok"))


def most_uses(folder, factory):
    """In how many training records one reading is, where each reading is its own number."""
    return max(Counter(load_dataset(folder, factory).x.ravel().tolist()).values())


@pytest.mark.parametrize(("size", "hop", "uses"), [(8, 2, 4), (8, 3, 3), (8, 1, 8), (8, 9, 1)])
def test_dp_sgd_trains_on_each_reading_once(tmp_path, size, hop, uses):
    for first, count in ((40, 31), (0, 45), (69, 30)):
        readings = table(range(first, first + count), first=first, labels="ok")
        ingest(tmp_path, windowed(size, hop), readings)
    assert most_uses(tmp_path, windowed(size, hop)) == uses
    assert most_uses(tmp_path, windowed(size, hop, **DP_SGD)) == 1
    assert most_uses(tmp_path, windowed(size, size, **DP_SGD)) == 1
    token = protecting_records.set(True)
    try:
        assert most_uses(tmp_path, windowed(size, hop)) == 1
        assert len(load_dataset(tmp_path, windowed(size, hop))) >= 9
    finally:
        protecting_records.reset(token)


def test_which_windows_dp_sgd_takes_shows_no_label(tmp_path):
    ingest(tmp_path, windowed(), table(range(32), labels=[None] * 6 + ["ok"] * 26))
    assert load_dataset(tmp_path, windowed(**DP_SGD)).x[:, 0].tolist() == [8, 16, 24]


@pytest.fixture
def old_node(tmp_path):
    """A node that noised windows of 8 readings, 2 apart, in version 1 of the store."""
    folder = tmp_path / "node"
    shutil.copytree(Path(__file__).parents[1] / "samples/records/overlapping-v1", folder)
    packed = (folder / "records.sqlite.gz").read_bytes()
    (folder / "records.sqlite").write_bytes(gzip.decompress(packed))
    return folder


@pytest.mark.parametrize("use", [state_overlap, load_dataset, lambda node: Collector(node).close()])
@pytest.mark.parametrize("hop", ["hop = 2", "hop = 8"], ids=["same config", "hop widened"])
def test_an_old_store_opens_and_its_ledger_states_the_larger_figure(old_node, use, hop):
    config = old_node / "factory.toml"
    config.write_text(config.read_text().replace("hop = 2", hop))
    assert spent(old_node) == pytest.approx(8, rel=0.01)
    use(old_node)
    # Four Gaussian releases of a reading are one release with half the noise.
    assert 19 < spent(old_node) < 20.5
    assert len(load_dataset(old_node)) == 13


def test_an_old_store_goes_on_without_overlap(old_node):
    assert ingest(old_node, None, table(range(64), labels="ok")).stored == 4
    factory = load_factory(old_node).model_copy(update={"dp_sgd": windowed(**DP_SGD).dp_sgd})
    assert len(load_dataset(old_node, factory)) == 5
    assert 19 < spent(old_node) < 20.5


@pytest.fixture
def command(tmp_path, capsys):
    """Ingest a log of these times under device noise; return the status, errors and records."""
    (tmp_path / "factory.toml").write_text(CONFIG)

    def command(name, times, *options):
        if not (log := tmp_path / name).exists():
            log.write_text("time,x\n" + "".join(f"{time},0.5\n" for time in times))
        status = main(["ingest", str(log), "--node", str(tmp_path), *options])
        return status, capsys.readouterr().err, len(stored(tmp_path))

    return command


def minutes(day, *numbers):
    return [f"2025-03-{day} 08:{number:02}" for number in numbers]


def test_a_log_in_another_zone_was_noised_twice_and_charged_once(command, tmp_path, monkeypatch):
    monkeypatch.setattr("flower_ppfl.records.noised_once.NoisedFile.remember", lambda *_: None)
    command("log.csv", minutes(14, 0, 1))
    assert command("log.csv", [], "--timezone", "Europe/Berlin")[2] == 4
    assert spent(tmp_path) == pytest.approx(8, rel=0.01)


def test_a_log_in_another_zone_is_refused_under_any_name(command):
    berlin = "--timezone", "Europe/Berlin"
    command("log.csv", minutes(14, 0, 1))
    for name, times in (("log.csv", []), ("grown.csv", minutes(14, 1, 2))):
        status, complaint, records = command(name, times, *berlin)
        assert (status, records) == (2, 2)
        assert "noised twice" in complaint
    assert command("grown.csv", [])[::2] == (0, 3)
    assert command("next day.csv", minutes(15, 0, 1), *berlin)[::2] == (0, 5)


@pytest.mark.parametrize(
    ("times", "option", "first", "second"),
    [
        (["01/02/2025 08:00"], "--date-order", "dmy", "mdy"),
        (["0"], "--start", "2025-03-01T08:00", "2025-03-01T09:00"),
    ],
)
def test_a_file_is_not_noised_again_under_other_options(command, times, option, first, second):
    unit = ["--time-unit", "s"] if option == "--start" else []
    assert command("log.csv", times, option, first, *unit)[::2] == (0, 1)
    status, complaint, records = command("log.csv", times, option, second, *unit)
    assert (status, records) == (2, 1)
    assert f"ingested with {option}" in complaint


def test_a_refusal_in_a_late_row_comes_before_any_noise(command, tmp_path, monkeypatch):
    command("log.csv", minutes(14, 0, 1))
    times = np.datetime64("2025-03-14T08:00") - np.arange(20_000)[::-1] * np.timedelta64(1, "s")
    monkeypatch.setattr("flower_ppfl.noise.release.Device.release", None)
    assert command("earlier.csv", times, "--timezone", "Asia/Tokyo")[::2] == (2, 2)


def test_dp_sgd_refuses_records_that_hold_one_another_s_readings(tmp_path):
    device = {"signals": ["x"], "steps": [{"step": "hold"}]}
    factory = parse_factory({"devices": {"d": device}, "labels": {"classes": ["ok"]}})
    ingest(tmp_path, factory, table([7, np.nan, np.nan], labels="ok"))
    assert most_uses(tmp_path, factory) == 3
    token = protecting_records.set(True)
    try:
        with pytest.raises(ConfigError, match="hold step"):
            load_dataset(tmp_path, factory)
    finally:
        protecting_records.reset(token)
