"""``flower-ppfl records``: show what a node has stored."""

import argparse
import json
import sys
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from sqlalchemy import select

from flower_ppfl.cli.chain_option import add_chain_option
from flower_ppfl.cli.record_options import add_store_options
from flower_ppfl.errors import PpflError
from flower_ppfl.records import open_store, schema
from flower_ppfl.records.factory import load_factory
from flower_ppfl.records.overview import Group, overview
from flower_ppfl.records.times import format_time, microseconds

_HEADER = "machine", "device", "label", "set", "records", "first", "last", "noised", "anchored"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print a JSON list, for a script")
    add("--machine", metavar="NAME", help="the only machine to show")
    add_store_options(parser)
    add_chain_option(parser)
    add("--config", type=Path, metavar="FILE", help="(default: factory.toml in the node's folder)")


def run(args: argparse.Namespace) -> int:
    factory = args.config and load_factory(args.config)
    with open_store(args.node, args.db, factory=factory) as store, store.reading() as connection:
        has_roots = connection.scalar(select(schema.batches.c.id).limit(1)) is not None
    roots = _roots_on_chain(args) if has_roots else set()
    groups = overview(args.node, args.db, machine=args.machine, factory=factory, roots=roots)
    # Without the chain, it is known only which records cannot be anchored.
    unknown = {group for group in groups if roots is None and group.anchored}
    if args.json:
        shown = [asdict(g) | ({"anchored": None} if g in unknown else {}) for g in groups]
        print(json.dumps(shown, indent=1, default=_time))
    elif not groups:
        print("The store holds no records.")
    else:
        rows: list[tuple[str, ...]] = [
            _HEADER,
            *(_row(group, known=group not in unknown) for group in groups),
        ]
        if not any(group.machine for group in groups):
            rows = [row[1:] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _roots_on_chain(args: argparse.Namespace) -> set[bytes] | None:
    try:
        from flower_ppfl.audit.anchoring import own_account
        from flower_ppfl.chain.connection import open_chain

        chain = open_chain(args.chain, create=False)
        return {anchor.root for anchor in chain.roots.anchors(own_account(args.node).address)}
    except (PpflError, ModuleNotFoundError) as error:
        print(f"flower-ppfl records: the chain could not be read. {error}", file=sys.stderr)
        return None


def _row(group: Group, *, known: bool) -> tuple[str, ...]:
    means = f", means of {group.readings:,}" if group.readings > group.records else ""
    anchored = {0: "no", group.records: "yes"}.get(group.anchored, f"{group.anchored:,} of them")
    return (
        group.machine or "(unnamed)",
        group.device,
        group.label or "(none)",
        "voided" if group.voided else "test" if group.test else "training",
        f"{group.records:,}{means}",
        _time(group.first),
        _time(group.last),
        "yes" if group.noised else "no",
        anchored if known else "unknown",
    )


def _time(moment: datetime) -> str:
    return format_time(microseconds(moment))
