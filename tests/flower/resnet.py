"""A state dict shaped like ResNet-18's, and an app that trains it for two rounds."""

import numpy as np
from flwr.serverapp import ServerApp

from flower_ppfl.flower_records import to_arrays
from tests.apps import Toy, no_evaluation, train

NODES, ROUNDS = 3, 2


def shapes():
    def layer(convolution, norm, *shape):
        yield f"{convolution}.weight", shape
        for name in ("weight", "bias", "running_mean", "running_var"):
            yield f"{norm}.{name}", shape[:1]
        yield f"{norm}.num_batches_tracked", ()

    yield from layer("conv1", "bn1", 64, 3, 7, 7)
    before = 64
    for stage, width in enumerate([64, 128, 256, 512], 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            yield from layer(f"{block}.conv1", f"{block}.bn1", width, before, 3, 3)
            yield from layer(f"{block}.conv2", f"{block}.bn2", width, width, 3, 3)
            if before != width:
                shortcut = f"{block}.downsample"
                yield from layer(f"{shortcut}.0", f"{shortcut}.1", width, before, 1, 1)
            before = width
    yield from [("fc.weight", (1000, 512)), ("fc.bias", (1000,))]


def initial():
    return {
        name: np.full(shape, 50 if name.endswith("var") else 0, np.float32 if shape else np.int64)
        for name, shape in shapes()
    }


def update(partition, server_round, model):
    generator = np.random.default_rng([partition, server_round])
    return {
        name: array + generator.random(array.shape, np.float32) - np.float32(0.5)
        if array.shape
        else np.asarray(array + 7 + 6 * partition)
        for name, array in model.items()
    }


client, server = Toy(update).app, ServerApp()


@server.main()
def main(grid, context):
    options = {"key_bits": 3072, "patience": 300, "start": {"timeout": 600}}
    result = train(grid, no_evaluation(), rounds=ROUNDS, initial=initial(), **options)
    np.savez(context.run_config["output"], **to_arrays(result.arrays))
