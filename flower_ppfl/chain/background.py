"""A thread that keeps a relay going, so that training never waits for a chain."""

import threading

from flower_ppfl.chain.relay import LONGEST_PAUSE, Relay
from flower_ppfl.chain.sender import POLL_SECONDS

_LAST_TRIES = 3


class BackgroundRelay:
    """Runs from when it is made until `finish`."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._wanted = threading.Event()
        self._patience: float | None = None
        self._thread = threading.Thread(target=self._run, name="ppfl-rewards", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wanted.set()

    def finish(self, patience: float) -> None:
        """Stop once all is mined, the chain keeps failing or ``patience`` seconds have passed."""
        self._patience = patience
        self.wake()
        self._thread.join(patience)

    def _run(self) -> None:
        pause = POLL_SECONDS
        while self._patience is None:
            # With nothing to send, it still looks for reorganisations now and then.
            pause = LONGEST_PAUSE if self._relay.settle(0) else min(2 * pause, LONGEST_PAUSE)
            if self._wanted.wait(pause):
                self._wanted.clear()
                pause = POLL_SECONDS
        self._relay.settle(self._patience, _LAST_TRIES)
