"""Measure accuracy under noise, and print a table of docs/results.md."""

import argparse
import sys
from pathlib import Path

import torch

from experiments import bearings, pump
from flower_ppfl.demo.source import open_source
from flower_ppfl.errors import PpflError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    add = parser.add_argument
    add("name", choices=["bearings", "unknown-bearings", "pump"])
    add("--data", metavar="DIR|cwru", help="as for the demo; for pump, SKAB's data folder")
    add("--draws", type=int, default=20, help="trainings for each figure (default: %(default)s)")
    args = parser.parse_args()
    if args.draws < 1:
        parser.error("--draws must be 1 or more")
    if args.name == "pump" and not args.data:
        parser.error("pump needs --data, the data folder of github.com/waico/SKAB")

    torch.set_num_threads(1)
    if args.name == "pump":
        rows = pump.table(Path(args.data), args.draws)
    else:
        measure = bearings.known if args.name == "bearings" else bearings.unknown
        rows = measure(
            open_source(args.data, lambda text: print(text, file=sys.stderr)), args.draws
        )
    for number, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if not number:
            print(f"|---|{'--:|' * (len(row) - 1)}")


if __name__ == "__main__":
    try:
        main()
    except (PpflError, OSError) as error:
        sys.exit(str(error))
