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

from flower_ppfl.cli.bench_grid import scratch_run
from flower_ppfl.core.ciphers.layout import Arrays
from flower_ppfl.flower_records import to_record


def plain(model: Arrays) -> Outcome:
    upload, sending = timed(lambda: to_record(model))
    reply = RecordDict({"arrays": upload, "metrics": MetricRecord({"examples": WEIGHT})})
    aggregate, server = timed(lambda: aggregate_arrayrecords([reply] * NODES, "examples"))
    mean, receiving = timed(aggregate.to_numpy_ndarrays)
    return Outcome(sending + receiving, server, upload.count_bytes(), flatten(mean))


class _Nodes:
    """As much of a Grid as the SecAgg+ workflow uses. It times the mod on each node."""

    def __init__(self, model: Arrays) -> None:
        self.contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in range(NODES)}
        self.seconds = self.mod_seconds = 0.0
        self.upload_bytes = 0
        self._trained = ndarrays_to_parameters(list(model.values()))

    def send_and_receive(self, messages: Iterable[Message], **_: Any) -> list[Message]:
        replies, seconds = timed(lambda: list(map(self._handle, messages)))
        self.seconds += seconds
        return replies

    def _handle(self, message: Message) -> Message:
        message, context = copy.deepcopy(message), self.contexts[message.metadata.dst_node_id]
        reply, seconds = timed(lambda: secaggplus_mod(message, context, self._train))
        self.mod_seconds += seconds
        masked = reply.content.config_records[RECORD_KEY_CONFIGS].get(Key.MASKED_PARAMETERS, [])
        self.upload_bytes += sum(map(len, cast(list[bytes], masked)))
        return reply

    def _train(self, message: Message, _: Context) -> Message:
        result = FitRes(Status(Code.OK, ""), self._trained, WEIGHT, {})
        return Message(fitres_to_recorddict(result, keep_input=True), reply_to=message)


@scratch_run()
def secaggplus(shares: int, model: Arrays) -> Outcome:
    state = RecordDict(
        {
            constant.MAIN_CONFIGS_RECORD: ConfigRecord({constant.Key.CURRENT_ROUND: 1}),
            constant.MAIN_PARAMS_RECORD: to_record(model),
        }
    )
    context = LegacyContext(Context(1, 0, {}, state, {}), strategy=FedAvg())
    nodes = _Nodes(model)
    for node in nodes.contexts:
        context.client_manager.register(cast(Any, SimpleNamespace(cid=str(node), node_id=node)))
    workflow = SecAggPlusWorkflow(shares, reconstruction_threshold=shares // 2 + 1)
    _, seconds = timed(lambda: workflow(cast(Any, nodes), context))
    mean = state.array_records[constant.MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    return Outcome(
        nodes.mod_seconds / NODES,
        seconds - nodes.seconds,
        nodes.upload_bytes // NODES,
        flatten(mean),
    )
