"""``flower-ppfl anchor``: fix the Merkle roots of new records on the chain."""

import argparse
import re
import sys
import time

from flower_ppfl.audit import anchor
from flower_ppfl.audit.anchoring import HOUR, own_account
from flower_ppfl.audit.batches import half_written
from flower_ppfl.audit.periods import Span
from flower_ppfl.audit.stored import annotations
from flower_ppfl.audit.verdict import contents
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.errors import ChainError
from flower_ppfl.cli.chain_option import add_chain_option
from flower_ppfl.cli.record_options import add_store_options
from flower_ppfl.errors import StorageError
from flower_ppfl.records import open_store
from flower_ppfl.records.names import counted

_UNITS = {"": 1, "s": 1, "m": 60, "h": HOUR, "d": 24 * HOUR}
_MOST_LISTED = 24
_POLL_SECONDS = 60


def configure(parser: argparse.ArgumentParser) -> None:
    add_store_options(parser)
    add_chain_option(parser)
    add = parser.add_argument
    add("--period", type=_seconds, default=HOUR, help="like 90s, 15m, 1h or 1d (default: 1h)")
    add("--watch", action="store_true", help="keep running, and anchor each period when it ends")
    add("--new-store", action="store_true", help="begin a further store of this node")
    add("--many-roots", action="store_true", help="send over 1,000 roots to a shared chain")


def run(args: argparse.Namespace) -> int:
    if not args.watch:
        if not _anchor(args):
            print("Nothing new to anchor.")
        with open_store(args.node, args.db) as store, store.reading() as connection:
            if waiting := half_written(connection):
                print(
                    f"Left out {counted(waiting, 'record')} whose line may be half written. "
                    "Ingest the file again when it has grown, or with --finished."
                )
        return 0
    print("Anchoring each period when it ends. Stop with Ctrl-C.", flush=True)
    poll = min(args.period, _POLL_SECONDS)
    while True:
        try:
            _anchor(args)
        except (ChainError, StorageError) as error:
            print(f"flower-ppfl anchor: {error} Trying again in {poll} s.", file=sys.stderr)
        time.sleep(poll - time.time() % poll)


def _anchor(args: argparse.Namespace) -> bool:
    added = anchor(
        args.node,
        args.db,
        period=args.period,
        chain=args.chain and open_chain(args.chain),
        ended_only=args.watch,
        new_store=args.new_store,
        many_roots=args.many_roots,
    )
    if not added:
        return False
    with open_store(args.node, args.db) as store, store.reading() as connection:
        labels, voids = annotations(connection, {one.root for one in added})
    for one in added if len(added) <= _MOST_LISTED else ():
        later = labels[one.root], voids[one.root]
        held = contents(one.count - sum(later), *later)
        print(f"{Span.of(one)}  0x{one.root.hex()}  {held}")
    later = labels.total(), voids.total()
    records = contents(sum(one.count for one in added) - sum(later), *later)
    address = own_account(args.node).address
    print(f"Anchored {records} under {counted(len(added), 'root')}, as {address}.", flush=True)
    return True


def _seconds(text: str) -> int:
    found = re.fullmatch(r"([1-9]\d{0,8})([smhd]?)", text)
    if found is None:
        raise argparse.ArgumentTypeError("write a period like 90s, 15m, 1h or 1d")
    return int(found[1]) * _UNITS[found[2]]
