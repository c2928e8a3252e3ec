"""A cohort as results of Flower's older API, and the metrics that are made of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flwr.app import Array, ArrayRecord
from flwr.common import Code, EvaluateRes, Parameters, Status

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.errors import HiddenValueError
from flower_ppfl.flower_internals import LEGACY_WEIGHT
from flower_ppfl.flower_records import LEGACY_METRIC, NUMPY_STYPE
from flower_ppfl.strategies import metrics_function
from flower_ppfl.strategies.adapter import Names
from flower_ppfl.strategies.cohort import Cohort, weighted_mean
from flower_ppfl.strategies.compatibility import Needs
from flower_ppfl.strategies.hidden import HiddenTensors, source_of
from flower_ppfl.strategies.hidden_metrics import Hidden, Hiding, HidingDict, Reading
from flower_ppfl.strategies.run import Api

OK = Status(Code.OK, "")
NAMES = {
    Phase.TRAIN: Names("configure_fit", "aggregate_fit", "fit_metrics_aggregation_fn"),
    Phase.EVALUATE: Names(
        "configure_evaluate", "aggregate_evaluate", "evaluate_metrics_aggregation_fn"
    ),
}


def api_of(needs: Needs) -> Api:
    return Api(LEGACY_WEIGHT, lambda record, key: key if record == "loss" else LEGACY_METRIC + key)


class HidingEvaluateRes(EvaluateRes):
    """A member's evaluation, whose loss may be `Hidden`."""

    def __init__(self, loss: float | Hidden, num_examples: int, metrics: Any) -> None:
        self.status, self.own_loss = OK, loss
        self.num_examples, self.metrics = num_examples, metrics

    @property
    def loss(self) -> Any:
        return self.own_loss.value if isinstance(self.own_loss, Hidden) else self.own_loss

    @loss.setter
    def loss(self, value: float) -> None:
        self.own_loss = value

    def __repr__(self) -> str:
        return f"EvaluateRes(num_examples={self.num_examples}, metrics={self.metrics})"


def values_of(cohort: Cohort, reading: Reading) -> Iterator[tuple[Any, HidingDict]]:
    """Yield each member's loss and metrics."""
    for outlines in cohort.outlines(reading):
        records = {outline.record.name: outline for outline in outlines}
        loss, metrics = records.get("loss"), records.get("metrics")
        yield (
            {**loss.hidden, **loss.public}.get("loss") if loss else None,
            HidingDict.of(metrics.public, metrics.hidden) if metrics else HidingDict.of({}, {}),
        )


def mean_loss(cohort: Cohort, results: Sequence[EvaluateRes]) -> float | None:
    losses = [res.own_loss if isinstance(res, HidingEvaluateRes) else res.loss for res in results]
    if all(isinstance(loss, int | float) for loss in losses):
        return float(weighted_mean(losses, [res.num_examples for res in results]))
    if any(isinstance(loss, int | float) for loss in losses):
        raise HiddenValueError(
            'Only some nodes\' losses are known. Name "loss" in public on all or none.'
        )
    return cohort.means.get("loss")


def aggregate_metrics(function: Callable[..., Any], results: Sequence[Any]) -> Any:
    """Return what the strategy's metrics function would for the members' true values."""
    rows = [
        (r.num_examples, r.metrics.with_terms() if isinstance(r.metrics, Hiding) else r.metrics)
        for r in results
    ]
    records = [metrics for _, metrics in rows if isinstance(metrics, Hiding)]
    return metrics_function.call(function, (rows,), records)


def to_parameters(model: ArrayRecord) -> Parameters:
    tensors = HiddenTensors(model) if source_of(model) else [array.data for array in model.values()]
    return Parameters(tensors, NUMPY_STYPE)


def to_record(parameters: Parameters) -> ArrayRecord:
    if isinstance(parameters.tensors, HiddenTensors):
        return parameters.tensors.record
    return ArrayRecord(
        {str(i): Array("", (), NUMPY_STYPE, data) for i, data in enumerate(parameters.tensors)}
    )
