"""A node, as each of its roles sees it during one request."""

from dataclasses import dataclass

from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.core.protocol.messages import Terms
from flower_ppfl.core.protocol.node.host import Host, Store
from flower_ppfl.core.protocol.node.policy import Policy


@dataclass(frozen=True, repr=False)
class Node:
    identity: Identity
    policy: Policy
    store: Store
    host: Host
    terms: Terms
