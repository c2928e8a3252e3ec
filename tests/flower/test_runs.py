"""Runs that plain Flower gets right, and that must not stop, stall or differ here."""

import random

import pytest
from flwr.app import Error, Message
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.errors import TrainingError
from flower_ppfl.strategies import sampler
from tests.apps import Toy, assert_same, cohort, journal, nudge, step_of, train
from tests.flower.plain import APIS, App
from tests.grid import MemoryGrid


def three_of(count, kind=FedAvg):
    return kind(
        fraction_train=0.01, fraction_evaluate=0, min_train_nodes=3, min_available_nodes=count
    )


def trained(toy):
    return [(call.round, call.partition) for call in toy.calls]


@pytest.mark.parametrize("api", APIS)
def test_without_fixed_groups_a_seed_gives_the_nodes_of_plain_flower(api):
    class SameIds(MemoryGrid):
        def __enter__(self):
            for number, node in enumerate(self.nodes):
                node.id = 100 + 37 * number % 11
            return super().__enter__()

    def sampled(run, **options):
        calls = []
        app = App((10,) * 9, update=lambda *call: calls.append(call[:2]) or nudge(*call), api=api)
        app.grid = SameIds
        fraction = {"fraction_fit" if api == "older" else "fraction_train": 0.4}
        random.seed(0)
        run(app, app.strategy(evaluate=False, **fraction), 3, **options)
        return sorted(calls)

    assert sampled(App.ours, fixed_groups=False) == sampled(App.plain)


def test_a_seed_gives_the_same_groups():
    def sampled(seed):
        random.seed(seed)
        with MemoryGrid((toy := Toy()).app, 9) as grid:
            train(grid, three_of(9), rounds=3, reveal="never")
        return trained(toy)

    assert sampled(0) == sampled(0) != sampled(1)


def test_the_log_says_how_many_nodes_a_cohort_holds(monkeypatch, caplog):
    monkeypatch.setattr(sampler, "MAX_NODES", 4)
    with MemoryGrid(Toy().app, 5) as grid:
        train(grid, FedAvg(fraction_evaluate=0), rounds=1, fixed_groups=False)
    assert "4 nodes train in place of 5, as a cohort has at most 4." in caplog.messages


def failing_once():
    def update(partition, number, model):
        if not failed:
            failed.append(partition)
            raise RuntimeError
        return nudge(partition, number, model)

    failed = []
    return update


@pytest.mark.parametrize("fixed_groups", [True, False])
def test_a_sample_that_is_too_small_gets_more_nodes_and_they_are_offered_rewards(fixed_groups):
    class Hook:
        def selected(self, run_id, server_round, participants):
            selected.extend(node.node_id for node in participants)

        finished = close = lambda *_: None

    toy, selected = Toy(failing_once()), []
    with MemoryGrid(toy.app, 9) as grid:
        result = train(grid, three_of(9), rounds=1, fixed_groups=fixed_groups, incentives=Hook())
    assert len(toy.calls) == len(cohort(grid, 1)) == 5
    assert_same(result.arrays, toy.mean(1))
    assert {grid.nodes[partition].id for partition in cohort(grid, 1)} < set(selected)


def test_the_older_api_gets_the_added_nodes_results():
    app = App((10,) * 9, update=failing_once(), api="older")
    assert list(app.ours(app.strategy(fraction_fit=0.3), 1).evaluate) == [1]


def test_a_strategy_that_picks_its_nodes_gets_no_others():
    class Picking(FedAvg):
        def configure_train(self, *args):
            return list(super().configure_train(*args))[:3]

    toy = Toy(failing_once())
    with MemoryGrid(toy.app, 6) as grid, pytest.raises(TrainingError, match="only 2 nodes"):
        train(grid, Picking(fraction_evaluate=0), rounds=1)
    assert len(toy.calls) == 2


def test_a_merged_group_stays_merged_after_a_resume():
    random.seed(0)
    toy, cohorts = Toy(weight=lambda partition: 70 if partition == 0 else 1), []
    with MemoryGrid(toy.app, 12) as grid:
        for rounds in (6, 12):
            resume = rounds > 6 and journal().training_id
            train(grid, three_of(12), rounds=rounds, reveal="never", resume=resume)
            cohorts.append({tuple(cohort(grid, n)) for n in range(rounds - 5, rounds + 1)})
    first, second = ({members for members in run if 0 in members} for run in cohorts)
    assert len(first) == 1
    assert first == second


def test_a_round_may_take_longer_than_flowers_twelve_hours():
    class Slow(MemoryGrid):
        def replies(self, node, request, reply):
            seconds = 14 * 3600 * (step_of(request) == ("train", 1))
            assert seconds < request.metadata.ttl
            return [(seconds, reply)]

        def sleep(self, seconds):
            super().sleep(600 * seconds)

    with Slow((toy := Toy()).app) as grid:
        result = train(grid, FedAvg(fraction_evaluate=0), rounds=1, start={"timeout": 24 * 3600})
    assert_same(result.arrays, toy.mean(1))


def test_an_app_that_flower_cannot_load_is_not_blamed_on_the_mod():
    class Unloadable(MemoryGrid):
        def handle(self, node, message):
            return Message(Error(1, "No module named 'torch'"), reply_to=message)

    with (
        Unloadable(None) as grid,
        pytest.raises(TrainingError, match=r"package.*is missing") as caught,
    ):
        train(grid)
    assert "BlindedPaillierMod" not in str(caught.value)
