"""`detect --watch`, while a logger writes between its polls."""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from flower_ppfl.cli import main
from flower_ppfl.core import storage
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.roster import write_roster
from flower_ppfl.detection import runs, watcher
from flower_ppfl.detection.centre import Centre, centre_folder
from tests.detection.pump import HEADER, at, blocked, noisy, normal, of_machines, rows


@pytest.fixture
def watch(pump, monkeypatch, capsys):
    """Run the command with one step between polls, and return the events of each poll."""
    Path("logs").mkdir()

    def run(path, steps, *options, status=130):
        polls, waiting, errors = [], list(steps), []

        def collect():
            printed = capsys.readouterr()
            errors.append(printed.err)
            polls.append([json.loads(line) for line in printed.out.splitlines()])

        def sleep(_):
            collect()
            if waiting:
                waiting.pop(0)()
            else:
                os.kill(os.getpid(), signal.SIGTERM)

        monkeypatch.setattr(runs, "time", SimpleNamespace(sleep=sleep))
        monkeypatch.setattr(watcher, "time", SimpleNamespace(monotonic=lambda: len(polls)))
        model = [] if "--baseline" in options else ["--network", "pump_app:Net"]
        assert main(["detect", path, "--watch", "--json", *model, *options]) == status
        collect()
        run.errors, run.events = "".join(errors), [event for poll in polls for event in poll]
        return [[event["event"] for event in poll] for poll in polls]

    return run


def append(path, text):
    def step():
        with Path(path).open("a") as file:
            file.write(text)

    return step


def test_a_fault_is_announced_in_the_poll_that_completes_it(watch):
    text = rows(normal(20) + blocked(10) + normal(20))
    cut = text.index("\n", text.index("08:00:29")) - 3  # In the middle of the tenth low flow.
    parts = [HEADER, text[:cut], text[cut : cut + 4], text[cut + 4 :]]
    polls = watch("log.csv", [append("log.csv", part) for part in parts])
    assert polls == [[], [], [], ["fault"], ["fault-cleared"], ["summary"]]
    assert watch.events[-1]["counts"] == {"normal": 40, "blocked": 10}


def test_a_rotated_log_keeps_its_alarm_and_is_not_read_again(watch):
    append("logs/pump.csv", HEADER + rows(normal(20) + blocked(20)))()

    def rotate():
        append("logs/pump.csv", rows(blocked(5), start=40))()
        Path("logs/pump.csv").rename("logs/pump.1.csv")
        os.utime("logs/pump.1.csv", (0, 0))
        append("logs/pump.csv", HEADER + rows(blocked(30) + normal(30), start=45))()

    assert watch("logs", [rotate], "--machine", "p1") == [["fault"], ["fault-cleared"], ["summary"]]
    assert watch.events[-1]["counts"] == {"normal": 50, "blocked": 55}


def test_a_fault_lasts_across_files_that_are_each_too_short(watch):
    steps = [append(f"logs/p-{n}.csv", HEADER + rows(blocked(4), start=4 * n)) for n in range(4)]
    assert watch("logs", steps, "--machine", "p1") == [[], [], [], ["fault"], [], ["summary"]]
    assert watch.events[0]["since"] == at(0)


def test_two_machines_in_one_folder_do_not_mix(watch):
    def both(n):
        def step():
            for name, flows in (("pump1", blocked(4)), ("pump2", normal(4))):
                append(f"logs/{name}.csv", HEADER * (n == 0) + rows(flows, start=4 * n))()

        return step

    watch("logs", map(both, range(5)))
    assert [(e["event"], e["file"]) for e in watch.events[:-1]] == [("fault", "logs/pump1.csv")]


def test_a_file_that_is_written_afresh_is_read_once(watch):
    def rewrite(flows, start=0):
        def step():
            Path("draft").write_text(HEADER + rows(flows, start=start))
            Path("draft").replace("log.csv")

        return step

    steps = [rewrite(blocked(20)), rewrite(blocked(30)), rewrite(normal(25), start=100)]
    assert watch("log.csv", steps) == [[], ["fault"], [], ["fault-cleared"], ["summary"]]
    assert watch.events[-1]["counts"] == {"normal": 25, "blocked": 30}


def test_bad_rows_and_foreign_files_do_not_stop_it(watch):
    append("logs/pump.csv", HEADER + rows(normal(20)))()
    append("logs/stock.csv", "part,count\nvalve,3\n")()
    append("logs/.pump.csv", HEADER + rows(blocked(20)))()
    text = rows(blocked(5), start=20) + "2025-03-04 08:00:25,6#@!\n" + rows(blocked(5), start=26)
    assert watch("logs", [append("logs/pump.csv", text)]) == [[], ["fault"], ["summary"]]
    assert watch.errors.count("stock.csv") == watch.errors.count("line 27") == 1


def test_a_pattern_picks_the_files(watch):
    append("logs/fan.csv", HEADER + rows(blocked(20)))()
    append("logs/pump.csv", HEADER + rows(normal(20)))()
    assert watch("logs", [], "--pattern", "pump*") == [[], ["summary"]]


def test_the_wrong_file_or_folder_is_refused_at_the_start(watch):
    append("stock.csv", "time,count\n2025-03-04 08:00,3\n")()
    watch("stock.csv", [], status=2)
    assert "temp" in watch.errors
    watch("lgos/pump.csv", [], status=2)
    assert "no folder lgos" in watch.errors


def test_a_logger_that_stops_is_reported(watch):
    append("log.csv", HEADER + rows(normal(20)))()
    steps = [lambda: None] * 3 + [append("log.csv", rows(normal(1), start=20))]
    polls = watch("log.csv", steps, "--silence", "2")
    assert polls == [[], [], [], ["sensor"], ["sensor-cleared"], ["summary"]]
    assert watch.events[0]["problem"] == "silent"


@pytest.mark.parametrize(("flows", "status"), [(blocked(10), 1), ([""] * 10, 3)])
def test_a_script_can_wait_for_the_next_alarm(watch, flows, status):
    append("log.csv", HEADER + rows(blocked(20) + normal(30)))()
    steps = [append("log.csv", rows(flows, start=50))]
    polls = watch("log.csv", steps, "--skip-old", "--exit-on-alarm", status=status)
    assert polls[0] == []
    assert watch.events[0]["since"] == at(50)


def test_a_restart_announces_the_fault_that_still_lasts(watch):
    append("log.csv", HEADER + rows(blocked(20) + normal(30) + blocked(20)))()
    assert watch("log.csv", [], "--skip-old")[0] == ["fault"]
    assert watch.events[0]["since"] == at(50)


def test_the_centre_gets_every_record_once(watch):
    centre = Centre(centre_folder())
    write_roster(centre.roster, {load_identity(storage.node_folder({})).public: "north"})
    parts = [HEADER + rows(normal(20)), rows(blocked(15), start=20), rows(blocked(3), start=35)]
    polls = watch("log.csv", [append("log.csv", part) for part in parts], "--out", "outbox")
    assert polls == [[], [], ["fault", "report"], [], ["report", "summary"]]
    reports = [centre.accept(path).findings for path in sorted(Path("outbox").iterdir())]
    assert [place for one in reports for place in one.places] == [at(n) for n in range(38)]


@pytest.mark.parametrize(("second", "events"), [(normal(60), []), (blocked(60), ["fault"])])
def test_a_later_pump_neither_clears_a_fault_nor_loses_its_own(watch, second, events):
    append("logs/pump101.csv", HEADER + rows(blocked(20)))()
    later = append("logs/pump102.csv", HEADER + rows(second, start=20))
    assert watch("logs", [later]) == [["fault"], events, ["summary"]]


@pytest.mark.parametrize("dead", [HEADER + rows(normal(20)), HEADER, ""])
def test_a_dead_logger_beside_a_live_one_is_reported(watch, dead):
    append("logs/pump101.csv", dead)()
    append("logs/pump102.csv", HEADER)()
    steps = [append("logs/pump102.csv", rows(normal(2), start=2 * n)) for n in range(6)]
    watch("logs", steps, "--silence", "2")
    assert [(e["problem"], e["path"]) for e in watch.events[:-1]] == [
        ("silent", "logs/pump101.csv")
    ]


def test_a_machine_of_a_column_falls_silent_and_comes_back_on_its_own(watch):
    append("log.csv", of_machines({"A": normal(5), "B": normal(5)}))()
    steps = [
        append("log.csv", of_machines(dict.fromkeys(names, normal(2)), start, header=False))
        for start, names in zip(range(10, 60, 10), ["A", "A", "A", "A", "Ab"], strict=True)
    ]
    watch("log.csv", steps, "--machine-column", "pump", "--silence", "2")
    found = [(event["event"], event["machine"]) for event in watch.events[:-1]]
    assert found == [("sensor", "B"), ("sensor-cleared", "B")]


def test_a_named_machines_old_files_are_not_silent(watch):
    steps = [append(f"logs/{n}.csv", HEADER + rows(normal(4), start=4 * n)) for n in range(6)]
    assert not any(watch("logs", steps, "--machine", "p1", "--silence", "2")[:-1])


def test_an_empty_folder_is_silent_until_a_file_comes(watch):
    steps = [lambda: None] * 3 + [append("logs/pump.csv", HEADER + rows(normal(5)))]
    polls = watch("logs", steps, "--silence", "2")
    assert polls == [[], [], [], ["sensor"], ["sensor-cleared"], ["summary"]]


def test_a_baseline_follows_one_machine_through_its_files(watch):
    append("healthy.csv", HEADER + rows(noisy(70, 200)))()
    parts = [noisy(70, 50), noisy(90, 10), noisy(90, 20), noisy(70, 60)]
    steps = [append(f"logs/{n}.csv", HEADER + rows(p, start=60 * n)) for n, p in enumerate(parts)]
    watch("logs", [], "--baseline", "healthy.csv", status=2)
    assert "--machine" in watch.errors
    polls = watch("logs", steps, "--baseline", "healthy.csv", "--machine", "p1")
    assert polls == [[], [], [], ["unusual"], ["unusual-cleared"], ["summary"]]
    assert watch.events[0]["machine"] == "p1"


def test_a_machine_without_a_baseline_costs_the_others_nothing(watch):
    append("healthy.csv", of_machines({"B": noisy(70, 200), "C": noisy(70, 200)}))()
    append("log.csv", of_machines({"A": noisy(70, 40), "B": noisy(90, 40)}))()
    options = "--baseline", "healthy.csv", "--machine-column", "pump", "--silence", "2"
    assert watch("log.csv", [lambda: None] * 3, *options)[0] == ["unusual"]
    assert watch.errors.count("machine 'A': there are healthy records only of 'B', 'C'") == 1
    assert {e["machine"] for e in watch.events if e.get("problem") == "silent"} == {*"ABC"}


def test_a_restart_announces_an_unusual_state_that_still_lasts(watch):
    append("healthy.csv", HEADER + rows(noisy(70, 200)))()
    append("log.csv", HEADER + rows(noisy(30, 40) + noisy(70, 80) + noisy(30, 40)))()
    options = "--baseline", "healthy.csv", "--network", "pump_app:Net", "--skip-old"
    assert watch("log.csv", [], *options)[0] == ["fault", "unusual"]
