"""Kill a node at each line that it runs between training and replying, and count both sides."""

import itertools
import json
import os
import signal
import sys

import numpy as np
from flwr.app import Context, RecordDict

from flower_ppfl.clients.privacy import UpdateNoise, protect
from flower_ppfl.core.protocol.outcome import Outcome
from flower_ppfl.noise import Ledger

FOLDER = sys.argv[1]
MODEL = {"w": np.zeros(1)}


def reply(last_line=None):
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("privacy.py", "storage.py", "ledger.py")):
            return None
        if next(lines) == last_line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    def train():
        if last_line is not None:
            sys.settrace(trace)
        return Outcome(1, 1, MODEL, {})

    protect(
        train,
        noise=UpdateNoise(epsilon=1, delta=1e-5, clip_norm=1, rounds=10_000),
        context=Context(1, 1, {"ppfl-home": FOLDER}, RecordDict(), {}),
        training=True,
        received=MODEL,
        min_cohort=3,
        training_id="1",
    )


def charged():
    return Ledger(FOLDER).statements()[0].rounds_used


reply()
replied, attempts = False, []
while not replied:
    before = charged()
    if not (child := os.fork()):
        reply(len(attempts))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    replied = status == 0
    attempts.append((replied, charged() - before))
print(json.dumps(attempts))
