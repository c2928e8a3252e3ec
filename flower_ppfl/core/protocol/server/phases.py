"""What goes into a phase, and what comes out of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.metrics import Total
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.rounds import Contributor
from flower_ppfl.core.protocol.server.standing import Failure
from flower_ppfl.core.protocol.server.training import Snapshot
from flower_ppfl.errors import PpflError


class PhaseFailed(PpflError):
    """Its text completes the sentence "The round failed, because"."""


class TooFew(PhaseFailed):
    """Fewer nodes have an update than a cohort needs."""


class Dominated(PhaseFailed):
    """The mean would be little else than one node's update."""


class Spoiled(PhaseFailed):
    """The sum is not that of well-formed uploads, or has moved the model too far."""

    def __init__(self, reason: m.Reason = m.Reason.CHECK_FAILED) -> None:
        if reason is m.Reason.TOO_FAR:
            cause = "a node poisoned it, or max_change is too small"
        else:
            cause = "a node or a blinder spoiled the sum, or the server altered it"
        super().__init__(f"{reason.value}, so {cause}")


@dataclass(frozen=True)
class Task:
    """What the app's server wants of one node."""

    carrier: object
    record_name: str
    config: bytes = b""
    """Equal for nodes that are told the same."""
    config_apart_from_round: bytes = b""


@dataclass(frozen=True)
class Sampling:
    """Says that a job's nodes were drawn at random, so that others would do as well."""

    in_groups: bool
    on_added: Callable[[Sequence[Peer]], object] = lambda peers: None
    """Hears of the nodes that are added, before they are sent work."""


@dataclass(frozen=True)
class Job:
    """What the app's server wants of one phase."""

    round: int
    tasks: Mapping[int, Task]
    """By node id."""
    weight_key: str
    timeout: float
    attachment: bytes = b""
    objection: Callable[[Collection[float]], str] = lambda weights: ""
    """Says why the strategy cannot use a cohort with these weights, if it cannot."""
    sampling: Sampling | None = None
    """With this, a cohort that is too small or dominated gets more nodes."""


@dataclass(frozen=True, repr=False)
class Tally:
    """What came of a phase. One that has a problem has no totals."""

    job: Job
    phase: m.Phase
    snapshot: Snapshot
    """The global model that the nodes worked on."""
    selected: Sequence[Peer]
    blinders: Sequence[Peer]
    uploads: Mapping[Peer, m.Upload]
    dropped: Mapping[Peer, Failure]
    totals: Mapping[str, Total]
    problem: str
    out_of_budget: bool
    """Whether the main cause of the problem is that nodes have spent their privacy budgets."""

    @property
    def weights(self) -> dict[Peer, float]:
        return {peer: upload.ticket.member.weight for peer, upload in self.uploads.items()}

    @property
    def contributors(self) -> tuple[Contributor, ...]:
        return tuple(
            Contributor(
                p.node_id, p.identity, p.hello.attachment, u.ticket.member.weight, u.attachment
            )
            for p, u in self.uploads.items()
        )
