"""``flower-ppfl detect``: find faults in fresh readings, once or as they are written."""

import argparse
import csv
import pkgutil
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from flower_ppfl.cli.record_options import (
    add_read_options,
    add_store_options,
    iso_time,
    read_options,
)
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.models import FILE_NAME
from flower_ppfl.core.state.saved_models import find_model
from flower_ppfl.detection.alarms import AlarmOptions, normal_classes
from flower_ppfl.detection.announcer import Announcer, note
from flower_ppfl.detection.centre import Centre, centre_folder
from flower_ppfl.detection.healthy import Healthy, HealthyFile, HealthyRange, with_signals
from flower_ppfl.detection.plant import Plant
from flower_ppfl.detection.runs import Sealer, WatchOptions, read_once, watch
from flower_ppfl.detection.trust import doubts
from flower_ppfl.errors import ConfigError, PpflError, StorageError
from flower_ppfl.records import Factory, ReadOptions, load_factory
from flower_ppfl.records.factory import node_factory
from flower_ppfl.records.inputs import fresh_options
from flower_ppfl.records.names import checked_name, listed

if TYPE_CHECKING:
    import torch

    from flower_ppfl.detection.classifier import Classifier


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="PATH", help="fresh readings; with --watch, also a folder")
    add_store_options(parser)
    add("--config", type=Path, metavar="FILE", help="the factory's config (default: the node's)")
    add("--json", action="store_true", help="print each event as a line of JSON")
    add(
        "--exit-on-alarm",
        action="store_true",
        help="exit with 1 for a machine, or else 3 for a sensor; --watch stops at the first",
    )

    add = parser.add_argument_group("a baseline, which needs no model and no config").add_argument
    add("--baseline", type=Path, metavar="HEALTHY", help="a file of the machine's healthy readings")
    add("--baseline-from", type=iso_time, metavar="TIME", help="or its stored records from then")
    add("--baseline-until", type=iso_time, metavar="TIME", help="to before then")
    add(
        "--signals",
        type=lambda text: next(csv.reader(text.splitlines(), skipinitialspace=True), []),
        metavar="A,B",
        help="the columns to judge (default: the config's devices, or all that hold numbers)",
    )

    add = parser.add_argument_group("a model").add_argument
    add("--model", type=Path, metavar="FILE", help="a saved model (default: the node's newest)")
    add(
        "--network",
        metavar="MODULE:NAME",
        help="the class or function that builds your PyTorch module, if you trained your own",
    )
    add(
        "--allow-poor-model",
        action="store_true",
        help="use a model that was evaluated as no better than guessing",
    )

    add = parser.add_argument_group("alarms").add_argument
    add(
        "--normal",
        action="append",
        metavar="CLASS",
        help="a class that is no fault; may be repeated (default: normal, healthy, ok, good, none, "
        "false or 0, or else the first)",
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
        help="the report; with --watch or --machine-column, their folder (default: detections/)",
    )
    add_read_options(parser, storing=False)


def run(args: argparse.Namespace) -> int:
    if not args.watch and (args.file.is_dir() or args.pattern or args.skip_old):
        raise ConfigError(
            "A folder, --pattern and --skip-old need --watch. Add it, or name a file."
        )
    factory, given = _factory(args)
    options = fresh_options(factory, given)
    several = bool(options.machine_column and not options.machine)
    sealer = _sealer(args, into_folder=args.watch or several)
    alarms = AlarmOptions(
        normal=args.normal or (), persist=args.persist, stuck=args.stuck, steady=args.steady or ()
    )
    healthy = _healthy(args, factory, options)
    classifier = _model_if_any(args, factory, alarms) if healthy else _model(args, factory, alarms)
    plant = Plant(factory, alarms, classifier, healthy)
    if not several:
        plant.detector(options.machine or "")  # A bad baseline is refused before any file comes.
    announcer = Announcer(
        as_json=args.json,
        only_path=sealer is not None and not args.watch,
        name_files=args.file.is_dir(),
    )
    if args.watch:
        settings = WatchOptions(args.pattern, args.silence, args.skip_old, args.exit_on_alarm)
        watch(args.file, plant, options, settings, announcer, sealer)
    else:
        read_once(args.file, plant, options, announcer, sealer)
    return announcer.status if args.exit_on_alarm else 0


def _factory(args: argparse.Namespace) -> tuple[Factory, ReadOptions]:
    """Return the config, or the one that a baseline's file implies, and the reading options."""
    options = read_options(args)
    if options.machine:
        options = replace(options, machine=checked_name(options.machine, "machine name"))
    if args.signals and (not args.baseline or args.model or args.network):
        raise ConfigError("--signals is for --baseline without a model. Leave it out.")
    factory = load_factory(args.config) if args.config else node_factory(args.node)
    if args.baseline and (args.signals or not factory.devices):
        return with_signals(factory, args.baseline, options), options
    if not factory.devices:
        raise ConfigError(
            f"There is no factory config with devices at {args.config or args.node}. Write one "
            "there, or give a file of healthy readings with --baseline, which needs none."
        )
    return factory, options


def _healthy(args: argparse.Namespace, factory: Factory, options: ReadOptions) -> Healthy | None:
    ends = [end for end in (args.baseline_from, args.baseline_until) if end]
    if not args.baseline and not ends:
        return None
    if len(ends) != (0 if args.baseline else 2):
        raise ConfigError("Give either --baseline, or both --baseline-from and --baseline-until.")
    if args.file.is_dir() and not (options.machine or options.machine_column):
        raise ConfigError(
            "A baseline is one machine's, and nothing says whose this folder's files are. Give "
            "--machine if all are one machine's, or --machine-column, or watch one file."
        )
    if args.baseline:
        return HealthyFile(args.baseline, factory, options)
    start, end = (end.replace(tzinfo=end.tzinfo or options.timezone) for end in ends)
    return HealthyRange(args.node, factory, start, end, args.db)


def _model_if_any(
    args: argparse.Namespace, factory: Factory, alarms: AlarmOptions
) -> "Classifier | None":
    """Beside a baseline, a model that nobody asked for must not stop the detector."""
    if args.model or args.network:
        return _model(args, factory, alarms)
    if args.signals or not any(args.node.rglob(FILE_NAME)):
        return None
    try:
        return _model(args, factory, alarms)
    except (PpflError, ModuleNotFoundError) as error:
        note(f"Going by the baseline alone, as the node's model cannot be used: {error}")
        return None


def _model(args: argparse.Namespace, factory: Factory, alarms: AlarmOptions) -> "Classifier":
    try:
        saved = find_model((args.model or args.node).expanduser())
    except StorageError as error:
        if args.baseline or args.baseline_from:
            raise
        raise StorageError(f"{error} A --baseline of healthy readings needs no model.") from None
    from flower_ppfl.detection.classifier import Classifier  # A baseline needs no PyTorch.

    classifier = Classifier(factory, saved.path, _build(args.network) if args.network else None)
    for doubt in doubts(
        saved, factory, classifier.unseen_classes(), allow_poor=args.allow_poor_model
    ):
        note(doubt)
    note(f"Any class but {listed(normal_classes(factory, alarms))} is a fault.")
    return classifier


def _sealer(args: argparse.Namespace, *, into_folder: bool) -> Sealer | None:
    if not args.centre and not centre_folder().is_dir():
        if args.out:
            raise ConfigError(
                "There is no centre to seal a report to. Run `flower-ppfl centre key` at the "
                "centre, and pass what it prints as --centre. Or leave out --out."
            )
        return None
    if args.out and args.out.exists() and not (into_folder and args.out.is_dir()):
        raise ConfigError(f"{args.out} exists already. Choose another --out.")

    def next_path() -> Path:
        if args.out and not into_folder:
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


def _build(name: str) -> "torch.nn.Module":
    import torch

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
