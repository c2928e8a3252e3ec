"""Whom a cohort must do without, so that the rest can be unblinded together."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from flower_ppfl.core.ciphers.layout import ArraySpec, Layout
from flower_ppfl.core.protocol import blinding
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import Encoding
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.phases import Dominated, PhaseFailed
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.errors import ConfigError

T = TypeVar("T")


def minority(values: Mapping[Peer, T], key: Callable[[T], Hashable]) -> list[Peer]:
    """Return the nodes outside the largest set that agrees."""
    keys = {peer: key(value) for peer, value in values.items()}
    [(commonest, _)] = Counter(keys.values()).most_common(1)
    return [peer for peer in keys if keys[peer] != commonest]


def other_inputs_or_arrays(encodings: Mapping[Peer, Encoding]) -> dict[Peer, Failure]:
    if len({encoding.id for encoding in encodings.values()}) < 2:
        return {}
    failures = _differences(
        {p: {i.name: i.sealed for i in e.inputs} for p, e in encodings.items()}, Fault.OTHER_INPUTS
    )
    shapes = {
        p: {s.name: s.shape for s in e.layout.arrays}
        for p, e in encodings.items()
        if p not in failures
    }
    return failures | _differences(shapes, Fault.OTHER_ARRAYS)


def common_layout(layouts: Sequence[Layout]) -> Layout:
    """Return the first one's order, with dtypes that hold every node's values."""
    dtypes = [{spec.name: spec.dtype for spec in layout.arrays} for layout in layouts]
    return Layout(
        tuple(
            ArraySpec(spec.name, np.result_type(*{d[spec.name] for d in dtypes}).name, spec.shape)
            for spec in layouts[0].arrays
        )
    )


def require_mixed_config(peers: Iterable[Peer]) -> None:
    if strict := [peer for peer in peers if peer.hello.one_config]:
        raise ConfigError(
            f"The strategy tells nodes different things, which {strict[0]} refuses under its "
            "pinned roster: that way all nodes but one could be kept from training. Send one "
            "config, or set ppfl-allow-mixed-config=true on the nodes."
        )


def require_same_metrics(uploads: Mapping[Peer, m.Upload], *, summing: bool) -> None:
    """A secure sum needs every metric from every node. Otherwise only their counts must agree."""
    if summing:
        if minority(uploads, lambda u: frozenset((x.name, x.length) for x in u.metrics)):
            raise PhaseFailed("the nodes' metrics differ in their names or lengths")
        return
    first: dict[str, tuple[Peer, bool]] = {}
    for peer, upload in uploads.items():
        for metric in upload.metrics:
            other, is_count = first.setdefault(metric.name, (peer, metric.integer))
            if is_count != metric.integer:
                raise ConfigError(
                    f"Only one of {other} and {peer} reports {metric.name!r} as a count. Give "
                    "every node's BlindedPaillierMod the same counts."
                )


def other_config(uploads: Mapping[Peer, m.Upload], blinders: Sequence[Peer]) -> dict[Peer, Failure]:
    if not any(demand.one_config for demand in _demands(uploads, blinders).values()):
        return {}
    dissenters = minority(uploads, lambda upload: upload.ticket.conditions.config)
    return dict.fromkeys(dissenters, Failure(Fault.OTHER_CONFIG))


def too_strict(
    uploads: Mapping[Peer, m.Upload], blinders: Sequence[Peer], attempt: m.Attempt
) -> dict[Peer, Failure]:
    """Return the few that refuse this cohort's weights. If most do, raise `Dominated`."""
    weights = {peer: upload.ticket.member.weight for peer, upload in uploads.items()}
    share = blinding.largest_share(list(weights.values()), attempt)
    caps = {peer: demand.max_share for peer, demand in _demands(uploads, blinders).items()}
    objectors = [peer for peer, cap in caps.items() if share > cap]
    if 2 * len(objectors) > len(uploads) or any(peer not in uploads for peer in objectors):
        *_, second, heaviest = sorted(uploads, key=weights.__getitem__)
        is_whole = math.isclose(share, weights[heaviest] / sum(weights.values()))
        raise Dominated(
            f"{heaviest} has {share:.1%} of the weight"
            f"{'' if is_whole else f' once {second} takes its own out'}, above the limit of "
            f"{max(caps[peer] for peer in objectors):.1%}, so the mean would give its update away. "
            "Either have it report a smaller weight, or accept that and raise max_share in the "
            "mod, or ppfl-max-share in node config"
        )
    return dict.fromkeys(objectors, Failure(Fault.STRICT))


def lacking_noise(uploads: Mapping[Peer, m.Upload], min_cohort: int) -> dict[Peer, Failure]:
    lacking = blinding.lacking_noise([upload.ticket for upload in uploads.values()], min_cohort)
    return {peer: Failure(Fault.LACKS_NOISE) for peer in uploads if peer.identity in lacking}


def dominance_test(
    uploads: Mapping[Peer, m.Upload], blinders: Sequence[Peer], attempt: m.Attempt
) -> Callable[[Sequence[float]], bool]:
    """Return a test for weights that this cohort's strictest node would refuse."""
    cap = min(demand.max_share for demand in _demands(uploads, blinders).values())
    return lambda weights: blinding.largest_share(weights, attempt) > cap


def _demands(
    uploads: Mapping[Peer, m.Upload], blinders: Sequence[Peer]
) -> Mapping[Peer, m.Conditions | m.Hello]:
    marked = {peer: peer.hello for peer in blinders if peer.hello.marked}
    return {**marked, **{peer: upload.ticket.conditions for peer, upload in uploads.items()}}


def _differences(
    values: Mapping[Peer, Mapping[str, Hashable]], fault: Fault
) -> dict[Peer, Failure]:
    dissenters = minority(values, lambda value: frozenset(value.items()))
    usual = next(value for peer, value in values.items() if peer not in dissenters)
    failures = {}
    for peer in dissenters:
        names = [
            name for name in {**usual, **values[peer]} if usual.get(name) != values[peer].get(name)
        ]
        failures[peer] = Failure(fault, f"in {', '.join(map(repr, names[:4]))}")
    return failures
