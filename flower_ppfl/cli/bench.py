"""``flower-ppfl bench``: what a round costs on this machine."""

import argparse
import contextlib
import json
import re
import sys
import tracemalloc
from dataclasses import asdict, replace

from flower_ppfl.cli.bench_app import STEADY_ROUND, make_app, play, random_model
from flower_ppfl.cli.bench_grid import Cost, MeteredGrid, Stopwatch, mean_cost, scratch_run
from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.cipher import choose_cipher
from flower_ppfl.core.ciphers.layout import MAX_PARAMETERS
from flower_ppfl.core.ciphers.paillier.keys import require_key_bits
from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.ciphers.units import size_text
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_records import to_record

# Tracing memory slows the work down, so the times are those of one more round.
_TIMED_ROUND = STEADY_ROUND + 1
_QUIET_SECONDS = 10
# A node stores the starting model, the global model and its update.
_DISK_BYTES_PER_PARAMETER = 12


class _BenchGrid(MeteredGrid):
    def __init__(self, nodes: int) -> None:
        super().__init__(make_app(), nodes)
        self._since_start = Stopwatch()

    def begin_round(self, number: int) -> None:
        super().begin_round(number)
        if number == _TIMED_ROUND:
            tracemalloc.stop()
        if number > 1 and self._since_start.read().wall_seconds > _QUIET_SECONDS:
            print(f"Round {number} of {_TIMED_ROUND}...", file=sys.stderr)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parameters",
        type=count,
        default=1_000_000,
        metavar="N",
        help="float32 values in the model, such as 24604 or 11.7M (default: 1M)",
    )
    parser.add_argument("--nodes", type=count, default=10, metavar="N", help="default: 10")
    parser.add_argument("--cipher", choices=["auto", "paillier", "hybrid"], default="auto")
    parser.add_argument("--key-bits", type=int, default=3072, metavar="N", help="default: 3072")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")


def count(text: str) -> int:
    """Read a whole number, written as 24604, 24,604, 65k or 11.7M."""
    exponent = {"k": "e3", "m": "e6"}.get(text[-1:].lower(), "")
    digits = re.sub(r",(?=\d{3}(?!\d))", "", text[:-1] if exponent else text)
    with contextlib.suppress(ValueError):
        if (number := float(digits + exponent)).is_integer():
            return int(number)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 24604 or 11.7M")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.parameters <= MAX_PARAMETERS:
        raise ConfigError(f"--parameters must be from 1 to {MAX_PARAMETERS:,}.")
    if not 2 <= args.nodes <= MAX_NODES:
        raise ConfigError(f"--nodes must be from 2 to {MAX_NODES:,}.")
    require_key_bits(args.key_bits)
    cipher, grid = choose_cipher(args.cipher, args.parameters), _BenchGrid(args.nodes)
    with scratch_run():
        storage.require_room(
            storage.home(), _DISK_BYTES_PER_PARAMETER * args.parameters * args.nodes
        )
        tracemalloc.start()
        try:
            initial = to_record(random_model(args.parameters))
            play(grid, initial, _TIMED_ROUND, cipher=cipher, key_bits=args.key_bits, min_cohort=2)
        finally:
            tracemalloc.stop()
    timed, traced = (_parties(grid, number) for number in (_TIMED_ROUND, STEADY_ROUND))
    costs = {name: replace(timed[name], peak_bytes=traced[name].peak_bytes) for name in timed}
    if args.json:
        settings = {name: getattr(args, name) for name in ("parameters", "nodes", "key_bits")}
        parties = {party: asdict(cost) for party, cost in costs.items()}
        print(json.dumps({**settings, "cipher": cipher, **parties}))
        return 0
    blinders = len(grid.rounds[_TIMED_ROUND].blinders)
    print(
        f"One round of {args.parameters:,} parameters on {args.nodes:,} nodes "
        f"({cipher} cipher, {args.key_bits}-bit key, {blinders} blinders)\n"
    )
    row = "{:8}{:>11}{:>11}{:>11}{:>11}{:>13}".format
    print(row("", "CPU", "wall", "sends", "receives", "peak memory"))
    for party, cost in costs.items():
        sizes = map(size_text, (cost.sent_bytes, cost.received_bytes, cost.peak_bytes))
        print(row(party, f"{cost.cpu_seconds:.3f} s", f"{cost.wall_seconds:.3f} s", *sizes))
    first = mean_cost(grid.rounds[1].nodes.values())
    print(f"\nIn the first round a node sends {size_text(first.sent_bytes)}.")
    print("Training and Flower's transport are not counted, nor are mapped files or GMP's memory.")
    return 0


def _parties(grid: MeteredGrid, number: int) -> dict[str, Cost]:
    costs = grid.rounds[number]
    return {
        "node": mean_cost(costs.nodes.values()),
        "server": costs.server,
        "blinder": mean_cost(costs.blinders.values()),
    }
