"""``ingest -``."""

import io
import json
import sys
from types import SimpleNamespace

import pytest

from tests.records.support import log, stored

WINDOWS = """[devices.d]
signals = ["x"]
steps = [{ step = "window", size = 2 }, { step = "features", names = ["mean"] }]
bounds = { mean = [0, 9] }
"""


@pytest.fixture
def pipe(run, node, monkeypatch):
    """Pipe these pieces in. ``pipe.seen`` is how many records were stored before each came."""

    def pipe(pieces, *arguments, status=0):
        waiting, pipe.seen = [piece.encode() for piece in pieces], []

        def read1(_):
            pipe.seen.append(len(stored(node)))
            return waiting.pop(0) if waiting else b""

        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=SimpleNamespace(read1=read1)))
        return run("ingest", "-", *arguments, status=status)

    return pipe


def values(node):
    return [list(record.values.values()) for record in stored(node)]


def message(second, topic="plant/p1", **payload):
    """A line as `mosquitto_sub -F %j` prints it."""
    envelope = {"tst": f"2025-03-01T09:00:0{second}.000000+0100", "topic": topic, "qos": 0}
    return json.dumps(envelope | {"payload": json.dumps(payload)}) + "\n"


def test_each_line_is_stored_before_the_next_comes(pipe, node):
    pieces = ["time;x\r", "\n2025-03-01 08:00;1\r\n2025-03-01", " 08:01;2,5\r\n", "2025-03-02;3"]
    assert "stored 3 records" in pipe(pieces)
    assert (pipe.seen, values(node)) == ([0, 0, 1, 2, 2], [[1], [2.5], [3]])


@pytest.mark.parametrize("noise", ["", "device_noise.epsilon = 8\n"], ids=["raw", "noised"])
def test_mqtt_messages_of_two_machines_fill_their_own_windows(pipe, node, noise):
    (node / "factory.toml").write_text(noise + WINDOWS)
    lines = [message(n // 2, f"plant/p{n % 2}", x=n) for n in range(5)]
    pipe(lines, "--machine-column", "topic")
    assert [record.machine for record in stored(node)] == ["plant/p0", "plant/p1"]
    assert noise or values(node) == [[1], [2]]


@pytest.mark.parametrize(("bad", "cause"), [("oops", "not a number"), ("", "missing")])
def test_a_bad_row_ends_it_and_the_rows_before_stay(pipe, node, bad, cause):
    said = pipe([log("x", 1, 2, 3, bad, 5)], status=2)
    assert "line 5" in said
    assert cause in said
    assert "3 records before it stay stored" in said
    assert values(node) == [[1], [2], [3]]


def test_a_key_that_comes_late_is_not_left_out(pipe):
    lines = [message(0, x=1), message(1, x=2, y=3)]
    assert "line 2: the key 'y'" in pipe(lines, status=2)


def test_tags_wait_for_the_rest_of_their_time_and_must_come_in_order(pipe, node):
    rows = [f"174081600{n},{tag},{n}\n" for n in range(2) for tag in "ab"]
    options = "--tag-column", "tag", "--signals", "a,b", "--drop-missing"
    assert "--signals" in pipe(rows, *options[:2], status=2)
    assert "Sort the stream" in pipe(["t,tag,value\n", *rows[::2], *rows[1::2]], *options, status=2)
    pipe(["t,tag,value\n", *rows], *options)
    assert (pipe.seen, values(node)) == ([0, 0, 0, 1, 1, 2], [[0, 0], [1, 1]])


@pytest.mark.parametrize(
    ("content", "cause"), [("", "empty"), ("time,x\n", "no row"), (log("x,y", "1,", ",2"), "grid")]
)
def test_a_stream_that_stores_nothing_is_an_error(run, monkeypatch, content, cause):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert cause in run("ingest", "-", "--drop-missing", status=2)
