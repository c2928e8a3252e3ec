"""DP-SGD trains what plain Opacus trains, when both see every record and add no noise."""

import copy

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.layers import DPMultiheadAttention
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from flower_ppfl.clients import dp_sgd_step, private_batches
from flower_ppfl.noise import DpSgd
from tests.noise.helpers import arrays_of, linear, protected

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")

STEPS, PUBLIC_SIZE = 3, 30
X = torch.randn(23, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


@pytest.fixture(autouse=True)
def no_noise(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(dp_sgd_step, "add_gaussian", lambda values, _: values)


def sgd(parameters, kind=torch.optim.SGD):
    return kind([p for p in parameters if p.requires_grad], lr=0.5, momentum=0.9)


def mean_loss(model, x, y):
    return cross_entropy(model(x), y)


def summed_loss(model, x, y):
    return cross_entropy(model(x), y, reduction="sum")


def epochs(model, optimizer, batches, loss):
    for _ in range(STEPS):
        for x, y in batches:
            optimizer.zero_grad()
            loss(model, x, y).backward()
            optimizer.step()


def ours(start, x=X, y=Y, loss=mean_loss, make=sgd, sent=None, size=PUBLIC_SIZE, **options):
    model = copy.deepcopy(start)

    def train():
        optimizer = make(model.parameters())
        with private_batches(model, optimizer, TensorDataset(x, y), **options) as batches:
            epochs(model, optimizer, batches, loss)
        assert [m.training for m in model.modules()] == [m.training for m in start.modules()]
        assert "step" not in vars(optimizer)
        return arrays_of(model)

    noise = DpSgd(epsilon=8, delta=1e-5, rounds=9, epochs=STEPS, sample_rate=1, public_size=size)
    return protected(noise, train, sent or arrays_of(start)).arrays


def opacus(start, x=X, y=Y, loss=mean_loss, make=sgd, size=PUBLIC_SIZE, mu=0, **options):
    model = copy.deepcopy(start)
    plain = make(model.parameters())
    optimizer = DPOptimizer(
        plain,
        noise_multiplier=0,
        max_grad_norm=1,
        expected_batch_size=size,
        loss_reduction=options.get("loss_reduction", "mean"),
    )

    def pull(_):
        for p, first in zip(model.parameters(), start.parameters(), strict=True):
            p.grad += mu * (p - first).detach()

    if mu:
        optimizer.attach_step_hook(pull)
    epochs(GradSampleModule(model, **options), optimizer, [(x, y)], loss)
    return arrays_of(model)


def assert_same(found, expected, start, tolerance=1e-5):
    assert max(np.abs(expected[name] - a).max() for name, a in arrays_of(start).items()) > 0.05
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=tolerance, err_msg=name)


def perceptron():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize("options", [{}, {"loss": summed_loss, "loss_reduction": "sum"}])
def test_either_reduction(options, caplog):
    model = perceptron()
    assert_same(ours(model, **options), opacus(model, **options), model)
    assert not caplog.text


@pytest.mark.parametrize(("reduce", "declared"), [(torch.sum, "mean"), (torch.mean, "sum")])
def test_one_record_moves_the_sum_by_the_clip_norm_whatever_the_loss(reduce, declared):
    others, one = (0.04, 100) if declared == "mean" else (20, -100)
    x = torch.tensor([[others]] * 20 + [[one]], dtype=torch.float32)

    def moved(train):
        options = {
            "loss": lambda model, x, _: reduce(model(x)),
            "make": lambda parameters: torch.optim.SGD(parameters, lr=1 / STEPS),
            "loss_reduction": declared,
        }
        sums = [train(linear(1), x[:n], Y[:n], size=21, **options)["weight"] for n in (20, 21)]
        return abs(sums[1] - sums[0]).item() * (21 if declared == "mean" else 1)

    assert moved(opacus) > 1.75
    assert moved(ours) <= 1 + 1e-4


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(8)])
def test_a_frozen_backbone_in_eval_mode(layer):
    backbone = nn.Sequential(nn.Linear(4, 8), layer(), nn.ReLU())
    backbone(X)
    model = nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(8, 2))
    expected = opacus(model)
    assert_same(ours(model), expected, model)
    assert_same(ours(model.eval()), expected, model)


def test_a_large_draw_comes_in_small_batches():
    model, sizes = perceptron(), set()
    x, y = X.repeat(218, 1)[:5000], Y.repeat(218)[:5000]

    def loss(model, x, y):
        sizes.add(len(x))
        return mean_loss(model, x, y)

    found = ours(model, x, y, loss, size=5500, max_physical_batch_size=256)
    assert_same(found, opacus(model, x, y, size=5500), model)
    assert sizes == {250}


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.head = DPMultiheadAttention(2, 1), nn.Linear(2, 2)

    def forward(self, sequence):
        return self.head(self.attention(sequence, sequence, sequence)[0]).mean(dim=0)


def test_attention_with_the_sequence_first():
    def loss(model, x, y):
        return mean_loss(model, x.view(-1, 2, 2).transpose(0, 1), y)

    model, options = Attending(), {"loss": loss, "batch_first": False}
    assert_same(ours(model, **options), opacus(model, **options), model)


class Gated(nn.Module):
    """Opacus has no rule for it, so it runs the layer again for each record."""

    def __init__(self):
        super().__init__()
        self.gate, self.inner = nn.Parameter(torch.ones(4)), perceptron()

    def forward(self, x):
        return self.inner(x * self.gate)


def test_a_model_with_a_parameter_of_its_own():
    model = Gated()
    assert_same(ours(model), opacus(model), model)


def test_a_subclass_of_sgd_that_calls_its_step():
    class Counting(torch.optim.SGD):
        steps = 0

        def step(self, closure=None):
            Counting.steps += 1
            return super().step(closure)

    model = perceptron()
    expected = opacus(model)
    found = ours(model, make=lambda p: sgd(p, Counting), max_physical_batch_size=7)
    assert_same(found, expected, model)
    assert Counting.steps == STEPS


def test_bfloat16_with_a_frozen_layer():
    model = perceptron()
    model[0].requires_grad_(False)
    half = copy.deepcopy(model).bfloat16()
    found = ours(half, X.bfloat16(), sent=arrays_of(model))
    assert_same(found, opacus(half, X.bfloat16()), half, tolerance=0.01)


def test_fedprox_is_applied_by_its_option_and_said_not_to_be_in_the_loss(caplog):
    model = perceptron()
    assert_same(ours(model, proximal_mu=0.5), opacus(model, mu=0.5), model)
    assert not caplog.text

    def with_term(trained, x, y):
        pairs = zip(trained.parameters(), model.parameters(), strict=True)
        return mean_loss(trained, x, y) + 0.005 * sum(
            (p - q.detach()).square().sum() for p, q in pairs
        )

    assert_same(ours(model, loss=with_term), opacus(model), model)
    assert caplog.text.count("give private_batches proximal_mu") == 1


@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_a_schedule_counts_as_many_batches_whatever_is_drawn():
    model, counts = perceptron(), []

    def train():
        optimizer = sgd(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        data = TensorDataset(X[:records], Y[:records])
        with private_batches(model, optimizer, data) as batches:
            for x, y in batches:
                mean_loss(model, x, y).backward()
                optimizer.step(), schedule.step()
                counts.append((len(x), len(batches), schedule.last_epoch))
        return arrays_of(model)

    for records in (1, 23):
        noise = DpSgd(epsilon=8, delta=1e-5, rounds=1, sample_rate=0.5, public_size=30)
        protected(noise, train, arrays_of(model), run=records)
    assert counts[:2] == counts[2:]


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_an_embedding_bag_with_offsets(mode):
    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.head = nn.EmbeddingBag(4, 3, mode=mode), nn.Linear(3, 2)

        def forward(self, words, offsets):
            return self.head(self.bag(words, offsets))

    def loss(model, x, y):
        present = x > -0.5
        lengths = present.sum(1)
        return cross_entropy(model(present.nonzero()[:, 1], lengths.cumsum(0) - lengths), y)

    model = Bags()
    assert_same(ours(model, loss=loss), opacus(model, loss=loss), model)


def test_a_closure_is_called_once_and_kept_from_the_optimizer(monkeypatch):
    losses, returned = [], []

    def with_closures(model, optimizer, batches, loss):
        for x, y in (batch for _ in range(STEPS) for batch in batches):

            def closure(x=x, y=y):
                losses.append(loss(model, x, y))
                optimizer.zero_grad()
                losses[-1].backward()
                return losses[-1]

            with torch.no_grad():
                returned.append(optimizer.step(closure=closure))

    monkeypatch.setitem(globals(), "epochs", with_closures)
    model = perceptron()
    found = ours(model)
    assert len(losses) == STEPS
    assert returned == losses
    assert_same(found, opacus(model), model)
