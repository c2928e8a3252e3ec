"""Sampling in fixed groups.

With free sampling, each round is one more equation in the nodes' values, and after about as many
rounds as there are nodes the server can solve for each. Whole groups give only the groups' sums.

The server's choice is no secret, so it is drawn with `random`, which users seed as for Flower.
"""

import random
from collections.abc import Callable, Mapping, Sequence

from flower_ppfl.core.ciphers.sizing import MAX_NODES

Groups = list[list[bytes]]


def draw(groups: Groups, available: Sequence[bytes], count: int, size: int) -> list[bytes]:
    """Return whole groups with at least ``count`` available nodes, within a cohort's limit.

    Nodes that have no group are put in new ones of at least ``size``, which join ``groups``.
    """
    if len(available) <= min(count, MAX_NODES):
        return list(available)
    grouped = {identity for group in groups for identity in group}
    loose = _shuffled([identity for identity in available if identity not in grouped])
    new = len(loose) // size
    groups += [loose[index::new] for index in range(new)]
    drawn = draw_more(groups, available, max(count, size), MAX_NODES)
    return drawn or _shuffled(available)[:MAX_NODES]


def draw_more(groups: Groups | None, spare: Sequence[bytes], count: int, room: int) -> list[bytes]:
    """Return at least ``count`` of the spare nodes and at most ``room``, in whole groups if any."""
    if groups is None:
        return _shuffled(spare)[: min(count, room)]
    present, grouped = set(spare), {identity for group in groups for identity in group}
    units = [[node for node in group if node in present] for group in groups] or [[]]
    # Newcomers that are too few for a group of their own go with the first.
    units[0] += [node for node in spare if node not in grouped]
    drawn: list[bytes] = []
    for unit in random.sample(units, len(units)):
        if len(drawn) < count and len(drawn) + len(unit) <= room:
            drawn += unit
    return drawn


def merge_dominated(
    groups: Groups,
    weights: Mapping[bytes, float],
    is_dominated: Callable[[list[float]], bool],
    *,
    only_whole: bool,
) -> None:
    """Join each dominated group of a cohort with others of that cohort, for good.

    If a dominated group A had changing company, sums of A+B, B+C and A+C would give A. With
    ``only_whole``, a group that lacks a member is not judged, as dropouts would merge them all.
    """

    def weights_of(group: list[bytes]) -> list[float]:
        return [weights[node] for node in group if node in weights]

    drawn = [group for group in groups if weights_of(group)]
    for group in [g for g in drawn if not only_whole or len(weights_of(g)) == len(g)]:
        while group in drawn and len(drawn) > 1 and is_dominated(weights_of(group)):
            other = max((g for g in drawn if g is not group), key=lambda g: sum(weights_of(g)))
            drawn.remove(other)
            groups.remove(other)
            group += other


def _shuffled(items: Sequence[bytes]) -> list[bytes]:
    return random.sample(items, len(items))
