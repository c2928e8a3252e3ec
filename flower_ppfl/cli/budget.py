"""``flower-ppfl budget``: show the privacy that a node has spent."""

import argparse
import json
from dataclasses import asdict
from decimal import ROUND_CEILING, Context

from flower_ppfl.cli.options import add_node_option
from flower_ppfl.core import storage
from flower_ppfl.errors import StorageError
from flower_ppfl.noise import Account, Ledger, Statement


def configure(parser: argparse.ArgumentParser) -> None:
    add_node_option(parser)
    parser.add_argument("--json", action="store_true", help="print the charged accounts as JSON")
    parser.add_argument(
        "--start",
        action="store_true",
        help="confirm that the node has lost no earlier ledger; a node with a cap needs this once",
    )


def run(args: argparse.Namespace) -> int:
    if args.start:
        Ledger(args.node).start()
    if not args.node.is_dir():
        # "Nothing spent" would be a false comfort for a mistyped path.
        nodes = sorted(str(path) for path in (storage.home() / "nodes").glob("*"))
        raise StorageError(
            f"There is no node folder at {args.node}. Name the node with --node"
            + (f"; these exist: {', '.join(nodes)}." if nodes else ".")
        )
    if (args.node / "factory.toml").exists():
        from flower_ppfl.records.release import state_overlap  # It needs the records extra.

        state_overlap(args.node)
    ledger = Ledger(args.node)
    statements = {statement.account: statement for statement in ledger.statements()}
    if args.json:
        print(json.dumps([asdict(statement) for statement in statements.values()], indent=1))
        return 0
    caps = ledger.caps()
    print(f"Privacy spent by the node at {args.node}")
    for account in Account:
        rows = {"protects": account.protects, "but not": account.exposes}
        rows["epsilon for"] = account.neighbours
        rows |= _spending(statements[account]) if account in statements else {"spent": "nothing"}
        if account in caps.epsilons:
            rows["cap"] = f"epsilon {caps.epsilons[account]:g} at delta {caps.delta:g}"
        print(f"\n{account}", *(f"  {name:<15}{text}" for name, text in rows.items()), sep="\n")
    print(
        "\nThe accounts protect different things, so they are never added up."
        "\nRuns without noise are not recorded, and no epsilon covers them."
    )
    return 0


def _spending(statement: Statement) -> dict[str, str]:
    unit = "data set" if statement.account is Account.DEVICE else "training"
    rounds = f", {statement.rounds_used} of {statement.rounds} rounds" if statement.rounds else ""
    rows = {
        f"last {unit}": f"epsilon {_rounded_up(statement.run_epsilon)} of "
        f"{statement.run_budget:g} at delta {statement.run_delta:g}{rounds}",
        "": f"{statement.run}, charged {statement.charged_at}",
        "lifetime": f"epsilon {_rounded_up(statement.lifetime_epsilon)} at delta "
        f"{statement.lifetime_delta:g}, over {statement.runs} {unit}{'s' * (statement.runs != 1)}",
    }
    if statement.account is Account.DP_SGD:
        rows["if replaced"] = (
            f"epsilon {_rounded_up(statement.run_replacement_epsilon)} in the last training, and "
            f"{_rounded_up(statement.lifetime_replacement_epsilon)} in the lifetime"
        )
    if statement.overlap > 1:
        rows["overlap"] = f"these figures cover the {statement.overlap} windows that hold a reading"
    if statement.shared_noise:
        rows["assumes"] = "that other nodes added their shares of the noise"
    return rows


def _rounded_up(epsilon: float) -> str:
    return f"{float(Context(3, ROUND_CEILING).create_decimal(epsilon)):g}"
