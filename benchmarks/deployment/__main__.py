"""Time rounds on the deployment example's federation: python -m benchmarks.deployment"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "examples" / "deployment"))

from federation import Federation, FederationError  # noqa: E402

SCHEMES = ["FedAvg", "SecAgg+", "flower-ppfl", "flower-ppfl, every-round"]


def measure(
    federation: Federation, scheme: str, parameters: int, args: argparse.Namespace
) -> tuple[list[float], float]:
    """Return the seconds of each steady round, and of the whole run."""
    nodes, rounds = args.nodes, args.rounds
    output = federation.folder / f"{scheme}-{parameters}.json"
    settings = {
        "parameters": parameters,
        "nodes": nodes,
        "rounds": rounds,
        "evaluate": args.evaluate,
    }
    run_id = federation.submit(HERE / "app", {"scheme": scheme, "output": str(output), **settings})
    # Asking the SuperLink for the status starts a process, which would take CPU from the run.
    federation.wait_until(output.exists, f"{scheme} to finish", seconds=180 * rounds)
    federation.wait_for_run(run_id)
    times = json.loads(output.read_text())
    if times["cohorts"] != [nodes] * rounds or times["evaluations"] != rounds * args.evaluate:
        raise FederationError(f"{scheme} lost nodes or rounds:\n{federation.run_log(run_id)}")
    # Ours leaves an evaluation to the next round, so its first round would look too short.
    return times["rounds"][1:], times["run"]


@contextmanager
def running_federation(nodes: int) -> Iterator[Federation]:
    with tempfile.TemporaryDirectory() as folder, Federation(Path(folder)) as federation:
        federation.start_superlink()
        for number in range(nodes):
            federation.start_node(f"node-{number}", {"partition-id": number})
        federation.wait_for_nodes(nodes)
        yield federation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, nargs="+", default=[62_000, 11_700_000])
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5, help="the first and last are not timed")
    parser.add_argument("--repeats", type=int, default=1, help="each has a new federation")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--evaluate", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if args.rounds < 3 or args.repeats < 1:
        parser.error("--rounds must be at least 3, and --repeats at least 1")
    cases = [(parameters, scheme) for parameters in args.parameters for scheme in args.schemes]
    runs: dict[tuple[int, str], list[tuple[list[float], float]]] = {case: [] for case in cases}
    # How the nodes' polls line up moves a round by seconds, and changes only slowly.
    for _ in range(args.repeats):
        with running_federation(args.nodes) as federation:
            for parameters, scheme in cases:
                runs[parameters, scheme].append(measure(federation, scheme, parameters, args))
                print(parameters, scheme, runs[parameters, scheme][-1], file=sys.stderr)
    print("| Parameters | Scheme | Round, s: mean (range) | Whole run, s |\n|--:|---|--:|--:|")
    for (parameters, scheme), results in runs.items():
        each = [seconds for rounds, _ in results for seconds in rounds]
        print(
            f"| {parameters:,} | {scheme} | {statistics.mean(each):.1f} ({min(each):.1f} to "
            f"{max(each):.1f}) | {statistics.mean(whole for _, whole in results):.0f} |"
        )


if __name__ == "__main__":
    main()
