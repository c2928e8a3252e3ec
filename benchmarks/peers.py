"""Compare one round's cost with the peers', in one run.

pip install sf-heu fate-utils tenseal   # each is optional
OMP_NUM_THREADS=1 python benchmarks/peers.py
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peers_flower
import peers_ours
import peers_schemes
from peers_schemes import NODES, Outcome, checked_error

from flower_ppfl.cli.bench import count
from flower_ppfl.cli.bench_app import random_model
from flower_ppfl.core.ciphers.layout import Arrays

PAILLIER, HYBRID = "flower-ppfl, Paillier", "flower-ppfl, hybrid"


@dataclass(frozen=True)
class Scheme:
    name: str
    run: Callable[[Arrays], Outcome]
    module: str = "flower_ppfl"
    # A scheme that is too slow for the whole model runs on this many values, and is scaled up.
    sample: int = sys.maxsize


SCHEMES = [
    Scheme("FedAvg, unprotected", peers_flower.plain),
    Scheme("SecAgg+, 3 shares", partial(peers_flower.secaggplus, 3)),
    Scheme("SecAgg+, 5 shares", partial(peers_flower.secaggplus, 5)),
    Scheme(HYBRID, partial(peers_ours.ours, "hybrid")),
    Scheme("TenSEAL CKKS", peers_schemes.tenseal_ckks, "tenseal"),
    Scheme(PAILLIER, partial(peers_ours.ours, "paillier"), sample=24_604),
    Scheme("HEU ZPaillier, packed", peers_schemes.heu_packed, "heu", sample=24_604),
    Scheme("phe, packed", peers_schemes.phe_packed, sample=1800),
    Scheme("FATE Paillier, packed", peers_schemes.fate_packed, "fate_utils", sample=1800),
    Scheme("phe, value by value", peers_schemes.phe_by_value, sample=50),
]


@dataclass(frozen=True)
class Figures:
    """A run's costs for each parameter, and its largest error."""

    node: float
    server: float
    upload: float
    error: float


def measure(scheme: Scheme, parameters: int) -> Figures:
    model = random_model(parameters)
    outcome = scheme.run(model)
    costs = outcome.node_seconds, outcome.server_seconds, outcome.upload_bytes
    node, server, upload = (cost / parameters for cost in costs)
    return Figures(node, server, upload, checked_error(outcome, model))


def compare(schemes: list[Scheme], sizes: list[int], repeats: int) -> dict[str, list[Figures]]:
    """Return each scheme's figures at each size, from the repeat that cost a node least."""
    runs: dict[tuple[Scheme, int], list[Figures]] = {
        (scheme, min(size, scheme.sample)): [] for scheme in schemes for size in sizes
    }
    # Taking turns spreads a busy spell of the machine over all the schemes.
    for repeat in range(repeats):
        for (scheme, parameters), figures in runs.items():
            print(f"{repeat + 1}/{repeats}: {scheme.name}, {parameters:,}", file=sys.stderr)
            figures.append(measure(scheme, parameters))
    return {
        scheme.name: [
            min(runs[scheme, min(size, scheme.sample)], key=lambda figures: figures.node)
            for size in sizes
        ]
        for scheme in schemes
    }


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def print_table(schemes: list[Scheme], sizes: list[int], results: dict[str, list[Figures]]) -> None:
    headings = [f"Node CPU, {size:,} (s)" for size in sizes]
    headings += [f"Server CPU, {sizes[-1]:,} (s)", "Upload (bytes a parameter)", "Largest error"]
    print(f"| Scheme | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    for scheme in schemes:
        figures = results[scheme.name]
        times = [(each.node, size) for each, size in zip(figures, sizes, strict=True)]
        cells = [
            number(seconds * size) + ("†" if size > scheme.sample else "")
            for seconds, size in [*times, (figures[-1].server, sizes[-1])]
        ]
        cells += [f"{figures[-1].upload:.2f}", f"{figures[-1].error:.0e}"]
        print(f"| {scheme.name} | {' | '.join(cells)} |")
    print(f"\n{NODES} nodes. † Scaled up from fewer values.")
    for ours, index in ((PAILLIER, 0), (HYBRID, -1)):
        if ours not in results:
            continue
        print(f"\nA node's CPU time at {sizes[index]:,} parameters, as a multiple of {ours}:")
        for name, figures in results.items():
            print(f"  {name:24}{number(figures[index].node / results[ours][index].node):>10}")


def plot(sizes: list[int], results: dict[str, list[Figures]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    colours = ["#1f6fb2" if name in (PAILLIER, HYBRID) else "#8a9199" for name in results]
    panels = figure.subplots(1, len(sizes), sharey=True, squeeze=False)[0]
    for index, (axes, size) in enumerate(zip(panels, sizes, strict=True)):
        seconds = [figures[index].node * size for figures in results.values()]
        # Dots, not bars: on a logarithmic axis a bar's length would mean nothing.
        axes.scatter(seconds, list(results), c=colours, s=50, zorder=2)
        for row, value in enumerate(seconds):
            axes.annotate(
                number(value), (value, row), (7, 0), textcoords="offset points", va="center"
            )
        axes.set(xscale="log", xlim=(min(seconds) / 3, max(seconds) * 40))
        axes.set(title=f"{size:,} parameters", xlabel="A node's CPU seconds for one round")
        axes.grid(axis="x", color="#e8e8e8")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare one round's cost with the peers'.")
    parser.add_argument("--parameters", type=count, nargs="+", default=[24_604, 11_700_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the schemes' names")
    parser.add_argument("--plot", type=Path, help="write a plot to this file; needs matplotlib")
    args = parser.parse_args()
    if min(args.repeats, *args.parameters) < 1:
        parser.error("--parameters and --repeats must be at least 1")
    wanted = [scheme for scheme in SCHEMES if any(part in scheme.name for part in args.only)]
    schemes = [scheme for scheme in wanted if importlib.util.find_spec(scheme.module)]
    sizes = sorted(args.parameters)
    results = compare(schemes, sizes, args.repeats)
    print_table(schemes, sizes, results)
    if missing := [scheme.name for scheme in wanted if scheme not in schemes]:
        print(f"\nNot installed: {'; '.join(missing)}. Run: pip install sf-heu fate-utils tenseal")
    if args.plot:
        plot(sizes, results, args.plot)


if __name__ == "__main__":
    main()
