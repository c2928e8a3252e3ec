"""How well `flower-ppfl detect --baseline` finds faults, by the protocol of SKAB.

python -m benchmarks.detect FOLDER

FOLDER holds files of the Skoltech Anomaly Benchmark (Iurii Katser and Vyacheslav Kozitsin, 2020).
Each file's first 400 rows are its baseline. A later row counts as flagged from the record that
raised an alarm to the one that cleared it, so every delay counts against the detector.
"""

import argparse
import io
import json
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flower_ppfl import cli

HEALTHY_ROWS = 400


class Figures(NamedTuple):
    f1: float
    false_alarms: float
    """The share of the healthy rows that are flagged."""
    missed: float
    """The share of the faulty rows that are not."""
    found: int
    """The number of files in which a faulty row is flagged."""


def flags(path: Path) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return, for each row after the baseline, whether it is flagged and whether it is faulty."""
    header, *lines = path.read_text().splitlines(keepends=True)
    printed, notices = io.StringIO(), io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(printed),
        redirect_stderr(notices),
    ):
        healthy, fresh = Path(folder, "healthy.csv"), Path(folder, "fresh.csv")
        healthy.write_text("".join([header, *lines[:HEALTHY_ROWS]]))
        fresh.write_text("".join([header, *lines[HEALTHY_ROWS:]]))
        options = ["--node", folder, "--ignore", "anomaly,changepoint", "--json"]
        if cli.main(["detect", str(fresh), "--baseline", str(healthy), *options]):
            raise RuntimeError(notices.getvalue())
    table = np.loadtxt(lines[HEALTHY_ROWS:], str, delimiter=";")
    times, flagged = table[:, 0].astype("datetime64[us]"), np.zeros(len(table), bool)
    for event in map(json.loads, printed.getvalue().splitlines()):
        if event["event"].startswith("unusual"):
            flagged[times >= np.datetime64(event["at"][:-1])] = event["event"] == "unusual"
    return flagged, table[:, header.split(";").index("anomaly")].astype(float) > 0


def figures(files: list[tuple[NDArray[np.bool_], NDArray[np.bool_]]]) -> Figures:
    flagged, faulty = (np.concatenate(column) for column in zip(*files, strict=True))
    return Figures(
        2 * (flagged & faulty).sum() / (flagged.sum() + faulty.sum()),
        flagged[~faulty].mean(),
        1 - flagged[faulty].mean(),
        sum(bool((own & true).any()) for own, true in files),
    )


def measure(folder: Path) -> dict[str, Figures]:
    files = [flags(path) for path in sorted(folder.rglob("[0-9]*.csv"))]
    always = [(np.ones_like(faulty), faulty) for _, faulty in files]
    return {"Baseline": figures(files), "Always alarming": figures(always)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, one in measure(parser.parse_args().folder).items():
        print(
            f"{name:16} F1 {one.f1:.3f}, false alarms {one.false_alarms:.1%}, missed rows "
            f"{one.missed:.1%}, faults found {one.found}"
        )
