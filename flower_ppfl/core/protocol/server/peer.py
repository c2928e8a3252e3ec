"""What the server knows of a node."""

from dataclasses import dataclass, field

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.server.standing import Standing, State


@dataclass
class Holdings:
    """What a node has, and what is on its way to it."""

    key: bool = False
    key_grant: m.Signed | None = None
    secret_id: bytes | None = None
    """That of its own master secret, if it is a blinder."""
    secret_grants: dict[m.Blinder, m.Signed] = field(default_factory=dict)
    start: bool = False
    model_id: bytes = b""
    attachments: list[bytes] = field(default_factory=list)

    def forget_models(self) -> None:
        self.start, self.model_id = False, b""


@dataclass(eq=False, repr=False)
class Peer:
    """It outlasts the node id, which a restart may change."""

    node_id: int
    standing: Standing = field(default_factory=Standing)
    holdings: Holdings = field(default_factory=Holdings)
    name: str = ""
    greeting: m.Hello | None = None
    clock_offset: float = 0
    """How far its clock is ahead of ours, at most."""
    weight: float | None = None
    """The last one that it trained with."""
    large_state: bool = False
    """Whether its app keeps so much that Flower may lose it when messages queue up."""

    @property
    def hello(self) -> m.Hello:
        assert self.greeting is not None
        return self.greeting

    @property
    def identity(self) -> bytes:
        return self.hello.card.signer

    @property
    def ready(self) -> bool:
        return self.standing.state is State.READY

    @property
    def has_key(self) -> bool:
        return self.holdings.key or self.holdings.key_grant is not None

    def __repr__(self) -> str:
        return f"{self.name} (node {self.node_id})" if self.name else f"node {self.node_id}"

    def note_hello(self, hello: m.Hello, asked_at: float, answered_by: float) -> None:
        if self.greeting and self.greeting.card != hello.card:
            self.holdings.key_grant, self.holdings.secret_grants = None, {}
        # A greeting that waited behind other work says little, so keep a bound that still holds.
        least, most = hello.clock - answered_by, hello.clock - asked_at
        if not (self.greeting and least <= self.clock_offset <= most):
            self.clock_offset = most
        self.greeting = hello
        self.holdings.key, self.holdings.secret_id = hello.holds_key, hello.secret_id
