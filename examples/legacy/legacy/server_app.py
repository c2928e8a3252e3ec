"""`BlindedPaillierServerApp` stands where `ServerApp` stood."""

import numpy as np
from flwr.app import Context
from flwr.common import Config, NDArrays, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

from flower_ppfl.strategies import BlindedPaillierServerApp


def server_fn(context: Context) -> ServerAppComponents:
    rounds = int(context.run_config["num-server-rounds"])

    def show(server_round: int, model: NDArrays, config: Config) -> None:
        if server_round == rounds:
            print(f"The sites' mean temperature is about {model[0][0]:.0f}.")

    strategy = FedAvg(initial_parameters=ndarrays_to_parameters([np.zeros(1)]), evaluate_fn=show)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=rounds))


app = BlindedPaillierServerApp(server_fn=server_fn, reveal="final")
