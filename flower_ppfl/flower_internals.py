"""All that we rely on in Flower and that it does not export. A new Flower may break only this."""

from contextlib import suppress
from typing import Any

from flwr.server.client_proxy import ClientProxy as ClientProxy
from flwr.server.criterion import Criterion as Criterion

# Values of its `ErrorCode`.
APP_NOT_LOADED = 1
MOD_FAILED_PRECONDITION = 6
INVALID_FAB = 7
REACHED_NO_APP = (3, 4, 5)

# Its `DEFAULT_TTL`, which has moved between modules.
MESSAGE_TTL_SECONDS = 43_200

# Where DefaultWorkflow keeps the model and the round in a context's state.
PARAMETERS_RECORD = "parameters"
CONFIG_RECORD = "config"
CURRENT_ROUND = "current_round"

# The records in which the older API's instructions travel, and the key of a result's weight.
LEGACY_FIT, LEGACY_FIT_CONFIG = "fitins.parameters", "fitins.config"
LEGACY_EVALUATE, LEGACY_EVALUATE_CONFIG = "evaluateins.parameters", "evaluateins.config"
LEGACY_WEIGHT = "num_examples"
# How the names of the records begin that answer each instruction.
LEGACY_REPLIES = {LEGACY_FIT: "fitres", LEGACY_EVALUATE: "evaluateres"}

# Where its strategies put the round in a config.
ROUND_KEY = "server-round"
# By class, on either API. The Message API's FedOpt is given its model again in every round.
_STATE = {
    "FedOpt": ("m_t", "v_t", "current_weights"),
    "FedAvgM": ("momentum_vector", "current_arrays", "initial_parameters"),
    "DifferentialPrivacyClientSideAdaptiveClipping": ("clipping_norm",),
}


def legacy_result(records: Any, prefix: str) -> tuple[Any, Any, Any, Any]:
    """Return the status, weight, loss and metrics in the records of an older API's reply."""
    status, weight = records[f"{prefix}.status"], records[f"{prefix}.num_examples"][LEGACY_WEIGHT]
    return status, weight, records.get(f"{prefix}.loss", {}), records[f"{prefix}.metrics"]


def is_flowers(thing: Any) -> bool:
    """Tell whether Flower defines this class or function."""
    return str(getattr(thing, "__module__", "")).startswith("flwr.")


def state_attributes(strategy: Any) -> list[str]:
    """Name the attributes in which Flower's own classes carry something from round to round."""
    classes = {kind.__name__ for kind in type(strategy).__mro__ if is_flowers(kind)}
    names = (name for kind in sorted(classes) for name in _STATE.get(kind, ()))
    return [name for name in names if name in vars(strategy)]


def is_simulation(grid: Any) -> bool:
    """Only the Grid of a simulation holds the nodes' messages itself, in Flower's `LinkState`."""
    return is_flowers(type(getattr(grid, "state", None)))


def content_hash(record: Any) -> str:
    """Flower names each record by the hash of its content."""
    return str(record.object_id)


def set_message_id(message: Any, message_id: str) -> None:
    vars(message.metadata)["_message_id"] = message_id


def enter_run(run_id: int) -> None:
    """Newer releases make a message only in a process that knows its run."""
    with suppress(ImportError):
        from flwr.supercore.task_identity import TaskIdentity

        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, 1, 1
