"""Taking the model, the weight and the numeric metrics from a reply, and nothing else."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from flower_ppfl.core.protocol.messages import Phase, Reason, Work
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.core.protocol.outcome import Arrays, Outcome
from flower_ppfl.errors import DataError
from flower_ppfl.flower_records import (
    LEGACY_EVALUATE,
    LEGACY_FIT,
    LEGACY_METRIC,
    records_of,
    to_arrays,
)
from flower_ppfl.logs import logger

_LEGACY_REPLIES = {LEGACY_FIT: "fitres", LEGACY_EVALUATE: "evaluateres"}


def read_reply(reply: Message, order: Work, array_names: Sequence[str]) -> Outcome:
    if reply.has_error():
        raise Refused(Reason.APP_FAILED, str(reply.error.reason))
    content, training = reply.content, order.attempt.phase is Phase.TRAIN
    if prefix := _LEGACY_REPLIES.get(order.record_name):
        metrics = _legacy_metrics(content, prefix, order.weight_key)
    else:
        metrics = _metrics(content)
        unused_arrays = {} if training else records_of(content, ArrayRecord)
        if withheld := [*records_of(content, ConfigRecord), *unused_arrays]:
            logger.warning("These records of the reply stay on the node: %s", ", ".join(withheld))
    weight = metrics.pop(order.weight_key, None)
    if not isinstance(weight, int | float) or not math.isfinite(weight):
        raise DataError(
            f"The reply's MetricRecord needs one finite number under {order.weight_key!r}, which "
            "is the strategy's weighted_by_key."
        )
    if weight == 0 and not training:
        return Outcome(weight=1, data_size=0, arrays={}, metrics={})
    arrays = _model(content, array_names) if training else {}
    return Outcome(weight=weight, data_size=int(weight), arrays=arrays, metrics=metrics)


def _model(content: RecordDict, array_names: Sequence[str]) -> Arrays:
    records = records_of(content, ArrayRecord)
    if len(records) != 1:
        raise DataError(
            f"A train reply needs exactly one ArrayRecord, the model, and this has {list(records)}."
        )
    try:
        arrays = to_arrays(next(iter(records.values())))
    except (TypeError, ValueError, EOFError) as error:
        raise DataError(f"The reply's arrays must be NumPy arrays or tensors: {error}") from None
    return {name: arrays.pop(name) for name in array_names if name in arrays} | arrays


def _metrics(content: RecordDict) -> dict[str, Any]:
    records = records_of(content, MetricRecord).values()
    metrics = {name: value for record in records for name, value in record.items()}
    if len(metrics) < sum(map(len, records)):
        raise DataError("Two MetricRecords of the reply use one name. Put all in one record.")
    return metrics


def _legacy_metrics(content: RecordDict, prefix: str, weight_key: str) -> dict[str, Any]:
    records: Mapping[str, Any] = content
    status = records[f"{prefix}.status"]
    if status["code"] != 0:
        raise Refused(Reason.APP_FAILED, str(status["message"]))
    reported = records[f"{prefix}.metrics"]
    numeric = {name: value for name, value in reported.items() if isinstance(value, int | float)}
    if withheld := [name for name in reported if name not in numeric]:
        logger.warning("These metrics are not numbers, so they stay on the node: %s", withheld)
    return {
        weight_key: records[f"{prefix}.num_examples"]["num_examples"],
        **records.get(f"{prefix}.loss", {}),
        **{LEGACY_METRIC + name: value for name, value in numeric.items()},
    }
