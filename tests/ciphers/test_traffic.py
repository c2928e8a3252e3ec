"""Bytes a parameter under the hybrid cipher, for made-up changes and for a real training."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from scipy.io import loadmat

from flower_ppfl.cli.bench_app import play
from flower_ppfl.cli.bench_grid import MeteredGrid, mean_cost, scratch_run
from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.plan import make_plan
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from tests.ciphers.rounds import shared_key


def bytes_per_parameter(plan):
    return make_cipher("hybrid", plan.words, shared_key(3072).public).size / plan.layout.size


@pytest.mark.parametrize("arrays", [10, 1000])
@pytest.mark.parametrize("change", [1e-9, 1e-3, 0.05, 0.5])
@pytest.mark.parametrize(
    ("weights", "frozen", "most"),
    [([60, 300, 900, 2000, 9000], 0, 4.1), (range(50, 5050, 50), 0, 6.2), ([100] * 5, 0.9, 0.5)],
    ids=["5 nodes", "100 nodes", "mostly frozen"],
)
def test_a_million_parameters(arrays, change, weights, frozen, most):
    start = {str(index): np.zeros(10**6 // arrays, np.float32) for index in range(arrays)}
    last = {name: array + change * (int(name) >= frozen * arrays) for name, array in start.items()}
    plan = make_plan(choose_sizing(Width.PLANNED, weights), Layout.of(start), start, last)
    assert bytes_per_parameter(plan) <= most
    unknown = choose_sizing(Width.PLANNED, [None] * len(weights))
    assert bytes_per_parameter(make_plan(unknown, Layout.of(start), start, None)) <= 12.1


def test_the_demos_network_takes_about_a_third_of_a_word_for_each_parameter():
    shapes = [(150, 8), (150,), (150, 150), (150,), (4, 150), (4,)]
    start = {str(index): np.zeros(shape, np.float32) for index, shape in enumerate(shapes)}
    last = {name: array + 0.3 for name, array in start.items()}
    plan = make_plan(choose_sizing(Width.PLANNED, [500] * 4), Layout.of(start), start, last)
    assert make_cipher("paillier", plan.words, shared_key(3072).public).blinded_count <= 0.35 * 684


def skewed_bearings(folder, nodes, generator):
    """Cut the recordings into 32 x 32 pictures, and give each node mostly a few kinds of fault."""
    files = sorted(folder.glob("*_0.mat"))
    shards = [[] for _ in range(nodes)]
    for label, file in enumerate(files):
        (signal,) = (array for name, array in loadmat(file).items() if name.endswith("DE_time"))
        pictures = signal[: 118 * 1024].astype(np.float32).reshape(-1, 1, 32, 32)
        owners = generator.choice(nodes, len(pictures), p=generator.dirichlet([0.3] * nodes))
        for picture, owner in zip(pictures, owners, strict=True):
            shards[owner].append((picture, label))
    return shards, len(files)


def train_conv_net(folder, *, nodes=5, rate=1e-3, batch=16, seed=0):
    """Return each of 20 real rounds' bytes a parameter, up and down, and its loss."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    shards, classes = skewed_bearings(folder, nodes, np.random.default_rng(seed))
    layers = []
    for before, after in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 1024), nn.ReLU())
    net.append(nn.Linear(1024, classes))

    losses = []

    def train(message, context):
        shard = shards[context.node_config["partition-id"]]
        net.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimiser = torch.optim.Adam(net.parameters(), rate)
        for pictures, labels in torch.utils.data.DataLoader(shard, batch, shuffle=True):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(net(pictures), labels)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        metrics = MetricRecord({"num-examples": len(shard)})
        content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    grid = MeteredGrid(train, nodes)
    with scratch_run():
        play(grid, ArrayRecord(net.state_dict()), 20)
    costs = [mean_cost(grid.rounds[number].nodes.values()) for number in range(1, 21)]
    size = sum(tensor.numel() for tensor in net.state_dict().values())
    traffic = np.array([(cost.sent_bytes, cost.received_bytes) for cost in costs]) / size
    return traffic, np.reshape(losses, (20, -1)).mean(axis=1)


@pytest.mark.long
def test_twenty_rounds_of_a_conv_net_with_batch_norm_under_adam(shared_data, first_key):
    traffic, losses = train_conv_net(shared_data / "cwru")
    print("Bytes a parameter, up and down:", traffic.mean(axis=0), np.median(traffic, axis=0))
    assert losses[-1] < losses[0] / 4
    assert max(np.median(traffic, axis=0)) <= 4.1
    assert max(traffic.mean(axis=0)) <= 5.2
