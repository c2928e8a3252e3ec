"""``flower-ppfl chain``: deploy the contracts, connect to them and administer them."""

import argparse
from pathlib import Path

from flower_ppfl.chain.accounts import node_account, parse_address
from flower_ppfl.chain.config import chosen_config
from flower_ppfl.chain.connection import (
    Chain,
    default_config,
    deploy,
    find_config,
    join,
    open_chain,
)
from flower_ppfl.chain.contract import ROLES, Contract
from flower_ppfl.chain.keys import KEY_VARIABLE, PASSWORD_VARIABLE
from flower_ppfl.chain.rewards import NO_CAP, to_tokens
from flower_ppfl.chain.sender import Sender
from flower_ppfl.cli.chain_option import add_action, add_chain_option
from flower_ppfl.cli.options import add_node_option
from flower_ppfl.errors import ConfigError

_ROLES_HELP = (
    "an admin sets roles, caps and rules; a coordinator selects and pays; "
    "a member may anchor while members-only is on"
)


def configure(parser: argparse.ArgumentParser) -> None:
    add_chain_option(parser)
    parser.set_defaults(action=_status)
    actions = parser.add_subparsers(metavar="ACTION")
    add_action(actions, "status", _status, "show the chain in use and its settings (the default)")
    add_node_option(add_action(actions, "address", _address, "print a node's address"))

    new = add_action(actions, "deploy", _deploy, "deploy the contracts and write the config")
    known = add_action(actions, "join", _join, "write a config for another's deployment")
    known.add_argument("address", help="the RewardRegistry's address, which `deploy` printed")
    known.add_argument(
        "--first-block", type=_block, metavar="N", help="as `deploy` printed it (default: search)"
    )
    for action in (new, known):
        action.add_argument(
            "--rpc",
            nargs="+",
            action="extend",
            required=action is known,
            metavar="URL",
            help="JSON-RPC nodes, in order of preference",
        )
        action.add_argument(
            "--keystore",
            type=Path,
            metavar="FILE",
            help=f"the key that pays for gas, with its password in ${PASSWORD_VARIABLE} "
            f"(default: the key in ${KEY_VARIABLE})",
        )
        action.add_argument("--replace", action="store_true", help="overwrite an existing config")

    for name in ("grant", "revoke"):
        action = add_action(actions, name, _change_role, f"{name} a role")
        action.add_argument("role", choices=ROLES, help=_ROLES_HELP)
        action.add_argument("address", help="whose role it is")
        action.set_defaults(function=f"{name}Role")

    cap = add_action(actions, "cap", _cap, "limit the data size that is paid for in a round")
    cap.add_argument("size", type=_size, help='a number of records, or "none"')
    cap.add_argument("address", nargs="?", help="default: all that have no cap of their own")

    rule = add_action(actions, "set", _set, "turn a rule on or off")
    rule.add_argument(
        "rule",
        choices=["anchored-only", "members-only"],
        help="pay for no more records than a node has anchored; let only members anchor",
    )
    rule.add_argument("state", choices=["on", "off"])


def run(args: argparse.Namespace) -> int:
    return int(args.action(args) or 0)


def _size(text: str) -> int:
    if text.lower() == "none":
        return NO_CAP
    if not text.isdecimal() or int(text) > NO_CAP:
        raise argparse.ArgumentTypeError('give a whole number of records, or "none"')
    return int(text)


def _block(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError("give a block number")
    return int(text)


def _status(args: argparse.Namespace) -> None:
    if not find_config(args.chain):
        print("There is no chain yet. The first anchor or reward starts an embedded one.")
        return
    chain = open_chain(args.chain)
    cap = chain.rewards.call("defaultCap")
    head = chain.node.eth.get_block("latest")["number"]
    facts = {
        "Config": chain.path,
        "Chain": f"{chain.chain_id}, at block {head} of {chain.description}",
        "RootRegistry": chain.roots.address,
        "RewardRegistry": chain.rewards.address,
        "First block": chain.rewards.first_block or "not in the config",
        "This machine": _own_key(chain),
        "Tokens held": f"{to_tokens(chain.rewards.call('totalSupply')):f}",
        "Tokens redeemed": f"{to_tokens(chain.rewards.call('totalRedeemed')):f}",
        "Default cap": "none" if cap == NO_CAP else cap,
        "anchored-only": "on" if chain.rewards.call("anchoredOnly") else "off",
        "members-only": "on" if chain.roots.call("membersOnly") else "off",
    }
    for name, value in facts.items():
        print(f"{name:<17}{value}")


def _own_key(chain: Chain) -> str:
    try:
        address = chain.operator().account.address
    except ConfigError as error:
        return f"can only read. {error}"
    roles = [role for role in ("admin", "coordinator") if chain.rewards.has_role(role, address)]
    return f"{address} ({', '.join(roles) or 'no role'})"


def _address(args: argparse.Namespace) -> None:
    print(node_account(args.node).address)


def _deploy(args: argparse.Namespace) -> None:
    if args.rpc:
        args.chain = deploy(args.rpc, args.keystore, _new_config(args)).path
    elif args.keystore or args.replace or args.chain or not open_chain().embedded:
        raise ConfigError("Name the chain to deploy on with --rpc URL.")
    _status(args)


def _join(args: argparse.Namespace) -> None:
    args.chain = join(
        args.address, args.rpc, args.keystore, _new_config(args), args.first_block
    ).path
    _status(args)


def _new_config(args: argparse.Namespace) -> Path:
    path = chosen_config(args.chain) or default_config()
    if path.exists() and not args.replace:
        raise ConfigError(
            f"{path} exists, and says where earlier anchors and rewards are. "
            "Choose another file with --chain, or keep a copy and pass --replace."
        )
    return path


def _change_role(args: argparse.Namespace) -> None:
    address, chain = parse_address(args.address), open_chain(args.chain)
    sender = chain.operator()
    if (args.function, args.role, address) == ("revokeRole", "admin", sender.account.address):
        raise ConfigError("That could leave no admin. Have another admin revoke this key's role.")
    contracts: dict[str, list[Contract]] = {"coordinator": [chain.rewards], "member": [chain.roots]}
    for contract in contracts.get(args.role, [chain.roots, chain.rewards]):
        _change(contract, sender, args.function, ROLES[args.role], address)


def _cap(args: argparse.Namespace) -> None:
    if args.address is None:
        _administer(args, "setDefaultCap", args.size)
    else:
        _administer(args, "setCap", parse_address(args.address), args.size)


def _set(args: argparse.Namespace) -> None:
    function = "setMembersOnly" if args.rule == "members-only" else "setAnchoredOnly"
    _administer(args, function, args.state == "on")


def _administer(args: argparse.Namespace, function: str, *arguments: object) -> None:
    chain = open_chain(args.chain)
    contract = chain.roots if function == "setMembersOnly" else chain.rewards
    _change(contract, chain.operator(), function, *arguments)


def _change(contract: Contract, sender: Sender, function: str, *arguments: object) -> None:
    name = contract.transact(sender, function, *arguments)
    print(f"Changed {contract.name} in transaction {name}.")
