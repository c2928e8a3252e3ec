"""``flower-ppfl demo``: the whole system on one machine."""

import argparse
import json
import logging
import os
import platform
import shlex
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.demo import EPSILON, ROUNDS
from flower_ppfl.errors import ConfigError
from flower_ppfl.logs import logger
from flower_ppfl.noise import Account, Ledger, checks

_MAX_ROUNDS = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "CWRU files are named like normal_0.mat, IR007_0.mat, OR014@6_1.mat and B021_3.mat; give "
        "each of these classes, with the drive-end and fan-end channels. Southeast University "
        "files are named like health_20_0.csv, with inner, outer, ball and comb; they need 1 GB "
        "of memory and --noise dp-sgd or none, and that layout is tested on made-up readings "
        "only. --json gives accuracy (0 to 1), accuracy_by_round, accuracy_alone, "
        "starting_accuracy, epsilon_for_replacing, window, training_records, balances, "
        "edit_caught, detected, seconds, folder and report, with the settings."
    )
    parser.add_argument(
        "--data",
        metavar="DIR|cwru",
        help="a folder of CWRU or Southeast University bearing recordings, or cwru to download "
        "the former (default: simulated signals)",
    )
    parser.add_argument(
        "--noise",
        choices=[*map(str, Account), "none"],
        default="device",
        help="add noise on the devices, to gradients, to whole updates, or nowhere "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--epsilon",
        type=float,
        metavar="E",
        help=f"the noise's budget, for replacing a record (default: {EPSILON:g})",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=ROUNDS,
        metavar="N",
        help="rounds of federated training (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="a new or empty folder for all that the demo makes "
        "(default: a new one in $FLOWER_PPFL_HOME/demos)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print only the results; progress goes to stderr"
    )


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    epsilon = _check(args)

    # These take seconds to load, which --help and a mistyped option should not wait for.
    from flower_ppfl.demo.narrator import Narrator
    from flower_ppfl.demo.oversight import EDITED_STORE, EXPORT, FRESH_READINGS
    from flower_ppfl.demo.scenario import Scenario
    from flower_ppfl.demo.source import open_source
    from flower_ppfl.demo.split import split
    from flower_ppfl.demo.system import run_demo, training_records

    narrator = Narrator(sys.stderr if args.json else sys.stdout)
    source = open_source(args.data, narrator.plain).under(args.noise, epsilon)
    data = split(source)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    home = _move_into(args.out)
    logger.setLevel(logging.WARNING)  # The narrator tells what happens.
    narrator.plain(f"The demo's folder is {home}")
    summary, report = run_demo(Scenario(args.noise, args.rounds, epsilon), source, data, narrator)
    seconds = round(time.monotonic() - started, 1)
    narrator.plain(
        f"\nTogether the factories reached {summary.accuracy:.1%}, and the best of them alone "
        f"{max(summary.accuracy_alone.values()):.1%}. It took {seconds:.0f} s. To look around:\n"
        f"{_path_setting()}"
        f"   export FLOWER_PPFL_HOME={shlex.quote(str(home))}\n"
        "   flower-ppfl rewards\n"
        "   flower-ppfl budget --node 0\n"
        f'   flower-ppfl audit "$FLOWER_PPFL_HOME/{EXPORT}"\n'
        f'   flower-ppfl audit --node 0 --db "$FLOWER_PPFL_HOME/{EDITED_STORE}"\n'
        f'   sealed=$(flower-ppfl detect --node 1 "$FLOWER_PPFL_HOME/{FRESH_READINGS}")\n'
        '   flower-ppfl centre open "$sealed"\n'
        f"\nReport: {report}"
    )
    if args.json:
        extras = {
            "epsilon_for_replacing": _epsilon_for_replacing(),
            "rounds": args.rounds,
            "window": source.window,
            "training_records": training_records(data),
            "seconds": seconds,
            "folder": home,
            "report": report,
        }
        print(json.dumps(asdict(summary) | extras, default=str))
    return 0


def _epsilon_for_replacing() -> float | None:
    """Return the most that any factory's ledger says it has spent, or None without noise."""
    from flower_ppfl.demo.factories import factory_folders

    statements = (
        one for folder in factory_folders().values() for one in Ledger(folder).statements()
    )
    return max((one.lifetime_replacement_epsilon for one in statements), default=None)


def _path_setting() -> str:
    """`make demo` runs us from an environment that the user's shell does not know."""
    scripts = shlex.quote(sysconfig.get_path("scripts"))
    return "" if shutil.which("flower-ppfl") else f'   export PATH={scripts}:"$PATH"\n'


def _check(args: argparse.Namespace) -> float:
    """Refuse options that cannot work, and return epsilon."""
    if os.name != "posix":
        raise ConfigError("The demo needs Linux or macOS. On Windows, run it in WSL.")
    if not find_spec("ray"):
        raise ConfigError(
            "The demo runs on Flower's simulation engine, which needs Ray, and Ray is not "
            'installed. Run: pip install ".[demo]". If that brings no Ray, it has no build for '
            f"Python {platform.python_version()} on {platform.machine()}: use an older Python."
        )
    if not 1 <= args.rounds <= _MAX_ROUNDS:
        raise ConfigError(f"--rounds is {args.rounds}. Give a number from 1 to {_MAX_ROUNDS}.")
    if args.noise == "none" and args.epsilon is not None:
        raise ConfigError("--epsilon has no meaning with --noise none. Leave out one of them.")
    if args.out and args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        raise ConfigError(f"{args.out} is not an empty folder. Give --out a new one.")
    return checks.epsilon(EPSILON if args.epsilon is None else args.epsilon)


def _move_into(folder: Path | None) -> Path:
    """Make the demo's folder this process's home, cut off from the user's own chain and keys."""
    if folder is None:
        demos = storage.private_folder(storage.home() / "demos")
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=demos))
    for name in [name for name in os.environ if name.startswith("FLOWER_PPFL_")]:
        del os.environ[name]
    os.environ["FLOWER_PPFL_HOME"] = str(storage.private_folder(folder.absolute()))
    return storage.home()
