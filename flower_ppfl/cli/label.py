"""``flower-ppfl label``: label the stored records of a time range."""

import argparse
from datetime import UTC
from pathlib import Path

from flower_ppfl.cli.record_options import add_store_options, iso_time
from flower_ppfl.errors import ConfigError
from flower_ppfl.records.factory import load_factory, node_factory
from flower_ppfl.records.labels import add_label
from flower_ppfl.records.names import counted
from flower_ppfl.records.reading.options import time_zone
from flower_ppfl.records.times import format_time, microseconds


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="the label: one of the config's classes, if it lists any")
    for flag, name, text in (("--from", "start", "at or after"), ("--until", "end", "before")):
        add(flag, dest=name, type=iso_time, required=True, metavar="TIME", help=f"records {text}")
    add("--timezone", help="of times without an offset (default: the config's, or UTC)")
    add("--device", metavar="NAME", help="whose records, if there are several machines")
    add("--dry-run", action="store_true", help="count the records, and label none")
    add_store_options(parser)
    add("--config", type=Path, metavar="FILE", help="(default: factory.toml in the node's folder)")


def run(args: argparse.Namespace) -> int:
    factory = load_factory(args.config) if args.config else node_factory(args.node)
    try:
        zone = time_zone(args.timezone) if args.timezone else factory.read_options().timezone
    except ValueError as error:
        raise ConfigError(f"--timezone: {error}.") from None
    start, end = (t.replace(tzinfo=t.tzinfo or zone or UTC) for t in (args.start, args.end))
    done = add_label(
        args.node,
        args.name,
        start,
        end,
        args.db,
        device=args.device,
        factory=factory,
        dry_run=args.dry_run,
    )
    first, until = (format_time(microseconds(time)) for time in (start, end))
    parts = [
        f"{'Would label' if args.dry_run else 'Labelled'} {counted(done.added, 'record')} "
        f"from {first} to before {until} as {done.label!r}"
    ]
    if done.replaced:
        parts.append(f"{done.replaced:,} of them had another label")
    if done.unchanged:
        parts.append(f"{done.unchanged:,} had this one already")
    print(f"{'; '.join(parts)}.")
    return 0
