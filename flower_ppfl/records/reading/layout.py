"""Find the header of a logger's or a spreadsheet's table, and what each column holds."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from flower_ppfl.errors import DataError
from flower_ppfl.logs import logger
from flower_ppfl.records.names import folded, listed, quoted
from flower_ppfl.records.reading.delimited import Row
from flower_ppfl.records.reading.numbers import is_missing, is_numeric, is_switch

_TIME_NAME = re.compile(
    r"(date[/&]?)?(time|timestamp)(utc|local|iso|[mnuμ]?s|min|h)?|date|ts|t|utc"
    r"|(unix|epoch|elapsed)(time|timestamp)?([mnuμ]?s)?"
)
_LABEL_NAMES = ("label", "labels", "class", "fault", "faulttype", "condition")
# Over numbers, these are signals.
_LABEL_NAMES_OF_TEXT = ("status", "state", "target", "category", "diagnosis")
# A column that says whose reading a row holds.
_SERIES_NAME = re.compile(
    r"(device|sensor|machine|entity|tag|var|variable|signal|channel|metric|parameter|field)"
    r"(id|name)?"
)
_DATE_LIKE = re.compile(
    r"\d{1,4}([./-])\d{1,2}\1\d{1,4}|\d{8}T\d|(\w+,? )?\d{1,2}[ -][A-Za-z]{3,9}[ -]\d{2,4}"
    r"|(\w+,? )?[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
)
_CLOCK_LIKE = re.compile(r"\d{1,2}:\d\d")
_STARTS_AS_NUMBER = re.compile(r"[-+\u2212(<>~]?[.,]?\d|#[A-Z#]|[-+]?inf(inity)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """Column numbers by role. A time may be spread over a date column and a clock column."""

    names: list[str]
    first_line: int
    time: tuple[int, ...]
    label: int | None
    signals: tuple[int, ...]
    #: Columns with no value in the first rows.
    unused: tuple[int, ...] = ()
    #: A column that names a device or a signal, and so must name only one.
    series: int | None = None


def find_layout(
    sample: Sequence[Row],
    *,
    signals: Sequence[str] | None,
    time_column: str | None,
    label_column: str | None,
) -> Layout:
    """Work out the layout from a file's first rows and the column names that the user gave."""
    header = _find_header(sample)
    names = [name.strip().lstrip("# ") for name in sample[header][1]]
    rows = [row for row in sample[header + 1 :] if not is_aside(row[1], names)]
    units = list(takewhile(lambda row: not any(map(_is_value, row[1])), rows[:2]))
    for line, _ in units:
        logger.warning("Line %d has no numbers, and is taken for a row of units.", line)
    body = rows[len(units) :]
    if not body:
        raise DataError("there are no rows of readings below the header.")
    columns = [[row[c].strip() for _, row in body if c < len(row)] for c in range(len(names))]

    wanted = tuple(_named(names, name) for name in signals or ())
    free = [c for c in range(len(names)) if c not in wanted]
    time = (_named(names, time_column),) if time_column else _time_columns(names, columns, free)
    # A column without a name is a data frame's row numbers, if it comes first.
    free = [c for c in free if c not in time and (names[c] or c > 0)]
    text = [c for c in free if not _holds_numbers(columns[c])]
    label = _named(names, label_column) if label_column else _label_column(names, free, text)
    series = _series_column(names, [c for c in free if c != label], text)
    free = [c for c in free if c not in (label, series)]
    if (ignored := [names[c] for c in text if c in free]) and (label is None or not wanted):
        hint = " If one is the label, give --label-column." if label is None else ""
        logger.warning("Columns of text are left out: %s.%s", listed(ignored), hint)
    if wanted:
        return Layout(names, body[0][0], time, label, wanted, series=series)

    unused = tuple(c for c in free if all(map(is_missing, columns[c])))
    found = tuple(c for c in free if c not in unused and c not in text)
    if not found:
        raise DataError(f"no column holds numbers. The columns are {listed(names)}.")
    if nameless := [c + 1 for c in found if not names[c]]:
        raise DataError(f"column {nameless[0]} has numbers but no name. Name it in the header.")
    return Layout(names, body[0][0], time, label, found, unused, series)


def is_aside(cells: list[str], names: list[str]) -> bool:
    """Tell whether a row is a comment, or the header again as in logs that were joined."""
    if cells[0].startswith(("#", "//")) and _filled(cells) < max(2, _filled(names)):
        return True
    return cells[0].lstrip("# ").strip() == names[0] and [c.strip() for c in cells[1:]] == names[1:]


def _find_header(sample: Sequence[Row]) -> int:
    """Pick the fullest row of names above the readings; titles and notes are narrower."""
    if not sample:
        raise DataError("the file is empty.")
    rows = [cells for _, cells in sample]
    counts = [sum(map(_is_value, cells)) for cells in rows]
    usual = Counter(count for count in reversed(counts) if count).most_common(1)
    if not usual:
        raise DataError("no row holds a number or a date, between commas, tabs or semicolons.")
    width = Counter(map(_filled, reversed(rows))).most_common(1)[0][0]
    # Where a row holds one number, only its width tells it from a note like "Rate, 100".
    first = min(
        (n for n, count in enumerate(counts) if count >= usual[0][0]),
        key=lambda n: (counts[n] < 2 and _filled(rows[n]) < width, n),
    )
    candidates = {
        n: (min(_filled(cells), width), any(map(_is_time_name, cells)), _filled(cells), -n)
        for n, cells in enumerate(rows[:first])
        if not counts[n] or (any(map(_is_time_name, cells)) and not any(map(_is_date, cells)))
    }
    if not candidates:
        raise DataError(
            f"line {sample[first][0]} holds readings, but no header comes before it. "
            "Add a row that names the columns, like: time,temperature,label"
        )
    return max(candidates, key=candidates.__getitem__)


def _time_columns(names: list[str], columns: list[list[str]], free: list[int]) -> tuple[int, ...]:
    named = [c for c in free if _is_time_name(names[c])]
    dates = [c for c in free if any(map(_is_date, columns[c][:10]))]
    clocks = [c for c in free if any(map(_CLOCK_LIKE.match, columns[c][:10]))]
    # "T" beside a column of dates is a temperature.
    found = [c for c in dates if c in named] or dates or [c for c in named if c not in clocks]
    if len(found) > 1:
        found = [c for c in found if folded(names[c]) not in ("t", "date")] or found
    if len(found) > 1:
        raise DataError(
            f"{listed([names[c] for c in found])} could each be the time. "
            "Choose one with --time-column."
        )
    if clocks and not found:
        raise DataError(f"{quoted(names[clocks[0]])} has times of day but no dates. Add the dates.")
    if not found or any(":" in cell for cell in columns[found[0]]):
        return tuple(found)
    if clocks:
        halves = [c for c in free if {*map(str.casefold, columns[c])} <= {"am", "pm"}]
        return found[0], clocks[0], *(c for c in halves if columns[c])
    if other := [c for c in named if c not in found and folded(names[c]) == "time"]:
        raise DataError(
            f"{quoted(names[other[0]])} stands beside the dates but holds no times of day. "
            "Write them like 08:00, or choose one column with --time-column."
        )
    return tuple(found)


def _label_column(names: list[str], free: list[int], text: list[int]) -> int | None:
    found = [c for name in _LABEL_NAMES for c in free if folded(names[c]) == name]
    found += [c for name in _LABEL_NAMES_OF_TEXT for c in text if folded(names[c]) == name]
    return found[0] if found else None


def _series_column(names: list[str], free: list[int], text: list[int]) -> int | None:
    for c in free:
        if (name := _SERIES_NAME.fullmatch(folded(names[c]))) and (name[2] or c in text):
            return c
    return None


def _named(names: list[str], wanted: str) -> int:
    found = [c for c, name in enumerate(names) if folded(name) == folded(wanted)] or [
        c for c, name in enumerate(names) if _without_unit(name) == folded(wanted)
    ]
    if len(found) != 1:
        raise DataError(
            f"{len(found) or 'no'} columns are called {wanted!r}. The header has {listed(names)}. "
            "Check the header, and the device that you named."
        )
    return found[0]


def _holds_numbers(cells: list[str]) -> bool:
    """Lean towards yes: a bad cell is then reported, where a text column is only left out."""
    present = [cell for cell in cells if not is_missing(cell)]
    return any(map(is_numeric, present)) or all(
        is_switch(cell) or (_STARTS_AS_NUMBER.match(cell) and not _is_value(cell))
        for cell in present
    )


def _without_unit(name: str) -> str:
    return re.sub(r"[(\[].*", "", folded(name.lstrip("# ")))


def _is_time_name(cell: str) -> bool:
    return _TIME_NAME.fullmatch(_without_unit(cell)) is not None


def _is_date(cell: str) -> bool:
    return _DATE_LIKE.match(cell.strip()) is not None


def _is_value(cell: str) -> bool:
    return is_numeric(cell) or _is_date(cell) or _CLOCK_LIKE.match(cell.strip()) is not None


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
