"""Compare the records that were found with the anchors, and say what that proves."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from flower_ppfl.audit.forest import Forest
from flower_ppfl.audit.leaves import Leaf
from flower_ppfl.audit.periods import Span, extent
from flower_ppfl.chain.accounts import parse_address
from flower_ppfl.chain.connection import Chain
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.errors import ConfigError
from flower_ppfl.records.names import counted
from flower_ppfl.records.times import EARLIEST, LATEST, SECOND, format_time


@dataclass
class Verdict:
    """The result of an audit."""

    organisation: str
    #: The anchors that were checked, and the records that matched them.
    anchors: int = 0
    records: int = 0
    #: From the first period that was checked to the last.
    span: Span | None = None
    #: When the last of those anchors was made, in Unix seconds by the chain's clock.
    anchored_by: int = 0
    #: What was changed, added or removed, each naming its period.
    findings: list[str] = field(default_factory=list)
    #: What could not be checked.
    doubts: list[str] = field(default_factory=list)
    #: What lies outside this audit, and what else an auditor should know.
    notes: list[str] = field(default_factory=list)
    #: The later labels and the voids that matched.
    labels: int = 0
    voids: int = 0

    @property
    def status(self) -> int:
        """0 if all is intact, 1 if anything was tampered with, 2 if that could not be told."""
        return 1 if self.findings else 2 if self.doubts else 0


@dataclass
class Found:
    """The records that claim to be one batch."""

    #: A time by which to name their period.
    time: int
    root: bytes = b""
    count: int = 0
    #: How many of them are later labels and voids, and the readings behind training records.
    labels: int = 0
    voids: int = 0
    readings: int = 0
    earliest: int = LATEST
    latest: int = EARLIEST


class FoundBatches:
    """Collects leaves by the batch that they claim. ``forest`` holds their hashes."""

    def __init__(self, forest: Forest[int]) -> None:
        self._forest = forest
        self._found: dict[int, Found] = {}

    def add(self, batch: int, like: Leaf, time: int, data: bytes) -> None:
        """Take a leaf's time and bytes. ``like`` is it, or one with other values and times."""
        self._forest.add(batch, data)
        found = self._found.get(batch) or self._found.setdefault(batch, Found(time))
        if like.added is None:
            found.readings += like.training_readings
        else:
            found.labels, found.voids = found.labels + (not like.void), found.voids + like.void
        if time < found.earliest:
            found.earliest = time
        if time > found.latest:
            found.latest = time

    def finish(self) -> dict[int, Found]:
        for batch, root in self._forest.roots().items():
            self._found[batch].root, self._found[batch].count = root
        return self._found


class Periods:
    """Finds the anchored period that a time lies in."""

    def __init__(self, anchors: Iterable[Anchor]) -> None:
        self._spans = sorted({Span.of(anchor) for anchor in anchors})
        self._longest = max((span.end - span.start for span in self._spans), default=0)

    def find(self, time: int) -> Span | None:
        at = bisect_right(self._spans, time, key=lambda span: span.start)
        # Periods overlap if their length was ever changed.
        while (at := at - 1) >= 0 and time - self._spans[at].start < self._longest:
            if time in self._spans[at]:
                return self._spans[at]
        return None

    def name(self, time: int) -> str:
        if span := self.find(time):
            return f"period {span}"
        return f"no anchored period (at {format_time(min(max(time, EARLIEST), LATEST))})"


def compare(organisation: str, anchors: list[Anchor], batches: Iterable[Found]) -> Verdict:
    """Demand that every anchor has exactly its records, and that there are no others."""
    verdict = Verdict(organisation, len(anchors), span=extent(anchors) if anchors else None)
    verdict.anchored_by = max((anchor.time for anchor in anchors), default=0)
    unmatched = {anchor.root: anchor for anchor in anchors}
    strays, matched = [], {}
    for batch in batches:
        anchor = unmatched.get(batch.root)
        if anchor is None or anchor.count != batch.count:
            strays.append(batch)
            continue
        del unmatched[anchor.root]
        verdict.records += batch.count - batch.labels - batch.voids
        verdict.labels += batch.labels
        verdict.voids += batch.voids
        matched[anchor.root] = batch
        if (anchor.readings or 0) > batch.readings:
            verdict.findings.append(
                f"period {Span.of(anchor)}: its anchor claims {anchor.readings:,} training "
                f"readings, and its records have {batch.readings:,}"
            )
        if batch.earliest not in Span.of(anchor) or batch.latest not in Span.of(anchor):
            verdict.findings.append(f"period {Span.of(anchor)}: it has records of other times")

    anchored: Counter[Span] = Counter()
    for anchor in unmatched.values():
        anchored[Span.of(anchor)] += anchor.count
    found: Counter[Span] = Counter()
    broken, periods = Periods(unmatched.values()), Periods(anchors)
    for batch in strays:
        if span := broken.find(batch.time):
            found[span] += batch.count
        else:
            added = counted(batch.count, "record")
            verdict.findings.append(f"{periods.name(batch.time)}: {added} added")
    for span, count in sorted(anchored.items()):
        what = "removed" if found[span] < count else "added" if found[span] > count else "changed"
        verdict.findings.append(
            f"period {span}: records were {what} ({count:,} anchored, {found[span]:,} found)"
        )
    if not anchors:
        verdict.doubts.append(f"{organisation} has no anchors to check against.")
    verdict.notes += _additions(anchors, matched)
    return verdict


def _additions(anchors: list[Anchor], matched: dict[bytes, Found]) -> list[str]:
    """Anyone who holds the organisation's key can add to a period, so an auditor should know."""
    first: dict[Span, Anchor] = {}
    later = [a for a in anchors if first.setdefault(Span.of(a), a) is not a]
    if not later:
        return []
    found = [matched[anchor.root] for anchor in later if anchor.root in matched]
    labels, voids = sum(one.labels for one in found), sum(one.voids for one in found)
    added = contents(sum(anchor.count for anchor in later) - labels - voids, labels, voids)
    return [
        f"Anchored as additions to earlier periods: {added}, most recently at "
        f"{format_time(later[-1].time * SECOND)} for {Span.of(later[-1])}."
    ]


def report_other_stores(verdict: Verdict, others: list[Anchor], demanded: Span) -> None:
    """Say what the organisation anchored from stores that this audit did not see."""
    if not others:
        return
    readings = sum(one.count if one.readings is None else one.readings for one in others)
    verdict.notes.append(
        f"Not checked: {counted(len(others), 'anchor')} of other stores, for {extent(others)}, "
        f"which claim {counted(readings, 'training reading')}. Ask for those too."
    )
    if demanded != Span() and (lacking := sum(map(demanded.covers, others))):
        verdict.doubts.append(f"Other stores have {counted(lacking, 'anchor')} of the range.")


def contents(records: int, labels: int, voids: int) -> str:
    """Name a number of records, of later labels and of voids."""
    counts = (records, "record"), (labels, "later label"), (voids, "void")
    return " and ".join(counted(*count) for count in counts if count[0]) or "0 records"


def origin(chain: Chain, organisation: str) -> dict[str, str]:
    """Return what a file for an auditor says about where its anchors are."""
    return {
        "chain": str(chain.chain_id),
        "registry": chain.roots.address,
        "organisation": organisation,
    }


def claimed_organisation(claim: dict[str, str], chain: Chain, expected: str | None) -> str:
    """Check a file's `origin` against the auditor's own chain, which no file may choose."""
    organisation, registry = (parse_address(claim[k].lower()) for k in ("organisation", "registry"))
    if (claim["chain"], registry) != (str(chain.chain_id), chain.roots.address):
        raise ConfigError(
            f"The file was anchored in the registry {registry} on another chain than "
            f"{chain.description}. If you trust that chain, give its config with --chain."
        )
    if expected is not None and parse_address(expected) != organisation:
        raise ConfigError(f"The file is from {organisation}, not {expected}. Ask for theirs.")
    return organisation
