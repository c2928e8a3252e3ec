"""Getting true results from a metrics function that expects each node's values.

The server has one total of each metric. So the function is run on several made-up splits of those
totals over the nodes, and a result is kept only if all splits give the same. It then depends on
nothing but the totals, and is what the true values would have given.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.core.protocol.messages import Form, Metric
from flower_ppfl.core.protocol.metrics import Total
from flower_ppfl.errors import HiddenValueError

Values = list[dict[str, Any]]
"""Each member's blinded metrics."""
Function = Callable[[Sequence[float], Values], Mapping[str, Any]]
"""The user's function, given the members' weights and values."""
Members = Sequence[Sequence[Metric]]
_Columns = dict[str, NDArray[Any]]

_TOLERANCE = 1e-9
# How far beyond its total, plus one, a metric's made-up values reach in each split of any sign.
_SPREADS = (1, 3, 1000)
# Of the uneven splits, so many must be within the function's domain.
_FEWEST_SPLITS = 2


def wanted_forms(
    function: Function, members: Members, undecided: Sequence[Metric]
) -> dict[str, Form]:
    """Tell for each of these integer metrics whether more results rest on its mean or its sum."""
    if not undecided:
        return {}
    generator, count = np.random.default_rng(0), len(members)  # No secret depends on it.
    weights = [10 * (index + 1) for index in range(count)]
    base = {m.name: _arbitrary(generator, m, count) + 100 for member in members for m in member}
    if (results := _try(function, weights, members, base)) is None:
        return {}
    forms = {}
    for metric in undecided:
        kept = {}
        # The first weight is half the second, so each shift keeps one total and changes the other.
        for form, shift in {Form.MEAN: (60, -30), Form.SUM: (45, -45)}.items():
            column = base[metric.name].copy()
            column[:2] += np.reshape(shift, (2, 1))
            shifted = _try(function, weights, members, base | {metric.name: column}) or {}
            kept[form] = sum(_same(value, shifted.get(name), 0) for name, value in results.items())
        forms[metric.name] = Form.SUM if kept[Form.SUM] > kept[Form.MEAN] else Form.MEAN
    return forms


def true_results(
    function: Function, weights: Sequence[float], members: Members, totals: Mapping[str, Total]
) -> tuple[dict[str, Any], list[str]]:
    """Return the results that the totals settle, and the names of the others."""
    metrics = {metric.name: metric for member in members for metric in member}
    generator, shares = np.random.default_rng(0), np.array(weights) / math.fsum(weights)

    def split(offsets: Callable[[NDArray[Any]], NDArray[Any]]) -> _Columns:
        return {
            name: _split(totals[name], shares, offsets, generator)
            if name in totals
            else _arbitrary(generator, metric, len(weights))
            for name, metric in metrics.items()
        }

    trials = [
        (results, spread)
        for offsets, spread in (_uneven(generator, shares) if metrics else ())
        if (results := _try(function, weights, members, split(offsets))) is not None
    ]
    # The even split comes last, for a function that logs or remembers what it was last given.
    results = dict(
        function(weights, _values(members, split(lambda mean: np.zeros((len(weights), mean.size)))))
    )
    tested = not metrics or len(trials) >= _FEWEST_SPLITS
    kept = {
        name: value
        for name, value in results.items()
        if tested and all(_same(value, other.get(name), spread) for other, spread in trials)
    }
    others = dict.fromkeys(name for some, _ in [(results, 0), *trials] for name in some)
    return kept, [name for name in others if name not in kept]


def _uneven(
    generator: np.random.Generator, shares: NDArray[Any]
) -> Iterator[tuple[Callable[[NDArray[Any]], NDArray[Any]], float]]:
    """Yield ways to move the nodes' values off their mean, each with how far it reaches."""
    count = len(shares)

    def noise(mean: NDArray[Any]) -> NDArray[Any]:
        return generator.uniform(-1, 1, (count, mean.size))

    def on_one_node(node: int, mean: NDArray[Any]) -> NDArray[Any]:
        """Infinity tells `_split` to put all of the total there."""
        return np.where(np.arange(count)[:, None] == node, np.inf, 0 * mean)

    def of_any_sign(spread: float, mean: NDArray[Any]) -> NDArray[Any]:
        return noise(mean) * (np.abs(mean) + 1.0) * spread  # type: ignore[no-any-return]

    # These keep every sign, and the first stays within 0 to 1 where the mean does.
    yield lambda mean: noise(mean) * np.minimum(abs(mean), abs(1 - mean)) / 2, 0
    for _ in range(2):
        yield lambda mean: noise(mean) * mean / 2, 0
    for node in (0, count - 1):
        yield partial(on_one_node, node), 0
    for spread in _SPREADS:
        yield partial(of_any_sign, spread), spread


def _split(
    total: Total,
    shares: NDArray[Any],
    offsets: Callable[[NDArray[Any]], NDArray[Any]],
    generator: np.random.Generator,
) -> NDArray[Any]:
    """Return values, a row for each node, that have this total."""
    count, exact = len(shares), np.array(total.value, object).reshape(-1)
    summed = total.form is Form.SUM
    parts = np.full(count, 1 / count) if summed else shares
    mean = np.nan_to_num(exact.astype(float), nan=1) / (count if summed else 1)
    moves = offsets(mean)
    if np.isinf(moves).any():
        values = np.where(np.isinf(moves), mean / parts[:, None], 0)
    else:
        values = mean + moves - parts @ moves
    unknown = np.array([isinstance(value, float) and math.isnan(value) for value in exact], bool)
    if summed:
        values = np.vectorize(round, [object])(values)
        values[np.argmax(abs(values).sum(axis=1))] += np.where(unknown, 0, exact) - values.sum(
            axis=0
        )
    # Some value was not finite. That may have been any node's, or every node's.
    values[slice(None) if not moves.any() else generator.integers(count), unknown] = math.nan
    return values


def _arbitrary(generator: np.random.Generator, metric: Metric, count: int) -> NDArray[Any]:
    shape = count, 1 if metric.length is None else metric.length
    scale = 10 ** generator.integers(1, 5)
    return (
        generator.integers(1, scale, shape)
        if metric.integer
        else generator.uniform(0, scale / 10, shape)
    )


def _values(members: Members, columns: _Columns) -> Values:
    rows = {name: column.tolist() for name, column in columns.items()}
    return [
        {
            m.name: rows[m.name][index][0]
            if m.length is None
            else np.resize(columns[m.name][index], m.length).tolist()
            for m in member
        }
        for index, member in enumerate(members)
    ]


def _try(
    function: Function, weights: Sequence[float], members: Members, columns: _Columns
) -> dict[str, Any] | None:
    """Return None for values outside the function's domain: they cannot be the true ones."""
    try:
        with np.errstate(all="ignore"):
            return dict(function(weights, _values(members, columns)))
    except HiddenValueError:
        raise
    except Exception:
        return None


def _same(first: Any, second: Any, spread: float) -> bool:
    if isinstance(first, list | tuple | np.ndarray) and isinstance(second, type(first)):
        a, b = np.ravel(np.array(first, object)), np.ravel(np.array(second, object))
        return len(a) == len(b) and all(_same(x, y, spread) for x, y in zip(a, b, strict=True))
    numbers = int | float | np.number
    if not (isinstance(first, numbers) and isinstance(second, numbers)):
        return type(first) is type(second) and bool(first == second)
    if isinstance(first, int | np.integer) and isinstance(second, int | np.integer):
        return bool(first == second)
    # Wider splits cancel more digits.
    slack = 1e-12 * spread * (abs(float(first)) + 1)
    close = math.isclose(
        first, second, rel_tol=_TOLERANCE, abs_tol=slack if math.isfinite(slack) else 0
    )
    return close or (math.isnan(first) and math.isnan(second))
