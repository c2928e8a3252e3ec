"""Whoever opens a sum finds no more in it than in FedAvg's mean in the model's dtype."""

import numpy as np
import pytest

from flower_ppfl.core.ciphers.base import Cipher
from flower_ppfl.core.ciphers.lanes import Lane
from tests.apps import CIPHERS, Toy, no_evaluation, train
from tests.ciphers.searches import LUCK, WEIGHTS, in_float64, separated, sparse_step, table, traced
from tests.grid import MemoryGrid

pytestmark = pytest.mark.no_shortcuts


@pytest.fixture
def opened(monkeypatch):
    """The lane and the unrounded mean of each sum that a node decrypts, or the server decodes."""
    seen = {"decrypt": [], "decode": []}

    def watch(name):
        method = getattr(Cipher, name)

        def watched(self, first, plan, start, *args, **options):
            mean = method(self, first, *in_float64(plan, start), *args, **options)
            seen[name].append((plan.arrays[0].lane, mean["w"]))
            return method(self, first, plan, start, *args, **options)

        monkeypatch.setattr(Cipher, name, watched)

    for name in seen:
        watch(name)
    return seen


def run(update, start, rounds=1, **options):
    toy = Toy(
        lambda node, number, model: {"w": update(node, number, model["w"])}, WEIGHTS.__getitem__
    )
    with MemoryGrid(toy.app, len(WEIGHTS)) as grid:
        train(grid, no_evaluation(), rounds=rounds, initial={"w": start}, **options)
    return toy


def require_untraceable(mean, toy, number, dtype):
    sent = next(call.received["w"] for call in toy.calls if call.round == number)
    plain = traced(toy.mean(number)["w"].astype(dtype), sent, dtype)
    assert traced(mean, sent, dtype) < min(plain, 0.4) + LUCK


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize(("reveal", "reader"), [("never", "decrypt"), ("every-round", "decode")])
def test_no_reader_traces_rows_to_their_nodes(opened, cipher, reveal, reader):
    start = table(np.float32)
    toy = run(lambda node, _, w: sparse_step(w, node, 0.01), start, cipher=cipher, reveal=reveal)
    require_untraceable(opened[reader][-1][1], toy, 1, np.float32)


def test_a_node_cannot_separate_the_other_two_in_a_later_round(opened):
    def update(node, number, array):
        step = np.random.default_rng([node, number]).uniform(-0.01, 0.01, array.shape)
        return (array + step).astype(np.float16)

    toy = run(update, table(np.float16), 2, cipher="hybrid", reveal="never")
    calls = {call.partition: call.returned["w"] for call in toy.calls if call.round == 2}
    replies, (lane, mean) = [calls[node] for node in range(3)], opened["decrypt"][-1]
    assert lane < Lane.WORD
    plain = separated(toy.mean(2)["w"].astype(np.float16), replies)
    assert separated(mean, replies) < plain + 0.05 < 0.1


def test_an_update_that_is_sent_again_is_dithered_too(opened):
    def update(node, number, array):
        return sparse_step(array, node, 0.01) if number == 2 else array

    toy = run(update, table(np.float32), 2, cipher="hybrid", reveal="never")
    lane, mean = opened["decrypt"][-1]
    # The array was frozen in the round's first attempt.
    assert lane is Lane.WORD
    require_untraceable(mean, toy, 2, np.float32)


def test_a_widened_value_moves_within_the_cell_of_its_own_dtype(opened):
    def update(node, _, array):
        # Node 0 steps in float64. Float32 values under that dtype would not be dithered.
        return sparse_step(array.astype(np.float32 if node else np.float64), node, 0.01)

    toy = run(update, table(np.float32), cipher="hybrid", reveal="never")
    require_untraceable(opened["decrypt"][-1][1], toy, 1, np.float32)
