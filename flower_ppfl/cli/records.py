"""``flower-ppfl records``: show what a node has stored."""

import argparse
import json
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from flower_ppfl.cli.record_options import add_store_options
from flower_ppfl.records.factory import load_factory
from flower_ppfl.records.overview import Group, overview
from flower_ppfl.records.times import format_time, microseconds

_HEADER = "device", "label", "set", "records", "first", "last", "noised", "anchored"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print a JSON list, for a script")
    add_store_options(parser)
    add("--config", type=Path, metavar="FILE", help="(default: factory.toml in the node's folder)")


def run(args: argparse.Namespace) -> int:
    groups = overview(args.node, args.db, factory=args.config and load_factory(args.config))
    if args.json:
        print(json.dumps([asdict(group) for group in groups], indent=1, default=_time))
    elif not groups:
        print("The store holds no records.")
    else:
        rows = [_HEADER, *map(_row, groups)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _row(group: Group) -> tuple[str, ...]:
    means = f", means of {group.readings:,}" if group.readings > group.records else ""
    anchored = {0: "no", group.records: "yes"}.get(group.anchored, f"{group.anchored:,} of them")
    return (
        group.device,
        group.label or "(none)",
        "test" if group.test else "training",
        f"{group.records:,}{means}",
        _time(group.first),
        _time(group.last),
        "yes" if group.noised else "no",
        anchored,
    )


def _time(moment: datetime) -> str:
    return format_time(microseconds(moment))
