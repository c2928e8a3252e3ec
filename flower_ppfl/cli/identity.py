"""``flower-ppfl identity``."""

import argparse

from flower_ppfl.cli.options import add_node_option
from flower_ppfl.core.state.identity import load_identity


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A node that has no identity yet gets one."
    add_node_option(parser)


def run(args: argparse.Namespace) -> int:
    print(load_identity(args.node).public.hex())
    return 0
