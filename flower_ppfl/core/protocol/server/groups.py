"""Sampling in fixed groups.

With free sampling, each round is one more equation in the nodes' values, and after about as many
rounds as there are nodes the server can solve for each. Whole groups give only the groups' sums.
"""

import secrets
from collections.abc import Sequence

from flower_ppfl.core.ciphers.sizing import MAX_NODES

Groups = list[list[bytes]]


def shuffled(items: Sequence[bytes]) -> list[bytes]:
    return secrets.SystemRandom().sample(items, len(items))


def draw(groups: Groups, available: Sequence[bytes], count: int, size: int) -> list[bytes]:
    """Return whole groups with at least ``count`` available nodes, within a cohort's limit.

    Nodes that have no group are put in new ones of at least ``size``, which join ``groups``.
    """
    if len(available) <= min(count, MAX_NODES):
        return list(available)
    grouped = {identity for group in groups for identity in group}
    loose = shuffled([identity for identity in available if identity not in grouped])
    if new := len(loose) // size:
        groups += [loose[index::new] for index in range(new)]
        loose = []
    present = set(available)
    # Newcomers that are too few for a group of their own go with the first.
    units = [[node for node in group if node in present] for group in groups] or [[]]
    units[0] += loose
    drawn: list[bytes] = []
    for unit in secrets.SystemRandom().sample(units, len(units)):
        if len(drawn) < max(count, size) and len(drawn) + len(unit) <= MAX_NODES:
            drawn += unit
    return drawn or shuffled(available)[:MAX_NODES]
