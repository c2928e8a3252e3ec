"""One record moves DP-SGD's sum by at most the clip norm, or the model is refused."""

import copy

import numpy as np
import pytest
import torch
from opacus.layers import DPGRU, DPLSTM, DPMultiheadAttention
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from flower_ppfl.clients import dp_sgd_step, private_batches
from flower_ppfl.errors import ConfigError
from flower_ppfl.noise import DpSgd
from tests.noise.helpers import arrays_of, protected

SIZE, CLIP = 32, 0.01
"""The batch, the window and the tokens are equally many, so that no length tells them apart."""
TOKENS = torch.randint(SIZE, (SIZE - 3, SIZE), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS[:, 0] % 4
POSITIONS = torch.arange(SIZE)
NOISE = DpSgd(epsilon=8, delta=1e-5, rounds=9, sample_rate=1, clip_norm=CLIP, public_size=SIZE)


@pytest.fixture(autouse=True)
def no_noise(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(dp_sgd_step, "add_gaussian", lambda values, _: values)


class Net(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in {"words": nn.Embedding(SIZE, 4), **layers}.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


def classify(model, x, y):
    return cross_entropy(model(x), y, reduction="sum")


def each_token(model, x, _):
    return cross_entropy(model(x).flatten(0, 1), x.flatten() % 4, reduction="sum")


def clipped_sum(start, data, loss=classify, **options):
    model = copy.deepcopy(start)
    trainable = [p for p in model.parameters() if p.requires_grad]

    def train():
        optimizer = torch.optim.SGD(trainable, lr=0)
        with private_batches(model, optimizer, data, loss_reduction="sum", **options) as batches:
            for x, y in batches:
                torch.manual_seed(1)
                loss(model, x, y).backward()
                optimizer.step()
        return arrays_of(model)

    protected(NOISE, train, arrays_of(start))
    return torch.cat([p.grad.flatten() for p in trainable])


def moved(model, **options):
    """In clip norms, the most that the sum moves without the first record or the last."""
    whole, *others = (
        clipped_sum(model, TensorDataset(TOKENS[kept], LABELS[kept]), **options)
        for kept in (slice(None), slice(1, None), slice(-1))
    )
    return max(float((whole - other).norm()) for other in others) / CLIP


def head():
    return nn.Linear(4, 4)


def then(*layers):
    return Net(lambda m, x: m.rest(m.words(x)), rest=nn.Sequential(*layers))


def positions(index, pool=lambda h: h.mean(1), **options):
    model = Net(
        lambda m, x: pool(m.head((m.words(x) + m.places(index)).tanh())),
        places=nn.Embedding(SIZE, 4),
        head=head(),
    )
    return model, options


def described(count):
    def run(m, x):
        return m.words(x).mean(1) @ m.words(TOKENS[:1].T[:count]).mean(1).T

    return Net(run), {}


def attention(batch_first):
    def run(m, x):
        h = m.words(x if batch_first else x.T)
        return m.attend(h, h, h)[0].mean(int(batch_first))

    attend = DPMultiheadAttention(4, 2, batch_first=batch_first)
    return Net(run, attend=attend), {"batch_first": batch_first}


def tied():
    model = Net(lambda m, x: m.head(m.words(x).mean(1)), head=nn.Linear(4, SIZE, bias=False))
    model.head.weight = model.words.weight
    return model, {}


def frozen():
    model = then(nn.Flatten(), nn.BatchNorm1d(4 * SIZE).eval(), nn.Linear(4 * SIZE, 4))
    model.words.requires_grad_(False), model.rest[1].requires_grad_(False)
    return model, {}


def mixing(mix, trainable=True):
    model = Net(lambda m, x: m.head(m.mix(m.words(x).mean(1))), mix=Mix(mix), head=head())
    model.words.requires_grad_(trainable)
    return model, {}


class Mix(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.forward = mix


def packed(m, x):
    lengths = x[:, 0] % 5 + 1
    return m.rnn(pack_padded_sequence(m.words(x), lengths, True, False))[1][0]


def in_the_loop(loss):
    return Net(lambda m, x: m.words(x).mean(1)), {"loss": loss}


SOUND = {
    "perceptron": lambda: (then(nn.Flatten(), nn.Linear(128, 4), nn.ReLU(True), head()), {}),
    "convolution": lambda: (
        then(nn.Conv1d(SIZE, SIZE, 3), nn.GroupNorm(2, SIZE), nn.Flatten(), nn.Linear(64, 4)),
        {},
    ),
    "positions for each record": lambda: positions(POSITIONS.expand(SIZE, -1)),
    "attention": lambda: attention(True),
    "attention, sequence first": lambda: attention(False),
    "a loss for each token": lambda: (
        Net(lambda m, x: m.rnn(m.words(x))[0], rnn=DPLSTM(4, 4, batch_first=True)),
        {"loss": each_token},
    ),
    "recurrent, sequence first": lambda: (
        Net(lambda m, x: m.rnn(m.words(x.T[:5]))[0], rnn=DPGRU(4, 4)),
        {"loss": lambda m, x, _: m(x).flatten(0, 1).square().sum(), "batch_first": False},
    ),
    "tied weights": tied,
    "frozen backbone": frozen,
    "masked padding": lambda: (
        Net(lambda m, x: (m.words(x) * (x[:, :1] >= POSITIONS)[..., None]).sum(1)),
        {},
    ),
    "small batches": lambda: (tied()[0], {"max_physical_batch_size": 5}),
    "the batch summed first": lambda: in_the_loop(lambda m, x, _: m(x).square().sum(0).sum()),
    "a stack of losses": lambda: in_the_loop(
        lambda m, x, _: (torch.stack([(h := m(x)).tanh().sum(), h.square().sum()]) * 2).sum()
    ),
    "a logged figure": lambda: in_the_loop(
        lambda m, x, _: ((h := m(x)).std(0).max(), h.square().sum())[1]
    ),
}

REFUSED = {
    "positions as long as the batch": (lambda: positions(POSITIONS), "places"),
    "the same, for each token": (
        lambda: positions(POSITIONS, lambda h: h, loss=each_token),
        "places",
    ),
    "positions once, as in GPT-2": (lambda: positions(POSITIONS[None]), "places' .*expand"),
    "8 class descriptions": (lambda: described(8), "words"),
    "32 class descriptions": (lambda: described(SIZE), "words"),
    "descriptions in the loop": (
        lambda: in_the_loop(lambda m, x, y: cross_entropy(m(x) @ m(POSITIONS[:, None]).T, y)),
        "words",
    ),
    "a loss on the batch's mean": (
        lambda: in_the_loop(lambda m, x, _: m(x).mean(0).square().sum()),
        "words",
    ),
    "a contrastive loss": (
        lambda: in_the_loop(lambda m, x, _: cross_entropy((h := m(x)) @ h.T, POSITIONS)),
        "words",
    ),
    "sequence first, undeclared": (lambda: (Net(lambda m, x: m.words(x.T).mean(0)), {}), "words"),
    "the same, with no pooling": (
        lambda: (Net(lambda m, x: m.words(x.T)), {"loss": each_token}),
        "words' has two dimensions",
    ),
    "mixing of gradients alone": (lambda: mixing(lambda h: h + (h - h.detach()).mean(0)), "words"),
    "centring": (lambda: mixing(lambda h: h - h.mean(0)), "mix"),
    "a running sum": (lambda: mixing(lambda h: h.cumsum(0)), "mix"),
    "centring of frozen features": (lambda: mixing(lambda h: h - h.mean(0), False), "mix"),
    "a running sum of frozen features": (lambda: mixing(lambda h: h.cumsum(0), False), "mix"),
    "rows in another order": (
        lambda: (Net(lambda m, x: m.words(x.flip(0)).flip(0)[:, 0]), {}),
        "words",
    ),
    "packed sequences": (lambda: (Net(packed, rnn=DPGRU(4, 4, batch_first=True)), {}), "rnn"),
    "an unused layer": (
        lambda: (Net(lambda m, x: m.words(x).mean(1), spare=head()), {}),
        "spare' .*freeze it",
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_one_record_moves_the_sum_by_at_most_the_clip_norm(name):
    model, options = SOUND[name]()
    assert 0.5 < moved(model, **options) < 1.001


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_whose_rows_are_not_records_is_refused(name):
    make, layer = REFUSED[name]
    model, options = make()
    with pytest.raises(ConfigError, match=f"layer '{layer}"):
        pytest.fail(f"One record moves the sum by {moved(model, **options):.1f} clip norms.")


def test_a_probe_that_brings_a_layer_no_gradient_is_no_pass():
    model, _ = positions(POSITIONS)
    nn.init.zeros_(model.head.weight)
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=1), []

    def train():
        with private_batches(model, optimizer, TensorDataset(TOKENS, LABELS)) as batches:
            for x, y in (batch for _ in range(2) for batch in batches):
                classify(model, x, y).backward()
                steps.append(optimizer.step())

    noise = DpSgd(epsilon=8, delta=1e-5, rounds=1, epochs=2, sample_rate=1, public_size=SIZE)
    with pytest.raises(ConfigError, match="layer 'places'"):
        protected(noise, train)
    assert len(steps) == 1


def test_the_probes_leave_gradients_and_random_numbers_as_they_were():
    model = then(nn.Flatten(), nn.Dropout(), nn.Linear(128, 4))
    plain, x = copy.deepcopy(model), torch.cat([TOKENS, TOKENS[:3]])

    def backward(model, x):
        torch.manual_seed(1)
        model(x).square().mean().backward()
        return [torch.rand(3), *(p.grad.clone() for p in model.parameters())]

    def train():
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        with private_batches(model, optimizer, TensorDataset(x)) as batches:
            for (batch,) in batches:
                found.extend(backward(model, batch))
                optimizer.step()
        return arrays_of(model)

    found = []
    protected(NOISE, train, arrays_of(model))
    for one, other in zip(found, backward(plain, x), strict=True):
        np.testing.assert_array_equal(one, other)


def test_a_collate_function_that_sorts_would_count_the_padding():
    records = [(TOKENS[i, : 9 - i % 7], LABELS[i]) for i in range(20)]

    def collate(rows):
        return pad_sequence([x for x, _ in rows], True), torch.stack([y for _, y in rows])

    def by_length(rows):
        return collate(sorted(rows, key=lambda row: -len(row[0])))

    model = Net(lambda m, x: m.words(x).sum(1))
    assert clipped_sum(model, DataLoader(records, collate_fn=collate)).any()
    with pytest.raises(ConfigError, match="collate_fn sorts"):
        clipped_sum(model, DataLoader(records, collate_fn=by_length))


def test_a_loss_that_hides_its_terms_is_refused():
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda _, outputs: outputs.sum())
        backward = staticmethod(lambda _, gradient: gradient.expand(SIZE, 4))

    model, options = in_the_loop(lambda m, x, _: Total.apply(m(x)))
    with pytest.raises(ConfigError, match="found no loss"):
        moved(model, **options)
