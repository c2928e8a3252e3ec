"""``flower-ppfl supernode``."""

import argparse
import ipaddress

from filelock import FileLock, Timeout

from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError
from flower_ppfl.logs import logger
from flower_ppfl.supernode import flower_internals
from flower_ppfl.supernode.approvals import Approvals
from flower_ppfl.supernode.check import ApprovalCheck


def configure(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # Every argument is Flower's, --help included.
    parser.add_argument("arguments", nargs=argparse.REMAINDER)


def run(args: argparse.Namespace) -> int:
    flower_internals.require_known_flower()
    options = flower_internals.parse_options(args.arguments)
    _refuse_bypasses(options)
    approvals = Approvals(storage.node_folder(options.node_config))
    count = len(approvals.read())
    flower_home = storage.private_folder(approvals.node / "approved-apps")
    try:
        lock = FileLock(flower_home / ".lock", mode=0o600).acquire(timeout=0)
    except Timeout:
        raise ConfigError(
            f"Another SuperNode uses the folder {approvals.node}. Give each its own ppfl-home or "
            "partition-id in --node-config."
        ) from None
    with lock:
        logger.info("Only approved apps will run. The node in %s has %d.", approvals.node, count)
        flower_internals.run_supernode(args.arguments, ApprovalCheck(approvals), flower_home)
    return 0


def _refuse_bypasses(options: flower_internals.SuperNodeOptions) -> None:
    if options.isolation != "subprocess":
        raise ConfigError(
            "With --isolation process, another program installs the apps, in a folder where an "
            "unapproved one may wait under an approved one's name. Leave the option out."
        )
    if options.installs_dependencies:
        raise ConfigError(
            "With --allow-runtime-dependency-installation, whoever publishes a dependency can "
            "change an app's code after its approval. Leave it out, and install them yourself."
        )
    if not _is_loopback(options.host):
        raise ConfigError(
            "Whoever reaches --host can pose as the app's process, and rewrite the node's config. "
            "Leave the option out, or give a loopback address such as 127.0.0.1."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
