"""The mod: it stands between the network and the node's own functions."""

from collections.abc import Callable, Iterable

from flwr.app import Context, Error, Message, RecordDict

from flower_ppfl.clients.host import AppHost
from flower_ppfl.clients.privacy import NoiseOption
from flower_ppfl.core import storage
from flower_ppfl.core.protocol.messages import Packet, Reason
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.core.protocol.node.responder import refuse, respond
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.node import NodeStore
from flower_ppfl.core.state.node_config import read_policy
from flower_ppfl.errors import ConfigError, PpflError
from flower_ppfl.flower_records import PACKET_RECORD, find_packet, packet_record
from flower_ppfl.logs import logger

_MOD_FAILED_PRECONDITION = 6  # Flower's code; it does not export the constant.
_PROTECTED = frozenset(["train", "evaluate", "get_parameters"])

_PLAIN_SERVER = (
    "This node has BlindedPaillierMod and sends nothing in the clear. Wrap the server's strategy "
    "in flower_ppfl.strategies.BlindedPaillierStrategy (older API: BlindedPaillierWorkflow)."
)
_NO_PARAMETERS = (
    "This node has BlindedPaillierMod and gives no model away. "
    "Give the server's strategy initial_parameters."
)
_NOT_ALLOWED = (
    "BlindedPaillierMod does not let this message type through. "
    "If its replies are safe for the server to read, name it in the mod's allow option."
)
_FAILED = "The ClientApp failed. BlindedPaillierMod keeps the error in the node's log."


class BlindedPaillierMod:
    """Decrypt the global model for the node's functions, and encrypt what they return.

    Put it first in ``mods``. Of a reply it sends only the model, the weight and the numeric
    metrics, and only the weight in the clear. Errors stay in the node's log.

    Parameters
    ----------
    noise : UpdateNoise, DpSgd, or a function of the Context that returns one, optional
        Differential privacy for what the node uploads.
    allow : iterable of str, optional
        Other message types to let through, such as ``"query"``. The server reads their replies,
        which may hold no arrays.
    """

    def __init__(self, *, noise: NoiseOption = None, allow: Iterable[str] = ()) -> None:
        self._noise = noise
        self._allowed = frozenset(map(_plain_type, [allow] if isinstance(allow, str) else allow))
        if protected := self._allowed & _PROTECTED:
            raise ConfigError(
                f"{min(protected)!r} replies carry the node's model or metrics, so they cannot be "
                "let through. Remove it from allow."
            )

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        try:
            if packet := find_packet(message.content):
                host = AppHost(message, context, call_next, self._noise)
                record = packet_record(_answer(packet, context, host))
                return Message(RecordDict({PACKET_RECORD: record}), reply_to=message)
            kind = _plain_type(message.metadata.message_type)
            if kind in self._allowed:
                return _checked(call_next(message, context), message)
            problem = {"get_parameters": _NO_PARAMETERS}.get(
                kind, _PLAIN_SERVER if kind in _PROTECTED else _NOT_ALLOWED
            )
            logger.error("Refused a %r message. %s", kind, problem)
        except (Exception, SystemExit):
            logger.exception("The ClientApp failed. The server is told only that.")
            problem = _FAILED
        return Message(Error(_MOD_FAILED_PRECONDITION, problem), reply_to=message)


def _answer(packet: Packet, context: Context, host: AppHost) -> Packet:
    folder = storage.node_folder(context.node_config)
    identity = load_identity(folder)
    try:
        policy = read_policy(context.node_config)
    except (PpflError, OSError) as error:
        return refuse(packet, identity, Refused(Reason.BAD_CONFIG, str(error)))
    return respond(packet, identity, policy, NodeStore(folder), host)


def _checked(reply: Message, message: Message) -> Message:
    if reply.has_error():
        raise PpflError(f"The handler replied with an error: {reply.error.reason}")
    if reply.content.array_records:
        raise PpflError("A reply that is let through may hold no arrays. Remove them.")
    return Message(reply.content, reply_to=message)


def _plain_type(message_type: str) -> str:
    return message_type.removesuffix(".default")
