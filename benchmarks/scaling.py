"""How a real round's cost grows with the model and with the cohort. Linux only.

OMP_NUM_THREADS=1 python benchmarks/scaling.py
"""

import argparse
import logging
import multiprocessing
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

from flower_ppfl.cli import bench_app
from flower_ppfl.cli.bench import count
from flower_ppfl.cli.bench_app import ARRAY_SIZE, STEADY_ROUND, WEIGHT, random_model, random_step
from flower_ppfl.cli.bench_grid import (
    App,
    Cost,
    MeteredGrid,
    mean_cost,
    run_node,
    scratch_run,
)
from flower_ppfl.core import storage
from flower_ppfl.flower_internals import enter_run
from flower_ppfl.flower_records import to_record
from flower_ppfl.strategies import BlindedPaillierServerApp, secure_sum

_APIS = ["message", "older", "every-round", "sum"]
_FEW_NODES = 3
_SMALL_MODEL = 100


def resident_bytes(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def save(path: Path, value: object) -> None:
    with path.open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)  # noqa: S301 - This benchmark has just written it.


def answer_from_file(path: Path) -> None:
    enter_run(MeteredGrid.run.run_id)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    forget_peak()
    idle = resident_bytes("VmRSS")
    reply, cost = run_node(*load(path))
    cost.peak_bytes = resident_bytes("VmHWM") - idle
    save(path, (reply, cost))


class ColdGrid(MeteredGrid):
    """A deployed node is a new process for each message. Peaks are rises in resident memory."""

    def __init__(self, app: App, nodes: int) -> None:
        super().__init__(app, nodes)
        forget_peak()
        self._idle = resident_bytes("VmRSS")

    def handle(self, message: Message) -> tuple[Message, Cost]:
        # Unlike a pipe, a file takes the message without a copy in this process.
        save(path := storage.home() / "message", (self.app, message))
        process = multiprocessing.get_context("forkserver").Process(
            target=answer_from_file, args=(path,)
        )
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit("A node's process failed.")
        return cast(tuple[Message, Cost], load(path))

    def peak_bytes(self) -> int:
        peak = resident_bytes("VmHWM") - self._idle
        forget_peak()
        return peak


class OlderClient(NumPyClient):
    def fit(self, parameters: Any, config: Any) -> Any:
        for index, array in enumerate(parameters):
            parameters[index] = random_step("", array)
        return parameters, WEIGHT, {}


def older_app(message: Message, context: Context) -> Message:
    return ClientApp(client_fn=lambda context: OlderClient().to_client())(message, context)


def summing_app(size: int, array_size: int, message: Message, _: Context) -> Message:
    content = RecordDict({"arrays": to_record(random_model(size, array_size))})
    return Message(content, reply_to=message)


def play_older(grid: MeteredGrid, initial: ArrayRecord) -> None:
    parameters = Parameters([array.data for array in initial.values()], "numpy.ndarray")
    strategy = FedAvg(fraction_evaluate=0, initial_parameters=parameters)
    parts = ServerAppComponents(strategy=strategy, config=ServerConfig(STEADY_ROUND))
    context = Context(grid.run.run_id, 0, {}, RecordDict(), {})
    BlindedPaillierServerApp(lambda _: parts)(cast(Any, grid), context)


def play_sum(grid: MeteredGrid) -> None:
    messages = [Message(RecordDict(), node_id, "query") for node_id in grid.get_node_ids()]
    secure_sum(cast(Any, grid), messages)


def measure(
    make_grid: Callable[[App, int], MeteredGrid], api: str, size: int, array_size: int, nodes: int
) -> MeteredGrid:
    with scratch_run():
        if api == "sum":
            play_sum(grid := make_grid(partial(summing_app, size, array_size), nodes))
        elif api == "older":
            play_older(
                grid := make_grid(older_app, nodes), to_record(random_model(size, array_size))
            )
        else:
            grid = make_grid(bench_app.make_app(), nodes)
            reveal = "every-round" if api == "every-round" else "never"
            bench_app.play(grid, to_record(random_model(size, array_size)), reveal=reveal)
    return grid


def report(grid: MeteredGrid, api: str, size: int, array_size: int) -> None:
    for number in sorted({1, max(grid.rounds)}):
        costs = grid.rounds[number]
        node, server = mean_cost(costs.nodes.values()), costs.server
        cells = [api, f"{size:,}", f"{-(-size // array_size):,}", f"{len(costs.nodes):,}", number]
        cells += [f"{party.cpu_seconds:.3f}" for party in (node, server)]
        cells += [f"{node.sent_bytes / size:.2f}"]
        cells += [
            f"{party.peak_bytes / 1e6:,.0f} ({party.peak_bytes / (4 * size):.1f})"
            if party.peak_bytes
            else ""
            for party in (node, server)
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how a round's cost grows.")
    parser.add_argument("--parameters", type=count, nargs="*", default=[10**6, 10**7, 10**8])
    parser.add_argument("--nodes", type=count, nargs="*", default=[10, 100, 1000])
    parser.add_argument("--array-size", type=count, default=ARRAY_SIZE)
    parser.add_argument("--api", nargs="+", choices=_APIS, default=["message"])
    args = parser.parse_args()
    print(
        "| API | Parameters | Arrays | Nodes | Round | Node CPU, s | Server CPU, s "
        "| Upload, bytes a parameter | Node peak, MB (models) | Server peak, MB (models) |\n"
        f"|---|{'--:|' * 9}"
    )
    cases: list[tuple[type[MeteredGrid], int, int]]
    cases = [(ColdGrid, size, _FEW_NODES) for size in args.parameters]
    cases += [(MeteredGrid, _SMALL_MODEL, nodes) for nodes in args.nodes]
    for make_grid, size, nodes in cases:
        for api in args.api:
            report(
                measure(make_grid, api, size, args.array_size, nodes), api, size, args.array_size
            )


if __name__ == "__main__":
    main()
