"""``flower-ppfl void``: take back the records of a time range, on the record."""

import argparse

from flower_ppfl.cli.record_options import add_choice_options, choice
from flower_ppfl.records import void_records
from flower_ppfl.records.names import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reason", metavar="REASON", help="what was wrong; auditors will see it")
    add_choice_options(parser, "void")


def run(args: argparse.Namespace) -> int:
    done = void_records(args.node, args.reason, **choice(args))
    verb = "Would void" if args.dry_run else "Voided"
    print(f"{verb} {counted(done.records, 'record')} {done.span}.")
    if done.noised:
        print(f"{done.noised:,} of them have noise, so their readings cannot be stored here again.")
    return 0
