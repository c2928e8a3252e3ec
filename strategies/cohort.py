"""A phase's cohort, as the wrapped strategy may see it on either of Flower's APIs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

from flower_ppfl.core.protocol import metrics
from flower_ppfl.core.protocol.messages import Metric, Outline, Phase
from flower_ppfl.core.protocol.metrics import Form
from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.core.protocol.outline import public_values
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.phases import Tally
from flower_ppfl.errors import HiddenValueError
from flower_ppfl.logs import logger
from flower_ppfl.strategies.hidden_metrics import Hidden, Reading
from flower_ppfl.strategies.terms import Column

_INTEGERS = 2**63


@dataclass(frozen=True)
class KnownRecord:
    """One record of one member's reply, as far as the server has it."""

    record: Outline
    public: dict[str, Any]
    hidden: dict[str, Hidden]


@dataclass
class Cohort:
    """The nodes whose values one phase added up: their weights, their totals and their replies."""

    tally: Tally
    server_round: int
    """As the strategy's loop counts."""
    metric_name: Callable[[str, str], str]
    """Gives the blinded name of a record's key."""
    warned: set[str]
    """The metrics whose absence the log has already explained."""

    @property
    def phase(self) -> Phase:
        return self.tally.phase

    @property
    def members(self) -> list[Peer]:
        return [] if self.tally.problem else list(self.tally.uploads)

    @property
    def weights(self) -> list[float]:
        weights = self.tally.weights.values() if self.members else ()
        return [int(w) if w.is_integer() and w < _INTEGERS else w for w in weights]

    @property
    def failures(self) -> dict[Peer, str]:
        """Why each other node that was asked is not a member."""
        tally, problem = self.tally, self.tally.problem
        lost = dict.fromkeys(
            tally.uploads if problem else (), f"the round failed, because {problem}"
        )
        return lost | {peer: str(why) for peer, why in tally.dropped.items()}

    @property
    def means(self) -> dict[str, Any]:
        return {name: t.value for name, t in self.tally.totals.items() if t.form is Form.MEAN}

    @property
    def counts(self) -> set[str]:
        return {name for name, t in self.tally.totals.items() if t.form is Form.SUM}

    @property
    def summary(self) -> Metrics:
        """What the journal keeps."""
        totals = self.tally.totals.items()
        blinded = {n if t.form is Form.MEAN else f"{n} (sum)": t.value for n, t in totals}
        public = [
            {
                self.metric_name(record.name, key): value
                for record in self.tally.uploads[peer].records
                for key, value in public_values(record).items()
            }
            for peer in self.members
        ]
        return blinded | weighted_means(public, self.weights)

    def outlines(self, reading: Reading) -> Iterator[list[KnownRecord]]:
        """Yield the records of each member's reply."""
        weights, weight_key = self.weights, self.tally.job.weight_key
        cohort_weight, totals = sum(weights), self.tally.totals

        @cache
        def columns(key: str, metric: Metric) -> Column | list[Column]:
            total = totals.get(metric.name)
            values = metrics.as_list(total.value) if total else [None] * (metric.length or 1)
            each = [Column(key, metric.integer, v, len(weights), cohort_weight) for v in values]
            return each[0] if metric.length is None else each[: metric.length]

        for member, (peer, weight) in enumerate(zip(self.members, weights, strict=True)):
            upload = self.tally.uploads[peer]
            blinded, outlines = {metric.name: metric for metric in upload.metrics}, []
            for record in upload.records:
                public, hidden = public_values(record), {}
                for key in record.hidden:
                    name = self.metric_name(record.name, key)
                    if name == weight_key:
                        public[key] = weight
                    else:
                        own = columns(key, blinded[name]) if name in blinded else None
                        hidden[key] = Hidden(key, own, member, weight, reading)
                outlines.append(KnownRecord(record, public, hidden))
            yield outlines

    def explain_absence(self, names: Sequence[str]) -> None:
        """Say once why Flower's own aggregation has no mean of these metrics."""
        if new := [name for name in names if name not in self.warned]:
            self.warned.update(new)
            logger.warning(
                "There is no mean of %s: the nodes do not all report it alike. Have every node "
                "report it, with the same length and the same public option.",
                ", ".join(map(repr, new)),
            )

    def require_whole(self, weights: Sequence[tuple[int, Any]]) -> None:
        """Refuse replies, given as node ids and weights, that the mean is not of."""
        true = dict(zip((peer.node_id for peer in self.members), self.weights, strict=True))
        if len(weights) != len(true) or dict(weights) != true:
            raise HiddenValueError(
                "The strategy dropped or reweighted some replies, but the server has only the mean "
                "of the whole cohort, by the nodes' own weights. Choose the nodes when you "
                "configure the round, or have them report the weights that you want, with 0 to "
                "stay out."
            )


def plain_numbers(results: Mapping[str, Any]) -> Metrics:
    """Return those of a strategy's results that are numbers, or lists of them, as floats."""
    return {
        name: list(map(float, value)) if isinstance(value, list) else float(value)
        for name, value in results.items()
        if all(isinstance(number, Real) for number in metrics.as_list(value))
    }


def weighted_means(rows: Sequence[Mapping[str, Any]], weights: Sequence[float]) -> dict[str, Any]:
    """Average what every row has as a number, or as a list of equally many numbers."""
    columns: dict[str, list[Any]] = {
        name: [row.get(name) for row in rows] for name in (rows[0] if rows else ())
    }
    return {
        name: weighted_mean(column, weights)
        for name, column in columns.items()
        if len({len(value) if isinstance(value, list) else None for value in column}) == 1
        and all(isinstance(x, int | float) for value in column for x in metrics.as_list(value))
    }


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Average a public number, or lists of them."""
    if isinstance(values[0], list):
        return [weighted_mean(column, weights) for column in zip(*values, strict=True)]
    total = math.fsum(weights)
    return sum(value * (weight / total) for value, weight in zip(values, weights, strict=True))
