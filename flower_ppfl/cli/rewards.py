"""``flower-ppfl rewards``: balances and contributions, and what can be done with tokens."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import Any

from eth_utils.address import to_checksum_address

from flower_ppfl.chain.accounts import (
    ACCOUNT_FILE,
    Signer,
    address_bytes,
    node_account,
    parse_address,
)
from flower_ppfl.chain.claims import load_receipts
from flower_ppfl.chain.connection import Chain, find_config, open_chain
from flower_ppfl.chain.errors import ChainError, RevertError
from flower_ppfl.chain.keys import KEY_VARIABLE, PASSWORD_VARIABLE, load_keystore
from flower_ppfl.chain.outbox import Outbox
from flower_ppfl.chain.relay import Relay, outbox_path
from flower_ppfl.chain.rewards import to_tokens, to_units
from flower_ppfl.chain.sender import Sender
from flower_ppfl.cli.chain_option import add_action, add_chain_option
from flower_ppfl.cli.options import add_node_option
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--json gives balances (whole tokens, by address); contributions (run_id as a string, "
        "server_round, account, finished, payee, data_size, tokens, latest_root); complete (false "
        "if the chain lacks old logs); and this server's unpaid claims, each with a status: owed, "
        "sent, bad signature or no payout address. settle exits with 1 if something is still "
        "owed, and collect if a claim is refused."
    )
    add_chain_option(parser)
    parser.add_argument("--run", type=_run_id, metavar="ID", help="list this run's rounds only")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(action=_show)
    actions = parser.add_subparsers(metavar="ACTION")

    settle = add_action(actions, "settle", _settle, "send what this server still owes")
    settle.add_argument(
        "--timeout", type=_seconds, default=120, metavar="SECONDS", help="how long to try (120)"
    )
    add_node_option(add_action(actions, "collect", _collect, "present a node's unpaid receipts"))
    transfer = add_action(actions, "transfer", _transfer, "send tokens to an address")
    transfer.add_argument("address", help="who gets them")
    redeem = add_action(actions, "redeem", _redeem, "give up tokens for what was agreed")
    redeem.add_argument("--memo", default="", help="public text, such as an invoice number")
    for spending in (transfer, redeem):
        spending.add_argument("tokens", help="how many, such as 250 or 0.5")
        add_node_option(spending)
        other_key = spending.add_mutually_exclusive_group()
        other_key.add_argument(
            "--keystore",
            type=Path,
            metavar="FILE",
            help=f"spend from this key, not a node's; its password goes in ${PASSWORD_VARIABLE}",
        )
        other_key.add_argument(
            "--machine-key",
            action="store_true",
            help=f"spend from the key in ${KEY_VARIABLE} or the chain config, not a node's",
        )


def run(args: argparse.Namespace) -> int:
    return int(args.action(args) or 0)


def _seconds(text: str) -> float:
    if not 0 <= float(text) < 1e9:
        raise argparse.ArgumentTypeError("give a number of seconds from 0")
    return float(text)


def _run_id(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError("a run id is a whole number below 2^64")
    return int(text)


def _show(args: argparse.Namespace) -> None:
    chain = open_chain(args.chain) if find_config(args.chain) else None
    balances = chain.rewards.balances(_known_payees(chain)) if chain else {}
    entries = [asdict(entry) for entry in chain.rewards.entries(args.run)] if chain else []
    unpaid = _unpaid(chain, args.run, entries) if chain else []
    complete = not chain or chain.rewards.complete
    if args.json:
        for row in (*entries, *unpaid):  # Many readers would round a 64-bit number.
            row["run_id"] = str(row["run_id"])
        document = {"balances": balances, "contributions": entries, "unpaid": unpaid}
        print(json.dumps(document | {"complete": complete}, indent=1, default=_to_json))
        return
    if complete and not (balances or entries or unpaid):
        print("No rewards yet. Give the strategy incentives=ContractRewards(rate=1).")
    _print_table(["Address", "Tokens"], list(balances.items()))
    if chain and not complete:
        rest = to_tokens(chain.rewards.call("totalSupply")) - sum(balances.values())
        others = f" Addresses that are not shown hold {rest:f} tokens." if rest > 0 else ""
        print(f"The chain node lacks old logs, so rounds are missing.{others}\n")
    shown = "run_id", "server_round", "account", "data_size"
    _print_table(
        ["Run", "Round", "Address", "Data size", "Tokens"],
        [
            [*(entry[key] for key in shown), entry["tokens"] if entry["finished"] else "not paid"]
            for entry in entries
        ],
    )
    _print_table(
        ["Run", "Round", "Unpaid claim of", "Data size", "Status"],
        [[*(claim[key] for key in shown), claim["status"]] for claim in unpaid],
    )
    if any(claim["status"] in ("owed", "sent") for claim in unpaid):
        print("To pay what is owed, run: flower-ppfl rewards settle")


def _known_payees(chain: Chain) -> Iterator[str]:
    """Yield the payout addresses that this machine's server and nodes have a record of."""
    if (path := outbox_path(chain)).exists():
        yield from (to_checksum_address(claim.payee) for claim, _ in Outbox(path).claims())
    for folder in (storage.home() / "nodes").glob("*/"):
        yield from (to_checksum_address(receipt.claim.payee) for receipt in load_receipts(folder))


def _unpaid(
    chain: Chain, run_id: int | None, entries: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The chain decides: the outbox has not heard of the blocks since the run ended."""
    path = outbox_path(chain)
    paid = {(e["run_id"], e["server_round"], e["account"]) for e in entries if e["finished"]}
    return [
        {
            "run_id": claim.run_id,
            "server_round": claim.server_round,
            "account": to_checksum_address(claim.account),
            "data_size": claim.data_size,
            "status": status,
        }
        for claim, status in (Outbox(path).claims() if path.exists() else [])
        if status != "final"
        and run_id in (None, claim.run_id)
        and (claim.run_id, claim.server_round, to_checksum_address(claim.account)) not in paid
        and (chain.rewards.complete or not chain.rewards.is_paid(claim))
    ]


def _to_json(value: Decimal | bytes) -> float | str:
    if isinstance(value, bytes):
        return f"0x{value.hex()}"
    return int(value) if value == int(value) else float(value)


def _print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        texts = [[f"{v:f}" if isinstance(v, Decimal) else str(v) for v in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(header, *texts, strict=True)]
        for row in (header, *texts):
            print("  ".join(map(str.ljust, row, widths)).rstrip())
        print()


def _settle(args: argparse.Namespace) -> int:
    chain = open_chain(args.chain) if find_config(args.chain) else None
    if not (chain and outbox_path(chain).exists()):
        print(f"Nothing is owed: no server has offered rewards from {storage.home()}.")
        return 0
    relay = Relay(chain)
    if relay.settle(args.timeout):
        print("Nothing is owed: the chain has every reward.")
        return 0
    backlog = relay.outbox.backlog()
    print(
        f"Rewards still owed: {backlog.claims}, and selections to post: {backlog.selections}. "
        "They are stored, so run this again later.",
        file=sys.stderr,
    )
    return 1


def _collect(args: argparse.Namespace) -> int:
    chain = open_chain(args.chain, create=False)
    sender = chain.sender_for(_node_account(args.node))
    here = chain.chain_id, address_bytes(chain.rewards.address)
    counts = dict.fromkeys(["collected", "already paid", "refused", "for another contract"], 0)
    for receipt in load_receipts(args.node):
        claim = receipt.claim
        if (claim.offer.chain_id, claim.offer.contract) != here:
            counts["for another contract"] += 1
        elif chain.rewards.is_paid(claim):
            counts["already paid"] += 1
        else:
            try:
                signatures = claim.signature, receipt.signature
                chain.rewards.transact(sender, "collect", claim.members(), *signatures)
                counts["collected"] += 1
            except RevertError as error:
                print(f"Run {claim.run_id}, round {claim.server_round}: {error}", file=sys.stderr)
                counts["refused"] += 1
    listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
    print(f"Receipts: {listed or 'none'}.")
    return 1 if counts["refused"] else 0


def _node_account(folder: Path) -> Signer:
    if not (folder / ACCOUNT_FILE).exists():
        raise ConfigError(
            f"No node has earned from {folder}. Choose one with --node: its partition-id, as in "
            "a simulation, or its ppfl-home."
        )
    return node_account(folder, create=False)


def _transfer(args: argparse.Namespace) -> None:
    address = parse_address(args.address)
    tokens, name = _spend(args, lambda units: ("transfer", address, units))
    print(f"Sent {tokens:f} tokens to {address} in transaction {name}.")


def _redeem(args: argparse.Namespace) -> None:
    tokens, name = _spend(args, lambda units: ("redeem", units, args.memo))
    print(f"Redeemed {tokens:f} tokens in transaction {name}.")


def _spend(args: argparse.Namespace, call: Callable[[int], tuple[Any, ...]]) -> tuple[Decimal, str]:
    units = to_units(args.tokens, "The amount")
    chain = open_chain(args.chain, create=False)
    if args.machine_key:
        owner = chain.operator().account
    else:
        owner = load_keystore(args.keystore) if args.keystore else _node_account(args.node)
    held = chain.rewards.call("balanceOf", owner.address)
    if held < units:
        raise ChainError(f"{owner.address} holds only {to_tokens(held):f} tokens.")
    return to_tokens(units), chain.rewards.transact(Sender(chain.node, owner), *call(units))
