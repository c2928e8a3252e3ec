"""The mod: it stands between the network and the node's own functions."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict

from flower_ppfl.clients.host import AppHost, InputsOption, ModOptions, plain_type
from flower_ppfl.clients.privacy import NoiseOption
from flower_ppfl.core import storage
from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.core.protocol.messages import Packet, Reason
from flower_ppfl.core.protocol.node.policy import DEFAULT_MAX_SHARE, Refused
from flower_ppfl.core.protocol.node.responder import refuse, respond
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.node import NodeStore, erase_idle_sessions
from flower_ppfl.core.state.node_config import checked_share, read_policy
from flower_ppfl.errors import ConfigError, PpflError, StorageError
from flower_ppfl.flower_internals import MOD_FAILED_PRECONDITION
from flower_ppfl.flower_records import PACKET_RECORD, find_packet, packet_record
from flower_ppfl.logs import logger

_PLAIN_SERVER = (
    "This node has BlindedPaillierMod and sends nothing in the clear. Wrap the server's strategy "
    "in flower_ppfl.strategies.BlindedPaillierStrategy (older API: BlindedPaillierServerApp)."
)
_NO_PARAMETERS = (
    "This node has BlindedPaillierMod and gives no model away. "
    "Give the server's strategy initial_parameters."
)
_NOT_ALLOWED = (
    "BlindedPaillierMod does not let this message type through. "
    "Name it in the mod's sums option, or in allow if the server may read each reply."
)
_ONLY_SUMMED = "This node's replies of that type leave only inside a sum. Use secure_sum."
_REFUSALS = {"train": _PLAIN_SERVER, "evaluate": _PLAIN_SERVER, "get_parameters": _NO_PARAMETERS}
_FAILED = "The ClientApp failed. BlindedPaillierMod keeps the error in the node's log."


class BlindedPaillierMod:
    """Decrypt the global model for the node's functions, and encrypt what they return.

    Put it first in ``mods``. A reply's model and numeric metrics leave only inside a sum. The
    weight and the names in the reply leave in the clear, and errors stay in the node's log.

    Parameters
    ----------
    noise : UpdateNoise, DpSgd, NoisedRecords, or a function of the Context for one, optional
        Differential privacy for what the node uploads.
    public : iterable of str, optional
        Names of metrics and ConfigRecords that the server may read. ``"num-examples"`` it always
        may; any other ``weighted_by_key`` must be named.
    counts : iterable of str, optional
        Names of integer metrics that the server gets the sum of. Of any other metric it gets the
        weighted mean. All nodes must name the same ones.
    sums : iterable of str, optional
        Message types, such as ``"query"``, whose replies `secure_sum` may add up.
    allow : iterable of str, optional
        Other message types to let through. The server reads the replies, which hold no arrays.
    max_share : float (default: 0.95)
        The largest part of a cohort's weight that one member may have. Node config
        ``ppfl-max-share`` takes precedence.
    max_change : float, optional
        The largest L2 norm of a change to the model's float arrays that this node uploads. Past
        it, the node stays out of that round, and the server's log names it.
    inputs : function of the Context, optional
        Returns texts, by name, that say what the model's inputs and outputs mean. Nodes train
        together only if theirs are equal, and the texts are saved with the model.
    """

    def __init__(
        self,
        *,
        noise: NoiseOption = None,
        public: Iterable[str] = (),
        counts: Iterable[str] = (),
        sums: Iterable[str] = (),
        allow: Iterable[str] = (),
        max_share: float = DEFAULT_MAX_SHARE,
        max_change: float | None = None,
        inputs: InputsOption = None,
    ) -> None:
        self._allowed, summed = _message_types("allow", allow), _message_types("sums", sums)
        if both := self._allowed & summed:
            raise ConfigError(
                f"{min(both)!r} is in both sums and allow, so the server could read each node's "
                "reply. Remove it from allow."
            )
        if max_change is not None and not (isinstance(max_change, Real) and max_change > 0):
            raise ConfigError(f"max_change is {max_change!r}. Give a positive L2 norm, or None.")
        self._options = ModOptions(
            noise, _names("public", public), _names("counts", counts), summed, inputs, max_change
        )
        self._max_share = checked_share("max_share", max_share)

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        folder = storage.node_folder(context.node_config)
        try:
            if packet := find_packet(message.content):
                host = AppHost(message, context, call_next, self._options)
                record = packet_record(self._answer(packet, folder, host))
                return Message(RecordDict({PACKET_RECORD: record}), reply_to=message)
            kind = plain_type(message.metadata.message_type)
            if kind in self._allowed:
                return _checked(call_next(message, context), message)
            problem = (
                _ONLY_SUMMED
                if kind in self._options.sums
                else _REFUSALS.get(kind.partition(".")[0], _NOT_ALLOWED)
            )
            logger.error("Refused a %r message. %s", kind, problem)
        except (Exception, SystemExit):
            logger.exception("The ClientApp failed. The server is told only that.")
            problem = _FAILED
        finally:
            with suppress(OSError):
                erase_idle_sessions(folder)
        return Message(Error(MOD_FAILED_PRECONDITION, problem), reply_to=message)

    def _answer(self, packet: Packet, folder: Path, host: AppHost) -> Packet:
        try:
            identity = load_identity(folder)
        except (StorageError, OSError) as error:
            # A greeting accepts any identity, so the server still hears the true cause.
            return refuse(packet, Identity.generate(), error)
        try:
            policy = read_policy(host.context.node_config, self._max_share)
        except (PpflError, OSError) as error:
            return refuse(packet, identity, Refused(Reason.BAD_CONFIG, str(error)))
        return respond(packet, identity, policy, partial(NodeStore, folder), host)


def _names(option: str, given: Iterable[str]) -> frozenset[str]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f'{option} takes a list of names, such as {option}=["name"].')
    return frozenset(names)


def _message_types(option: str, given: Iterable[str]) -> frozenset[str]:
    kinds = frozenset(map(plain_type, _names(option, given)))
    if protected := kinds & _REFUSALS.keys():
        raise ConfigError(
            f"{min(protected)!r} replies carry the node's model or metrics, so they cannot be "
            f"let through. Remove it from {option}."
        )
    return kinds


def _checked(reply: Message, message: Message) -> Message:
    if reply.has_error():
        raise PpflError(f"The handler replied with an error: {reply.error.reason}")
    if reply.content.array_records:
        raise PpflError("A reply that is let through may hold no arrays. Remove them.")
    return Message(reply.content, reply_to=message)
