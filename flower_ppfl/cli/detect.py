"""``flower-ppfl detect``: classify fresh readings and seal the findings for the centre."""

import argparse
import pkgutil
import sys
import time
from pathlib import Path

import torch

from flower_ppfl.cli.options import add_node_option
from flower_ppfl.cli.record_options import add_read_options, read_options
from flower_ppfl.core import storage
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.detection.centre import Centre, centre_folder
from flower_ppfl.detection.detector import detect
from flower_ppfl.detection.sealed import seal_report
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import load_factory


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="fresh readings; none is stored")
    add_node_option(parser)
    parser.add_argument(
        "--centre",
        type=_key,
        metavar="KEY",
        help="what `flower-ppfl centre key` printed (default: the centre on this machine)",
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="the factory's config (default: the node's)"
    )
    parser.add_argument(
        "--model", type=Path, metavar="FILE", help="a saved model (default: the node's newest)"
    )
    parser.add_argument(
        "--network",
        metavar="MODULE:NAME",
        help="the class or function that builds your PyTorch module (default: the demo's)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="the report (default: a new file in the node's folder)",
    )
    add_read_options(parser, storing=False)


def run(args: argparse.Namespace) -> int:
    centre_key = args.centre or _local_centre_key()
    out = args.out or args.node / "detections" / f"{time.time_ns()}.sealed"
    if out.exists():
        raise ConfigError(f"{out} exists already. Choose another --out.")
    findings = detect(
        args.file,
        load_factory(args.config or args.node),
        args.model or args.node,
        _build(args.network) if args.network else None,
        read_options(args),
    )
    # A new identity would be on no roster, so the centre would refuse the report.
    sealed = seal_report(findings, load_identity(args.node, create=False), centre_key)
    with storage.atomic_file(out) as file:
        file.write(sealed)
    print(findings.summary(), "The sealed report for the centre:", sep="\n", file=sys.stderr)
    print(out)
    return 0


def _key(text: str) -> bytes:
    try:
        key = bytes.fromhex(text)
    except ValueError:
        key = b""
    if len(key) != 32:
        raise argparse.ArgumentTypeError("expected the 64 hex digits of `flower-ppfl centre key`")
    return key


def _local_centre_key() -> bytes:
    if not centre_folder().is_dir():
        raise ConfigError(
            "There is no centre to seal the report to. Run `flower-ppfl centre key` at the "
            "centre, and pass what it prints as --centre."
        )
    return Centre(centre_folder()).key


def _build(name: str) -> torch.nn.Module:
    sys.path.append(str(Path.cwd()))  # The user's app is seldom installed.
    try:
        network = pkgutil.resolve_name(name)()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"--network {name} cannot be built ({error}). Run this from the app's folder, and "
            "name a class or function that needs no arguments, such as my_app.task:Net."
        ) from error
    if not isinstance(network, torch.nn.Module):
        raise ConfigError(f"--network {name} must return a torch.nn.Module.")
    return network
