"""``flower-ppfl audit``: check an export, a proof or the database against the chain."""

import argparse
import traceback
from pathlib import Path

from flower_ppfl.audit import Verdict, audit_export, audit_proof, audit_store
from flower_ppfl.audit.verdict import contents
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.cli.chain_option import add_chain_option
from flower_ppfl.cli.record_options import add_range_options, add_store_options
from flower_ppfl.errors import ConfigError, PpflError
from flower_ppfl.records.names import counted
from flower_ppfl.records.times import SECOND, format_time


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 intact, 1 changed, added or removed, 2 could not check."
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="an export (default: the database)")
    add("--organisation", metavar="ADDRESS", help="whose records these must be")
    add("--encoding", default="utf-8-sig", help="of an export that was saved again in another")
    add_range_options(parser)
    add_store_options(parser)
    add_chain_option(parser)


def run(args: argparse.Namespace) -> int:
    try:
        verdict = _audit(args)
        _show(verdict)
    except (PpflError, OSError, ModuleNotFoundError):
        raise
    except Exception:  # Python would exit with 1, which here accuses the factory.
        traceback.print_exc()
        return 2
    return verdict.status


def _show(verdict: Verdict) -> None:
    if verdict.status == 0:
        held = contents(verdict.records, verdict.labels, verdict.voids)
        print(
            f"Intact: {held} of {verdict.span}, "
            f"as {verdict.organisation} had anchored them by "
            f"{format_time(verdict.anchored_by * SECOND)} ({counted(verdict.anchors, 'root')})."
        )
    elif verdict.status == 1:
        print(f"NOT INTACT: these differ from what {verdict.organisation} anchored.")
    else:
        print(f"Could not check all the records of {verdict.organisation}.")
    for line in (*verdict.findings, *verdict.doubts, *verdict.notes):
        print(f"  {line}")


def _audit(args: argparse.Namespace) -> Verdict:
    common = {"organisation": args.organisation, "chain": args.chain and open_chain(args.chain)}
    if args.file is None:
        return audit_store(args.node, args.db, start=args.start, end=args.end, **common)
    if args.file.suffix.lower() != ".json":
        return audit_export(
            args.file, start=args.start, end=args.end, encoding=args.encoding, **common
        )
    if args.start or args.end:
        raise ConfigError("A proof covers one record. Leave out --from and --until.")
    return audit_proof(args.file, **common)
