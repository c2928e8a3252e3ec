"""Options that several subcommands share."""

import argparse
from pathlib import Path

from flower_ppfl.core import storage


def add_node_option(parser: argparse.ArgumentParser) -> None:
    """Add ``--node``, which leaves the node's folder in ``args.node``."""
    parser.add_argument(
        "--node",
        type=node_folder,
        default=storage.node_folder({}),
        metavar="FOLDER|ID",
        help="the node's ppfl-home, or its partition-id (default: the node that has neither)",
    )


def node_folder(text: str) -> Path:
    return storage.node_folder({"partition-id" if text.isdecimal() else "ppfl-home": text})
