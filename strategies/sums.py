"""One sum over the nodes, for statistics."""

from collections.abc import Iterable
from typing import Any

from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.protocol.messages import Reveal
from flower_ppfl.core.protocol.metrics import as_list
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.phases import Job, Tally
from flower_ppfl.core.protocol.server.session import Session
from flower_ppfl.core.protocol.server.training import MemoryStore, Training
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.flower_records import split_summed_name, to_record
from flower_ppfl.strategies.options import Options
from flower_ppfl.strategies.tasks import task_of
from flower_ppfl.strategies.transport import GridTransport

_INTEGERS = range(-(2**63), 2**64)


def secure_sum(
    grid: Grid,
    messages: Iterable[Message],
    *,
    min_cohort: int = Options.min_cohort,
    cipher: str = Options.cipher,
    key_bits: int = Options.key_bits,
    patience: float = Options.patience,
    timeout: float = 3600,
) -> RecordDict:
    """Send the messages, and return the sum of the replies, of which the server sees no one.

    Every node's mod must name the messages' type in ``sums``. A second sum over other nodes reveals
    the difference between the two.

    Parameters
    ----------
    messages : iterable of Message
        One for each node, all of one type and content. Those to marked blinders are not sent.
    timeout : float
        Seconds to wait for the replies. The other options are `BlindedPaillierStrategy`'s.

    Returns
    -------
    RecordDict
        The replies' ArrayRecords and MetricRecords under their names. Sums of integers are exact.

    Raises
    ------
    TrainingError
        Unless every node that was addressed contributed. Nothing is unblinded then.
    """
    options = Options(Reveal.EVERY_ROUND, min_cohort, cipher, key_bits, patience=patience)
    settings, messages = options.settings(grid.run.run_id, timeout, summing=True), list(messages)
    tasks = {message.metadata.dst_node_id: task_of(message, "") for message in messages}
    if len({task.config for task in tasks.values()}) > 1 or len(tasks) < len(messages):
        raise ConfigError(
            "secure_sum needs one message for each node, all of one type and content. Otherwise "
            "all nodes but one could be asked for zeros."
        )
    _require_size(len(tasks), min_cohort)
    transport = GridTransport(grid, 0, messages[0].metadata.message_type)
    transport.allow_for(settings.timeout)
    server = Server(settings, transport, Training.begin({}, MemoryStore()))
    session = Session(server)
    try:
        session.enrol(min_cohort)
        marked = {peer.node_id for peer in server.enrolment.blinders if peer.hello.marked}
        tasks = {node_id: task for node_id, task in tasks.items() if node_id not in marked}
        _require_size(len(tasks), min_cohort)
        return _content(*session.sum(Job(1, tasks, "", settings.timeout)))
    finally:
        session.end()


def _require_size(count: int, min_cohort: int) -> None:
    if not min_cohort <= count <= MAX_NODES:
        raise ConfigError(
            f"secure_sum has messages for {count} nodes, and needs from {min_cohort} (min_cohort) "
            f"to {MAX_NODES}. Wait until grid.get_node_ids() has them all: a simulation starts "
            "with none."
        )


def _content(summed: Arrays, tally: Tally) -> RecordDict:
    arrays: dict[str, dict[str, Any]] = {}
    metrics: dict[str, dict[str, Any]] = {}
    for name, array in summed.items():
        record, key = split_summed_name(name)
        arrays.setdefault(record, {})[key] = array
    for name, total in tally.totals.items():
        record, key = split_summed_name(name)
        if any(isinstance(value, int) and value not in _INTEGERS for value in as_list(total.value)):
            raise DataError(f"The sum of {key!r} does not fit 64 bits. Report it as a float.")
        metrics.setdefault(record, {})[key] = total.value
    records: dict[str, Any] = {name: to_record(values) for name, values in arrays.items()}
    return RecordDict(records | {name: MetricRecord(values) for name, values in metrics.items()})
