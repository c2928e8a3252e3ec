"""What the server makes of a node that refuses its app."""

import pytest
from flwr.app import Error, Message

from flower_ppfl.core.protocol.server.standing import Failure, Fault, Standing
from flower_ppfl.errors import TrainingError
from flower_ppfl.flower_internals import INVALID_FAB
from flower_ppfl.supernode.refusals import not_approved
from tests.apps import Toy, journal, step_of, train
from tests.grid import MemoryGrid

HASH = "ab" * 32


def refusing(text):
    return lambda message, context: Message(Error(INVALID_FAB, text), reply_to=message)


def test_the_log_and_the_error_give_the_hash_and_the_command(caplog):
    grid = MemoryGrid(refusing(not_approved(HASH)))
    with grid, pytest.raises(TrainingError) as raised:
        train(grid)
    for text in (caplog.text, str(raised.value)):
        assert "its operator has not approved this app" in text
        assert f"flower-ppfl approve {HASH}" in text


@pytest.mark.parametrize("text", ["secret", not_approved(HASH) + "; secret", HASH, None])
def test_no_other_text_of_a_node_is_repeated(text, caplog):
    with MemoryGrid(refusing(text)) as grid, pytest.raises(TrainingError, match="refused to run"):
        train(grid)
    assert "secret" not in caplog.text
    assert HASH not in caplog.text


def test_a_node_that_is_approved_in_mid_run_comes_back(first_key):
    toy = Toy()

    def approved_in_round_1(message, context):
        approved = ("train", 1) in map(step_of, grid.sent)
        return (toy.app if approved else refusing(not_approved(HASH)))(message, context)

    with MemoryGrid(toy.app, 4) as grid:
        grid.nodes[3].app = approved_in_round_1
        train(grid, rounds=3)
    sizes = [len(entry.cohort) for entry in journal().rounds if entry.cohort]
    assert (sizes[0], sizes[-1]) == (3, 4)


def test_a_node_that_has_refused_often_is_still_asked_every_fourth_round():
    standing = Standing()
    for _ in range(20):
        standing.failed("greet", Failure(Fault.NOT_APPROVED), 1, vital=True)
    assert [standing.is_due(number, needed=False) for number in (4, 5)] == [False, True]


def test_a_revocation_in_mid_round_is_named_in_the_error(first_key):
    toy = Toy()

    def revoked_after_training(message, context):
        revoked = ("unblind-train", 1) in map(step_of, grid.sent)
        return (refusing(not_approved(HASH)) if revoked else toy.app)(message, context)

    with MemoryGrid(toy.app) as grid:
        grid.nodes[0].app = revoked_after_training
        with pytest.raises(TrainingError, match=f"flower-ppfl approve {HASH}"):
            train(grid)


def test_a_blinder_that_is_revoked_is_named_at_once_and_waited_for(first_key, caplog):
    toy = Toy()

    def revoked_until_named(message, context):
        revoked = ("unblind-train", 1) in map(step_of, grid.sent) and HASH not in caplog.text
        return (refusing(not_approved(HASH)) if revoked else toy.app)(message, context)

    with MemoryGrid(toy.app) as grid:
        grid.nodes[0].app = revoked_until_named
        train(grid, rounds=1)
    assert HASH in caplog.text
    assert grid.elapsed < 30
    assert not any(entry.failure for entry in journal().rounds)
