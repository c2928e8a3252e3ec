"""Which nodes the wrapped strategy sees, and which of them a phase gets."""

from collections.abc import Set

from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.server.phases import Sampling
from flower_ppfl.core.protocol.server.session import Session
from flower_ppfl.errors import TrainingError
from flower_ppfl.logs import logger
from flower_ppfl.strategies.compatibility import Needs

# More calls than this in a row mean that the strategy is waiting for nodes.
_POLLS = 10


class Sampler:
    """Turns Flower's sample into one that can be unblinded, and tells it from a strategy's own."""

    def __init__(self, session: Session, needs: Needs, *, fixed_groups: bool) -> None:
        self._session, self._server, self._needs = session, session.server, needs
        self._fixed_groups = fixed_groups
        self._polls: list[float] = []
        self._drawn: set[int] | None = None
        """None until the nodes are enrolled, as a sample of others says nothing."""
        self._warned = False

    def nodes(self, phase: Phase, at_least: int = 0) -> list[int]:
        """Return the nodes that can work, once there are as many as the strategy waits for."""
        server = self._server
        if self._session.enrolled:
            trainers = self._session.trainers(max(at_least, self._needs.fewest_nodes(phase)))
            node_ids, self._drawn = (
                server.directory.in_flowers_order(trainers),
                self._drawn or set(),
            )
        else:
            node_ids = server.transport.node_ids()
        self._polls.append(server.transport.now())
        waiting = self._polls[_POLLS:]
        if waiting and waiting[-1] - waiting[0] > server.settings.patience:
            raise TrainingError(
                f"The wrapped strategy keeps waiting for more than the {len(node_ids)} training "
                "nodes that there are. Add nodes, or have it sample fewer."
            )
        return node_ids

    def draws_groups(self, phase: Phase) -> bool:
        return self._session.enrolled and self._fixed_groups and not self._is_exact(phase)

    def redraw(self, phase: Phase, sampled: list[int]) -> list[int]:
        """Return the nodes to use in place of those that Flower sampled."""
        if not self._session.enrolled or not sampled:
            return sampled
        if self.draws_groups(phase):
            drawn = [peer.node_id for peer in self._session.draw_groups(len(sampled))]
        else:
            drawn = sampled[:MAX_NODES]
        if len(drawn) != len(sampled):
            why = (
                f"a cohort has at most {MAX_NODES}"
                if len(drawn) < len(sampled)
                else "nodes are drawn in whole groups (fixed_groups)"
            )
            logger.info("%d nodes %s in place of %d, as %s.", len(drawn), phase, len(sampled), why)
        self._drawn = set(drawn)
        return drawn

    def sampling_of(self, phase: Phase, chosen: Set[int]) -> Sampling | None:
        """Say how a phase's nodes were drawn, if others may be added to them."""
        self._polls.clear()
        if chosen == self._drawn:
            return None if self._is_exact(phase) else Sampling(self._fixed_groups)
        if (
            self._drawn is not None
            and not self._warned
            and len(chosen) < len(self._session.trainers())
        ):
            self._warned = True
            logger.warning(
                "The strategy picks its own nodes. From the totals of enough different cohorts the "
                "server can work out each node's metrics, and its update if it reads the models."
            )
        return None

    def _is_exact(self, phase: Phase) -> bool:
        return phase is Phase.TRAIN and self._needs.exact_cohort is not None
