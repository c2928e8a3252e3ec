from datetime import UTC, datetime, timedelta

import numpy as np

from flower_ppfl.records import Readings, open_store, parse_factory

START = datetime(2025, 3, 1, 8, tzinfo=UTC)


def table(values, *, signals=("x",), first=0, seconds=1, labels=None):
    """Readings at regular times, the first of them ``first`` steps after START."""
    values = np.array(values, dtype=float).reshape(-1, len(signals))
    times = [START + timedelta(seconds=seconds * (first + n)) for n in range(len(values))]
    return Readings(signals, values, times, labels)


def windows(size, **tables):
    """A factory whose one device stores the mean of each window."""
    steps = [{"step": "window", "size": size}, {"step": "features", "names": ["mean"]}]
    device = {"signals": ["x"], "steps": steps, "bounds": {"mean": [0, 100]}}
    return parse_factory({"devices": {"d": device}, **tables})


def at(seconds):
    return START + timedelta(seconds=seconds)


def log(header, *rows):
    """A CSV file's text, with a row for each second from START."""
    lines = (f"{at(n):%Y-%m-%d %H:%M:%S},{row}\n" for n, row in enumerate(rows))
    return f"time,{header}\n{''.join(lines)}"


def stored(folder, db=None):
    with open_store(folder, db) as store:
        return list(store.records())
