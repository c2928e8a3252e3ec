"""What the server knows of a node."""

from collections.abc import Collection, Iterable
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
    secret_grants: dict[m.BlinderId, m.Signed] = field(default_factory=dict)
    start: bool = False
    model_id: bytes = b""
    attachments: list[bytes] = field(default_factory=list)

    def note_models(self, model_id: bytes, *, start: bool) -> None:
        self.start, self.model_id = self.start or start, model_id

    def note_key(self, grant: m.Signed | None = None) -> None:
        """Hear that the node has the key, or of a grant that will bring it."""
        self.key, self.key_grant = grant is None, grant

    def note_secret_id(self, secret_id: bytes | None) -> None:
        self.secret_id = secret_id or self.secret_id

    def note_secret(self, blinder: m.BlinderId, grant: m.Signed) -> None:
        self.secret_grants[blinder] = grant

    def keep_secrets_of(self, blinders: Iterable[m.BlinderId]) -> None:
        self.secret_grants = {b: self.secret_grants[b] for b in blinders if b in self.secret_grants}

    def attach(self, attachment: bytes) -> None:
        self.attachments.append(attachment)

    def note_received(self, attachments: Collection[bytes]) -> None:
        self.attachments = [a for a in self.attachments if a not in attachments]

    def forget_models(self) -> None:
        self.start, self.model_id = False, b""


@dataclass(eq=False, repr=False)
class Peer:
    """A node, by its identity: a restart may change its node id. Only its methods change it."""

    node_id: int
    standing: Standing = field(default_factory=Standing)
    holdings: Holdings = field(default_factory=Holdings)
    name: str = ""
    greeting: m.Hello | None = None
    clock_offset: float = 0
    """How far its clock is ahead of ours, at most."""
    weight: float | None = None
    """The last one that it trained with."""
    took_part: bool = False
    """Whether it has been sent work."""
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

    @property
    def blinder_id(self) -> m.BlinderId:
        return m.BlinderId(self.identity, self.holdings.secret_id or bytes(32))

    def note_address(self, node_id: int, name: str) -> None:
        self.node_id, self.name = node_id, name

    def note_work(self) -> None:
        self.took_part = True

    def note_weight(self, weight: float) -> None:
        self.weight = weight

    def note_upload(self, upload: m.Upload) -> None:
        self.large_state = upload.large_state

    def note_hello(self, hello: m.Hello, asked_at: float, answered_by: float) -> None:
        if self.greeting and self.greeting.card != hello.card:
            self.holdings.key_grant, self.holdings.secret_grants = None, {}
        # A greeting that waited behind other work says little, so keep a bound that still holds.
        least, most = hello.clock - answered_by, hello.clock - asked_at
        if not (self.greeting and least <= self.clock_offset <= most):
            self.clock_offset = most
        self.greeting = hello
        self.holdings.key, self.holdings.secret_id = hello.holds_key, hello.secret_id
