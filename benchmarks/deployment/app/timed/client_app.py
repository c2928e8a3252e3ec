from collections.abc import Callable

import numpy as np
from flwr.app import Context, Message
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Config, NDArrays, Scalar


class Node(NumPyClient):
    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, dict[str, Scalar]]:
        # Flower stores equal arrays once, so each node's must be its own.
        step = np.random.default_rng().random(parameters[0].shape, np.float32)
        return [parameters[0] + step / 100], 100, {}

    def evaluate(
        self, parameters: NDArrays, config: Config
    ) -> tuple[float, int, dict[str, Scalar]]:
        return float(parameters[0][0]), 100, {"accuracy": 0.5}


def client_fn(context: Context) -> Client:
    return Node().to_client()


def chosen_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Each message starts a new process, so a scheme pays for its own imports only."""
    match context.run_config["scheme"]:
        case "SecAgg+":
            from flwr.client.mod import secaggplus_mod

            return secaggplus_mod(message, context, call_next)
        case "flower-ppfl" | "flower-ppfl, every-round":
            from flower_ppfl.clients import BlindedPaillierMod

            return BlindedPaillierMod()(message, context, call_next)
    return call_next(message, context)


app = ClientApp(client_fn=client_fn, mods=[chosen_mod])
