"""``flower-ppfl ingest``: store files of sensor readings."""

import argparse
from pathlib import Path

from flower_ppfl.cli.record_options import (
    add_read_options,
    add_store_options,
    progress_bar,
    read_options,
)
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import Collector, Summary, load_factory
from flower_ppfl.records.names import counted


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="CSV, CWRU .mat or SEU rig files")
    add("--device", metavar="NAME", help="who measured them (default: all the config's devices)")
    add_store_options(parser)
    add("--config", type=Path, metavar="FILE", help="(default: factory.toml in the node's folder)")
    add("--test", action="store_true", help="store without noise, as the unprotected test set")
    add_read_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.source and len(args.files) > 1:
        raise ConfigError("--source names one recording. Give one file at a time.")
    with Collector(args.node, args.config and load_factory(args.config), args.db) as collector:
        noise = None if args.test else collector.factory.device_noise
        protection = f"noised at epsilon {noise.epsilon:g}" if noise else "without noise"
        for path in args.files:
            with progress_bar(path.name) as progress:
                summary = collector.ingest(
                    path,
                    args.device,
                    test=args.test,
                    options=read_options(args),
                    progress=progress,
                )
            print(f"{path}: {_describe(summary, protection)}.")
    return 0


def _describe(summary: Summary, protection: str) -> str:
    stored = f"stored {counted(summary.stored, 'record')}"
    others = (
        (summary.duplicates, "already stored"),
        (summary.dropped, "dropped for missing readings"),
        (summary.held_back, "held back, as they fill no block"),
    )
    first = f"{stored}, {protection}" if summary.stored else stored
    return "; ".join([first, *(f"{count:,} {what}" for count, what in others if count)])
