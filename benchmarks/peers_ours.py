"""Our row in ``peers.py``: a steady round of the real strategy and mod, with each party timed.

A node's cost is all that the mod does with the round's message: hashing, decrypting, checking and
saving the model, Flower's records, keeping the update on disk, and the upload.
"""

from peers_schemes import KEY_BITS, NODES, Outcome, flatten

from flower_ppfl import load_model
from flower_ppfl.cli.bench_app import STEADY_ROUND, make_app, play, random_step
from flower_ppfl.cli.bench_grid import MeteredGrid, mean_cost, scratch_run
from flower_ppfl.core.ciphers.layout import Arrays


def ours(cipher: str, model: Arrays) -> Outcome:
    """As under the peers, every node returns ``model``. It is a step from the starting model."""
    start = {name: random_step(name, array) for name, array in model.items()}
    grid = MeteredGrid(make_app(lambda name, _: model[name]), NODES)
    with scratch_run():
        play(grid, start, cipher=cipher, key_bits=KEY_BITS)
        mean = flatten(load_model().to_numpy_ndarrays())
    costs = grid.rounds[STEADY_ROUND]
    node = mean_cost(costs.nodes.values())
    return Outcome(node.cpu_seconds, costs.server.cpu_seconds, node.sent_bytes, mean)
