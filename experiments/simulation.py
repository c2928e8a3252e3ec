"""One seeded, noiseless training on Flower's simulation engine, with or without encryption."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.core import storage
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.state.journal import Journal, load_journals
from flower_ppfl.core.state.models import read_model, write_model
from flower_ppfl.demo import learning
from flower_ppfl.demo.factories import equip
from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.superlink import command_for
from flower_ppfl.demo.supervisor import require_success, supervised
from flower_ppfl.flower_records import to_arrays, to_record
from flower_ppfl.records import load_dataset, load_factory, parse_factory
from flower_ppfl.strategies import BlindedPaillierStrategy

if TYPE_CHECKING:
    from experiments.study import Study

_START, _FINAL, _ACCURACY = "start.npz", "final.npz", "accuracy.json"


@dataclass(frozen=True)
class Simulated:
    accuracy_by_round: list[float]
    model: Arrays
    journals: list[Journal]
    """Empty without encryption."""


def run(study: "Study", *, nodes: int, rounds: int, encrypted: bool) -> Simulated:
    tables = study.config(Scenario("none", rounds))
    start = learning.pretrain(parse_factory(tables), study.data.server)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        for index in range(nodes):
            equip(_folder(home, index), tables, study.data.train[index], study.data.test[index])
        write_model(home / _START, b"", learning.arrays(start))
        command = command_for(
            __name__, nodes, {"nodes": nodes, "rounds": rounds, "encrypted": encrypted}
        )
        with supervised(command, home, PYTHONPATH=str(Path(__file__).parents[1])) as child:
            require_success(child, home)
        accuracy = json.loads((home / _ACCURACY).read_text())
        return Simulated(accuracy, read_model(home / _FINAL), load_journals(home / "server"))


def _folder(home: Path, partition: object) -> Path:
    return home / f"factory-{partition}"


def _encrypt(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    if context.run_config["encrypted"]:
        return BlindedPaillierMod()(message, context, call_next)
    return call_next(message, context)


client, server = ClientApp(mods=[_encrypt]), ServerApp()


def _received(message: Message, folder: Path) -> torch.nn.Module:
    model = learning.network_for(load_factory(folder))()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return model


@client.train()
def _train(message: Message, context: Context) -> Message:
    partition = int(context.node_config["partition-id"])
    folder = _folder(storage.home(), partition)
    records = load_dataset(folder)
    number = message.content.config_records["config"]["server-round"]
    torch.manual_seed(hash((partition, number)))
    model = learning.trained(_received(message, folder), load_factory(folder), records)
    metrics = MetricRecord({"num-examples": len(records)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def _evaluate(message: Message, context: Context) -> Message:
    folder = _folder(storage.home(), context.node_config["partition-id"])
    records = load_dataset(folder, test=True)
    accuracy = learning.accuracy(_received(message, folder), records)
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(records)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def _main(grid: Grid, context: Context) -> None:
    home, config = storage.home(), context.run_config
    nodes, rounds = int(config["nodes"]), int(config["rounds"])
    strategy: Strategy = FedAvg(
        min_available_nodes=nodes, min_train_nodes=nodes, min_evaluate_nodes=nodes
    )
    if config["encrypted"]:
        strategy = BlindedPaillierStrategy(strategy, reveal="final", min_cohort=nodes)
    result = strategy.start(grid, to_record(read_model(home / _START)), rounds)
    write_model(home / _FINAL, b"", to_arrays(result.arrays))
    metrics = result.evaluate_metrics_clientapp
    accuracy = [metrics[number]["accuracy"] for number in range(1, rounds + 1)]
    (home / _ACCURACY).write_text(json.dumps(accuracy))
