"""Find the header of a logger's or a spreadsheet's table, and what each column holds."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import folded, listed, quoted
from flower_ppfl.records.reading.flags import Flags, flag_rule, flagged_name
from flower_ppfl.records.reading.numbers import Missing, is_missing, is_numeric, is_switch, whole
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.reading.table import Duration, NoRowsError, Row

_TIME_NAME = re.compile(
    r"((date[/&]?)?(time|timestamp)|(unix|epoch|elapsed)(time|timestamp)?)"
    r"(utc|local|iso|[mnuμ]?s(ec)?|seconds|millis|min|minutes|h|hours)?|date|ts|t|utc|xvalue"
)
_LABEL_NAMES = ("label", "labels", "class", "fault", "faulttype", "condition")
# Over numbers, these are signals.
_LABEL_NAMES_OF_TEXT = ("status", "state", "target", "category", "diagnosis")
# A column that says whose reading a row holds.
_MACHINE = "device|machine|asset|equipment|entity"
_SERIES_NAME = re.compile(
    rf"({_MACHINE}|sensor|tag|point|var|variable|signal|channel|metric|parameter|field|topic)"
    r"(id|name|path|no\.?|number)?"
)
_ID_NAME = re.compile(r"(.*[\W_])?(?i:id)|.*[a-z]I[Dd]")
_REMARK_NAME = re.compile(r"quality|comments?|remarks?|notes?|message")
_VALUE_NAME = re.compile(r"(float|numeric|double|var|tag)?val(ue)?|reading|payload")
_MILLISECONDS_NAME = re.compile(r"millis|milliseconds?|msecs?")
_ELAPSED_NAME = re.compile(r"elapsed|duration|runtime")
# WinCC notes in its log when it stopped, and how many rows there are.
_WINCC_NOTE = re.compile(r"\$RT_[A-Z]+\$")
_NESTED = re.compile(r"[\[{].*\d.*[\]}]", re.DOTALL)
_DATE_LIKE = re.compile(
    r"\d{1,4}([./-])\d{1,2}\1\d{1,4}|\d{8}T\d|(\w+,? )?\d{1,2}[ -][A-Za-z]{3,9}[ -]\d{2,4}"
    r"|\d\d? \d\d? \d{4}|\d{4} \d\d? \d\d?\b"
    r"|(\w+,? )?[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
)
_CLOCK_LIKE = re.compile(r"\d{1,2}:\d\d")
_DOTTED_CLOCK = re.compile(r"([01]?\d|2[0-3])(\.[0-5]\d){1,2}")
_STARTS_AS_NUMBER = re.compile(r"[-+\u2212(<>~]?[.,]?\d|#[A-Z#]|[-+]?inf(inity)?$", re.IGNORECASE)


@dataclass(frozen=True)
class ColumnRoles:
    """Column numbers by role. A time may be spread over a date column and a clock column."""

    names: list[str]
    first_line: int
    time: tuple[int, ...]
    label: int | None
    signals: tuple[int, ...]
    device: int | None = None
    tag: int | None = None
    machine: int | None = None
    #: A column with the milliseconds that the time lacks.
    milliseconds: int | None = None
    #: The time is a length of time, written like a time of day.
    elapsed: bool = False
    flags: tuple[Flags, ...] = ()
    #: The signals as the user spelt them.
    asked: tuple[str, ...] = ()
    #: Columns of text that are left out unasked.
    text: tuple[int, ...] = ()
    #: Columns that are left out because the first rows have no number there.
    unused: tuple[int, ...] = ()
    #: Columns that may tell machines or tags apart, and whether their name says so.
    watched: dict[int, bool] = field(default_factory=dict)
    unit_rows: int = 0
    #: What the rows of units say about the time.
    time_unit: str = ""


def find_roles(sample: Sequence[Row], options: ReadOptions, *, headed: bool) -> ColumnRoles:
    """Work out the columns' roles from a table's first rows and the names that the user gave."""
    if not sample:
        raise NoRowsError("the file is empty.")
    header = 0 if headed else _find_header(sample)
    names = [name.strip().lstrip("# ") for name in sample[header][1]]
    rows = [row for row in sample[header + 1 :] if headed or not is_aside(row[1], names)]
    units = [] if headed else list(takewhile(lambda r: not any(map(_is_value, r[1])), rows[:2]))
    body = rows[len(units) :]
    if not body:
        raise NoRowsError("there are no rows of readings below the header.")
    if _has_row_names(body, names):
        names.insert(0, "")
    columns = [[row[c].strip() for _, row in body if c < len(row)] for c in range(len(names))]

    device, tag = (
        _named(names, x) if x else None for x in (options.device_column, options.tag_column)
    )
    optional = "machine_column" in options.from_config and bool(options.machine)
    machine = next(iter(_given(names, [options.machine_column or ""], optional=optional)), None)
    quality = _given(
        names, [options.quality_column or ""], optional="quality_column" in options.from_config
    )
    labels = _given(
        names, [options.label_column or ""], optional="label_column" in options.from_config
    )
    label = labels[0] if labels else None
    asked = _rejoined(names, options.signals) if tag is None else []
    wanted = tuple(_named(names, name) for name in asked)
    ignored = _given(
        names, _rejoined(names, options.ignore), optional="ignore" in options.from_config
    )
    taken = {*wanted, *ignored, *quality, machine, device, tag, label}
    free = [c for c in range(len(names)) if c not in taken]
    if options.time_column:
        both = "," in options.time_column and not _matching(names, options.time_column)
        parts = options.time_column.split(",") if both else [options.time_column]
        time = tuple(_named(names, name) for name in parts)
    else:
        durations = [c for c, cell in enumerate(body[0][1]) if isinstance(cell, Duration)]
        time = _time_columns(names, columns, free) or tuple(c for c in durations if c in free)[:1]
    milliseconds = _milliseconds_column(names, columns, free, time)
    # A column without a name is a data frame's row numbers, if it comes first.
    free = [c for c in free if c not in (*time, milliseconds) and (names[c] or c > 0)]
    flagged = dict.fromkeys(quality, ()) | _flag_columns(names, columns, free, wanted, options)
    free = [c for c in free if c not in flagged]
    missing = Missing(options.missing)
    text = [
        c for c in free if not _holds_numbers([x for x in columns[c] if not missing.is_word(x)])
    ]
    if not options.label_column:
        label = _label_column(names, columns, free, text)
    free = [c for c in free if c != label]
    series = [c for c in free if _names_series(names[c], columns[c], c in text)]
    text = [c for c in text if c in free and c not in series]
    empty = [c for c in free if all(map(is_missing, columns[c]))]
    remarks = [c for c in text if not names[c] or _REMARK_NAME.fullmatch(folded(names[c]))]
    watched = [c for c in free if c in text or c in empty or _ID_NAME.fullmatch(names[c])]
    signals = wanted or tuple(c for c in free if c not in (*series, *text, *empty))
    if not wanted:
        _refuse_nested(names, columns, text)
    if tag is not None:
        signals = _value_column(names, signals)
    if not signals:
        raise DataError(f"no column holds numbers. The columns are {listed(names)}.")
    if nameless := [c + 1 for c in signals if not names[c]]:
        raise DataError(f"column {nameless[0]} has numbers but no name. Name it in the header.")
    unused = [] if wanted or tag is not None else [c for c in text + empty if c not in remarks]
    return ColumnRoles(
        names,
        body[0][0],
        time,
        label,
        signals,
        device,
        tag,
        machine,
        milliseconds,
        elapsed=len(time) == 1 and bool(_ELAPSED_NAME.search(folded(names[time[0]]))),
        flags=tuple(
            Flags(c, names[c], own, flag_rule(names[c], columns[c], options.good))
            for c, only in flagged.items()
            if (own := tuple(s for s in signals if s in only or not only))
        ),
        asked=tuple(asked),
        text=tuple(text if label is None or not wanted else ()),
        unused=tuple(unused),
        watched={
            c: c in series
            for c in watched + series
            if names[c] and not _REMARK_NAME.fullmatch(folded(names[c]))
        },
        unit_rows=len(units),
        time_unit=" ".join(
            row[c].strip() for _, row in units for c in time if c < len(row)
        ).strip(),
    )


def is_aside(cells: list[str], names: list[str]) -> bool:
    """Tell whether a row is a comment, or the header again as in logs that were joined."""
    if cells[0].startswith(("#", "//")) and (
        _filled(cells) < max(2, _filled(names)) or not any(map(_is_value, cells))
    ):
        return True
    if _WINCC_NOTE.fullmatch(cells[0]):
        return True
    return cells[0].lstrip("# ").strip() == names[0] and [c.strip() for c in cells[1:]] == names[1:]


def _find_header(sample: Sequence[Row]) -> int:
    """Pick the fullest row of names above the readings; titles and notes are narrower."""
    rows = [cells for _, cells in sample]
    counts = [sum(map(_is_value, cells)) for cells in rows]
    usual = Counter(count for count in reversed(counts) if count).most_common(1)
    if not usual:
        raise NoRowsError("no row holds a number or a date in a cell of its own.")
    width = Counter(map(_filled, reversed(rows))).most_common(1)[0][0]
    # Where a row holds one number, only its width tells it from a note like "Rate, 100".
    first = min(
        (n for n, count in enumerate(counts) if count >= usual[0][0]),
        key=lambda n: (counts[n] < 2 and _filled(rows[n]) < width, n),
    )
    candidates = {
        n: (min(_filled(cells), width), any(map(is_time_name, cells)), _filled(cells), -n)
        for n, cells in enumerate(rows[:first])
        if not counts[n] or (any(map(is_time_name, cells)) and not any(map(_is_date, cells)))
    }
    if not candidates:
        raise DataError(
            f"line {sample[first][0]} holds readings, but no header comes before it. "
            "Add a row that names the columns, like: time,temperature,label"
        )
    return max(candidates, key=candidates.__getitem__)


def _has_row_names(body: Sequence[Row], names: list[str]) -> bool:
    """R writes a number before each row, and no name for it in the header."""
    return all(
        len(cells) == len(names) + 1 and cells[0].isdigit() and cells[-1].strip()
        for _, cells in body[: max(1, len(body) - 1)]
    ) and any(map(_is_date, body[0][1][1:2]))


def _time_columns(names: list[str], columns: list[list[str]], free: list[int]) -> tuple[int, ...]:
    named = [c for c in free if is_time_name(names[c])]
    dates = [c for c in free if any(map(_is_date, columns[c][:10]))]
    clocks = [c for c in free if any(map(_CLOCK_LIKE.match, columns[c][:10]))]
    beside = dates[0] + 1 if dates and not any(":" in cell for cell in columns[dates[0]]) else -1
    if beside in free and not clocks and _is_dotted_clock(columns[beside]):
        if _without_unit(names[beside]) != "time":
            raise DataError(
                f"{quoted(names[beside])} could hold times of day. If it does, give --time-column "
                f"{quoted(f'{names[beside - 1]},{names[beside]}')}; if not, name the dates alone."
            )
        return beside - 1, beside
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
        if _ELAPSED_NAME.search(folded(names[clocks[0]])):
            return (clocks[0],)
        raise DataError(f"{quoted(names[clocks[0]])} has times of day but no dates. Add the dates.")
    if not found or any(":" in cell for cell in columns[found[0]]):
        return tuple(found)
    if clocks:
        halves = [c for c in free if {*map(str.casefold, columns[c])} <= {"am", "pm"}]
        return found[0], clocks[0], *(c for c in halves if columns[c])
    if other := [c for c in named if c not in found and folded(names[c]) == "time"]:
        raise DataError(
            f"{quoted(names[other[0]])} stands beside the dates but holds no times of day. "
            "Write them like 08:00, choose one column with --time-column, or both with "
            "--time-column A,B and --time-format."
        )
    return tuple(found)


def _milliseconds_column(
    names: list[str], columns: list[list[str]], free: list[int], time: tuple[int, ...]
) -> int | None:
    """Some historians write times to the second, and the rest in a column of its own."""
    clocks = [cell for part in time for cell in columns[part] if ":" in cell]
    if not clocks or any(re.search(r":\d\d[.,]\d", cell) for cell in clocks):
        return None
    for c in free:
        # Far from the time, "ms" is more likely a signal. A count past 999 is an uptime.
        name, fits = folded(names[c]), all(len(whole(cell)) < 4 for cell in columns[c])
        named = _MILLISECONDS_NAME.fullmatch(name) or (name == "ms" and c == max(time) + 1)
        if c not in time and (name == "millitm" or (named and fits)):
            return c
    return None


def _flag_columns(
    names: list[str],
    columns: list[list[str]],
    free: list[int],
    wanted: tuple[int, ...],
    options: ReadOptions,
) -> dict[int, tuple[int, ...]]:
    """Find the columns of quality flags, each with its own signal's, or () if it is for all."""
    by_name = {_without_unit(names[c]): c for c in (*free, *wanted)}
    by_name |= {re.sub(r"\W*val(ue)?$", "", name): c for name, c in by_name.items()}
    found: dict[int, tuple[int, ...]] = {}
    for c in free:
        signal = flagged_name(names[c], columns[c], options)
        if signal in ("", "opc", "data", "tag", "value"):
            found[c] = ()
        elif signal in by_name:
            found[c] = (by_name[signal],)
    # Several columns of one name each follow their signal.
    uses = Counter(folded(names[c]) for c in found)
    return {c: (c - 1,) if uses[folded(names[c])] > 1 else own for c, own in found.items()}


def _refuse_nested(names: list[str], columns: list[list[str]], text: list[int]) -> None:
    for c in text:
        if nested := next(filter(_NESTED.fullmatch, columns[c]), None):
            raise DataError(
                f"the column {quoted(names[c])} holds nested values, like {quoted(nested)}. Give "
                "each reading a column or key of its own, or leave it out with --ignore."
            )


def _is_dotted_clock(cells: list[str]) -> bool:
    """The last cell may be half written."""
    return bool(cells) and all(map(_DOTTED_CLOCK.fullmatch, cells[: max(2, len(cells) - 1)]))


def _label_column(
    names: list[str], columns: list[list[str]], free: list[int], text: list[int]
) -> int | None:
    worded = [c for c in free if c in text or {"on", "off"} & {*map(str.casefold, columns[c])}]
    found = [c for name in _LABEL_NAMES for c in free if folded(names[c]) == name]
    found += [c for name in _LABEL_NAMES_OF_TEXT for c in worded if folded(names[c]) == name]
    return found[0] if found else None


def _names_series(name: str, cells: list[str], text: bool) -> bool:
    """A column of numbers called "sensor" is a signal, and one called "machine" is not."""
    found = _SERIES_NAME.fullmatch(folded(name))
    numbered = re.fullmatch(_MACHINE, folded(name)) and not any("." in c for c in cells)
    return bool(found and (found[2] or text or numbered))


def _value_column(names: list[str], numeric: tuple[int, ...]) -> tuple[int, ...]:
    found = tuple(c for c in numeric if _VALUE_NAME.fullmatch(_without_unit(names[c]))) or numeric
    if len(found) > 1:
        raise DataError(
            f"{listed([names[c] for c in found])} could each hold the tags' values. "
            "Leave out all but one with --ignore."
        )
    return found


def _matching(names: list[str], wanted: str) -> list[int]:
    return [c for c, name in enumerate(names) if folded(name) == folded(wanted)] or [
        c for c, name in enumerate(names) if _without_unit(name) == folded(wanted)
    ]


def _rejoined(names: list[str], parts: Sequence[str] | None) -> list[str]:
    """Put together again a column's name that was split at its own commas."""
    whole, left = [], list(parts or ())
    longest = 1 + max(name.count(",") for name in names)
    while left:
        counts = range(min(longest, len(left)), 1, -1)
        count = next((n for n in counts if _matching(names, ",".join(left[:n]))), 1)
        whole.append(", ".join(left[:count]))
        del left[:count]
    return whole


def _given(names: list[str], wanted: list[str], *, optional: bool) -> list[int]:
    return [_named(names, x) for x in wanted if x and (not optional or _matching(names, x))]


def _named(names: list[str], wanted: str) -> int:
    found = _matching(names, wanted)
    if len(found) != 1:
        raise DataError(
            f"{len(found) or 'no'} columns are called {wanted!r}. The header has {listed(names)}. "
            "Check the name, and the device that you named. If the signals' names stand in a "
            "column, give --tag-column."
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


def is_time_name(cell: str) -> bool:
    return _TIME_NAME.fullmatch(_without_unit(cell)) is not None


def _is_date(cell: str) -> bool:
    return _DATE_LIKE.match(cell.strip()) is not None


def _is_value(cell: str) -> bool:
    return is_numeric(cell) or _is_date(cell) or _CLOCK_LIKE.match(cell.strip()) is not None


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
