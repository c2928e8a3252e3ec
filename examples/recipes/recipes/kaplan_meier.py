"""A Kaplan-Meier survival curve from each month's counts, added up over the sites."""

import time

import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from numpy.typing import NDArray

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.strategies import secure_sum

MONTHS = range(1, 13)

client = ClientApp(mods=[BlindedPaillierMod(sums=["query"])])
server = ServerApp()


def load_pumps(site: int) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the month in which each pump was last seen, and whether it failed then."""
    life, watched = np.random.default_rng(site).exponential([[10 + site], [20]], (2, 200))
    return np.ceil(np.minimum(life, watched)), life <= watched


@client.query()
def query(message: Message, context: Context) -> Message:
    last_seen, failed = load_pumps(int(context.node_config["partition-id"]))
    counts = {
        "at-risk": [int(np.sum(last_seen >= month)) for month in MONTHS],
        "failed": [int(np.sum(last_seen[failed] == month)) for month in MONTHS],
    }
    return Message(RecordDict({"counts": MetricRecord(counts)}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    for _ in range(60):  # Nodes take a moment to connect.
        if len(node_ids := list(grid.get_node_ids())) >= int(context.run_config["num-sites"]):
            break
        time.sleep(1)

    counts = secure_sum(grid, [Message(RecordDict(), node, "query") for node in node_ids])["counts"]
    survival = np.cumprod(1 - np.array(counts["failed"]) / np.maximum(counts["at-risk"], 1))
    for month, share in zip(MONTHS, survival, strict=True):
        print(f"Month {month}: {share:.6f} survive")
