"""Options of the subcommands that read sensor files or the record store."""

import argparse
import csv
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any, get_args

from flower_ppfl.cli.options import add_node_option
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import ReadOptions, load_factory
from flower_ppfl.records.reading.options import (
    DECIMAL_MARKS,
    DateOrder,
    Duplicates,
    TimeUnit,
    time_zone,
)
from flower_ppfl.records.reading.table import Progress


def add_store_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--node`` and ``--db``."""
    add_node_option(parser)
    parser.add_argument(
        "--db",
        metavar="URL",
        help="mysql://, postgresql:// or sqlite:/// URL (default: the factory config's "
        "database, or else an SQLite file in the node's folder)",
    )


def add_choice_options(parser: argparse.ArgumentParser, verb: str) -> None:
    """Add the options that `choice` collects, which choose a machine's records by time."""
    add = parser.add_argument
    for flag, name, text in (("--from", "start", "at or after"), ("--until", "end", "before")):
        add(flag, dest=name, type=iso_time, required=True, metavar="TIME", help=f"records {text}")
    add("--timezone", help="of times without an offset (default: the config's, or the logs')")
    add("--machine", metavar="NAME", help="whose records, if the store has several machines")
    add("--device", metavar="NAME", help="whose records, if the config does not list the devices")
    add("--dry-run", action="store_true", help=f"count the records, and {verb} none")
    add_store_options(parser)
    add("--config", type=Path, metavar="FILE", help="(default: factory.toml in the node's folder)")


def choice(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords that `add_label` and `void_records` share."""
    try:
        zone = time_zone(args.timezone) if args.timezone else None
    except ValueError as error:
        raise ConfigError(f"--timezone: {error}.") from None
    return {
        "start": args.start.replace(tzinfo=args.start.tzinfo or zone),
        "end": args.end.replace(tzinfo=args.end.tzinfo or zone),
        "factory": args.config and load_factory(args.config),
        **{name: getattr(args, name) for name in ("db", "machine", "device", "dry_run")},
    }


def add_range_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--from`` and ``--until``, as ``args.start`` and ``args.end``."""
    for flag, name, text in (("--from", "start", "at or after"), ("--until", "end", "before")):
        parser.add_argument(
            flag,
            dest=name,
            type=iso_time,
            metavar="TIME",
            help=f"only the periods with any time {text} this one (UTC unless it has an offset)",
        )


def add_read_options(parser: argparse.ArgumentParser, *, storing: bool = True) -> None:
    """Add the options that `read_options` collects. Some matter only for ``storing`` a file."""
    add = parser.add_argument_group(
        "what a file may not say about itself", "[reading] in the factory config can hold these"
    ).add_argument
    if storing:
        add(
            "--signals",
            type=_list,
            metavar="A,B",
            help="the columns to read (default: all that hold numbers)",
        )
        add("--label", help="one label for the whole file")
        add("--source", metavar="NAME", help="the name by which a file without times is known")
        add(
            "--finished",
            action=argparse.BooleanOptionalAction,
            help="nothing is writing the file, so its last line is whole without a line end",
        )
    add("--machine", metavar="NAME", help="whose readings; with --machine-column, the one to read")
    add("--machine-column", metavar="NAME", help="the column that names each row's machine")
    add("--ignore", type=_list, metavar="A,B", help="columns to leave out")
    add("--label-column", metavar="NAME", help="the column that holds each row's label")
    add("--tag-column", metavar="NAME", help="the column that names each row's signal")
    add("--device-column", metavar="NAME", help="the column that names each row's device")
    add("--quality-column", metavar="NAME", help="the column that flags bad readings")
    add("--good", type=_list, metavar="A,B", help="the quality flags that mean good")
    add("--time-column", metavar="NAME", help="or DATE,CLOCK for two columns")
    add("--time-format", metavar="FORMAT", help="for strptime, like '%%d/%%m/%%Y %%H:%%M'")
    add("--time-unit", choices=get_args(TimeUnit), help="of times that are numbers")
    add("--start", type=iso_time, metavar="TIME", help="when a file without dates begins")
    add("--timezone", type=_zone, help="of times without an offset (default: UTC)")
    add("--date-order", choices=get_args(DateOrder), help="of dates like 01/02/2025")
    add("--decimal", choices=DECIMAL_MARKS, help="the decimal mark of numbers like 1,250")
    add("--encoding", help="(default: UTF-8)")
    add("--sheet", metavar="NAME", help="of a workbook that has several")
    add(
        "--duplicates",
        choices=get_args(Duplicates),
        help="sort by time, and keep this one of the rows with one time",
    )
    add(
        "--missing",
        type=_list,
        metavar="A,B",
        help="words and numbers that stand for no reading, like --missing=-9999,Bad",
    )
    add(
        "--drop-missing",
        action=argparse.BooleanOptionalAction,
        help="leave out rows that lack a reading",
    )


def read_options(args: argparse.Namespace) -> ReadOptions:
    """Collect the options. `Factory.read_options` adds those that the config holds."""
    given: dict[str, Any] = {f.name: getattr(args, f.name, f.default) for f in fields(ReadOptions)}
    given["decimal"] = DECIMAL_MARKS.get(args.decimal)
    return ReadOptions(**given)


@contextmanager
def progress_bar(title: str) -> Iterator[Progress | None]:
    """Show a bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, markup, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(markup.escape(title), total=1)
        yield lambda share: bar.update(task, completed=share)


def iso_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("write a time like 2025-01-31T08:00") from None


def _list(text: str) -> list[str]:
    return next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])


def _zone(name: str) -> tzinfo:
    try:
        return time_zone(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
