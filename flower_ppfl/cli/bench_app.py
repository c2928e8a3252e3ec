"""A model of random values, and an app that moves it as training would, for measuring."""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack, cast

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from numpy.typing import NDArray

from flower_ppfl.cli.bench_grid import App, MeteredGrid
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.flower_records import to_record, view_arrays
from flower_ppfl.strategies import BlindedPaillierStrategy
from flower_ppfl.strategies.options import Keywords

Update = Callable[[str, NDArray[Any]], NDArray[Any]]
"""Takes an array's name and values, and returns the trained values."""

WEIGHT = 1000
# The size of a 256-channel 3x3 convolution.
ARRAY_SIZE = 589_824
# From this round on, the first round's wide lanes are in neither the upload nor the download.
STEADY_ROUND = 3
_STEP = 0.02


def random_model(parameters: int, array_size: int = ARRAY_SIZE) -> Arrays:
    generator = np.random.default_rng(0)
    sizes = [min(array_size, parameters - start) for start in range(0, parameters, array_size)]
    return {str(i): generator.standard_normal(size, np.float32) for i, size in enumerate(sizes)}


def random_step(name: str, array: NDArray[Any]) -> NDArray[Any]:
    step = _STEP * (np.random.default_rng().random(array.shape, np.float32) - 0.5)
    return np.asarray(array + step)


def make_app(update: Update = random_step) -> App:
    return partial(_answer, update)


def _answer(update: Update, message: Message, _: Context) -> Message:
    content = RecordDict({"metrics": MetricRecord({"num-examples": WEIGHT, "loss": 0.5})})
    if message.metadata.message_type == "train":
        model = view_arrays(cast(ArrayRecord, message.content["arrays"]))
        content["arrays"] = ArrayRecord({n: Array(update(n, a)) for n, a in model.items()})
    return Message(content, reply_to=message)


def play(
    grid: MeteredGrid,
    initial: ArrayRecord | Arrays,
    rounds: int = STEADY_ROUND,
    *,
    evaluate: bool = False,
    **options: Unpack[Keywords],
) -> None:
    """Run the real strategy over FedAvg. The nodes take turns, so none may count as late."""
    record = initial if isinstance(initial, ArrayRecord) else to_record(initial)
    strategy = BlindedPaillierStrategy(FedAvg(fraction_evaluate=float(evaluate)), **options)
    strategy.start(cast(Grid, grid), record, rounds, timeout=10**7)
