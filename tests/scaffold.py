"""SCAFFOLD as it is usually written for Flower: two ArrayRecords each way."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from tests.grid import MemoryGrid


class StatefulGrid(MemoryGrid):
    """Its nodes keep their `Context.state` between messages."""

    def context_of(self, node):
        state = vars(node).setdefault("state", RecordDict())
        return Context(self.run_id, node.id, node.config, state, self.run_config)


class Scaffold(FedAvg):
    def __init__(self, size):
        super().__init__(fraction_evaluate=0)
        self.control = np.zeros(size)

    def configure_train(self, server_round, arrays, config, grid):
        messages = list(super().configure_train(server_round, arrays, config, grid))
        for message in messages:
            message.content["control"] = ArrayRecord([self.control])
        return messages

    def aggregate_train(self, server_round, replies):
        weights, change = (
            np.mean([reply.content[name]["0"].numpy() for reply in replies], 0)
            for name in ("arrays", "control")
        )
        self.control = self.control + change
        return ArrayRecord([weights]), None


def scaffold_client(fit, total_rate, mods=()):
    """``total_rate`` is the learning rate times the number of steps that ``fit`` takes."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        weights, control = (message.content[name]["0"].numpy() for name in ("arrays", "control"))
        own = context.state["own"]["0"].numpy() if "own" in context.state else 0 * control
        trained, _ = fit(context, weights, control - own)
        change = (weights - trained) / total_rate - control
        context.state["own"] = ArrayRecord([own + change])
        records = {"control": ArrayRecord([change]), "arrays": ArrayRecord([trained])}
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict(records | {"metrics": metrics}), reply_to=message)

    return app
