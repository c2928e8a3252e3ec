"""Everything that travels between server and nodes.

The order of fields, enum members and union members is the wire format: see `wire`.
"""

from dataclasses import dataclass, field
from enum import Enum, StrEnum
from functools import cached_property
from typing import Annotated, ClassVar

from flower_ppfl.core.ciphers.encoding import MAX_NODES
from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.incentives import MAX_ATTACHMENT_BYTES
from flower_ppfl.core.protocol.wire import Size

MAX_BLINDERS = 16
MAX_ENROLLED_AT_ONCE = 4096
MAX_METRICS = 1024
MAX_RECEIPTS = 64

Nonce = Annotated[bytes, Size(16, exact=True)]
KeyId = Annotated[bytes, Size(16, exact=True)]
Digest = Annotated[bytes, Size(32, exact=True)]
NodeKey = Annotated[bytes, Size(32, exact=True)]
Secret = Annotated[bytes, Size(32, exact=True)]
Signature = Annotated[bytes, Size(64, exact=True)]
Name = Annotated[str, Size(256)]
Attachment = Annotated[bytes, Size(MAX_ATTACHMENT_BYTES)]
Blob = Annotated[bytes, Size(wire.MAX_FRAME_BYTES)]


@dataclass(frozen=True, repr=False)
class Packet:
    """A frame, and the model or upload whose hash the frame states."""

    head: bytes
    body: bytes = b""

    @property
    def size(self) -> int:
        return len(self.head) + len(self.body)


class Reveal(StrEnum):
    """When the server may read the global model, strictest first."""

    NEVER = "never"
    FINAL = "final"
    EVERY_ROUND = "every-round"

    def exceeds(self, other: "Reveal") -> bool:
        order = list(Reveal)
        return order.index(self) > order.index(other)


class Phase(StrEnum):
    TRAIN = "train"
    EVALUATE = "evaluate"


@dataclass(frozen=True)
class Signed:
    """A frame and its signature. The label of the frame's class is signed with it."""

    signer: NodeKey
    frame: Blob = field(repr=False)
    signature: Signature = field(repr=False)


@dataclass(frozen=True)
class Terms:
    """A run's policy. Every secret, MAC and pad of the run is bound to it."""

    session: Nonce
    """Tells apart two calls of ``start`` in one Flower run."""
    run_id: int
    reveal: Reveal
    min_cohort: int
    cipher: Name
    key_bits: int
    parameters: int
    layout: Digest

    @cached_property
    def id(self) -> bytes:
        return digest("terms", wire.encode(self))


@dataclass(frozen=True)
class Blinder:
    identity: NodeKey
    epoch: Digest
    """Names its master secret, and so changes when that is lost."""


@dataclass(frozen=True)
class Attempt:
    """One try at one phase of a round."""

    terms: Terms
    key_id: KeyId
    round: int
    phase: Phase
    number: int
    model: Digest
    """The global model that the nodes start from."""
    generation: int
    """One more than that model's. Nodes use it to refuse replays."""
    blinders: Annotated[tuple[Blinder, ...], Size(MAX_BLINDERS)]
    deadline: int
    """The Unix time after which blinders answer no question about it."""

    @cached_property
    def id(self) -> bytes:
        return digest("attempt", wire.encode(self))


@dataclass(frozen=True)
class Share:
    """The public side of one upload."""

    identity: NodeKey
    nonce: Nonce
    weight: float


@dataclass(frozen=True)
class Ticket:
    """A node's word to the blinders: one MAC for each, in the attempt's order."""

    share: Share
    max_share: float
    """The largest part of the cohort's weight that this node lets any member have."""
    macs: Annotated[tuple[Digest, ...], Size(MAX_BLINDERS)]


@dataclass(frozen=True)
class Origin:
    """What made an aggregate."""

    attempt: Attempt
    cohort: Annotated[tuple[Share, ...], Size(MAX_NODES)]


@dataclass(frozen=True)
class ModelHeader:
    """Describes a global model: an aggregate if it has an origin, and otherwise plain."""

    layout: Layout
    origin: Origin | None
    body: Digest


@dataclass(frozen=True)
class Metric:
    """A metric's name, and its length if it is a list."""

    name: Name
    length: int | None


# Signed by one node for another, and relayed by the server.


@dataclass(frozen=True)
class Card:
    """Binds the key that secrets are sealed to with the identity that signed it."""

    LABEL: ClassVar[str] = "card"
    exchange: NodeKey


@dataclass(frozen=True)
class Grant:
    """The model key, or one node's blinding secret, sealed to that node."""

    LABEL: ClassVar[str] = "grant"
    terms: Digest
    recipient: NodeKey
    epoch: Digest | None
    """The blinder's epoch, if this is a blinding secret."""
    sealed: bytes


@dataclass(frozen=True, repr=False)
class KeyMaterial:
    """What a key grant holds under its seal."""

    private_key: bytes
    group_secret: Secret
    reveal: Reveal


@dataclass(frozen=True)
class Closure:
    """A blinder's promise that this aggregate is the last under this key."""

    LABEL: ClassVar[str] = "closure"
    key_id: KeyId
    model: Digest


# The server's orders, each followed by its answer.


@dataclass(frozen=True)
class Greet:
    wants_account: bool
    folder_is_shared: bool = False
    """Tells the node that another one answered with its identity."""


@dataclass(frozen=True)
class Hello:
    card: Signed
    marked: bool
    has_roster: bool
    holds_key: bool
    key_closed: bool
    epoch: Digest | None
    pinned_blinders: Annotated[tuple[NodeKey, ...], Size(MAX_BLINDERS)]
    population: int | None
    """How many nodes there will ever be, where the node can tell."""
    account: Attachment


@dataclass(frozen=True)
class Enrol:
    """Seal the key to some cards, and as a blinder issue secrets to others."""

    create_key: bool
    key_for: Annotated[tuple[Signed, ...], Size(MAX_ENROLLED_AT_ONCE)]
    secrets_for: Annotated[tuple[Signed, ...], Size(MAX_ENROLLED_AT_ONCE)]


@dataclass(frozen=True)
class Enrolled:
    """A grant for each card, or none where the roster does not have it."""

    public_key: bytes | None
    key_grants: Annotated[tuple[Signed | None, ...], Size(MAX_ENROLLED_AT_ONCE)]
    epoch: Digest | None
    secret_grants: Annotated[tuple[Signed | None, ...], Size(MAX_ENROLLED_AT_ONCE)]


@dataclass(frozen=True)
class Work:
    """Train or evaluate. The body is the model, unless the node has it."""

    attempt: Attempt
    header: Blob = field(repr=False)
    secret_grants: Annotated[tuple[Signed, ...], Size(MAX_BLINDERS)]
    record_name: Name
    weight_key: Name
    offer: Attachment


@dataclass(frozen=True)
class Upload:
    """The body is the blinded, encrypted update; empty after an evaluation."""

    ticket: Ticket
    metrics: Annotated[tuple[Metric, ...], Size(MAX_METRICS)]
    blinded_metrics: Blob = field(repr=False)
    claim: Attachment


@dataclass(frozen=True)
class Question:
    """Ask a blinder for the sum of its factors over a cohort."""

    attempt: Attempt
    public_key: bytes
    tickets: Annotated[tuple[Ticket, ...], Size(MAX_NODES)]
    metrics: Annotated[tuple[Metric, ...], Size(MAX_METRICS)]


@dataclass(frozen=True)
class Answer:
    """The body is the summed factors for the model."""

    metric_masks: Blob = field(repr=False)


@dataclass(frozen=True)
class Save:
    """Verify the last model, which is the body, and keep it."""

    round: int
    header: Blob = field(repr=False)


@dataclass(frozen=True)
class Saved:
    pass


@dataclass(frozen=True)
class Close:
    model: Digest


@dataclass(frozen=True)
class Closed:
    closure: Signed


@dataclass(frozen=True)
class Disclose:
    """Verify an aggregate, and return its mean in the clear."""

    header: Blob = field(repr=False)
    closures: Annotated[tuple[Signed, ...], Size(MAX_BLINDERS)]


@dataclass(frozen=True)
class Disclosed:
    """The body is the plain mean."""


class Reason(Enum):
    """All that the server learns of why a node did not answer. The node's log has the rest."""

    MALFORMED = "it could not read the request"
    INTERNAL = "it failed on the request; its log has the error"
    APP_FAILED = "its ClientApp failed; its log has the error"
    BAD_OUTPUT = "its ClientApp's reply cannot be aggregated; its log says why"
    BUDGET = "its privacy budget does not allow it"
    BAD_CONFIG = "its node config or its use of noise is wrong; its log says why"
    MIN_COHORT = "its operator requires a larger min_cohort (ppfl-min-cohort)"
    REVEAL = "reveal does not allow this, or its operator requires a stricter one (ppfl-max-reveal)"
    LOOSENED = "the key was made for a stricter reveal, and ppfl-allow-loosening is not set"
    ROSTER = "the request relies on a node that is not in its roster (ppfl-roster)"
    BLINDERS = "the request lacks a blinder that it requires (ppfl-blinders)"
    NO_KEY = "it does not hold the model key"
    NO_MODEL = "it no longer holds the global model"
    CLOSED = "the key is closed, because the final model was revealed"
    CHECK_FAILED = "the global model failed its check"
    STALE_MODEL = "it has verified a newer global model"
    LOST_SECRETS = "it has lost its blinding secrets"
    BAD_TICKET = "an upload has a bad MAC"
    BAD_COHORT = "the cohort is too small, too large or too heavy"
    DOMINATED = "one node has too large a share of the weight (ppfl-max-share)"
    OTHER_COHORT = "it has unblinded this round for another cohort"
    TOO_LATE = "the deadline has passed by its clock; check that the clocks agree"


@dataclass(frozen=True)
class Refusal:
    reason: Reason
    culprits: Annotated[tuple[NodeKey, ...], Size(MAX_NODES)] = ()


Order = Greet | Enrol | Work | Question | Save | Close | Disclose
Result = Refusal | Hello | Enrolled | Upload | Answer | Saved | Closed | Disclosed


@dataclass(frozen=True)
class Request:
    terms: Terms
    nonce: Nonce
    key_id: KeyId | None
    key_grant: Signed | None
    receipts: Annotated[tuple[Attachment, ...], Size(MAX_RECEIPTS)]
    order: Order


@dataclass(frozen=True)
class Envelope:
    """A request with its hash, so that damage on the way is not taken for the server's doing."""

    frame: Blob = field(repr=False)
    request: Digest


@dataclass(frozen=True)
class Reply:
    """Names its request, so that a late or replayed one cannot pass for another's."""

    LABEL: ClassVar[str] = "reply"
    request: Digest
    body: Digest
    result: Result
