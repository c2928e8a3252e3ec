"""A node, as each of its roles sees it during one request."""

from dataclasses import dataclass

from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.core.protocol.messages import Terms
from flower_ppfl.core.protocol.node.host import Host, NodeStorage
from flower_ppfl.core.protocol.node.policy import Policy


@dataclass(frozen=True, repr=False)
class Node:
    """All that the steps of one request share."""

    identity: Identity
    policy: Policy
    store: NodeStorage
    host: Host
    terms: Terms
