"""``flower-ppfl ingest``: store files of sensor readings."""

import argparse
import sys
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from flower_ppfl.cli.record_options import (
    add_read_options,
    add_store_options,
    progress_bar,
    read_options,
)
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import Collector, Description, Summary, load_factory
from flower_ppfl.records.names import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Read without options: any usual separator, and LabVIEW's .lvm; titles, rows of units, "
        "comments and repeated headers; ISO 8601, numeric and English dates and Unix time, with "
        "two-digit years from 1969 to 2068; empty cells, -, NA, null, NaN and infinity as "
        "missing; Good, Bad, Uncertain, OPC DA and WinCC flags in a column like quality or "
        "status; labels under label, class, fault, fault type or condition, or as text under "
        "status, state, target, category or diagnosis; the fields of a JSON payload, and other "
        "inner objects as motor.heat; and the bearing recordings of CWRU (.mat) and Southeast "
        "University, labelled by their file's name. A time's zone is its own offset, else "
        "--timezone, the header's, the config's, or UTC."
    )
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="CSV or JSON Lines (also as .gz), xlsx, Parquet, a test rig's file, or - for stdin",
    )
    add("--device", metavar="NAME", help="who measured them (default: all the config's devices)")
    add_store_options(parser)
    add("--config", type=Path, metavar="FILE", help="(default: factory.toml in the node's folder)")
    add("--test", action="store_true", help="store without noise, as the unprotected test set")
    add(
        "--dry-run",
        action="store_true",
        help="show how the files are read, with their first rows; store and charge nothing",
    )
    add_read_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.source and len(args.files) > 1:
        raise ConfigError("--source names one recording. Give one file at a time.")
    factory = args.config and load_factory(args.config)
    with Collector(args.node, factory, args.db, dry_run=args.dry_run) as collector:
        noise = None if args.test else collector.factory.device_noise
        protection = f"noised at epsilon {noise.epsilon:g}" if noise else "without noise"
        total = Summary()
        for path in args.files:
            described: list[Description] = []
            if path == Path("-"):
                summary = _follow(collector, args, described)
            else:
                with progress_bar(path.name) as progress:
                    summary = collector.ingest(
                        path,
                        args.device,
                        test=args.test,
                        options=read_options(args),
                        progress=progress,
                        describe=described.append,
                    )
            print(f"{path}: {_outcome(summary, protection, args.dry_run)}.", flush=True)
            for description in described:
                _show(description, args.dry_run)
            if noise and summary.duplicates and not described[0].machines:
                print(
                    "  Noised records cannot be compared. Another machine's log needs --machine.",
                    file=sys.stderr,
                )
            total.add(summary)
    if not total.took_any:
        raise DataError(f"Nothing was stored. {total.held_back_remark()}")
    if remark := total.held_back_remark():
        print(remark)
    if args.dry_run:
        print("This was a dry run. Nothing was stored or charged.")
    return 0


def _follow(
    collector: Collector, args: argparse.Namespace, described: list[Description]
) -> Summary:
    """A stream may never end, so say how it is read as soon as it has begun."""

    def begun(description: Description) -> None:
        described.append(description)
        if not args.dry_run:
            print("Storing rows as they come. The first ones:", file=sys.stderr)
            _show(description, dry_run=False)

    stream = cast(BufferedIOBase, sys.stdin.buffer)
    return collector.follow(
        stream, args.device, test=args.test, options=read_options(args), describe=begun
    )


def _outcome(summary: Summary, protection: str, dry_run: bool) -> str:
    stored = f"{'would store' if dry_run else 'stored'} {counted(summary.stored, 'record')}"
    return "; ".join([f"{stored}, {protection}" if summary.stored else stored, *summary.remarks()])


def _show(description: Description, dry_run: bool) -> None:
    """In a real run this goes to standard error, so that a script gets one line for each file."""
    lines = description.lines()
    if dry_run:
        lines += ["First rows:", *(f"  {'  '.join(row)}" for row in description.first_rows)]
    print(*(f"  {line}" for line in lines), sep="\n", file=sys.stdout if dry_run else sys.stderr)
