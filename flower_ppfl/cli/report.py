"""``flower-ppfl report``: a run as one HTML page."""

import argparse
from pathlib import Path

from flower_ppfl.cli.chain_option import add_chain_option
from flower_ppfl.core import storage
from flower_ppfl.detection.centre import default_roster
from flower_ppfl.report.page import find_run, render


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", type=int, metavar="ID", help="a run's id (default: the newest)")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the page (default: report-ID.html, here)"
    )
    parser.add_argument(
        "--roster",
        type=Path,
        metavar="FILE",
        help="names for the nodes (default: the roster of the centre on this machine, if any)",
    )
    add_chain_option(parser)


def run(args: argparse.Namespace) -> int:
    journal = find_run(args.run)
    roster = args.roster or (default_roster() if default_roster().exists() else None)
    page = render(journal, roster=roster, chain=args.chain)
    out = (args.out or Path(f"report-{journal.run_id}.html")).absolute()
    with storage.atomic_file(out) as file:
        file.write(page.encode())
    print(out)
    return 0
