"""A node sends an update again only where no two sums of it can be had."""

from dataclasses import replace

import pytest

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.node import grants, resending
from flower_ppfl.core.protocol.node.policy import Policy, Refused
from tests.protocol.scene import ATTEMPT, TERMS, node_in


@pytest.fixture
def node(tmp_path):
    node = node_in(tmp_path)
    grants.card(node)
    return node


@pytest.fixture
def admits(node):
    def admit(letters, config=bytes(32), shares_noise=False, pins="", **changes):
        """A capital letter is the same blinder with a new secret."""
        blinders = tuple(m.BlinderId(x.lower().encode() * 32, x.encode() * 32) for x in letters)
        pinning = replace(node, policy=Policy(blinders=frozenset(x.encode() * 32 for x in pins)))
        try:
            attempt = replace(ATTEMPT, blinders=blinders, **changes)
            sent = resending.describe(node, attempt, config)
            resending.admit(pinning, attempt, sent, shares_noise=shares_noise)
        except Refused:
            return False
        return True

    return admit


def test_a_pinned_blinder_keeps_its_secret(admits):
    assert [admits(x, pins="a") for x in ["abc", "Abc", "ade"]] == [True, False, True]


@pytest.mark.parametrize("greeted_again", [False, True])
def test_an_update_does_not_outlast_the_end_of_its_session(node, greeted_again):
    """Another process may end the session while this one holds the update."""
    sent = resending.describe(node, ATTEMPT, bytes(32))
    node.store.erase_session()
    if greeted_again:
        grants.card(node)
    with pytest.raises(Refused, match="lost this run's secrets"):
        resending.admit(node, ATTEMPT, sent, shares_noise=False)


def test_a_new_attempt_keeps_a_blinder_of_each_earlier_one(admits):
    tries = ["abc", "def", "cde", "def", "ABC", "adf"]
    assert [admits(letters) for letters in tries] == [True, False, True, False, False, True]


def test_under_shared_noise_it_keeps_them_all(admits):
    assert [admits(x, shares_noise=True) for x in ["abc", "abd", "abcd"]] == [True, False, True]


def test_it_sends_only_a_few_times_in_each_round(admits):
    assert [admits("abc") for _ in range(8)] == [True] * m.MAX_ATTEMPTS + [False] * 2
    assert admits("def", round=2)
    assert not admits("abc")


def test_it_sends_again_only_for_the_same_terms_key_model_and_config(admits):
    assert admits("abc")
    looser = replace(TERMS, reveal=m.Reveal.EVERY_ROUND)
    for change in [
        {"terms": looser},
        {"key_id": b"k" * 16},
        {"model": b"m" * 32},
        {"config": b"c" * 32},
    ]:
        assert not admits("abc", **change)
