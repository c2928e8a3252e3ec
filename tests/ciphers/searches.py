"""What a reader of a mean can try, knowing the public weights and the dtype's grid."""

from dataclasses import replace

import numpy as np

from flower_ppfl.core.ciphers.layout import Layout

WEIGHTS = [1201, 1531, 2087]
ROWS, COLUMNS = 600, 8
OWNERS = np.arange(ROWS) % len(WEIGHTS)
# Each search is scored on 600 rows or more, so luck exceeds this by a chance below exp(-48).
LUCK = 0.2


def table(dtype):
    return np.random.default_rng(0).uniform(0.55, 0.95, (ROWS, COLUMNS)).astype(dtype)


def sparse_step(array, node, size):
    """Move the rows that this node alone uses."""
    step = np.random.default_rng(node).uniform(-size, size, array.shape)
    return (array + step * (node == OWNERS)[:, None]).astype(array.dtype)


def in_float64(plan, start):
    """Return a plan and a start that decode a sum without rounding it to its dtype."""
    layout = Layout(tuple(replace(spec, dtype="float64") for spec in plan.layout.arrays))
    return replace(plan, layout=layout), {name: a.astype(np.float64) for name, a in start.items()}


def off_grid(values, dtype):
    nearest = values.astype(dtype)
    return np.abs(values - nearest) / np.spacing(np.abs(nearest)).astype(np.float64)


def traced(mean, sent, dtype):
    """Give each row to the node whose weight puts it on the grid. Return the share guessed."""
    sent = sent.astype(np.float64)
    total = (mean.astype(np.float64) - sent) * sum(WEIGHTS)
    misses = [off_grid(sent + total / weight, dtype).mean(1) for weight in WEIGHTS]
    return np.mean(np.argmin(misses, 0) == OWNERS)


def separated(mean, replies, reach=60):
    """As node 0, seek two values on the grid that make up the rest. Return the share found."""
    own, truth = replies[0].astype(np.float64), replies[1]
    rest = mean.astype(np.float64) * sum(WEIGHTS) - WEIGHTS[0] * own
    centre = (rest / sum(WEIGHTS[1:])).astype(truth.dtype)
    places = np.arange(-reach, reach + 1)[:, None, None]
    guesses = centre + places * np.spacing(centre).astype(np.float64)
    best = off_grid((rest - WEIGHTS[1] * guesses) / WEIGHTS[2], truth.dtype).argmin(0)
    return np.mean(np.take_along_axis(guesses, best[None], 0)[0] == truth)
