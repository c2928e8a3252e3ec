"""200 nodes, a tenth sampled, and 30% vanishing in each round, which is noticed a minute late."""

import random

import pytest

from flower_ppfl.core.protocol import messages as m
from tests.session.network import Network, Server

NOTICED_AFTER = 60


class Churning(Network):
    """A node vanishes before its work comes, or in the midst of it, and is back for the next round.

    Those that ``may_finish`` vanish as often just after their first reply: an upload, or a probe's.
    """

    def __init__(self, seed, may_finish):
        super().__init__(200)
        self.generator, self.may_finish, self.after_reply = random.Random(seed), may_finish, set()
        for node in self.nodes:
            node.seconds = self.generator.uniform(20, 40)

    def plan_round(self, number):
        for node in self.nodes:
            node.start()
        self.after_reply = set()
        self.before["train", number] = self.vanish

    def vanish(self):
        for node in self.generator.sample(self.nodes, 60):
            moment = self.generator.randrange(3 if self.may_finish(node) else 2)
            if moment == 2:
                self.after_reply.add(node)
            else:
                seconds = moment * self.generator.uniform(2, node.seconds)
                self.after(seconds, lambda node=node: node.stop(NOTICED_AFTER))

    def replies(self, node, request, reply):
        if node in self.after_reply:
            node.stop(NOTICED_AFTER)
        return [(0, reply)]


def churn(rounds, seed, *, anyone_may_finish=False):
    """Return the share of finished training that entered the model, and the rounds lost."""

    def may_finish(node):
        blinders = {peer.identity for peer in server.context.enrolment.blinders}
        return anyone_may_finish or node.identity in blinders

    def each_round(number):
        if number <= rounds:
            network.plan_round(number)
        else:  # A calm one, as a last round that fails is an error.
            network.plan_round(0)
            network.before.clear()

    network = Churning(seed, may_finish)
    server = Server(network, "never", sample=20, each_round=each_round)
    server.succeeds(rounds + 1)
    calls = [c for c in network.calls if c.phase is m.Phase.TRAIN and c.round <= rounds]
    assert len(calls) == len({(call.node, call.round) for call in calls})
    used = sum(len(cohort) for number, cohort in server.cohorts.items() if number <= rounds)
    return used / sum(call.finished for call in calls), server.failed


def test_churn_loses_a_round_only_with_all_its_blinders():
    used, failed = churn(5, seed=0)
    assert all("all its blinders" in problem for problem in failed.values())
    assert used > 0.9 - len(failed) / 4


@pytest.mark.long
def test_churn_wastes_little_training(record_property):
    used, failed = churn(300, seed=1)
    record_property("used", used)
    record_property("lost", len(failed))
    assert used >= 0.93
    assert len(failed) <= 300 / 15
