"""``flower-ppfl models``: list the models that nodes have saved."""

import argparse
import json
import math
from datetime import datetime
from typing import Any

from flower_ppfl.cli.options import node_folder
from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.units import size_text
from flower_ppfl.core.state.models import FILE_NAME
from flower_ppfl.core.state.saved_models import SavedModel, changed
from flower_ppfl.errors import ConfigError, StorageError

_STATES = {True: "final", False: "not final", None: "saved by an older release"}
_METRICS_SHOWN = 6


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The evaluation is what the server reported. A node cannot check it."
    parser.add_argument(
        "--node",
        type=node_folder,
        metavar="FOLDER|ID",
        help="the node's ppfl-home, or its partition-id (default: all in $FLOWER_PPFL_HOME)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every metric")


def run(args: argparse.Namespace) -> int:
    if args.node and not args.node.is_dir():
        raise ConfigError(f"There is no folder {args.node}. Give the node's ppfl-home.")
    nodes = [args.node] if args.node else sorted(storage.home().glob("nodes/*"))
    paths = [path for node in nodes for path in node.glob(f"keys/*/{FILE_NAME}")]
    rows, damage = [], []
    for path in sorted(paths, key=lambda path: changed(path.parent), reverse=True):
        try:
            rows.append(_row(SavedModel.at(path)))
        except StorageError as error:
            damage.append(str(error))
    if args.json:
        print(json.dumps(rows, indent=1))
    else:
        print("\n".join(map(_text, rows)) or "No model is saved here.")
    if damage:
        raise StorageError(" ".join(damage))
    return 0


def _row(model: SavedModel) -> dict[str, Any]:
    when = datetime.fromtimestamp(changed(model.path.parent)).astimezone()
    return {
        "id": model.training,
        "when": when.isoformat(timespec="seconds"),
        "round": model.round,
        "final": model.final,
        "size": model.path.stat().st_size,
        "path": str(model.path),
        "evaluation": {name: _finite(value) for name, value in model.evaluation.items()},
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(row: dict[str, Any]) -> str:
    when = row["when"][:16].replace("T", " ")
    state = f"round {row['round']}, {_STATES[row['final']]}"
    lines = [
        f"{row['id']}  {when}  {state}  {size_text(row['size'])}",
        f"  {row['path']}",
    ]
    # The names come from the server, so they are quoted.
    numbers = [f"{n!r} {v:.6g}" for n, v in row["evaluation"].items() if isinstance(v, float)]
    return "\n".join(lines + [f"  {', '.join(numbers[:_METRICS_SHOWN])}"] * bool(numbers))
