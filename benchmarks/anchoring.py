"""A Merkle root against its bare SHA-256 calls, and the commands at a tenth of a size and at all.

OMP_NUM_THREADS=1 python -m benchmarks.anchoring {root,commands} [--records N] [--period SECONDS]
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path

from benchmarks.ingest import measure, write_log


def root(records: int) -> None:
    # Imported here, since the commands' processes would inherit this one's peak memory.
    from flower_ppfl.audit.forest import Forest
    from flower_ppfl.audit.leaves import Leaf

    leaves = [
        Leaf(os.urandom(16), n, "rig", "", n, "normal", 0, 0, 1, dict.fromkeys("abcd", n / 7))
        for n in range(records)
    ]
    encoded = [leaf.encode() for leaf in leaves]
    inputs = [b"\0" + data for data in encoded] + [bytes(65)] * (records - 1)

    def bare() -> None:
        for data in inputs:
            sha256(data).digest()

    def tree(leaves: Iterable[bytes]) -> None:
        with Forest[int]() as forest:
            for data in leaves:
                forest.add(0, data)
            forest.roots()

    cases: dict[str, Callable[[], object]] = {
        f"{len(inputs):,} bare SHA-256 calls": bare,
        "root from the records' bytes": lambda: tree(encoded),
        "root, encoding each record too": lambda: tree(map(Leaf.encode, leaves)),
    }
    runs = [[_cpu_seconds(case) for case in cases.values()] for _ in range(5)]
    best = [min(times) for times in zip(*runs, strict=True)]
    for name, seconds in zip(cases, best, strict=True):
        print(f"{name:<32}{seconds:6.2f} CPU s {seconds / best[0]:5.2f} x")


def commands(records: int, period: int) -> None:
    """The log has ten rows a second."""
    always = "--from", "2000-01-01", "--until", "2100-01-01"
    for rows in (records // 10, records):
        print(f"{rows:,} records in {math.ceil(rows / 10 / period):,} periods", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            home = Path(scratch)
            write_log(home / "log.csv", rows)
            for case, *arguments in (
                ("ingest", "ingest", home / "log.csv"),
                ("anchor", "anchor", "--period", period),
                ("audit the store", "audit"),
                ("export", "export", home / "export.csv"),
                ("audit the export", "audit", home / "export.csv"),
            ):
                measure(str(case), rows, home, *arguments)
            for path in (home / "nodes/default/records.sqlite", home / "export.csv"):
                print(f"{path.name:<28}{path.stat().st_size / rows:>10.0f} bytes a record")
            measure("label", rows, home, "label", "worn", *always)
            measure("records", rows, home, "records")


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("root", "commands"))
    parser.add_argument("--records", type=int, default=300_000)
    parser.add_argument("--period", type=int, default=360)
    args = parser.parse_args()
    if args.benchmark == "root":
        root(args.records)
    else:
        commands(args.records, args.period)
