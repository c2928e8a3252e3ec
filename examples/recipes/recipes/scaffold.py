"""SCAFFOLD (Karimireddy et al., 2020), with the control variate as a part of the hidden model."""

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.strategies import BlindedPaillierStrategy
from recipes.regression import FEATURES, LEARNING_RATE, STEPS, fit

client = ClientApp(mods=[BlindedPaillierMod()])
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    model = message.content.array_records["arrays"]
    weights, control = model["weights"].numpy(), model["control"].numpy()
    kept = context.state.array_records.get("scaffold")
    own = kept["control"].numpy() if kept else np.zeros(FEATURES)

    trained, _ = fit(context, weights, correction=control - own)
    own = own - control + (weights - trained) / (STEPS * LEARNING_RATE)
    context.state["scaffold"] = ArrayRecord({"control": Array(own)})

    # With every site in the round at equal weight, the mean of `own` is the next control variate.
    arrays = ArrayRecord({"weights": Array(trained), "control": Array(own)})
    metrics = MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    sites, rounds = int(context.run_config["num-sites"]), int(context.run_config["num-rounds"])
    initial = ArrayRecord({name: Array(np.zeros(FEATURES)) for name in ("weights", "control")})
    fedavg = FedAvg(fraction_evaluate=0, min_train_nodes=sites)
    BlindedPaillierStrategy(fedavg, min_cohort=sites).start(grid, initial, rounds)
