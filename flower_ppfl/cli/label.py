"""``flower-ppfl label``: label the stored records of a time range."""

import argparse

from flower_ppfl.cli.record_options import add_choice_options, choice
from flower_ppfl.records import add_label
from flower_ppfl.records.names import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", help="the label: one of the config's classes, if it lists any"
    )
    add_choice_options(parser, "label")


def run(args: argparse.Namespace) -> int:
    done = add_label(args.node, args.name, **choice(args))
    parts = [
        f"{'Would label' if args.dry_run else 'Labelled'} {counted(done.added, 'record')} "
        f"{done.span} as {done.label!r}"
    ]
    if done.replaced:
        parts.append(f"{done.replaced:,} of them had another label")
    if done.unchanged:
        parts.append(f"{done.unchanged:,} had this one already")
    print(f"{'; '.join(parts)}.")
    return 0
