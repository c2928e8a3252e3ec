"""The ``flower-ppfl`` command.

Each subcommand is a module here with ``configure(parser)`` and ``run(args) -> int``. Only the
chosen one is imported, so that no command waits for, or needs, another's libraries.
"""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version

from flower_ppfl.errors import PpflError

# Name: (the extra that it needs, summary)
_COMMANDS = {
    "demo": ("demo", "run five factories through the whole system, on this machine"),
    "report": ("demo", "write a run's report as one HTML page"),
    "identity": ("all", "print a node's public identity key"),
    "roster": ("all", "build a roster of identity keys for nodes to pin"),
    "approve": ("all", "approve an app for a node, or list or revoke approvals"),
    "supernode": ("all", "run Flower's SuperNode, for approved apps only"),
    "models": ("all", "list the models that a node has saved"),
    "prune": ("all", "remove the keys, models and checkpoints of old, finished trainings"),
    "ingest": ("records", "store a file of sensor readings, noised on the way in"),
    "label": ("records", "label the stored records of a time range, without changing them"),
    "void": ("records", "take back records that were stored by mistake, on the record"),
    "records": ("records", "show what a node has stored, by device and label"),
    "budget": ("noise", "show the privacy that a node has spent, or start its ledger"),
    "chain": ("chain", "deploy and administer the contracts"),
    "rewards": ("chain", "show balances and contributions, or pay what is owed"),
    "anchor": ("records,chain", "fix the Merkle roots of new records on the chain"),
    "export": ("records,chain", "write records to a CSV file for an auditor"),
    "audit": ("records,chain", "check records against the chain"),
    "detect": ("records,torch", "find faults in new readings and seal the results for the centre"),
    "centre": ("all", "open the factories' sealed detection reports"),
    "bench": ("all", "measure time, traffic and memory for a model size and node count"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. The exit status is 2 when it could not do its job."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="flower-ppfl", description="Private federated learning for Flower."
    )
    parser.add_argument("--version", action="version", version=version("flower-ppfl"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, (_, summary) in _COMMANDS.items()
    }
    if not arguments or arguments[0] not in _COMMANDS:
        parser.parse_args(arguments or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit a Windows pipe.
    name = arguments[0]
    try:
        command = importlib.import_module(f"{__name__}.{name}")
        command.configure(parsers[name])
        return int(command.run(parser.parse_args(arguments)))
    except ModuleNotFoundError as error:
        problem = (
            f"{error.name} is not installed. In a checkout of flower-ppfl, run: "
            f'pip install ".[{_COMMANDS[name][0]}]"'
        )
    except (PpflError, OSError) as error:
        problem = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"flower-ppfl {name}: {problem}", file=sys.stderr)
    return 2
