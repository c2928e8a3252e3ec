"""Which of Flower's strategies can be wrapped, and that they then compute what they did before."""

import re

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.clientapp.mod import fixedclipping_mod
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import FedAdam, FedAvg

from flower_ppfl.clients import BlindedPaillierMod, UpdateNoise
from flower_ppfl.errors import ConfigError, EncryptedModelError, TrainingError
from flower_ppfl.flower_records import to_arrays, to_record
from flower_ppfl.strategies import BlindedPaillierStrategy
from tests.apps import INITIAL, Toy, assert_same, no_evaluation, train
from tests.flower.plain import QUICK
from tests.grid import MemoryGrid

ON_THE_MEAN = {
    "FedAvgM": lambda: flower.FedAvgM(server_momentum=0.9, server_learning_rate=0.7),
    "FedAdam": FedAdam,
    "FedYogi": flower.FedYogi,
    "FedAdagrad": flower.FedAdagrad,
}
ON_EACH_UPDATE = {
    "FedMedian": flower.FedMedian,
    "FedTrimmedAvg": flower.FedTrimmedAvg,
    "Krum": flower.Krum,
    "MultiKrum": flower.MultiKrum,
    "Bulyan": flower.Bulyan,
    "QFedAvg": lambda: flower.QFedAvg(client_learning_rate=0.1),
    "server-side clipping": lambda: flower.DifferentialPrivacyServerSideFixedClipping(
        FedAvg(), 1.0, 1.0, 3
    ),
    "server-side adaptive": lambda: flower.DifferentialPrivacyServerSideAdaptiveClipping(
        FedAvg(), 0.01, 30
    ),
    "a median inside clipping": lambda: flower.DifferentialPrivacyClientSideFixedClipping(
        flower.FedMedian(), 1.0, 1.0, 3
    ),
}


def plain_result(strategy, toy, rounds):
    with MemoryGrid(toy.app) as grid:
        return to_arrays(strategy.start(grid, to_record(INITIAL), rounds).arrays)


def test_start_takes_flowers_arguments_by_position():
    toy, seen = Toy(), []
    with MemoryGrid(toy.app) as grid:
        strategy = BlindedPaillierStrategy(FedAvg(), **QUICK)
        result = strategy.start(
            grid, to_record(INITIAL), 2, 60, None, None, lambda n, _: seen.append(n)
        )
    assert seen == [0, 2]
    assert_same(result.arrays, toy.mean(2))


def test_the_wrapped_strategys_attributes_are_the_wrappers():
    strategy = BlindedPaillierStrategy(inner := FedAvg())
    strategy.fraction_train = 0.5
    assert (inner.fraction_train, strategy.weighted_by_key) == (0.5, "num-examples")


def test_a_minimum_is_raised_to_min_cohort_without_changing_the_strategy():
    toy, inner = Toy(), FedAvg(fraction_train=0.1, fraction_evaluate=0)
    before = dict(vars(inner))
    with MemoryGrid(toy.app, 6) as grid:
        train(grid, inner, rounds=1)
    assert len(toy.calls) == 3
    assert (vars(inner), type(inner)) == (before, FedAvg)


def test_flowers_log_says_how_many_nodes_train(caplog):
    toy = Toy()
    with MemoryGrid(toy.app, 9) as grid:
        train(grid, FedAvg(fraction_train=0.5, fraction_evaluate=0), rounds=1)
    assert len(toy.calls) == 6  # Two groups of three, for the four that Flower would sample.
    assert re.findall(r"configure_train: Sampled (\d+) nodes \(out of 9", caplog.text) == ["6"]


def test_fedprox_sends_its_setting_under_any_reveal():
    seen = []

    def spy(message, context, call_next):
        seen.append(message.content["config"].get("proximal-mu"))
        return call_next(message, context)

    toy = Toy(mods=[BlindedPaillierMod(), spy])
    with MemoryGrid(toy.app) as grid:
        result = train(grid, flower.FedProx(fraction_evaluate=0, proximal_mu=0.25))
    assert seen == [0.25] * 6
    assert_same(result.arrays, toy.mean(2))


@pytest.mark.parametrize("name", ON_THE_MEAN)
def test_a_server_optimiser_needs_every_round_and_then_matches_itself(name):
    with pytest.raises(ConfigError, match='reveal="every-round"'):
        BlindedPaillierStrategy(ON_THE_MEAN[name](), reveal="final")
    with MemoryGrid(Toy().app) as grid:
        result = train(grid, ON_THE_MEAN[name](), rounds=3, reveal="every-round")
    assert_same(result.arrays, plain_result(ON_THE_MEAN[name](), Toy(mods=[]), 3), 1e-6)


@pytest.mark.parametrize("name", ON_EACH_UPDATE)
def test_a_strategy_that_needs_single_updates_is_refused(name):
    with pytest.raises(ConfigError, match="each node's own update"):
        BlindedPaillierStrategy(ON_EACH_UPDATE[name](), reveal="every-round", needs_only_mean=True)


class Halving(FedAvg):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        return to_record({name: a / 2 for name, a in to_arrays(arrays).items()}), metrics


def test_an_aggregation_that_changes_the_mean_needs_every_round():
    with MemoryGrid(Toy().app) as grid, pytest.raises(EncryptedModelError, match='"every-round"'):
        train(grid, Halving())
    with MemoryGrid(Toy().app) as grid:
        result = train(grid, Halving(), reveal="every-round")
    assert_same(result.arrays, plain_result(Halving(), Toy(mods=[]), 2))


def test_a_subclass_that_only_configures_needs_no_declaration():
    class Scheduled(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            config["rate"] = 1 / server_round
            return super().configure_train(server_round, arrays, config, grid)

    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        assert_same(train(grid, Scheduled()).arrays, toy.mean(2))


def test_a_strategy_that_sends_another_model_is_refused():
    class Personalising(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return super().configure_train(server_round, ArrayRecord([np.ones(3)]), config, grid)

    with MemoryGrid(Toy().app) as grid, pytest.raises(ConfigError, match="as it was given"):
        train(grid, Personalising())


def clipping(noise=0.0, nodes=3):
    return flower.DifferentialPrivacyClientSideFixedClipping(no_evaluation(), noise, 0.5, nodes)


def test_client_side_clipping_matches_itself_for_its_exact_cohort():
    with pytest.raises(ConfigError, match='reveal="every-round"'):
        BlindedPaillierStrategy(clipping())
    toy = Toy(weight=lambda _: 1, mods=[BlindedPaillierMod(), fixedclipping_mod])
    with MemoryGrid(toy.app) as grid:
        result = train(grid, clipping(), reveal="every-round")
    plain = plain_result(clipping(), Toy(weight=lambda _: 1, mods=[fixedclipping_mod]), 2)
    assert_same(result.arrays, plain, 1e-6)


def test_client_side_clipping_refuses_a_cohort_that_its_noise_does_not_cover():
    mods = [BlindedPaillierMod(), fixedclipping_mod]
    with MemoryGrid(Toy(mods=mods).app) as grid, pytest.raises(TrainingError, match="equal weight"):
        train(grid, clipping(1.0), reveal="every-round")
    toy = Toy(mods=mods)
    with MemoryGrid(toy.app, 4) as grid, pytest.raises(ConfigError, match="Have it sample 3"):
        train(grid, clipping(1.0), reveal="every-round")
    assert toy.calls == []


@pytest.mark.parametrize("noise", [None, UpdateNoise(epsilon=8, delta=1e-5, clip_norm=1, rounds=3)])
def test_batch_norm_survives_fedadam(noise):
    import torch  # Here, so that a base install runs the other tests.

    net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6))
    net[1].running_var.fill_(0.001)

    def update(partition, server_round, model):
        smaller = {name: array * 0.5 for name, array in model.items() if array.dtype.kind == "f"}
        return model | smaller | {"1.num_batches_tracked": np.asarray(10 * server_round)}

    toy = Toy(update, mods=[BlindedPaillierMod(noise=noise)])
    initial = to_arrays(ArrayRecord(net.state_dict()))
    with MemoryGrid(toy.app) as grid:
        inner = FedAdam(fraction_evaluate=0)
        result = train(grid, inner, rounds=3, initial=initial, reveal="every-round")
    for model in [*(call.received for call in toy.calls), to_arrays(result.arrays)]:
        net.load_state_dict(to_record(model).to_torch_state_dict())
        assert (net[1].running_var >= 0).all()
        assert net.eval()(torch.ones(2, 4)).isfinite().all()
        assert {n: a.dtype for n, a in model.items()} == {n: a.dtype for n, a in initial.items()}


def test_evaluate_fn_under_never_is_refused_before_any_message():
    with MemoryGrid(Toy().app) as grid, pytest.raises(ConfigError, match="evaluate on the nodes"):
        train(grid, reveal="never", start={"evaluate_fn": lambda *_: None})
    assert grid.sent == []


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("reveal", value) for value in ("always", None, True)),
        *(("min_cohort", value) for value in (1, 0, 2.5, "3", 1025)),
        *(("key_bits", value) for value in (1024, 3072.0, 10**6)),
        *(("patience", value) for value in (0, float("nan"), float("inf"))),
        *(("max_change", value) for value in (0, "1")),
        ("fixed_groups", "no"),
        ("needs_only_mean", 1),
        ("cipher", "aes"),
        ("resume", 3),
        ("incentives", object()),
    ],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(ConfigError, match=option):
        BlindedPaillierStrategy(FedAvg(), **{option: value})


def test_numpy_integers_serve_as_options():
    toy = Toy()
    with MemoryGrid(toy.app) as grid:
        result = train(grid, rounds=np.int64(1), min_cohort=np.int32(3), key_bits=np.int64(2048))
    assert_same(result.arrays, toy.mean(1))


def test_the_wrong_kind_of_wrapping_says_which_is_right():
    with pytest.raises(ConfigError, match="BlindedPaillierServerApp"):
        BlindedPaillierStrategy(LegacyFedAvg())
    outer = flower.DifferentialPrivacyClientSideFixedClipping(
        BlindedPaillierStrategy(FedAvg()), 1.0, 1.0, 3
    )
    with MemoryGrid(Toy().app) as grid, pytest.raises(ConfigError, match="outermost"):
        outer.start(grid, to_record(INITIAL), 1)
