"""``flower-ppfl export``: write records, or the proof of one, for an auditor."""

import argparse
from datetime import datetime
from pathlib import Path

from flower_ppfl.audit import export, prove
from flower_ppfl.audit.verdict import contents
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.cli.chain_option import add_chain_option
from flower_ppfl.cli.record_options import add_range_options, add_store_options, iso_time
from flower_ppfl.errors import ConfigError
from flower_ppfl.records.names import counted


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="FILE.csv, or FILE.json with --prove")
    add_range_options(parser)
    add("--prove", type=_record, metavar="TIME|ID", help="write this one record, with its proof")
    add("--machine", metavar="NAME", help="the machine of the record to prove")
    add("--device", metavar="NAME", help="the device of the record to prove")
    add_store_options(parser)
    add_chain_option(parser)


def run(args: argparse.Namespace) -> int:
    proving = args.prove is not None
    if proving != (args.file.suffix.lower() == ".json"):
        raise ConfigError("Write records to FILE.csv, or one record to FILE.json with --prove.")
    if (args.start or args.end) if proving else (args.device or args.machine):
        raise ConfigError("--machine and --device go with --prove; --from and --until without it.")
    chain = args.chain and open_chain(args.chain)
    if proving:
        prove(
            args.node,
            args.file,
            args.prove,
            args.db,
            machine=args.machine,
            device=args.device,
            chain=chain,
        )
        print(f"Wrote one record and its proof to {args.file}.")
        return 0
    result = export(args.node, args.file, args.db, start=args.start, end=args.end, chain=chain)
    held = contents(result.records, result.labels, result.voids)
    print(f"Wrote {held} to {args.file}: all of {result.span}.")
    if result.test_records:
        print(
            f"It includes {counted(result.test_records, 'raw test record')}, without noise. "
            "A period is exported whole; to avoid them, choose others with --from and --until."
        )
    if result.unanchored:
        print(f"Left out {result.unanchored:,} not anchored yet. Run flower-ppfl anchor first.")
    return 0


def _record(text: str) -> int | datetime:
    return int(text) if text.isdecimal() and len(text) < 19 else iso_time(text)
