"""A node's standing with the server, and what each failure does to it."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from flower_ppfl.core.protocol.messages import Reason

_LONGEST_BACK_OFF = 6  # As a power of two, in rounds.
_LONGEST_FOR_APPROVAL = 2  # An approval may come at any time, and asking starts no app.


class Fault(Enum):
    """Why a node is left out, where the node did not say."""

    SILENT = "it did not answer in time"
    OFFLINE = "it is offline"
    APP_ERROR = (
        "its ClientApp failed outside BlindedPaillierMod, lacks the mod, or has no handler for the "
        "message; its log has the error"
    )
    NO_APP = (
        "Flower could not load its ClientApp, so the app or a package that it imports, such as "
        "flower-ppfl, is missing on that node; its log has the error"
    )
    NOT_APPROVED = "its operator has not approved this app"
    APP_REFUSED = "its SuperNode refused to run this app; its log says why"
    UNPROTECTED = "it answered in the clear, so its ClientApp does not have BlindedPaillierMod"
    GARBLED = "its reply was malformed"
    VERSION = "it has another release of flower-ppfl"
    OTHER_IDENTITY = "it has a new identity, so it has lost its folder"
    NO_FOLDER = (
        "its identity keeps changing, so its folder does not outlast a message. Give it one that "
        "does, on every host that may run it: set ppfl-home or FLOWER_PPFL_HOME to a shared volume"
    )
    TWIN = (
        "it has the same identity as another node, so the two share a folder. Give each its own "
        "ppfl-home or partition-id in node config"
    )
    STRANGER = "it is not in the roster of a node that it needs (ppfl-roster)"
    PINS = "a blinder that it has pinned is not connected, or is one too many (ppfl-blinders)"
    STRICT = "it lets no member have as much of the weight as one has (ppfl-max-share)"
    LACKS_NOISE = (
        "it shares its update noise, and fewer than min_cohort nodes add as much. Give all nodes "
        "the same UpdateNoise, or this one shared=False"
    )
    OTHER_ARRAYS = "its arrays differ from those of most nodes"
    OTHER_INPUTS = "what its model's inputs mean differs from most nodes'"
    OTHER_CONFIG = "it had another config than most nodes"
    BAD_MAC = "its MAC was bad"


@dataclass(frozen=True)
class Failure:
    """Why a node gave no result: its own `Reason`, or the server's `Fault`."""

    cause: Reason | Fault
    detail: str = ""
    culprits: tuple[bytes, ...] = ()
    signer: bytes | None = field(default=None, compare=False)

    def __str__(self) -> str:
        text = f"{self.cause.value} ({self.detail})" if self.detail else self.cause.value
        return f"{text}; its log says more" if self.cause in _EXPLAINED_ON_NODE else text


_EXPLAINED_ON_NODE = (
    *(Reason.INTERNAL, Reason.STORAGE, Reason.APP_FAILED, Reason.BAD_OUTPUT),
    *(Reason.BUDGET, Reason.SPENT, Reason.BAD_CONFIG, Reason.INPUTS),
)


class Consequence(Enum):
    NONE = auto()
    """It misses this step only."""
    WARNING = auto()
    """As NONE, and as BACK_OFF the second time in a row."""
    GREET_AGAIN = auto()
    BACK_OFF = auto()
    BAR = auto()


_CONSEQUENCES: dict[Consequence, tuple[Reason | Fault, ...]] = {
    Consequence.WARNING: (Fault.SILENT, Fault.STRICT),
    Consequence.GREET_AGAIN: (
        *(Fault.OFFLINE, Fault.OTHER_IDENTITY),
        *(Reason.NO_KEY, Reason.NO_SECRETS, Reason.TOO_LATE, Reason.BLINDERS),
    ),
    Consequence.BACK_OFF: (
        *(Fault.NO_APP, Fault.NOT_APPROVED, Fault.APP_REFUSED),
        *(Fault.UNPROTECTED, Fault.VERSION, Fault.OTHER_INPUTS, Reason.INPUTS, Reason.STORAGE),
        *(Reason.BAD_CONFIG, Reason.MIN_COHORT, Reason.LOOSENED, Reason.WEIGHT_KEY),
    ),
    Consequence.BAR: (Fault.NO_FOLDER, Fault.TWIN, Fault.STRANGER, Fault.BAD_MAC),
}
_CONSEQUENCE_OF = {cause: then for then, causes in _CONSEQUENCES.items() for cause in causes}


def consequence(failure: Failure) -> Consequence:
    """Any cause that the table lacks costs a node only the step that it failed."""
    return _CONSEQUENCE_OF.get(failure.cause, Consequence.NONE)


class State(Enum):
    UNKNOWN = auto()
    """New or lost. It is greeted when it is seen."""
    READY = auto()
    BACKED_OFF = auto()
    """It is greeted in a later round, or when the run cannot do without it."""
    BARRED = auto()
    """For the rest of the session."""


@dataclass
class Standing:
    """Whether the server works with a node. Only these methods change its state."""

    state: State = State.UNKNOWN
    failure: Failure | None = None
    """The last one."""
    setbacks: int = 0
    """How often it has stopped being ready. Blinders are chosen by this."""
    silent: bool = False
    """Whether its last request went unanswered. If it is connected, it is busy or hangs."""
    accusers: set[bytes] = field(default_factory=set)
    """The blinders that have found its MAC bad."""
    _until: int = 0
    _in_a_row: Counter[str] = field(default_factory=Counter)
    _last: dict[str, tuple[Failure, State]] = field(default_factory=dict)

    def is_due(self, server_round: int, *, needed: bool) -> bool:
        """Tell whether to greet it now."""
        if self.state is State.BACKED_OFF:
            return needed or self._until <= server_round
        return self.state is State.UNKNOWN

    @property
    def keeps_failing(self) -> bool:
        lasting = self.state in (State.BACKED_OFF, State.BARRED)
        return lasting or max(self._in_a_row.values(), default=0) > 1

    def greeted(self) -> None:
        self.succeeded("greet")
        if self.failure == Failure(Fault.OTHER_IDENTITY) and not self.keeps_failing:
            self.failure = None
        self._move(State.READY)

    def succeeded(self, step: str) -> None:
        del self._in_a_row[step]
        self._last.pop(step, None)

    def note_silence(self, silent: bool) -> None:
        self.silent = silent

    def accused_by(self, blinder: bytes) -> None:
        self.accusers.add(blinder)

    def disappeared(self) -> None:
        if self.state is State.READY:
            self._move(State.UNKNOWN)

    def failed(
        self, step: str, failure: Failure, server_round: int, *, vital: bool = False
    ) -> bool:
        """Return whether this is news, and not the step's last failure over again.

        A ``vital`` step is one that others wait for, so failing it costs at least a back-off.
        """
        if self.state is State.BARRED:
            return False
        self.failure = failure
        self._in_a_row[step] += 1
        then, count = consequence(failure), self._in_a_row[step]
        if then is Consequence.BAR:
            self._move(State.BARRED)
        elif vital or then is Consequence.BACK_OFF or (then is Consequence.WARNING and count > 1):
            unapproved = failure.cause is Fault.NOT_APPROVED
            longest = _LONGEST_FOR_APPROVAL if unapproved else _LONGEST_BACK_OFF
            self._until = server_round + 2 ** min(count - 1, longest)
            self._move(State.BACKED_OFF)
        elif then is Consequence.GREET_AGAIN:
            self.disappeared()
        last, self._last[step] = self._last.get(step), (failure, self.state)
        return last != self._last[step]

    def _move(self, state: State) -> None:
        if self.state is not State.BARRED:
            self.setbacks += self.state is State.READY and state is not State.READY
            self.state = state
