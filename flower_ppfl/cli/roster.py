"""``flower-ppfl roster``."""

import argparse
import re
from pathlib import Path

from flower_ppfl.core.state.roster import parse_identity, read_roster, write_roster
from flower_ppfl.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It prints the roster. Nodes pin it with ppfl-roster in node config."
    parser.add_argument("file", type=Path, help="the roster to create, change or show")
    parser.add_argument(
        "nodes",
        nargs="*",
        metavar="NAME=KEY",
        help="a node to add, with the key that `flower-ppfl identity` printed there",
    )
    parser.add_argument(
        "--remove", action="append", default=[], metavar="NAME", help="a node to take out"
    )


def run(args: argparse.Namespace) -> int:
    creating = args.nodes and not args.file.exists()
    roster = {} if creating else read_roster(args.file)
    for name in args.remove:
        if name not in roster.values():
            raise ConfigError(f"{args.file} has no node {name!r}. Leave out --remove to list them.")
        roster = {key: other for key, other in roster.items() if other != name}
    for entry in args.nodes:
        name, separator, text = entry.partition("=")
        if not separator or not re.fullmatch(r"[\w.-]+", name):
            raise ConfigError(
                f"{entry!r} is not NAME=KEY. Use letters, digits, dots and dashes in a name."
            )
        key = parse_identity(text)
        if roster.get(key) != name and (key in roster or name in roster.values()):
            raise ConfigError(
                f"The roster already has the name or the key of {name!r}, for another node. "
                f"To replace that one, add --remove {roster.get(key, name)}."
            )
        roster[key] = name
    if args.nodes or args.remove:
        write_roster(args.file, roster)
    for key, name in roster.items():
        print(key.hex(), name)
    return 0
