"""``flower-ppfl detect``: find faults in fresh readings, once or as they are written."""

import argparse
import pkgutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from flower_ppfl.cli.options import add_node_option
from flower_ppfl.cli.record_options import add_read_options, read_options
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.detection.alarms import AlarmOptions
from flower_ppfl.detection.announcer import Announcer, note
from flower_ppfl.detection.centre import Centre, centre_folder
from flower_ppfl.detection.classifier import Classifier
from flower_ppfl.detection.detector import Detector, normal_classes
from flower_ppfl.detection.runs import Sealer, WatchOptions, read_once, watch
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import load_factory
from flower_ppfl.records.inputs import fresh_options
from flower_ppfl.records.names import listed


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="PATH", help="fresh readings; with --watch, also a folder")
    add_node_option(parser)
    add("--config", type=Path, metavar="FILE", help="the factory's config (default: the node's)")
    add("--model", type=Path, metavar="FILE", help="a saved model (default: the node's newest)")
    add(
        "--network",
        metavar="MODULE:NAME",
        help="the class or function that builds your PyTorch module (default: the demo's)",
    )
    add("--json", action="store_true", help="print each event as a line of JSON")
    add(
        "--exit-on-alarm",
        action="store_true",
        help="exit with 1 for a fault, or else 3 for a sensor; --watch stops at the first",
    )

    add = parser.add_argument_group("alarms").add_argument
    add(
        "--normal",
        action="append",
        metavar="CLASS",
        help='a class that is no fault; may be repeated (default: "normal", "0" or the first)',
    )
    add(
        "--persist",
        type=_at_least(1),
        default=AlarmOptions.persist,
        metavar="N",
        help="records for which a fault must last (default: %(default)s)",
    )
    add(
        "--stuck",
        type=_at_least(0),
        default=AlarmOptions.stuck,
        metavar="N",
        help="records with one value that make a sensor stuck; 0 for never (default: %(default)s)",
    )
    add(
        "--steady",
        action="append",
        metavar="SIGNAL",
        help="a signal that may keep one value, such as a set point; may be repeated",
    )

    add = parser.add_argument_group("watching").add_argument
    add("--watch", action="store_true", help="go on reading as the file or folder grows")
    add("--pattern", metavar="GLOB", help="which of a folder's files to read, such as 'pump*.csv'")
    add("--skip-old", action="store_true", help="leave out alarms that were over before the start")
    add(
        "--silence",
        type=_at_least(0),
        default=WatchOptions.silence,
        metavar="SECONDS",
        help="raise an alarm after so long without a record; 0 for never (default: %(default)s)",
    )

    add = parser.add_argument_group("reports to a centre").add_argument
    add(
        "--centre",
        type=_key,
        metavar="KEY",
        help="what `flower-ppfl centre key` printed (default: the centre on this machine, if any)",
    )
    add(
        "--out",
        type=Path,
        metavar="PATH",
        help="the report, or with --watch their folder (default: detections/ in the node's folder)",
    )
    add_read_options(parser, storing=False)


def run(args: argparse.Namespace) -> int:
    if not args.watch and (args.file.is_dir() or args.pattern or args.skip_old):
        raise ConfigError(
            "A folder, --pattern and --skip-old need --watch. Add it, or name a file."
        )
    factory = load_factory(args.config or args.node)
    sealer = _sealer(args)
    network = _build(args.network) if args.network else None
    classifier = Classifier(factory, args.model or args.node, network)
    alarms = AlarmOptions(
        normal=args.normal or (), persist=args.persist, stuck=args.stuck, steady=args.steady or ()
    )
    options = fresh_options(factory, read_options(args))
    detector = Detector(classifier, alarms)  # It checks the options, before any file has come.
    if not classifier.checked:
        note(
            "This model was saved without its classes, signals, bounds and steps, so the config "
            "cannot be checked against it. Make sure that it is the one from training."
        )
    note(f"Any class but {listed(normal_classes(factory, alarms))} is a fault.")
    announcer = Announcer(
        as_json=args.json,
        only_path=sealer is not None and not args.watch,
        name_files=args.file.is_dir(),
    )
    if args.watch:
        settings = WatchOptions(args.pattern, args.silence, args.skip_old, args.exit_on_alarm)
        watch(
            args.file, partial(Detector, classifier, alarms), options, settings, announcer, sealer
        )
    else:
        read_once(args.file, detector, options, announcer, sealer)
    return announcer.status if args.exit_on_alarm else 0


def _sealer(args: argparse.Namespace) -> Sealer | None:
    if not args.centre and not centre_folder().is_dir():
        if args.out:
            raise ConfigError(
                "There is no centre to seal a report to. Run `flower-ppfl centre key` at the "
                "centre, and pass what it prints as --centre. Or leave out --out."
            )
        return None
    if args.out and args.out.exists() and not (args.watch and args.out.is_dir()):
        raise ConfigError(f"{args.out} exists already. Choose another --out.")

    def next_path() -> Path:
        if args.out and not args.watch:
            return Path(args.out)
        return Path(args.out or args.node / "detections") / f"{time.time_ns()}.sealed"

    # A new identity would be on no roster, so the centre would refuse the report.
    identity = load_identity(args.node, create=False)
    return Sealer(identity, args.centre or Centre(centre_folder()).key, next_path)


def _key(text: str) -> bytes:
    try:
        key = bytes.fromhex(text)
    except ValueError:
        key = b""
    if len(key) != 32:
        raise argparse.ArgumentTypeError("expected the 64 hex digits of `flower-ppfl centre key`")
    return key


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= 10**9:
            raise argparse.ArgumentTypeError(f"expected a number from {least} to a billion")
        return int(text)

    return whole_number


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
