"""The demo's Flower apps."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl import load_model
from flower_ppfl.clients import EdgeClient, UpdateNoise
from flower_ppfl.core import storage
from flower_ppfl.demo.learning import network_for
from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.split import FACTORIES
from flower_ppfl.detection.network import FaultClassifier
from flower_ppfl.records import load_factory
from flower_ppfl.strategies import BlindedPaillierStrategy, ContractRewards


def _scenario(context: Context) -> Scenario:
    config = context.run_config
    return Scenario(str(config["noise"]), int(config["rounds"]), float(config["epsilon"]))


def _network() -> FaultClassifier:
    return network_for(load_factory(storage.node_folder({"partition-id": 0})))


def _update_noise(context: Context) -> UpdateNoise | None:
    return _scenario(context).update_noise()


client = EdgeClient(noise=_update_noise)
network_client = EdgeClient(_network, noise=_update_noise)
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    everyone = FedAvg(
        min_available_nodes=FACTORIES, min_train_nodes=FACTORIES, min_evaluate_nodes=FACTORIES
    )
    BlindedPaillierStrategy(everyone, incentives=ContractRewards(rate=1)).start(
        grid=grid,
        initial_arrays=load_model(str(context.run_config["starting-model"])),
        num_rounds=_scenario(context).rounds,
    )
