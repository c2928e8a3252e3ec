"""Check an export against the chain, with no access to the factory's database."""

import os
from collections import Counter
from datetime import datetime
from itertools import islice
from pathlib import Path

from flower_ppfl.audit import export_format, resaved
from flower_ppfl.audit.export_format import (
    RowCells,
    as_cell,
    parse_proof,
    parse_title,
    readable_fields,
)
from flower_ppfl.audit.forest import Forest
from flower_ppfl.audit.history import FIRST_STORE, AnchorHistory
from flower_ppfl.audit.leaves import Leaf
from flower_ppfl.audit.periods import Span
from flower_ppfl.audit.resaved import MOST_DIGITS, Likeness
from flower_ppfl.audit.verdict import (
    FoundBatches,
    Periods,
    Verdict,
    claimed_organisation,
    compare,
    report_other_stores,
)
from flower_ppfl.chain.connection import Chain, open_chain
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.core import storage
from flower_ppfl.errors import DataError, MalformedError
from flower_ppfl.records.names import counted, folded, quoted
from flower_ppfl.records.reading.delimited import DelimitedFile
from flower_ppfl.records.reading.files import naming
from flower_ppfl.records.reading.table import Row
from flower_ppfl.records.reading.time_column import TimeColumn

_TITLE_ROWS = 20


def audit_export(
    path: str | os.PathLike[str],
    *,
    start: datetime | None = None,
    end: datetime | None = None,
    organisation: str | None = None,
    chain: Chain | None = None,
    encoding: str = "utf-8-sig",
) -> Verdict:
    """Check that an export shows exactly what was anchored, for the range and time that it states.

    Parameters
    ----------
    path
        A file that `export` wrote.
    start, end
        Demand that the file has everything that is anchored for this range by now.
    organisation
        Demand that the file comes from this address.
    chain
        The auditor's own view of the chain, by default the one that ``open_chain()`` gives.
    encoding
        The text encoding, if the file was saved again in another.
    """
    demanded = Span.between(start, end)
    with naming(path), Forest[int]() as forest:
        file = DelimitedFile(Path(path), encoding)
        header, proof_column, claim = _find_header(file)
        stated, count = _coverage(path, claim)
        chain = chain or open_chain(create=False)
        address = claimed_organisation(claim, chain, organisation)
        everything = chain.roots.anchors(address)
        if not (signed := export_format.is_signed(claim, address)):
            stated, count = Span(), len(everything)
        elif not 0 < count <= len(everything):
            raise DataError(
                f"it rests on {counted(count, 'anchor')}, and the chain shows {len(everything):,}. "
                "Wait for your chain node to catch up, or ask for a new export."
            )
        history, store = AnchorHistory(everything), claim.get("store", FIRST_STORE).lower()
        own, then = history.of(store) if signed else history.anchors, set(everything[:count])
        anchors = [anchor for anchor in own if anchor in then and stated.covers(anchor)]
        extended = int(claim["version"]) == export_format.VERSION
        found = FoundBatches(forest)
        rows = _Rows(header[1], proof_column, file.separator, Periods(anchors), found, extended)
        for line, cells in file.rows():
            is_title = line < header[0] and sum(map(bool, cells)) < 3
            if line != header[0] and not is_title:
                rows.check(line, cells)
        verdict = compare(address, anchors, found.finish().values())
    if not signed:
        verdict.findings.append(
            "the proof column's name was changed, so the file is held to all the anchors"
        )
    rows.report(verdict)
    _report_coverage(verdict, set(own) - set(anchors), stated, demanded)
    if signed:
        report_other_stores(verdict, history.not_of(store), demanded)
    return verdict


def _find_header(file: DelimitedFile) -> tuple[Row, int, dict[str, str]]:
    for row in islice(file.rows(), _TITLE_ROWS):
        for column, cell in enumerate(row[1]):
            if (claim := parse_title(cell)) is not None:
                return row, column, claim
    raise DataError("it has no proof column. Audit a file that flower-ppfl export wrote.")


def _coverage(path: object, claim: dict[str, str]) -> tuple[Span, int]:
    """Return the range that a file states, and how many anchors there were when it was written."""
    try:
        if (version := int(claim["version"])) not in range(1, export_format.VERSION):
            storage.require_version(path, version, export_format.VERSION)
        start, end = (claim.get(key, "").upper() or None for key in ("from", "until"))
        if claim.keys() >= {"chain", "registry", "organisation"}:
            return Span.between(start, end), int(claim["anchors"])
    except (KeyError, ValueError):
        pass
    raise DataError("the proof column's name is damaged. Ask for a new export.")


def _report_coverage(verdict: Verdict, others: set[Anchor], stated: Span, demanded: Span) -> None:
    if demanded != Span() and (lacking := sorted(Span.of(a) for a in others if demanded.covers(a))):
        verdict.doubts.append(
            f"The file does not cover {counted(len(lacking), 'anchor')} of the range, the first "
            f"for {lacking[0]}. Ask for a new export of the whole range."
        )
    elif others:
        later = sum(map(stated.covers, others))
        verdict.notes.append(
            f"Not in this file: {counted(len(others) - later, 'anchor')} outside its range, and "
            f"{later:,} made after it. To demand a range, give --from and --until."
        )


class _Rows:
    """Collects each row's exact record, and holds its readable cells against that."""

    def __init__(
        self,
        names: list[str],
        proof: int,
        separator: str,
        periods: Periods,
        found: FoundBatches,
        extended: bool,
    ) -> None:
        self._names, self._proof = names, proof
        self._separator, self._periods = separator, periods
        self._by_name = {folded(name): n for n, name in reversed(list(enumerate(names)))}
        self._found, self._extended = found, extended
        self._expected = RowCells(names, proof, extended=extended)
        # A data frame saves its row numbers, under no name.
        self._numbered = names[0].strip() in ("", "Unnamed: 0")
        # For each likeness and period: the first such row, and how many there are.
        self._first: dict[tuple[Likeness, str], str] = {}
        self._counts: Counter[tuple[Likeness, str]] = Counter()
        self._kept_all_digits = False

    def check(self, line: int, cells: list[str]) -> None:
        cells += [""] * (len(self._names) - len(cells))
        try:
            batch, data = parse_proof(cells[self._proof])
            like, time, expected, numbers = self._expected.of(data, cells[self._proof])
        except MalformedError:
            what = f"line {line} was added, or its proof was changed"
            self._note(Likeness.CHANGED, self._stated_period(cells), what)
            return
        self._found.add(batch, like, time, data)
        if cells == expected:
            if not self._kept_all_digits and max(map(len, numbers), default=0) > MOST_DIGITS:
                self._kept_all_digits = max(map(resaved.digits, numbers)) > MOST_DIGITS
            return
        leaf = Leaf.decode(data)
        if self._numbered and cells[0].isdecimal():
            cells[0] = ""
        cells[self._proof] = ""
        differences = {}
        for name, value in readable_fields(leaf, self._extended).items():
            cell = ""
            if (column := self._by_name.get(folded(name))) is not None:
                cell, cells[column] = cells[column], ""
            if (likeness := self._likeness(name, cell, value, leaf)) is not Likeness.SAME:
                shown = f"shows {quoted(cell)} as {quoted(name)}, not {quoted(str(value))}"
                differences[likeness] = shown
        if extra := "".join(cells).strip():
            differences[Likeness.CHANGED] = f"shows {quoted(extra)}, which was never anchored"
        for likeness, difference in differences.items():
            self._note(likeness, self._periods.name(leaf.time), f"line {line} {difference}")

    def report(self, verdict: Verdict) -> None:
        blurred = []
        # No spreadsheet rounds one number and keeps 16 digits of another. A data frame may seem to.
        inexact = any(likeness is Likeness.INEXACT for likeness, _ in self._first)
        edited = self._kept_all_digits and not inexact
        for (likeness, period), first in self._first.items():
            more = self._counts[likeness, period] - 1
            if likeness is Likeness.CHANGED or (likeness is Likeness.ROUNDED and edited):
                others = f" (and {counted(more, 'more row')})" if more else ""
                verdict.findings.append(f"{period}: {first}{others}")
            else:
                blurred.append(first)
        if blurred:
            verdict.doubts.append(
                f"Cells lost precision, as when a spreadsheet or pandas saves the file: "
                f"{blurred[0]}. Audit the file as it was exported."
            )

    def _likeness(self, name: str, cell: str, value: str | float, leaf: Leaf) -> Likeness:
        if isinstance(value, float):
            likeness = resaved.compare_number(cell, value, self._separator)
            if likeness is Likeness.SAME and len(cell) > MOST_DIGITS:
                self._kept_all_digits = self._kept_all_digits or resaved.digits(cell) > MOST_DIGITS
            return likeness
        if cell == as_cell(name, value):
            return Likeness.SAME
        if name == "time":
            return resaved.compare_time(cell, leaf.time)
        if name in ("block", "position", "revision") and value.lstrip("-").isdecimal():
            return resaved.compare_number(cell, float(value), self._separator)
        return resaved.compare_text(cell, value)

    def _stated_period(self, cells: list[str]) -> str:
        try:
            return self._periods.name(TimeColumn("", tuple).parse(cells[self._by_name["time"]]))
        except (DataError, KeyError):
            return "no known period"

    def _note(self, likeness: Likeness, period: str, what: str) -> None:
        self._first.setdefault((likeness, period), what)
        self._counts[likeness, period] += 1
