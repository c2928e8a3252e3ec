"""Kills a server before its first step, then before its second, and so on, until one finishes.

A step is anything that outlives the process: a commit, or a transaction sent to the chain. The
server dies on either side of each. Forking spares every run the imports.
"""

import itertools
import os
import signal
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

from flower_ppfl.chain import background, relay
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.rpc import RpcNode
from flower_ppfl.core.database import Database
from flower_ppfl.strategies.rewards import ContractRewards
from tests.chain.tools import Factory


def die_at(point):
    points = itertools.count(1)
    writing, request = Database.writing, RpcNode.request

    def pass_point():
        if next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def fatal_writing(self):
        with writing(self) as connection:
            yield connection
            pass_point()
        pass_point()

    def fatal_request(self, method, *params):
        if method != "eth_sendRawTransaction":
            return request(self, method, *params)
        pass_point()
        result = request(self, method, *params)
        pass_point()
        return result

    Database.writing, RpcNode.request = fatal_writing, fatal_request


def in_child(work):
    """Return the exit code of a process that does the work."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def killed_and_recovered(folder, factories, run_id):
    checkpoint, returned = folder / f"offer-{run_id}", folder / f"finished-{run_id}"

    def serve():
        """A run that resumes has the cohort in its checkpoint, and repeats only `finished`."""
        rewards = ContractRewards()
        if not checkpoint.exists():
            checkpoint.write_bytes(rewards.selected(run_id, 1, [f.participant for f in factories]))
        cohort = [factory.contribute(checkpoint.read_bytes(), run_id, 1) for factory in factories]
        rewards.finished(run_id, 1, cohort)
        returned.touch()
        rewards.close()

    def recover():
        relay.Relay(open_chain()).settle(30) if returned.exists() else serve()

    status = in_child(lambda: (die_at(run_id), serve()))
    assert status in (0, -signal.SIGKILL)
    assert in_child(recover) == 0
    return status != 0


def main(folder):
    factories = [Factory(folder / str(size), size, size) for size in (10, 200)]
    RpcNode.final_after = 0  # Or each run would have the steps of watching all earlier ones.
    background.POLL_SECONDS = relay.POLL_SECONDS = 0.02
    return next(n for n in itertools.count(1) if not killed_and_recovered(folder, factories, n))


if __name__ == "__main__":
    print(main(Path(sys.argv[1])))
