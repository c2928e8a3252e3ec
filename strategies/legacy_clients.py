"""The ClientManager that a wrapped strategy of the older API gets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr.server import ClientManager

from flower_ppfl.flower_internals import ClientProxy, Criterion

Nodes = Callable[[int], list[int]]
"""Returns the training nodes, once there are at least so many."""


@dataclass
class _Among(Criterion):
    """Selects these nodes, as far as the strategy's own criterion does."""

    node_ids: set[int]
    also: Criterion | None

    def select(self, client: ClientProxy) -> bool:
        return client.node_id in self.node_ids and (self.also is None or self.also.select(client))


class TrainersOnly:
    """A ClientManager that shows the wrapped strategy only the nodes that can train."""

    def __init__(self, clients: ClientManager, nodes: Nodes) -> None:
        self._clients, self._nodes = clients, nodes

    def all(self) -> dict[str, ClientProxy]:
        node_ids = set(self._nodes(0))
        return {cid: c for cid, c in self._clients.all().items() if c.node_id in node_ids}

    def num_available(self) -> int:
        return len(self.all())

    def wait_for(self, num_clients: int, timeout: int = 0) -> bool:
        return bool(self._nodes(num_clients))

    def sample(
        self,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
    ) -> list[ClientProxy]:
        node_ids = self._nodes(min_num_clients or num_clients)
        among = _Among(set(node_ids), criterion)
        return self._clients.sample(min(num_clients, len(node_ids)), 1, among)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._clients, name)
