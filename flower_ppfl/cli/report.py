"""``flower-ppfl report``: a run as one HTML page."""

import argparse
from pathlib import Path

from flower_ppfl.cli.chain_option import add_chain_option
from flower_ppfl.core import storage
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
        help="names for the nodes (default: roster.json in $FLOWER_PPFL_HOME, and the centre's)",
    )
    add_chain_option(parser)


def run(args: argparse.Namespace) -> int:
    journal = find_run(args.run)
    page = render(journal, roster=args.roster, chain=args.chain)
    out = (args.out or Path(f"report-{journal.run_id}.html")).absolute()
    with storage.atomic_file(out) as file:
        file.write(page.encode())
    print(out)
    return 0
