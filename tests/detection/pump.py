"""A pump whose model sees a fault in any flow below 50, and logs for it."""

from datetime import datetime, timedelta

import numpy as np

CONFIG = """
[labels]
classes = ["normal", "blocked"]
[devices.pump]
signals = ["temp", "flow"]
bounds = { temp = [0, 120], flow = [0, 100] }
"""
WEIGHTS = {"weight": np.array([[0, 1], [0, -1]], np.float32)}
HEADER = "time,temp,flow\n"
START = datetime(2025, 3, 4, 8)


def at(second):
    return f"{(START + timedelta(seconds=second)).isoformat()}.000000Z"


def moving(level, count):
    return [round(level + n % 7 / 10, 1) for n in range(count)]


def normal(count):
    return moving(70, count)


def blocked(count):
    return moving(30, count)


def rows(flows, temps=None, start=0):
    return "".join(
        f"{START + timedelta(seconds=second)},{temp},{flow}\n"
        for second, (temp, flow) in enumerate(
            zip(temps or moving(60, len(flows)), flows, strict=True), start
        )
    )


def noisy(level, count):
    return np.random.default_rng([level, count]).normal(level, 1, count).round(3).tolist()


def of_machines(flows, start=0, header=True):
    """Return one log for several machines, with a row for each in turn."""
    logs = [rows([f"{flow},{name}" for flow in own], start=start) for name, own in flows.items()]
    lines = sorted(line for log in logs for line in log.splitlines(keepends=True))
    return "time,temp,flow,pump\n" * header + "".join(lines)
