import json
import time
from pathlib import Path

import numpy as np
from flwr.app import Context
from flwr.common import Config, Metrics, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from flower_ppfl.strategies import BlindedPaillierWorkflow

app = ServerApp()


def weighted_average(metrics: list[tuple[int, Metrics]]) -> Metrics:
    total = sum(examples * float(m["accuracy"]) for examples, m in metrics)
    return {"accuracy": total / sum(examples for examples, _ in metrics)}


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    nodes, rounds, starts = int(config["nodes"]), int(config["rounds"]), []

    def note_start(server_round: int) -> Config:
        starts.append(time.monotonic())
        return {}

    model = np.random.default_rng(0).random(int(config["parameters"]), np.float32)
    strategy = FedAvg(
        fraction_evaluate=float(config["evaluate"]),
        min_evaluate_clients=nodes,
        min_fit_clients=nodes,
        min_available_clients=nodes,
        initial_parameters=ndarrays_to_parameters([model]),
        on_fit_config_fn=note_start,
        fit_metrics_aggregation_fn=lambda replies: {"nodes": len(replies)},
        evaluate_metrics_aggregation_fn=weighted_average,
    )
    workflows = {
        "FedAvg": None,
        "SecAgg+": SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2),
        "flower-ppfl": BlindedPaillierWorkflow(),
        "flower-ppfl, every-round": BlindedPaillierWorkflow(reveal="every-round"),
    }
    legacy = LegacyContext(context, ServerConfig(rounds), strategy)
    began = time.monotonic()
    DefaultWorkflow(fit_workflow=workflows[str(config["scheme"])])(grid, legacy)
    times = {
        "rounds": np.diff(starts).tolist(),
        "run": time.monotonic() - began,
        "cohorts": [count for _, count in legacy.history.metrics_distributed_fit["nodes"]],
        "evaluations": len(legacy.history.losses_distributed),
    }
    Path(str(config["output"])).write_text(json.dumps(times))
