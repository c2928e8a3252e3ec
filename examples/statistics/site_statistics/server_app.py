"""The server asks every site the same question, and reads only the sum of the answers."""

import itertools
import time
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from flower_ppfl.strategies import secure_sum

EDGES = [40, 50, 60, 70, 80, 90]

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    for _ in range(60):  # Nodes take a moment to connect.
        if len(node_ids := list(grid.get_node_ids())) >= int(context.run_config["num-sites"]):
            break
        time.sleep(1)

    def sums_about(centre: float) -> Any:
        question = RecordDict({"config": ConfigRecord({"bin-edges": EDGES, "centre": centre})})
        messages = [Message(question, node_id, "query") for node_id in node_ids]
        return secure_sum(grid, messages)["temperature"]

    total = sums_about(0.0)
    mean = total["sum"] / total["count"]
    # A sum has 12 digits, and squares of readings far from their centre would use them all up.
    centred = sums_about(mean)
    variance = centred["sum-of-squares"] / centred["count"]
    print(f"{total['count']} readings, with mean {mean:.2f} and variance {variance:.4g}")
    for (low, high), count in zip(itertools.pairwise(EDGES), total["histogram"], strict=True):
        print(f"{low} to {high}: {count}")
