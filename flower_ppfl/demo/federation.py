"""The demo's Flower apps. `system` runs this module in a supervised process of its own."""

import sys
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl import load_model
from flower_ppfl.clients import EdgeClient
from flower_ppfl.core import storage
from flower_ppfl.demo.learning import network_for
from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.split import FACTORIES
from flower_ppfl.demo.supervisor import simulate
from flower_ppfl.records import load_factory
from flower_ppfl.strategies import BlindedPaillierStrategy, ContractRewards


def federate(scenario: Scenario, starting_model: Path) -> None:
    server = ServerApp()

    @server.main()
    def main(grid: Grid, _: Context) -> None:
        everyone = FedAvg(
            min_available_nodes=FACTORIES, min_train_nodes=FACTORIES, min_evaluate_nodes=FACTORIES
        )
        BlindedPaillierStrategy(everyone, incentives=ContractRewards(rate=1)).start(
            grid=grid, initial_arrays=load_model(starting_model), num_rounds=scenario.rounds
        )

    network = network_for(load_factory(storage.node_folder({"partition-id": 0})))
    simulate(server, EdgeClient(network, noise=scenario.update_noise()), FACTORIES)


if __name__ == "__main__":
    noise, rounds, epsilon, model = sys.argv[1:]
    federate(Scenario(noise, int(rounds), float(epsilon)), Path(model))
