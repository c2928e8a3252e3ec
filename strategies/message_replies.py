"""A cohort as replies of the Message API, and the metrics that are made of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from flower_ppfl.core.protocol.messages import Phase, RecordKind
from flower_ppfl.errors import HiddenValueError
from flower_ppfl.flower_internals import is_flowers
from flower_ppfl.flower_records import records_of
from flower_ppfl.strategies import metrics_function
from flower_ppfl.strategies.adapter import Names
from flower_ppfl.strategies.cohort import Cohort, KnownRecord, weighted_means
from flower_ppfl.strategies.compatibility import Needs
from flower_ppfl.strategies.hidden import WithheldArrays
from flower_ppfl.strategies.hidden_metrics import Hidden, Hiding, HidingMetrics, WithheldConfig
from flower_ppfl.strategies.run import Api

NAMES = {
    Phase.TRAIN: Names("configure_train", "aggregate_train", "train_metrics_aggr_fn"),
    Phase.EVALUATE: Names("configure_evaluate", "aggregate_evaluate", "evaluate_metrics_aggr_fn"),
}


def api_of(needs: Needs) -> Api:
    return Api(getattr(needs.core, "weighted_by_key", "num-examples"), lambda record, key: key)


def content_of(
    outlines: Sequence[KnownRecord], model: ArrayRecord, others: Mapping[str, ArrayRecord]
) -> RecordDict:
    content = RecordDict()
    for outline in outlines:
        record = outline.record
        if record.kind is RecordKind.ARRAYS:
            arrays = others.get(record.name, model)
            content[record.name] = arrays.copy() if len(arrays) else WithheldArrays()
        elif record.kind is RecordKind.METRICS:
            content[record.name] = HidingMetrics.of(outline.public, outline.hidden)
        elif record.public is None:
            content[record.name] = WithheldConfig(record.name)
        else:
            content[record.name] = ConfigRecord(outline.public)
    return content


def weight_of(content: RecordDict, key: str) -> Any:
    return next((r[key] for r in records_of(content, MetricRecord).values() if key in r), None)


def aggregate_metrics(
    function: Callable[..., Any], cohort: Cohort, contents: Sequence[RecordDict], weight_key: str
) -> Any:
    """Return what the strategy's metrics function would for the members' true values."""
    if is_flowers(function):
        return MetricRecord(_means(cohort, contents, weight_key))
    given = [
        RecordDict({n: r.with_terms() if isinstance(r, Hiding) else r for n, r in c.items()})
        for c in contents
    ]
    records = [r for content in given for r in content.values() if isinstance(r, Hiding)]
    return metrics_function.call(function, (given, weight_key), records)


def _means(cohort: Cohort, contents: Sequence[RecordDict], weight_key: str) -> dict[str, Any]:
    """Return what Flower's own metrics function would: each metric's weighted mean."""
    rows = [
        {
            key: value
            for r in records_of(content, MetricRecord).values()
            for key, value in _entries(r)
        }
        for content in contents
    ]
    names = dict.fromkeys(name for row in rows for name in row if name != weight_key)
    blinded = {n for n in names if all(isinstance(row.get(n), Hidden) for row in rows)}
    if counts := sorted(blinded & cohort.counts):
        raise HiddenValueError(
            f"Flower's own aggregation takes each metric's weighted mean, and the server has only "
            f"the sum of {counts}. Give the strategy a metrics function that adds it up "
            f"({NAMES[cohort.phase].metrics_function}), or take it out of the mod's counts."
        )
    means = {name: mean for name, mean in cohort.means.items() if name in blinded}
    means |= weighted_means(rows, [weight_of(content, weight_key) for content in contents])
    cohort.explain_absence([name for name in names if name not in means])
    return {name: means[name] for name in names if name in means}


def _entries(record: MetricRecord) -> Iterable[tuple[str, Any]]:
    return (record.hidden | record.public if isinstance(record, Hiding) else record).items()
