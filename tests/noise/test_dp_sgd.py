import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from flower_ppfl.clients.dp_sgd import private_batches
from flower_ppfl.clients.privacy import protect
from flower_ppfl.errors import BudgetError, ConfigError
from flower_ppfl.noise import DpSgd
from tests.noise.helpers import arrays_of, context, descend, ledger, linear, protected

RECORDS = TensorDataset(torch.ones(6, 2))
VARIED = TensorDataset(torch.arange(12.0).view(6, 2))


def dp_sgd(**settings):
    return DpSgd(**{"epsilon": 8, "delta": 1e-5, "rounds": 1, "sample_rate": 1, **settings})


def train(model, data=RECORDS, loop=descend, noise=None, reduction="mean", **config):
    def function():
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        with private_batches(model, optimizer, data, loss_reduction=reduction) as batches:
            loop(model, optimizer, batches)
        return arrays_of(model)

    return protected(noise or dp_sgd(), function, arrays_of(model), **config)


def test_each_record_is_clipped_on_its_own_and_nan_counts_as_nothing(seeded):
    data = TensorDataset(torch.tensor([[30.0, 40], [0.1, 0], [torch.nan, torch.inf]]))
    outcome = train(linear(2), data, noise=dp_sgd(epsilon=1e6, public_size=10))
    assert outcome.arrays["weight"][0] == pytest.approx([-0.07, -0.08], abs=3e-4)


def test_a_summed_loss_gives_a_summed_gradient(seeded):
    def loop(model, optimizer, batches):
        for (x,) in batches:
            model(x).sum().backward()
            optimizer.step()

    noise = dp_sgd(epsilon=1e6, clip_norm=2)
    weights = train(linear(2), loop=loop, noise=noise, reduction="sum").arrays["weight"]
    assert weights[0] == pytest.approx([-6, -6], abs=0.01)


@pytest.mark.parametrize("records", [1, 40])
def test_the_noise_is_what_the_ledger_charged_whatever_the_number_of_records(seeded, records):
    noise = dp_sgd(sample_rate=0.25, clip_norm=3, public_size=100)
    outcome = train(linear(10_000), TensorDataset(torch.zeros(records, 10_000)), noise=noise)
    step = noise.plan(count_records=False).each_round
    assert (step.count, step.sample_rate) == (4, 0.25)
    assert outcome.arrays["weight"].std() == pytest.approx(2 * step.multiplier * 3 / 25, rel=0.03)
    assert (outcome.weight, outcome.data_size, outcome.metrics) == (100, 100, {})
    assert 7.98 < ledger().statements()[0].run_epsilon <= 8


def test_a_record_counts_at_the_sample_rate_and_never_as_a_stand_in(seeded):
    noise = dp_sgd(epsilon=1e6, sample_rate=0.25, epochs=100, public_size=4)

    def loop(*arguments):
        for _ in range(100):
            descend(*arguments)

    outcome = train(linear(1), TensorDataset(torch.ones(1, 1)), loop, noise)
    assert -outcome.arrays["weight"].item() == pytest.approx(100, abs=25)


def test_a_reused_model_stays_plain_and_its_count_is_noised_once(seeded):
    model = nn.Sequential(nn.Linear(2, 4), nn.GroupNorm(2, 4), nn.ReLU(True), nn.Linear(4, 1))
    names, data = list(model.state_dict()), TensorDataset(torch.rand(500, 2))
    noise = dp_sgd(rounds=3, sample_rate=0.5)
    outcomes = [train(model, data, noise=noise) for _ in range(3)]
    assert all(list(outcome.arrays) == names for outcome in outcomes)
    (weight,) = {outcome.weight for outcome in outcomes}
    assert 0 < abs(weight - 500) < 30
    assert outcomes[0].data_size == 1
    assert model[2].inplace
    assert not any(layer._forward_hooks or layer._backward_hooks for layer in model.modules())
    assert not any(hasattr(p, "grad_sample") for p in model.parameters())
    with pytest.raises(BudgetError, match="all 3 rounds"):
        protected(noise, pytest.fail)


def test_a_failed_round_is_charged_and_leaves_the_model_usable():
    def crash(model, _, batches):
        model(next(iter(batches))[0])
        raise RuntimeError("out of memory")

    model, noise = linear(2), dp_sgd(rounds=2)
    with pytest.raises(RuntimeError, match="out of memory"):
        train(model, loop=crash, noise=noise)
    assert ledger().statements()[0].rounds_used == 1
    assert not hasattr(model, "activations")
    train(model, noise=noise)


def test_a_data_loader_keeps_its_collate_function():
    loader = DataLoader(
        [{"x": [1.0, 2.0]}] * 5,
        2,
        True,
        collate_fn=lambda rows: (torch.tensor([row["x"] for row in rows]),),
    )
    assert np.isfinite(train(linear(2), loader).arrays["weight"]).all()
    with pytest.raises(ConfigError, match="sampler"):
        train(linear(2), DataLoader(RECORDS, sampler=SubsetRandomSampler([0, 1])), run=2)


def own_batches(model, optimizer, _):
    descend(model, optimizer, DataLoader(RECORDS, 6))


def one_batch_twice(model, optimizer, batches):
    descend(model, optimizer, [next(iter(batches))] * 2)


def accumulating(model, _, batches):
    for _ in range(2):
        for (x,) in batches:
            model(x).mean().backward()


def backward_twice(model, optimizer, batches):
    for (x,) in batches:
        model(x).mean().backward()
        optimizer.step(model(x).mean().backward)


def records_split_into_rows(model, optimizer, batches):
    descend(model, optimizer, ((x.repeat(2, 1),) for (x,) in batches))


def own_optimizer(model, *_):
    descend(model, torch.optim.SGD(model.parameters(), lr=1), DataLoader(RECORDS, 6))


def step_by_hand(model, _, batches):
    model(next(iter(batches))[0]).mean().backward()
    model.weight.data -= model.weight.grad


def around_the_noise(model, optimizer, batches):
    for (x,) in batches:
        model(x).mean().backward()
        torch.optim.SGD.step(optimizer)


def an_epoch_too_many(*arguments):
    descend(*arguments), descend(*arguments)


@pytest.mark.parametrize(
    ("loop", "error", "message"),
    [
        (own_batches, ConfigError, "new batch from private_batches"),
        (one_batch_twice, ConfigError, "new batch from private_batches"),
        (backward_twice, ConfigError, r"backward\(\) once"),
        (accumulating, ConfigError, "add up gradients"),
        (own_optimizer, ConfigError, "another optimizer"),
        (around_the_noise, ConfigError, "backward pass had no step"),
        (step_by_hand, ConfigError, "backward pass had no step"),
        (records_split_into_rows, ConfigError, "one gradient for each record"),
        (an_epoch_too_many, BudgetError, "covers 1 epochs"),
    ],
)
def test_loops_that_would_void_the_budget_are_stopped(loop, error, message):
    with pytest.raises(error, match=message):
        train(linear(2), loop=loop)


@pytest.mark.parametrize("when", ["before", "after", "another model"])
def test_the_model_takes_no_step_outside_the_block(when):
    model, other = linear(2), linear(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def function():
        own_optimizer(model if when == "before" else other)
        with private_batches(model, optimizer, RECORDS) as batches:
            descend(model, optimizer, batches)
        if when == "after":
            own_batches(model, optimizer, None)
        return arrays_of(model)

    if when == "another model":
        assert protected(dp_sgd(), function, arrays_of(model)).arrays["weight"].any()
    else:
        with pytest.raises(ConfigError, match="step without noise"):
            protected(dp_sgd(), function)


class Remembering(nn.Module):
    def __init__(self, persistent=True, used=False):
        super().__init__()
        self.register_buffer("seen", torch.zeros(2), persistent)
        self.used = used

    def forward(self, x):
        earlier, self.seen = self.seen, x.mean(dim=0)
        return x - earlier * self.used


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(dim=0)


@pytest.mark.parametrize(
    ("layer", "data", "message"),
    [
        (nn.BatchNorm1d(2), RECORDS, "layer '0'. BatchNorm.*ModuleValidator.fix"),
        (nn.BatchNorm1d(2).requires_grad_(False), RECORDS, "'0' is using the statistics"),
        (nn.BatchNorm1d(2, affine=False, track_running_stats=False).eval(), RECORDS, "mixes"),
        (nn.LSTM(2, 2), RECORDS, "DPLSTM"),
        (Centring(), VARIED, "layer '0' .* depends on the other records"),
        (Remembering(), RECORDS, "changed the buffer '0.seen'"),
        (Remembering(), VARIED, "array '0.seen' has changed"),
        (Remembering(persistent=False, used=True), VARIED, "or of an earlier one"),
        (nn.Embedding(3, 2, max_norm=0.01), TensorDataset(torch.arange(3)), "max_norm"),
    ],
)
def test_layers_that_would_leak_are_refused(layer, data, message):
    with pytest.raises(ConfigError, match=message):
        train(nn.Sequential(layer, nn.Linear(2, 1)), data)


@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, nn.NLLLoss])
@pytest.mark.parametrize("options", [{"weight": torch.tensor([1.0, 9])}, {"ignore_index": 1}])
def test_a_mean_that_one_records_label_would_rescale_is_refused(kind, options):
    def loop_with(criterion):
        def loop(model, optimizer, batches):
            for x, y in batches:
                criterion(model(x), y).mean().backward()
                optimizer.step()

        return loop

    data = TensorDataset(torch.ones(6, 2), torch.arange(6) % 2)
    with pytest.raises(ConfigError, match='reduction="none"'):
        train(nn.Linear(2, 2), data, loop_with(kind(**options)))
    assert train(nn.Linear(2, 2), data, loop_with(kind(**options, reduction="none")), run=2).arrays


def test_a_buffer_may_change_if_it_neither_leaves_nor_acts_on_other_records():
    model = nn.Sequential(Remembering(persistent=False), nn.Dropout(), linear(2))
    model.register_buffer("running_mean", torch.tensor([torch.nan]))
    assert train(model, VARIED).arrays["2.weight"].all()


@pytest.mark.parametrize("how", ["statistics", "by hand", "plain step"])
def test_a_backbone_that_learns_outside_the_block_stays_on_the_node(how):
    backbone, head = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval(), linear(2)
    whole, optimizer = nn.Sequential(backbone, head), torch.optim.SGD(head.parameters(), lr=1)

    def function():
        if how == "plain step":
            own_optimizer(backbone)
        backbone.requires_grad_(False)
        if how == "statistics":
            backbone.train()(*VARIED.tensors)
        if how == "by hand":
            backbone[0].bias.copy_(VARIED.tensors[0].mean(dim=0))
        model = whole if how == "by hand" else head
        with private_batches(model, optimizer, VARIED) as batches:
            descend(model, optimizer, batches)
        return arrays_of(whole)

    with pytest.raises(ConfigError, match=r"array '0\..*not by DP-SGD's noised steps"):
        protected(dp_sgd(), function, arrays_of(whole))
    if how == "statistics":  # What would have left gives the records' mean exactly.
        assert torch.allclose(10 * backbone[1].running_mean, backbone[0](torch.tensor([5.0, 6])))


def test_a_size_below_the_truth_loses_no_record_and_allows_no_schedule(seeded):
    noise = dp_sgd(epsilon=1e6, clip_norm=2, public_size=4)
    assert train(linear(2), noise=noise).arrays["weight"][0] == pytest.approx([-1.5] * 2, abs=0.01)

    def scheduled(model, optimizer, batches):
        torch.optim.lr_scheduler.StepLR(optimizer, 100)
        descend(model, optimizer, batches)

    with pytest.raises(ConfigError, match="Raise public_size"):
        train(linear(2), loop=scheduled, noise=noise, run=2)


def test_an_optimizer_from_before_a_change_of_layers_is_refused():
    def function():
        with private_batches(linear(2), torch.optim.Adam(linear(2).parameters()), RECORDS):
            pytest.fail("training began")

    with pytest.raises(ConfigError, match="exactly the model's trainable parameters"):
        protected(dp_sgd(), function)
    assert not ledger().statements()


def test_the_mod_and_the_train_function_must_both_use_it():
    with pytest.raises(ConfigError, match="did not use it"):
        protected(dp_sgd(), dict)
    with pytest.raises(ConfigError, match="Add that option"):
        train(linear(2), noise=lambda context: None)


@pytest.mark.parametrize("noise", [None, dp_sgd()])
def test_the_received_model_is_freed_before_the_app_runs(noise):
    handed = [{"weight": np.zeros((1, 2), np.float32)}]
    array = weakref.ref(handed[0]["weight"])

    def run():
        raise LookupError("freed" if array() is None else "held")

    with pytest.raises(LookupError, match="freed"):
        protect(
            run,
            noise=noise,
            context=context(),
            training=True,
            received=handed.pop(),
            min_cohort=3,
            training_id="a",
        )


def test_loading_opacus_does_not_double_the_log():
    script = "import logging, flower_ppfl.clients.dp_sgd; print(logging.root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
