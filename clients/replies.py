"""Sorting an app's reply into what is summed, what is public, and what stays on the node."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from flower_ppfl.core.protocol.messages import Outline, Phase, Reason, RecordKind, Work
from flower_ppfl.core.protocol.metrics import as_list
from flower_ppfl.core.protocol.node.policy import Refused
from flower_ppfl.core.protocol.outcome import Arrays, Outcome
from flower_ppfl.core.protocol.outline import pack_public, public_values
from flower_ppfl.errors import DataError
from flower_ppfl.flower_internals import LEGACY_REPLIES, LEGACY_WEIGHT, legacy_result
from flower_ppfl.flower_records import (
    LEGACY_METRIC,
    OTHER_RECORD,
    records_of,
    summed_name,
    view_arrays,
)
from flower_ppfl.logs import logger

ALWAYS_PUBLIC = "num-examples"


def require_public_weight(order: Work, public: Collection[str]) -> None:
    """The server reads the weight, so it must not get to choose which metric that is."""
    legacy = order.record_name in LEGACY_REPLIES
    if order.weight_key not in ([LEGACY_WEIGHT] if legacy else [ALWAYS_PUBLIC, *public]):
        raise Refused(Reason.WEIGHT_KEY, f"add public=[{order.weight_key!r}]")


def read_reply(
    reply: Message,
    order: Work,
    array_names: Sequence[str],
    public: Collection[str],
    counts: Collection[str],
) -> Outcome:
    content, training = _content(reply), order.attempt.phase is Phase.TRAIN
    if prefix := LEGACY_REPLIES.get(order.record_name):
        metrics, records = _legacy_metrics(content, prefix, public)
    else:
        metrics, records = _metrics(content, {*public} - {order.weight_key})
    weight = metrics.pop(order.weight_key, None)
    if not isinstance(weight, int | float) or not math.isfinite(weight):
        raise DataError(
            f"The reply's MetricRecord needs one finite number under {order.weight_key!r}, which "
            "is the strategy's weighted_by_key."
        )
    counted = {LEGACY_METRIC + name if prefix else name: name for name in counts}
    metrics = {
        key: _count(counted[key], value) if key in counted else _floats(value)
        for key, value in metrics.items()
    }
    arrays = _trained(content, order.record_name, array_names) if training else {}
    return Outcome(weight, int(weight), arrays, metrics, records=tuple(records))


def read_summands(reply: Message) -> Outcome:
    content = _content(reply)
    if withheld := list(records_of(content, ConfigRecord)):
        logger.warning("These records have no sum, and stay on the node: %s", ", ".join(withheld))
    arrays = {
        summed_name(name, key): array
        for name, record in records_of(content, ArrayRecord).items()
        for key, array in _arrays(record).items()
    }
    metrics: dict[str, Any] = {
        summed_name(name, key): value
        for name, record in records_of(content, MetricRecord).items()
        for key, value in record.items()
    }
    return Outcome(weight=1, data_size=0, arrays=arrays, metrics=metrics)


def has_values(outcome: Outcome) -> bool:
    return bool(outcome.metrics) or any(map(public_values, outcome.records))


def without_values(records: Sequence[Outline], weight_key: str) -> tuple[Outline, ...]:
    """Return the outline of a reply of which only the noised model and a weight leave."""
    return tuple(
        replace(
            record, public=record.public and b"[]", hidden=tuple({weight_key} & {*record.hidden})
        )
        for record in records
        if record.kind is not RecordKind.CONFIG
    )


def _count(name: str, value: Any) -> Any:
    if not all(isinstance(number, int) for number in as_list(value)):
        raise DataError(
            f"{name!r} is in the mod's counts, so it must be an integer. Report it with int(), or "
            "remove it from counts."
        )
    return value


def _floats(value: Any) -> float | list[float]:
    """An upload says which metrics are integers, and only counts may show that."""
    return list(map(float, value)) if isinstance(value, list) else float(value)


def _content(reply: Message) -> RecordDict:
    if reply.has_error():
        raise Refused(Reason.APP_FAILED, str(reply.error.reason))
    return reply.content


def _trained(content: RecordDict, sent_as: str, array_names: Sequence[str]) -> Arrays:
    """Return the arrays of all ArrayRecords. The model's keep their own names.

    The model is the record that has the name it was sent under, or else the first.
    """
    records = records_of(content, ArrayRecord)
    if not records:
        raise DataError("A train reply needs an ArrayRecord, the model, and this has none.")
    model = _arrays(records.pop(sent_as if sent_as in records else next(iter(records))))
    if any(name.startswith(OTHER_RECORD) for name in model):
        raise DataError(f"An array's name may not start with {OTHER_RECORD!r}. Rename it.")
    arrays = {name: model.pop(name) for name in array_names if name in model} | model
    for name, record in sorted(records.items()):
        if not record:
            raise DataError(f"The reply's ArrayRecord {name!r} is empty. Leave it out.")
        arrays |= {OTHER_RECORD + summed_name(name, key): a for key, a in _arrays(record).items()}
    return arrays


def _arrays(record: ArrayRecord) -> Arrays:
    try:
        return view_arrays(record)
    except (TypeError, ValueError, EOFError) as error:
        raise DataError(f"The reply's arrays must be NumPy arrays or tensors: {error}") from None


def _outline(
    name: str, kind: RecordKind, values: Mapping[str, Any], public: Collection[str]
) -> Outline:
    shown = {key: value for key, value in values.items() if key in public}
    return Outline(name, kind, pack_public(shown), tuple(key for key in values if key not in shown))


def _metrics(content: RecordDict, public: Collection[str]) -> tuple[dict[str, Any], list[Outline]]:
    metrics: dict[str, Any] = {}
    records = []
    for name, record in content.items():
        if isinstance(record, MetricRecord):
            records.append(outline := _outline(name, RecordKind.METRICS, record, public))
            if not metrics.keys().isdisjoint(outline.hidden):
                raise DataError(
                    "Two MetricRecords of the reply use one name. Put all in one record."
                )
            metrics |= {key: record[key] for key in outline.hidden}
        elif isinstance(record, ArrayRecord):
            records.append(Outline(name, RecordKind.ARRAYS, None, ()))
        elif name in public:
            records.append(_outline(name, RecordKind.CONFIG, record, record))
        else:
            logger.debug(
                "The record %r stays on the node, as the mod's public option lacks it.", name
            )
            records.append(Outline(name, RecordKind.CONFIG, None, ()))
    return metrics, records


def _legacy_metrics(
    content: RecordDict, prefix: str, public: Collection[str]
) -> tuple[dict[str, Any], list[Outline]]:
    status, weight, loss, reported = legacy_result(content, prefix)
    if status["code"] != 0:
        raise Refused(Reason.APP_FAILED, str(status["message"]))
    outlines = [
        _outline("loss", RecordKind.METRICS, loss, public),
        _outline("metrics", RecordKind.CONFIG, reported, public),
    ]
    metrics = {LEGACY_WEIGHT: weight}
    metrics |= {key: loss[key] for key in outlines[0].hidden}
    for key in outlines[1].hidden:
        if isinstance(reported[key], int | float):
            metrics[LEGACY_METRIC + key] = +reported[key]  # A bool counts as an integer.
        else:
            logger.debug(
                "The metric %r stays on the node, as the mod's public option lacks it.", key
            )
    return metrics, outlines
