"""Which nodes blind.

Marked nodes do if there are any at the start, and otherwise three training nodes. Pinned nodes and
late marked ones are added, and replace nobody: a node must not become everyone's only blinder by
saying so.
"""

from collections.abc import Collection, Sequence

from flower_ppfl.core.protocol.messages import MAX_BLINDERS
from flower_ppfl.core.protocol.server.peer import Peer

_TRAINING_BLINDERS = 3
_WRONG_CLOCK_SECONDS = 600


class BlinderChoice:
    """The current blinders, of which the ``required`` ones are never replaced."""

    def __init__(self) -> None:
        self.current: list[Peer] = []
        self._started = False
        self.required: list[Peer] = []
        self._trainers_wanted = _TRAINING_BLINDERS

    def start(self) -> None:
        """From now on, the marked and pinned blinders are never replaced."""
        self._started = True

    def choose(self, ready: Sequence[Peer], keep: Collection[Peer]) -> str | None:
        """Set `current`, or say what is missing. Those in ``keep`` stay if they can."""
        pins = {identity for peer in ready for identity in peer.hello.pinned_blinders}
        marked = [peer for peer in ready if peer.hello.marked]
        named = list(dict.fromkeys([*marked, *(peer for peer in ready if peer.identity in pins)]))
        if not self._started:
            if len(marked) > MAX_BLINDERS:
                return f"There are {len(marked)} blinders. Mark at most {MAX_BLINDERS}."
            self._trainers_wanted = 0 if marked else _TRAINING_BLINDERS
            self.required = named[: MAX_BLINDERS - self._trainers_wanted]
        if absent := [peer for peer in self.required if not peer.ready]:
            return f"The marked or pinned blinder {absent[0]} is gone. Start it again."

        def rank(peer: Peer) -> tuple[object, ...]:
            return (
                peer not in keep,
                abs(peer.clock_offset) > _WRONG_CLOCK_SECONDS,
                peer.standing.setbacks,
                peer not in self.current,
                # A node without a roster may be a stranger to the others, who would refuse it.
                not peer.hello.has_roster,
            )

        others = [peer for peer in ready if peer not in self.required and not peer.hello.marked]
        chosen = [*self.required, *sorted(others, key=rank)[: self._trainers_wanted], *named]
        chosen = list(dict.fromkeys(chosen))[:MAX_BLINDERS]
        if set(chosen) != set(self.current):
            self.current = chosen
        return None
