"""Getting true results from a metrics function that expects each node's values.

The server has one total of each metric. So the function is rehearsed on several made-up splits of
those totals over the nodes, and a result is kept only if all splits give the same. It then depends
on nothing but the totals, and is what the true values would have given.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from flower_ppfl.core.protocol.messages import Metric
from flower_ppfl.core.protocol.metrics import Form, Total
from flower_ppfl.errors import HiddenValueError
from flower_ppfl.strategies.rehearsal import Reach, captured_output
from flower_ppfl.strategies.splits import Columns, Members, Split, Splits

Values = list[dict[str, Any]]
"""Each member's blinded metrics."""

_TOLERANCE = 1e-9
# Of the uneven splits, so many must be within the function's domain.
_FEWEST_SPLITS = 2
_NUDGE = 1e-6
_DEPTH = 6
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Function:
    """The user's metrics function."""

    own: Callable[..., Any]
    arguments: Callable[[Sequence[float], Values], tuple[Any, ...]]
    """Makes its arguments from the members' weights and values."""

    def __call__(self, weights: Sequence[float], values: Values) -> dict[str, Any]:
        return dict(self.own(*self.arguments(weights, values)) or {})


@dataclass(frozen=True)
class _Trial:
    results: dict[str, Any]
    stored: list[Any]
    """The numbers and texts that the call left in variables and containers."""
    printed: list[Any]
    reach: float


@dataclass(frozen=True)
class _Trials:
    base: Columns
    all: list[_Trial]
    """The first two are of ``base``."""
    enough: bool

    def agree_on(self, trace: Literal["stored", "printed"]) -> bool:
        """What differs even between equal calls, such as the time, does not count."""
        first, again, *_ = traces = [getattr(trial, trace) for trial in self.all]
        steady = [
            i for i, (a, b) in enumerate(zip(first, again, strict=False)) if _same_leaf(a, b, 0)
        ]
        return (self.enough or not any(traces)) and all(
            len(other) == len(first)
            and all(_same_leaf(first[i], other[i], trial.reach) for i in steady)
            for other, trial in zip(traces, self.all, strict=True)
        )


class _Rehearsal:
    def __init__(self, function: Function, weights: Sequence[float], members: Members) -> None:
        self._function, self._weights, self._members = function, weights, members
        self.reach = Reach(function.own)

    def run(self, split: Split, *, integers: bool = False) -> _Trial | None:
        """Return None for values outside the function's domain: they cannot be the true ones."""
        values = _values(self._members, split.columns, integers=integers)
        try:
            with captured_output() as output, np.errstate(all="ignore"):
                results = self._function(self._weights, values)
        except HiddenValueError:
            raise
        except Exception:
            return None
        finally:
            stored = self.reach.restore()
        printed = list(_leaves(output.getvalue(), _DEPTH))
        return _Trial(results, list(_leaves(stored, _DEPTH)), printed, split.reach)


def true_results(
    function: Function, weights: Sequence[float], members: Members, totals: Mapping[str, Total]
) -> tuple[dict[str, Any], list[str]]:
    """Return the results that the totals settle, and the names of the others."""
    if not any(members):
        return function(weights, [{} for _ in members]), []
    rehearsal, splits = _Rehearsal(function, weights, members), Splits(weights, members, totals)
    if (trials := _try_all(rehearsal, splits)) is None:
        with captured_output():  # The function's own error says most.
            return {}, list(function(weights, _values(members, splits.even())))
    if not trials.agree_on("stored"):
        # A mean that ties with the best so far falls on either side of it, by rounding.
        untied = _try_all(rehearsal, Splits(weights, members, _nudged(totals)))
        if not (untied and untied.agree_on("stored")):
            raise HiddenValueError(
                "The metrics function stores values that depend on single nodes' metrics, of which "
                "the server has only totals. Store only weighted means and sums of counts, or name "
                "the metrics in the mod's public=[...]."
            )
    first, *others = trials.all
    kept = _agreed(first, others) if trials.enough else {}
    for name in _type_dependent(rehearsal, splits, members, totals):
        kept.pop(name, None)
    with nullcontext() if trials.agree_on("printed") else captured_output():
        function(weights, _values(members, trials.base))  # For what it prints and stores.
    names = dict.fromkeys(name for trial in trials.all for name in trial.results)
    return kept, [name for name in names if name not in kept]


def _try_all(rehearsal: _Rehearsal, splits: Splits) -> _Trials | None:
    # The even split comes first, as it loses no digits.
    ran = [(s, t) for s in [Split(splits.even()), *splits.uneven()] if (t := rehearsal.run(s))]
    if not ran:
        return None
    (base, first), others = ran[0], [trial for _, trial in ran[1:]]
    again, thresholds = (
        rehearsal.run(base) or first,
        _threshold_trials(rehearsal, splits, base.columns),
    )
    return _Trials(
        base.columns, [first, again, *others, *thresholds], len(others) >= _FEWEST_SPLITS
    )


def _nudged(totals: Mapping[str, Total]) -> dict[str, Total]:
    return {
        name: Total(t.form, (t.value + _NUDGE * (np.abs(t.value) + 1)).tolist())
        if t.form is Form.MEAN
        else t
        for name, t in totals.items()
    }


def _threshold_trials(rehearsal: _Rehearsal, splits: Splits, base: Columns) -> Iterator[_Trial]:
    for split in splits.at_thresholds(rehearsal.reach.numbers):
        if trial := rehearsal.run(split):
            yield trial
        elif len(base) > 1:  # The value may be outside the domain of only one metric.
            singles = (Split(base | {n: c}, split.reach) for n, c in split.columns.items())
            yield from filter(None, map(rehearsal.run, singles))


def _type_dependent(
    rehearsal: _Rehearsal, splits: Splits, members: Members, totals: Mapping[str, Total]
) -> list[str]:
    """Name the results that change if integers come as floats, as they do in a split of a mean."""
    sums = {name for name, total in totals.items() if total.form is Form.SUM}
    if all(not metric.integer or metric.name in sums for member in members for metric in member):
        return []
    split = Split({n: c.astype(int) if n in sums else c for n, c in splits.arbitrary().items()})
    true, made_up = rehearsal.run(split, integers=True), rehearsal.run(split)
    if true is None or made_up is None:
        return []
    return list((true.results.keys() | made_up.results.keys()) - _agreed(true, [made_up]).keys())


def _values(members: Members, columns: Columns, *, integers: bool = False) -> Values:
    rows = {name: column.tolist() for name, column in columns.items()}

    def value(index: int, metric: Metric) -> Any:
        row = rows[metric.name][index]
        row = [int(number) for number in row] if integers and metric.integer else row
        return row[0] if metric.length is None else row[: metric.length]

    return [{m.name: value(index, m) for m in member} for index, member in enumerate(members)]


def _agreed(first: _Trial, others: Sequence[_Trial]) -> dict[str, Any]:
    return {
        name: value
        for name, value in first.results.items()
        if all(name in t.results and _same(value, t.results[name], t.reach) for t in others)
    }


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield from value.ravel().tolist()
    elif isinstance(value, str):  # Its numbers may differ in their last digits.
        yield from filter(None, [_NUMBER.sub("0", value)])
        yield from map(float, _NUMBER.findall(value))
    elif depth and isinstance(value, Mapping | list | tuple | set):
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _leaves(part, depth - 1)
    else:
        yield value


def _same(first: Any, second: Any, reach: float) -> bool:
    a, b = list(_leaves(first, _DEPTH)), list(_leaves(second, _DEPTH))
    return len(a) == len(b) and all(_same_leaf(x, y, reach) for x, y in zip(a, b, strict=True))


def _same_leaf(first: Any, second: Any, reach: float) -> bool:
    numbers = int | float | np.number
    if not (isinstance(first, numbers) and isinstance(second, numbers)):
        return type(first) is type(second) and np.array_equal(first, second)
    if isinstance(first, int | np.integer) and isinstance(second, int | np.integer):
        return bool(first == second)
    if not (math.isfinite(first) and math.isfinite(second)):
        # The server cannot tell one kind of non-finite total from another.
        return math.isfinite(first) == math.isfinite(second)
    slack = 1e-12 * reach * (abs(float(first)) + 1)
    return math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=slack)
