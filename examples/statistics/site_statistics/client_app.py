"""Each site replies with figures that can be added up."""

import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from flower_ppfl.clients import BlindedPaillierMod

app = ClientApp(mods=[BlindedPaillierMod(sums=["query"])])


@app.query()
def query(message: Message, context: Context) -> Message:
    readings = load_temperatures(int(context.node_config["partition-id"]))
    config = message.content.config_records["config"]
    edges, centred = np.array(config["bin-edges"]), readings - np.array(config["centre"])
    figures = {
        "count": len(readings),
        "histogram": np.histogram(readings, edges)[0].tolist(),
        "sum": float(centred.sum()),
        "sum-of-squares": float((centred**2).sum()),
    }
    return Message(RecordDict({"temperature": MetricRecord(figures)}), reply_to=message)


def load_temperatures(site: int) -> NDArray[np.float64]:
    return np.random.default_rng(site).normal(60 + 5 * site, 3, 200 * (site + 1))
