"""Two real rounds through the strategy and the mod, in this process, with each party timed.

The first round makes an aggregate. A node's cost is all that the mod does with the second round's
message: hashing, decrypting, checking and saving the model, Flower's records, and the upload.
"""

import itertools
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity
from peers_schemes import KEY_BITS, NODES, WEIGHT, Outcome, flatten

from flower_ppfl import load_model
from flower_ppfl.cli.bench import timed
from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.encoding import Arrays
from flower_ppfl.flower_records import PACKET_RECORD, to_record
from flower_ppfl.strategies import BlindedPaillierStrategy

app = ClientApp(mods=[BlindedPaillierMod()])


@app.train()
def _return_the_model(message: Message, _: Context) -> Message:
    metrics = MetricRecord({"num-examples": WEIGHT})
    content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
    return Message(content, reply_to=message)


def enter_quiet_run() -> None:
    """Flower makes a message only inside a run."""
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    logging.getLogger("flwr").setLevel(logging.ERROR)


def handle(message: Message) -> tuple[Message, float]:
    """Return the addressed node's reply, and its CPU time."""
    node = message.metadata.dst_node_id
    return timed(lambda: app(message, Context(1, node, {"partition-id": node}, RecordDict(), {})))


def packet_bytes(message: Message) -> int:
    return sum(len(array.data) for array in message.content.array_records[PACKET_RECORD].values())


class TimingGrid:
    """As much of a Grid as the strategy uses. A node works when its reply is asked for."""

    run = SimpleNamespace(run_id=1, fab_id="benchmark")

    def __init__(self, nodes: int) -> None:
        self._nodes, self._ids = nodes, itertools.count()
        self._waiting: dict[str, Message] = {}
        self._all_node_seconds = 0.0
        self._server_clock: dict[object, float] = {}
        self._node_seconds: list[float] = []
        self._upload_bytes = 0

    def get_node_ids(self) -> list[int]:
        return list(range(2, 2 + self._nodes))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {str(next(self._ids)): message for message in messages}
        for name, message in pushed.items():
            message.metadata.__dict__["_message_id"] = name
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, names: Iterable[str]) -> list[Message]:
        return [self._deliver(self._waiting.pop(name)) for name in names]

    def _deliver(self, message: Message) -> Message:
        server_round = message.content.config_records.get("config", {}).get("server-round")
        start = time.process_time()
        self._server_clock.setdefault(server_round, start - self._all_node_seconds)
        if server_round == 2:
            reply, seconds = self.measured_round(message)
            self._node_seconds.append(seconds)
            self._upload_bytes = packet_bytes(reply)
        else:
            reply, _ = handle(message)
        self._all_node_seconds += time.process_time() - start
        return reply

    def measured_round(self, message: Message) -> tuple[Message, float]:
        return handle(message)

    def play(self, cipher: str, model: Arrays) -> Outcome:
        enter_quiet_run()
        strategy = BlindedPaillierStrategy(
            FedAvg(fraction_evaluate=0), cipher=cipher, key_bits=KEY_BITS
        )
        with (
            tempfile.TemporaryDirectory() as home,
            mock.patch.dict(os.environ, FLOWER_PPFL_HOME=home),
        ):
            strategy.start(cast(Any, self), to_record(model), num_rounds=2)
            mean = flatten(load_model(storage.home() / "nodes").to_numpy_ndarrays())
        if len(self._node_seconds) != self._nodes:
            raise SystemExit("The second round did not reach each node exactly once.")
        server = self._server_clock[2] - self._server_clock[1]
        return Outcome(statistics.mean(self._node_seconds), server, self._upload_bytes, mean)


def ours(cipher: str, model: Arrays) -> Outcome:
    return TimingGrid(NODES).play(cipher, model)
