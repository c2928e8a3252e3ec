"""Flower's own FedAvg and SecAgg+, run in this process for ``peers.py``."""

import copy
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, cast

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.server import LegacyContext
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords
from peers_schemes import NODES, WEIGHT, Outcome, flatten, timed

from flower_ppfl.cli.bench_grid import Cost, MeteredGrid, mean_cost, scratch_run
from flower_ppfl.core.ciphers.layout import Arrays
from flower_ppfl.flower_records import to_record


def plain(model: Arrays) -> Outcome:
    upload, sending = timed(lambda: to_record(model))
    reply = RecordDict({"arrays": upload, "metrics": MetricRecord({"examples": WEIGHT})})
    aggregate, server = timed(lambda: aggregate_arrayrecords([reply] * NODES, "examples"))
    mean, receiving = timed(aggregate.to_numpy_ndarrays)
    return Outcome(sending + receiving, server, upload.count_bytes(), flatten(mean))


class _SecAggGrid(MeteredGrid):
    """Its nodes run Flower's mod in place of ours, and keep their state."""

    def __init__(self, model: Arrays) -> None:
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([*model.values()]), WEIGHT, {})

        def train(message: Message, _: Context) -> Message:
            return Message(fitres_to_recorddict(result, keep_input=True), reply_to=message)

        super().__init__(train, NODES)
        self.upload_bytes = 0
        self._contexts = {n: Context(1, n, {}, RecordDict(), {}) for n in self.get_node_ids()}

    def send_and_receive(self, messages: Iterable[Message], **_: Any) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def handle(self, message: Message) -> tuple[Message, Cost]:
        message, context = copy.deepcopy(message), self._contexts[message.metadata.dst_node_id]
        reply, seconds = timed(lambda: secaggplus_mod(message, context, self.app))
        masked = reply.content.config_records[RECORD_KEY_CONFIGS].get(Key.MASKED_PARAMETERS, [])
        self.upload_bytes += sum(map(len, cast(list[bytes], masked)))
        return reply, Cost(seconds)


@scratch_run()
def secaggplus(shares: int, model: Arrays) -> Outcome:
    state = RecordDict(
        {
            constant.MAIN_CONFIGS_RECORD: ConfigRecord({constant.Key.CURRENT_ROUND: 1}),
            constant.MAIN_PARAMS_RECORD: to_record(model),
        }
    )
    context = LegacyContext(Context(1, 0, {}, state, {}), strategy=FedAvg())
    grid = _SecAggGrid(model)
    for node in grid.get_node_ids():
        context.client_manager.register(cast(Any, SimpleNamespace(cid=str(node), node_id=node)))
    SecAggPlusWorkflow(shares, reconstruction_threshold=shares // 2 + 1)(cast(Any, grid), context)
    server, node_cost = grid.charge_server(), mean_cost(grid.rounds[0].nodes.values())
    mean = flatten(state.array_records[constant.MAIN_PARAMS_RECORD].to_numpy_ndarrays())
    return Outcome(node_cost.cpu_seconds, server.cpu_seconds, grid.upload_bytes // NODES, mean)
