"""Everything that travels between server and nodes.

The order of fields, enum members and union members is the wire format: see `wire`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from functools import cached_property
from typing import Annotated, ClassVar

from flower_ppfl.core.ciphers.layout import MAX_ARRAYS, Layout
from flower_ppfl.core.ciphers.sizing import MAX_NODES, Sizing
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.headers import (
    AggregateHeader,
    Blob,
    Digest,
    Member,
    Name,
    NodeKey,
    Nonce,
    Origin,
)
from flower_ppfl.core.protocol.wire import Size

MAX_ATTACHMENT_BYTES = 4096
MAX_ATTACHMENTS = 64
MAX_ATTEMPTS = 6
MAX_BLINDERS = 16
MAX_ENROLLED_AT_ONCE = 4096
MAX_EVALUATIONS = 3
MAX_METRICS = 1024
MAX_PUBLIC_BYTES = 2**20
MAX_RECORDS = 256

KeyId = Annotated[bytes, Size(16, exact=True)]
Secret = Annotated[bytes, Size(32, exact=True)]
Signature = Annotated[bytes, Size(64, exact=True)]
Attachment = Annotated[bytes, Size(MAX_ATTACHMENT_BYTES)]


class Body(StrEnum):
    """The large parts of a packet, which travel beside its frame."""

    MODEL = "model"
    START = "start"
    PREVIOUS = "previous"
    UPLOAD = "upload"
    FACTORS = "factors"
    CIPHERTEXTS = "ciphertexts"
    PLAINTEXTS = "plaintexts"


Bodies = Mapping[Body, bytes]


@dataclass(frozen=True, repr=False)
class Packet:
    """A frame, and the bodies whose hashes it states."""

    head: bytes
    bodies: Bodies = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.head) + sum(map(len, self.bodies.values()))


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
    SUM = "sum"


@dataclass(frozen=True)
class Signed:
    """A frame and its signature. The label of the frame's class is signed with it."""

    signer: NodeKey
    frame: Blob = field(repr=False)
    signature: Signature = field(repr=False)


@dataclass(frozen=True)
class Terms:
    """A session's policy. Every secret, MAC and mask of the session is bound to it."""

    session: Nonce
    run_id: int
    summing: bool
    """Whether this is one sum under a key of its own, and no training."""
    reveal: Reveal
    min_cohort: int
    cipher: Name
    key_bits: int
    start: Digest
    """The training's starting model, from which changes are encoded."""
    max_change: float | None

    @cached_property
    def id(self) -> bytes:
        return digest("terms", wire.encode(self))


@dataclass(frozen=True)
class BlinderId:
    """A blinder, for as long as it keeps one master secret."""

    identity: NodeKey
    secret_id: Digest
    """Names its master secret, and so changes when that is lost."""


@dataclass(frozen=True)
class Attempt:
    terms: Terms
    key_id: KeyId
    round: int
    phase: Phase
    number: int
    model: Digest
    """The global model that the nodes work on."""
    generation: int
    """One more than that model's. Nodes use it to refuse replays."""
    blinders: Annotated[tuple[BlinderId, ...], Size(MAX_BLINDERS)]
    sizing: Sizing
    deadline: int
    """The Unix time after which blinders answer no question about it."""

    @cached_property
    def origin(self) -> Origin:
        """What the header of its aggregate keeps of it."""
        return Origin(
            terms=self.terms.id,
            details=digest("attempt/details", wire.encode(self)),
            run_id=self.terms.run_id,
            round=self.round,
            generation=self.generation,
            previous=self.model,
            blinders=len(self.blinders),
            min_cohort=self.terms.min_cohort,
            cipher=self.terms.cipher,
            max_change=self.terms.max_change,
        )

    @property
    def id(self) -> bytes:
        return self.origin.id


@dataclass(frozen=True)
class Conditions:
    """What an upload has in common with its cohort, and what its node demands of that cohort."""

    encoding: Digest
    factors: int
    config: Digest
    """Of all that the app was told besides the model."""
    one_config: bool
    max_share: float
    """The largest part of the cohort's weight that any member may have."""
    noise: float = 0
    """The standard deviation of the update noise that it added."""
    shares_noise: bool = False
    """Whether ``min_cohort`` members must have added as much."""


@dataclass(frozen=True)
class Ticket:
    member: Member
    conditions: Conditions
    macs: Annotated[tuple[Digest, ...], Size(MAX_BLINDERS)]
    """One for each blinder, in the attempt's order."""


@dataclass(frozen=True)
class Delivery:
    """The headers of models that a node needs. It is sent the bodies of those that it lacks."""

    model: Blob = field(repr=False)
    start: Blob | None = field(default=None, repr=False)
    previous: Blob | None = field(default=None, repr=False)
    """The model before it, if the node is to judge the change."""


@dataclass(frozen=True)
class Metric:
    name: Name
    length: int | None
    """None unless it is a list."""
    integer: bool
    """Whether its total is an exact sum of integers. Outside a secure sum, only a count's is."""


@dataclass(frozen=True)
class Opening:
    """A metric whose total is to be unblinded."""

    name: Name
    length: int | None


class RecordKind(Enum):
    ARRAYS = "ArrayRecord"
    METRICS = "MetricRecord"
    CONFIG = "ConfigRecord"


@dataclass(frozen=True)
class Outline:
    """What the server learns of one record of the app's reply: see `outline`."""

    name: Name
    kind: RecordKind
    public: Annotated[bytes, Size(MAX_PUBLIC_BYTES)] | None = field(repr=False)
    """None if even its keys stay on the node."""
    hidden: Annotated[tuple[Name, ...], Size(2 * MAX_METRICS)]


# Signed by one node for another, and relayed by the server.


@dataclass(frozen=True)
class Card:
    """Binds the key that a session's grants are sealed to with the identity that signed it."""

    LABEL: ClassVar[str] = "card"
    session: Nonce
    exchange: NodeKey


@dataclass(frozen=True)
class Grant:
    LABEL: ClassVar[str] = "grant"
    terms: Digest
    recipient: NodeKey
    secret_id: Digest | None
    """The blinder's, if this is a blinding secret and not the key."""
    sealed: bytes


@dataclass(frozen=True, repr=False)
class KeyMaterial:
    """What a key grant holds under its seal."""

    private_key: bytes
    group_secret: Secret
    reveal: Reveal
    start: Digest


@dataclass(frozen=True)
class Closure:
    """A blinder's promise that this aggregate is the last under this key."""

    LABEL: ClassVar[str] = "closure"
    key_id: KeyId
    model: Digest


class Reason(Enum):
    """All that the server learns of why a node declined. The node's log has the rest."""

    MALFORMED = "it could not read the request"
    INTERNAL = "it failed on the request"
    STORAGE = "its folder is full, read-only or damaged"
    APP_FAILED = "its ClientApp failed"
    BAD_OUTPUT = "its ClientApp's reply cannot be aggregated"
    DIVERGED = "its update is beyond its mod's max_change"
    BUDGET = "its privacy budget or its noise does not allow it"
    SPENT = "its privacy budget is spent"
    BAD_CONFIG = "its node config or its use of noise is wrong"
    WEIGHT_KEY = "the strategy's weighted_by_key is not named in its mod's public option"
    NOT_SUMMED = "the message type is not named in its mod's sums option"
    MIN_COHORT = "its operator requires a larger min_cohort (ppfl-min-cohort)"
    REVEAL = "reveal does not allow this, or its operator requires a stricter one (ppfl-max-reveal)"
    LOOSENED = "the key was made for a stricter reveal, and ppfl-allow-loosening is not set"
    ROSTER = "the request relies on a node that is not in its roster (ppfl-roster)"
    BLINDERS = "the request lacks a blinder that it requires (ppfl-blinders)"
    INPUTS = "its classes, signals, bounds or steps are not those of the global model"
    NO_KEY = "it does not hold the model key"
    NO_MODEL = "it no longer holds the global model"
    NO_SECRETS = "it has lost this run's secrets"
    CLOSED = "the key is closed, because the final model was revealed"
    CHECK_FAILED = "the global model failed its check"
    TOO_FAR = "the global model moved by more than max_change"
    STALE_MODEL = "it has verified a newer global model"
    PLAIN_MODEL = "its key is for hidden models, and takes no plain one but the starting model"
    NO_RESEND = "it may not send its update again under these blinders"
    BAD_TICKET = "an upload has a bad MAC"
    BAD_COHORT = "the cohort is too small or too large, or does not encode alike"
    MIXED_CONFIG = "the cohort's members had different configs (ppfl-allow-mixed-config)"
    DOMINATED = "one node has too large a share of the weight (max_share)"
    TOO_LITTLE_NOISE = "too few of the cohort's members add as much noise as one that shares it"
    ANSWERED = "it has unblinded this round or model in another way"
    TOO_LATE = "the deadline has passed by its clock"


@dataclass(frozen=True)
class Refusal:
    reason: Reason
    culprits: Annotated[tuple[NodeKey, ...], Size(MAX_NODES)] = ()


# The server's orders, each followed by its results.


@dataclass(frozen=True)
class Greet:
    wants_attachment: bool
    folder_is_shared: bool = False
    """Tells the node that another one answered with its identity."""


@dataclass(frozen=True)
class Hello:
    card: Signed
    marked: bool
    has_roster: bool
    holds_key: bool
    key_closed: bool
    secret_id: Digest | None
    pinned_blinders: Annotated[tuple[NodeKey, ...], Size(MAX_BLINDERS)]
    max_share: float
    one_config: bool
    clock: float
    attachment: Attachment


@dataclass(frozen=True)
class Enrol:
    """Seal the key to some cards, and as a blinder issue secrets to others."""

    create_key: bool
    blind: bool
    key_for: Annotated[tuple[Signed, ...], Size(MAX_ENROLLED_AT_ONCE)]
    secrets_for: Annotated[tuple[Signed, ...], Size(MAX_ENROLLED_AT_ONCE)]


@dataclass(frozen=True)
class Enrolled:
    """A grant for each card, or none where the roster does not have it."""

    public_key: bytes | None
    key_grants: Annotated[tuple[Signed | None, ...], Size(MAX_ENROLLED_AT_ONCE)]
    secret_id: Digest | None
    secret_grants: Annotated[tuple[Signed | None, ...], Size(MAX_ENROLLED_AT_ONCE)]


@dataclass(frozen=True)
class Work:
    """Run the app's function and upload the update, or upload the kept one again."""

    attempt: Attempt
    delivery: Delivery
    secret_grants: Annotated[tuple[Signed, ...], Size(MAX_BLINDERS)]
    record_name: Name
    weight_key: Name
    layout: Layout | None
    """The order and dtypes to upload in, where the cohort's differed."""
    deadline: int
    """When the server stops waiting, by the node's own clock."""
    attachment: Attachment


@dataclass(frozen=True)
class Upload:
    ticket: Ticket
    encoding: Blob | None = field(repr=False)
    """An `Encoding`, unless there are only metrics. The server parses each kind once."""
    records: Annotated[tuple[Outline, ...], Size(MAX_RECORDS)]
    metrics: Annotated[tuple[Metric, ...], Size(MAX_METRICS)]
    blinded_metrics: Blob = field(repr=False)
    attachment: Attachment
    large_state: bool = False
    """Flower may lose the app's state if another message is queued behind this node's work."""


@dataclass(frozen=True)
class Overflow:
    """The update does not fit this attempt's lanes. It is kept for the next."""

    weight: float
    wider: bool
    from_zero: Annotated[tuple[str, ...], Size(MAX_ARRAYS)]


@dataclass(frozen=True)
class Abstention:
    """The node has no data, or no metric that may leave."""


@dataclass(frozen=True)
class Question:
    attempt: Attempt
    tickets: Annotated[tuple[Ticket, ...], Size(MAX_NODES)]
    openings: Annotated[tuple[Opening, ...], Size(MAX_METRICS)]


@dataclass(frozen=True)
class Answer:
    metric_masks: Blob = field(repr=False)


@dataclass(frozen=True)
class Decrypt:
    """Decrypt a sum that is still blinded, for a server that may read every mean."""

    header: AggregateHeader
    """Its hash is that of the ciphertexts."""


@dataclass(frozen=True, repr=False)
class Decrypted:
    """With the plaintexts, what the server needs to decode and check that one sum."""

    plan: Blob
    check_key: Secret
    check_mask: Annotated[bytes, Size(16, exact=True)]


@dataclass(frozen=True)
class Unblind:
    """Questions for a blinder, of which only the first may concern arrays."""

    public_key: bytes
    questions: Annotated[tuple[Question, ...], Size(2)]
    decrypt: Decrypt | None


@dataclass(frozen=True)
class Unblinded:
    answers: Annotated[tuple[Answer | Refusal, ...], Size(2)]
    decrypted: Decrypted | Refusal | None


@dataclass(frozen=True)
class Save:
    """Check a model and keep it."""

    delivery: Delivery


@dataclass(frozen=True)
class Disclose:
    """Check an aggregate, and give its mean in the clear, or only the hash of that."""

    delivery: Delivery
    closures: Annotated[tuple[Signed, ...], Size(MAX_BLINDERS)]
    hash_only: bool


@dataclass(frozen=True)
class Final:
    """A training's final model, and what the server says of it. Nodes cannot check that."""

    delivery: Delivery
    last_round: int
    """The training's last, which is later than the model's if an earlier one was best."""
    evaluation: Blob = field(repr=False)
    """The model's pooled metrics, as JSON."""


@dataclass(frozen=True)
class End:
    """Keep the final model, if there is one, and erase the session's secrets in any case."""

    final: Final | None
    disclose: Disclose | None = None
    """It saves a trip to have the final model disclosed in the same reply."""


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Close:
    model: Digest


@dataclass(frozen=True)
class Closed:
    closure: Signed


@dataclass(frozen=True)
class Disclosed:
    mean: Digest


Order = Greet | Enrol | Work | Unblind | Save | End | Close | Disclose
WorkResult = Upload | Overflow | Abstention
Result = Refusal | Hello | Enrolled | WorkResult | Unblinded | Done | Closed | Disclosed


@dataclass(frozen=True)
class Request:
    terms: Terms
    nonce: Nonce
    key_id: KeyId | None
    key_grant: Signed | None
    attachments: Annotated[tuple[Attachment, ...], Size(MAX_ATTACHMENTS)]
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
    bodies: Digest
    result: Result
