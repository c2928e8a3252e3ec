"""``flower-ppfl prune``: remove the keys, models and checkpoints of old, finished trainings."""

import argparse
from datetime import datetime
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.units import size_text
from flower_ppfl.core.state.pruning import stored_trainings
from flower_ppfl.errors import ConfigError, StorageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep", type=int, required=True, metavar="N", help="how many finished trainings stay"
    )
    parser.add_argument(
        "--node",
        type=Path,
        metavar="FOLDER",
        help="prune only this node's folder (default: the server and nodes in $FLOWER_PPFL_HOME)",
    )
    parser.add_argument("--yes", action="store_true", help="remove them; otherwise only list them")


def run(args: argparse.Namespace) -> int:
    if args.keep < 0:
        raise ConfigError(f"--keep is {args.keep}. Give a number of trainings from 0.")
    if args.node and not args.node.is_dir():
        raise ConfigError(f"There is no folder {args.node}. Give the node's ppfl-home.")
    nodes = [args.node] if args.node else sorted(storage.home().glob("nodes/*"))
    finished, unfinished = [], 0
    for training in stored_trainings(args.node or storage.server_folder(), nodes):
        try:
            if training.is_finished:
                finished.append(training)
            else:
                unfinished += 1
        except StorageError as error:
            print(f"Keeping training {training.id}. {error}")
    old = finished[args.keep :]
    for training in old:
        size = size_text(sum(path.stat().st_size for path in training.files))
        print(f"{training.id}  {datetime.fromtimestamp(training.changed):%Y-%m-%d %H:%M}  {size}")
        if training.model or training.checkpoint:
            where = f" To keep it, copy {training.model}." if training.model else ""
            print(
                f"  Warning: unless you saved it elsewhere, this is its model's only copy.{where}"
            )
    kept = f"{len(finished) - len(old)} finished and {unfinished} unfinished trainings stay."
    if not old:
        print(f"There is nothing to remove. {kept}")
    elif args.yes:
        for training in old:
            training.remove()
        print(f"Removed these {len(old)}. {kept}")
    else:
        print(f"Nothing was removed. To remove these {len(old)}, add --yes. {kept}")
    return 0
