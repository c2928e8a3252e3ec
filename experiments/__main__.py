"""Run the experiments, and write a table, a plot and the raw figures of each."""

import argparse
import json
import sys
import time
from pathlib import Path

import torch

from experiments import anchoring, centralised, encrypted, noise, pump, traffic
from experiments.study import Study
from flower_ppfl.demo.source import open_source
from flower_ppfl.demo.split import split
from flower_ppfl.errors import PpflError

_EXPERIMENTS = {
    "centralised": centralised.SHORT_ROUNDS,
    "schedule": centralised.LONG_ROUNDS,
    "encrypted": encrypted.EXPERIMENT,
    "noise": noise.EXPERIMENT,
    "pump": pump.EXPERIMENT,
    "traffic": traffic.EXPERIMENT,
    "anchoring": anchoring.EXPERIMENT,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(_EXPERIMENTS)} (default: all)")
    add("--data", metavar="DIR|cwru", help="as for the demo (default: simulated signals)")
    add("--skab", type=Path, metavar="DIR", help="SKAB's data folder, which pump needs")
    add("--out", type=Path, default=Path("build/experiments"), help="(default: %(default)s)")
    add("--quick", action="store_true", help="a token amount of each, to see that it runs")
    add("--redraw", action="store_true", help="measure nothing; use the figures in --out")
    args = parser.parse_args()
    if unknown := set(args.names) - _EXPERIMENTS.keys():
        parser.error(f"choose among {', '.join(_EXPERIMENTS)}, not {', '.join(sorted(unknown))}")
    if "pump" in args.names and not (args.skab or args.redraw):
        parser.error("pump needs --skab, the data folder of github.com/waico/SKAB")

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # A converged model's gradients would slow each step down.
    args.out.mkdir(parents=True, exist_ok=True)
    study = None
    if not args.redraw:
        source = open_source(args.data, print)
        study = Study(source, split(source), args.quick, args.skab)
    for name in args.names or [name for name in _EXPERIMENTS if args.skab or name != "pump"]:
        figures = args.out / f"{name}.json"
        if study:
            print(f"Measuring {name}", file=sys.stderr)
            started = time.monotonic()
            results = _EXPERIMENTS[name].measure(study)
            data = _EXPERIMENTS[name].data or study.source.description
            data += ", cut short by --quick" if study.quick else ""
            about = {"data": data, "seconds": round(time.monotonic() - started)}
            figures.write_text(json.dumps(about | {"results": results}))
        _present(name, figures)


def _present(name: str, figures: Path) -> None:
    experiment, stored = _EXPERIMENTS[name], json.loads(figures.read_text())
    note = f"Data: {stored['data']}."
    experiment.draw(stored["results"], note, figures.with_suffix(".png"))
    text = f"## {experiment.title}\n\n{note}\n\n{experiment.markdown(stored['results'])}\n"
    figures.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text, flush=True)


if __name__ == "__main__":
    try:
        main()
    except (PpflError, OSError) as error:
        sys.exit(str(error))
