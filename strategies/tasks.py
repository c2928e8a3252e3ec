"""Turning an app's message into a session's task."""

from flwr.app import ConfigRecord, Message

from flower_ppfl.core.protocol.server.phases import Task
from flower_ppfl.flower_internals import ROUND_KEY
from flower_ppfl.flower_records import content_digest


def task_of(carrier: Message, record_name: str) -> Task:
    """``carrier`` lacks the model, which the node puts back under ``record_name``."""
    kind, records = carrier.metadata.message_type, dict(carrier.content)
    timeless = {
        name: ConfigRecord({key: value for key, value in record.items() if key != ROUND_KEY})
        for name, record in records.items()
        if isinstance(record, ConfigRecord) and ROUND_KEY in record
    }
    return Task(
        carrier,
        record_name,
        content_digest(kind, records),
        content_digest(kind, records | timeless),
    )
