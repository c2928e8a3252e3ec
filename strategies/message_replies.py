"""A cohort as replies of the Message API, and the metrics that are made of them."""

from collections.abc import Iterable, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from flower_ppfl.core.protocol.messages import Phase, RecordKind
from flower_ppfl.flower_internals import is_flowers
from flower_ppfl.flower_records import records_of
from flower_ppfl.strategies import hidden
from flower_ppfl.strategies.cohort import Cohort, Outline, weighted_means
from flower_ppfl.strategies.compatibility import Needs
from flower_ppfl.strategies.metrics_function import Function, Values
from flower_ppfl.strategies.run import Api

FUNCTIONS = {Phase.TRAIN: "train_metrics_aggr_fn", Phase.EVALUATE: "evaluate_metrics_aggr_fn"}


def api_of(needs: Needs) -> Api:
    return Api(getattr(needs.core, "weighted_by_key", "num-examples"), lambda record, key: key)


def content_of(outlines: Sequence[Outline], arrays: ArrayRecord) -> RecordDict:
    content = RecordDict()
    for outline in outlines:
        record = outline.record
        if record.kind is RecordKind.ARRAYS:
            content[record.name] = arrays.copy() if len(arrays) else hidden.WithheldArrays()
        elif record.kind is RecordKind.METRICS:
            content[record.name] = hidden.HidingMetrics.of(outline.public, outline.hidden)
        elif record.public is None:
            content[record.name] = hidden.WithheldConfig(record.name)
        else:
            content[record.name] = ConfigRecord(outline.public)
    return content


def weight_of(content: RecordDict, key: str) -> Any:
    return next((r[key] for r in records_of(content, MetricRecord).values() if key in r), None)


def user_function(
    core: Any, phase: Phase, contents: Sequence[RecordDict], weight_key: str
) -> Function | None:
    """Return the user's metrics function, over these replies with made-up values in them."""
    function = getattr(core, FUNCTIONS[phase], None)
    if function is None or is_flowers(function):
        return None

    def arguments(weights: Sequence[float], values: Values) -> tuple[Any, ...]:
        made_up = []
        for content, weight, own in zip(contents, weights, values, strict=True):
            records = {
                n: r.filled(own) if isinstance(r, hidden.Hiding) else r for n, r in content.items()
            }
            for record in records.values():
                if isinstance(record, hidden.HidingMetrics) and weight_key in record:
                    record[weight_key] = weight
            made_up.append(RecordDict(records))
        return made_up, weight_key

    return Function(function, arguments)


def default_results(
    cohort: Cohort, contents: Sequence[RecordDict], weight_key: str
) -> dict[str, Any]:
    """Return what Flower's own metrics function would: each metric's weighted mean."""
    rows = [
        {
            key: value
            for r in records_of(content, MetricRecord).values()
            for key, value in _entries(r)
        }
        for content in contents
    ]
    blinded = {
        name: mean
        for name, mean in cohort.means.items()
        if all(isinstance(row.get(name), hidden.Hidden) for row in rows)
    }
    means = blinded | weighted_means(rows, cohort.weights)
    names = dict.fromkeys(name for row in rows for name in row if name != weight_key)
    cohort.explain_absence([name for name in names if name not in means])
    return {name: means[name] for name in names if name in means}


def _entries(record: MetricRecord) -> Iterable[tuple[str, Any]]:
    return (record.hidden | record.public if isinstance(record, hidden.Hiding) else record).items()
