"""All that we rely on in Flower and that it does not export. A new Flower may break only this."""

from contextlib import suppress
from typing import Any

# Values of its `ErrorCode`.
MOD_FAILED_PRECONDITION = 6
REACHED_NO_APP = (3, 4, 5)

# Its `DEFAULT_TTL`, which has moved between modules.
MESSAGE_TTL_SECONDS = 43_200

# Where DefaultWorkflow keeps the model and the round in a context's state.
PARAMETERS_RECORD = "parameters"
CONFIG_RECORD = "config"
CURRENT_ROUND = "current_round"


def is_flowers(thing: Any) -> bool:
    """Tell whether Flower defines this class or function."""
    return str(getattr(thing, "__module__", "")).startswith("flwr.")


def content_hash(record: Any) -> str:
    """Flower names each record by the hash of its content."""
    return str(record.object_id)


def set_reply_to(reply: Any, message_id: str) -> None:
    vars(reply.metadata)["_reply_to_message_id"] = message_id


def set_message_id(message: Any, message_id: str) -> None:
    vars(message.metadata)["_message_id"] = message_id


def enter_run(run_id: int) -> None:
    """Newer releases make a message only in a process that knows its run."""
    with suppress(ImportError):
        from flwr.supercore.task_identity import TaskIdentity

        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, 1, 1
