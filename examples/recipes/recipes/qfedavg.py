"""QFedAvg (Li et al., 2020) as FedAvg: by weight h, the mean of w - delta/h is w - Σdelta/Σh."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.strategies import BlindedPaillierStrategy
from recipes.regression import FEATURES, LEARNING_RATE, fit

Q = 0.5  # The higher it is, the more a site with a high loss counts.

client = ClientApp(mods=[BlindedPaillierMod(public=["h"])])
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    [weights] = message.content.array_records["arrays"].to_numpy_ndarrays()
    trained, loss = fit(context, weights)
    loss += 1e-10  # A loss of 0 has no negative power.
    gradient = (weights - trained) / LEARNING_RATE
    delta = loss**Q * gradient
    h = Q * loss ** (Q - 1) * float(gradient @ gradient) + loss**Q / LEARNING_RATE
    arrays, metrics = ArrayRecord([weights - delta / h]), MetricRecord({"h": h})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = BlindedPaillierStrategy(FedAvg(fraction_evaluate=0, weighted_by_key="h"))
    strategy.start(grid, ArrayRecord([np.zeros(FEATURES)]), int(context.run_config["num-rounds"]))
