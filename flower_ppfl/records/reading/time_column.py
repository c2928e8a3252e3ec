"""Times as people and loggers write them."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records.names import quoted
from flower_ppfl.records.reading.hours import split_hours
from flower_ppfl.records.reading.options import DateOrder, ReadOptions, TimeUnit
from flower_ppfl.records.reading.table import Duration, Typed
from flower_ppfl.records.times import (
    DAY,
    EARLIEST,
    LATEST,
    SECOND,
    as_datetime,
    format_time,
    microseconds,
)

_COUNT = re.compile(r"[-+]?\d{1,20}([.,]\d{0,20})?([eE][-+]?\d{1,2})?")
_COMPACT = re.compile(r"(19|20)\d{6}(\d{4}|\d{6})?")
_DATE = re.compile(r"(\d{1,4})([./ -])(\d{1,2})\2(\d{1,4})(?!\d)[ T,_]*(.*)")
# Parsers would take 08.30 for a fraction of a second, and 08-30 for an offset.
_ODD_CLOCK = re.compile(r"^(\d{1,2})([-._])(\d\d)(?:\2(\d\d))?")
_LENGTH = re.compile(r"(?:(\d{1,6}) days?,? )?(\d{1,6}):([0-5]\d):([0-5]\d(?:[.,]\d{1,9})?)")
_PLAIN_CLOCK_FORMAT = re.compile(r"[^:]*%[HI]:%M(:%S([.,]%f)?)?( ?%[pz])*")
# As in POSIX, a year of two digits lies from 1969 to 2068.
_FIRST_SHORT_YEAR = "69"
_MONTH = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
# Unix times of 1990 to 2100, in seconds. In any other unit they fall outside this range.
_UNIX_TIMES = (631_152_000, 4_102_444_800)
_UNITS: dict[TimeUnit, tuple[int | Decimal, str, str]] = {
    # Microseconds, name and spellings.
    "s": (SECOND, "seconds", "s|secs?|seconds?"),
    "ms": (1000, "milliseconds", "ms|msecs?|millis|milli ?seconds?"),
    "us": (1, "microseconds", "[uμ]s|[uμ]secs?|micros|micro ?seconds?"),
    "ns": (Decimal("0.001"), "nanoseconds", "ns|nsecs?|nano ?seconds?"),
    "min": (60 * SECOND, "minutes", "mins?|minutes?"),
    "h": (3600 * SECOND, "hours", "h|hrs?|hours?"),
    "d": (86_400 * SECOND, "days", "d|days?"),
}
_UNIX_UNITS: tuple[TimeUnit, ...] = ("s", "ms", "us", "ns")
_SPREADSHEET_EPOCH = microseconds(datetime(1899, 12, 30))
_OFFSET_IN_NAME = re.compile(r"(?:GMT|UTC) ?([-+])([01]?\d)(?::?([0-5]\d))?", re.IGNORECASE)
_UTC_IN_NAME = re.compile(r"(?<![A-Za-z])(?i:utc|gmt)|UTC")
_ZONE_IN_NAME = re.compile(
    r"[(\[](?!GMT)[A-Z]{2,3}T[)\]]|(?i:local)|(Africa|America|Asia|Australia|Europe|Pacific)/"
    r"|(?i:(?<![a-z])([cew]es?t|[ecmp][sd]t|[bijk]st|mes?z)(?![a-z]))"
)


class TimeColumn:
    """Reads one column of times, in order. It guesses nothing that the column leaves open.

    ``cells`` gives the whole column again, for when one date alone is ambiguous. ``unit_cell`` is
    what stands below the name in a row of units. In an ``elapsed`` column, 1:30:00 is a length.
    """

    def __init__(
        self,
        name: str,
        cells: Callable[[], Iterable[str]],
        *,
        unit_cell: str = "",
        elapsed: bool = False,
        options: ReadOptions | None = None,
        date_order: DateOrder | None = None,
    ) -> None:
        options = options or ReadOptions()
        self._name, self._cells, self._start = name, cells, options.start_time
        self._zone, self._zone_origin = _zone(f"{name} ({unit_cell})", options)
        self._date_order = date_order or options.date_order
        self._format = options.time_format and _checked_format(options.time_format)
        self._unit_name = options.time_unit or _unit_in(name, unit_cell)
        self._unit: int | Decimal = SECOND
        self._parse: Callable[[str], int] = self._parse_first
        self._counted = ""
        self._elapsed = False
        self._order_used: DateOrder | None = None
        #: The zone in which clock times have been read, if any lacked an offset.
        self.zone_used: tzinfo | None = None
        #: Whether any had an offset other than 0.
        self.offsets = False
        #: Whether any had a year of two digits that lies before 2000.
        self.last_century = False
        self._lengths = elapsed
        self._series: Hashable = None
        self._previous: dict[Hashable, tuple[int, bool | None]] = {}

    def describe(self) -> str:
        """Say how the times so far were read."""
        facts = [quoted(self._name), self._counted]
        if self._order_used:
            facts.append({"d": "day first", "m": "month first", "y": ""}[self._order_used[0]])
        if self.zone_used:
            facts.append(f"in {self.zone_used}{self._zone_origin}")
        elif not self._counted:
            facts.append("with the offsets that they have")
        return ", ".join(filter(None, facts))

    def parse_all(
        self, cells: Sequence[str], series: Sequence[Hashable] | None
    ) -> NDArray[np.int64] | None:
        """Read a run of plain times at once. With None, each of them needs `parse`."""
        before = dict(self._previous)
        try:
            times = self._counts(cells) if self._parse == self._parse_count else self._clocks(cells)
        except (DataError, ValueError):
            times = None
        self._previous = before
        if times is None or not EARLIEST <= times.min() <= times.max() < LATEST:
            return None
        if self.zone_used not in (None, UTC):
            last = dict(zip(series, times.tolist(), strict=True)) if series else {None: times[-1]}
            self._previous |= {key: (int(time), None) for key, time in last.items()}
        return times

    def _counts(self, cells: Sequence[str]) -> NDArray[np.int64] | None:
        # Up to this length, a double is exact to well within a microsecond.
        if max(map(len, cells)) > 17 or "_" in "".join(cells) or self._format:
            return None
        counts = np.array(cells, dtype=np.float64) * float(self._unit)
        low, high = (0, 2**52) if self._elapsed else np.multiply(_UNIX_TIMES, SECOND)
        if (
            not low <= counts.min() <= counts.max() < high
            or abs(counts - counts.round()).max() > 0.3
        ):
            return None
        return counts.round().astype(np.int64) + ((self._start or 0) if self._elapsed else 0)

    def _clocks(self, cells: Sequence[str]) -> NDArray[np.int64] | None:
        if self._lengths or (self._format and not _PLAIN_CLOCK_FORMAT.fullmatch(self._format)):
            return None
        if (split := split_hours(cells)) is None:
            return None
        texts, lengths, past = split
        hours = {text: self.parse(type(cells[0])(text)) for text in dict.fromkeys(texts)}
        if self.zone_used not in (None, UTC):
            # When the clocks change, only the order of the rows says which hour is meant.
            for day in {hour // DAY for hour in hours.values()}:
                near = (as_datetime((day + n) * DAY).astimezone(self._zone) for n in (-1, 2))
                if len({moment.utcoffset() for moment in near}) > 1:
                    return None
        times: NDArray[np.int64] = np.repeat([hours[text] for text in texts], lengths) + past
        return times

    def parse(self, cell: str, series: Hashable = None) -> int:
        """Read the next time of a ``series``: one of the devices or tags that share the column."""
        self._series = series
        try:
            if isinstance(cell, Duration):
                time = self._after_start(Decimal(cell))
            elif self._lengths and (length := _LENGTH.fullmatch(cell.strip())):
                days, hours, minutes = (int(part or 0) for part in length.group(1, 2, 3))
                seconds = Decimal(length[4].replace(",", "."))
                time = self._after_start(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
            elif self._format and not (isinstance(cell, Typed) and "-" in cell):
                time = self._zoned(datetime.strptime(cell.strip(), self._format))
            else:
                time = self._parse(cell.strip())
        except DataError:
            raise
        except (ValueError, OverflowError):
            time = LATEST
        if not EARLIEST <= time < LATEST:
            raise DataError(
                f"{quoted(cell)} is not a date and time in the format {self._format!r}. "
                "Correct the row or --time-format."
                if self._format
                else f"{quoted(cell)} is not a date and time. Write it like 2025-01-31 08:00:00, "
                "check --date-order, give --time-format, or remove the row."
            )
        return time

    def _after_start(self, seconds: Decimal) -> int:
        if self._start is None:
            raise DataError(
                f"the column {quoted(self._name)} holds elapsed times. Give --start with the "
                "moment that 0 stands for."
            )
        self._counted = f"as time since {format_time(self._start)}"
        return self._start + round(seconds * SECOND)

    def _parse_first(self, cell: str) -> int:
        if not _COUNT.fullmatch(cell) or (_COMPACT.fullmatch(cell) and not self._unit_name):
            time, self._parse = self._parse_text(cell), self._parse_text
            return time
        if self._unit_name == "excel":
            self._parse, self._counted = self._parse_day_number, "as a spreadsheet's day numbers"
        else:
            self._choose_unit(cell)
            self._parse = self._parse_count
        return self._parse(cell)

    def _choose_unit(self, cell: str) -> None:
        for name in _UNIX_UNITS:
            self._unit = _UNITS[name][0]
            if self._unit_name in (None, name) and _is_unix_time(self._count(cell)):
                self._counted = f"as Unix time in {_UNITS[name][1]}"
                return
        if self._unit_name is None:
            raise DataError(
                f"the time {quoted(cell)} is a number in no known unit. For a spreadsheet's day "
                "numbers, give --time-unit excel. For elapsed time, give --time-unit "
                f"({', '.join(_UNITS)}) and --start with the moment that 0 stands for."
            )
        self._unit, unit, _ = _UNITS[self._unit_name]
        if self._start is None:
            raise DataError(
                f"the time {quoted(cell)} counts {unit}. Give --start with the moment that 0 "
                "stands for, or another --time-unit."
            )
        self._elapsed, self._counted = True, f"as {unit} since {format_time(self._start)}"

    def _parse_day_number(self, cell: str) -> int:
        if not _COUNT.fullmatch(cell) or (days := Decimal(cell.replace(",", "."))) < 61:
            raise ValueError  # Spreadsheets count a 29 February 1900.
        day = _UNITS["d"][0]
        time = round(days * day)
        # 0.333333 days is 08:00:00, as nearly as its digits can say.
        error = Decimal(day).scaleb(int(days.as_tuple().exponent)) / 2
        time = round(time, -6 if abs(time - round(time, -6)) <= error else -3)
        return self._zoned(as_datetime(_SPREADSHEET_EPOCH + time).replace(tzinfo=None))

    def _count(self, cell: str) -> int:
        if not _COUNT.fullmatch(cell):
            raise ValueError
        return round(Decimal(cell.replace(",", ".")) * self._unit)

    def _parse_count(self, cell: str) -> int:
        time = self._count(cell)
        if self._elapsed and self._start is not None:
            return self._start + time
        if not _is_unix_time(time):
            raise ValueError
        return time

    def _parse_text(self, cell: str) -> int:
        if cell.isdigit():
            if not _COMPACT.fullmatch(cell):
                raise ValueError
            cell = f"{cell[:8]}T{cell[8:] or '00'}"
        try:
            if cell[13:14] in (".", "-") and cell[4] == "-":
                raise ValueError
            moment = datetime.fromisoformat(cell)
        except ValueError:
            moment = self._respelled(cell)
        return self._zoned(moment)

    def _zoned(self, moment: datetime) -> int:
        if moment.tzinfo is not None:
            self.offsets = self.offsets or bool(moment.utcoffset())
            return microseconds(moment)
        self.zone_used = self._zone
        if self._zone is UTC:
            return microseconds(moment)
        if self._zone is None:
            raise DataError(f"the column {quoted(self._name)} has local times. Give --timezone.")
        first, second = (microseconds(moment.replace(tzinfo=self._zone, fold=f)) for f in (0, 1))
        if first > second:
            raise DataError(f"{moment} does not exist in {self._zone}. Check --timezone.")
        # The order of the rows tells the two passes through the hour when clocks go back.
        previous, newest_first = self._previous.get(self._series, (EARLIEST, None))
        if first == second:
            time, newest_first = first, None
        else:
            newest_first = previous > second if newest_first is None else newest_first
            time = second if (second < previous if newest_first else first <= previous) else first
        self._previous[self._series] = time, newest_first
        return time

    def _respelled(self, cell: str) -> datetime:
        if date := _date(cell):
            self._order_used = self._order_of(date)
            parts = dict(zip(self._order_used, date.group(1, 3, 4), strict=True))
            if len(year := parts["y"]) == 2:
                year = ("20" if year < _FIRST_SHORT_YEAR else "19") + year
                self.last_century = self.last_century or year < "2000"
            day = f"{year}-{parts['m']:0>2}-{parts['d']:0>2}"
            datetime.fromisoformat(day)  # dateutil would swap an impossible day and month.
            clock = _ODD_CLOCK.sub(lambda c: f"{c[1]}:{c[3]}:{c[4] or '00'}", date[5])
            cell = f"{day} {clock or '00:00'}"
            try:
                return datetime.fromisoformat(cell)
            except ValueError:
                pass
        elif not _MONTH.search(cell):
            raise ValueError
        if len(cell) > 100:
            raise ValueError
        from dateutil import parser as any_format

        # dateutil reads "GMT+2" as POSIX does, two hours behind, which no logger means.
        cell = re.sub(r"(GMT|UTC)(?=[-+])", "", cell)
        one, other = (
            any_format.parse(cell, default=default, tzinfos=_known_zone)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
        )
        if one != other:  # The year, month or day came from the default.
            raise ValueError
        moment: datetime = one
        return moment

    def _order_of(self, date: re.Match[str]) -> DateOrder:
        if len(date[1]) == 4:
            return "ymd"
        if self._date_order is None and date[2] == ".":
            return "dmy"
        if self._date_order is None:
            if len(date[4]) == 4 and int(date[1]) == int(date[3]):
                return "dmy"
            self._date_order = self._order_in_column()
        if self._date_order is None:
            raise DataError(
                f"the date {quoted(date[0])} can be read in more than one order, and no other "
                "row settles it. Give --date-order dmy, mdy or ymd."
            )
        return self._date_order

    def _order_in_column(self) -> DateOrder | None:
        for cell in self._cells():
            date = _date(cell.strip())
            if date and len(date[1]) < 4 and int(date[3]) > 12:
                return "mdy"
            if date and len(date[4]) == 4 and int(date[1]) > 12:
                return "dmy"
        return None


def _date(cell: str) -> re.Match[str] | None:
    date = _DATE.fullmatch(cell)
    return date if date and (date[2] != " " or 4 in (len(date[1]), len(date[4]))) else None


def _zone(header: str, options: ReadOptions) -> tuple[tzinfo | None, str]:
    """Return the zone and where it is from. None means that the header only says it is not UTC."""
    if options.timezone and "timezone" not in options.from_config:
        return options.timezone, ""
    if found := _OFFSET_IN_NAME.search(header):
        offset = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
        return timezone(offset if found[1] == "+" else -offset), " (from the header)"
    if _ZONE_IN_NAME.search(header):
        return options.timezone, " (from the config)"
    if _UTC_IN_NAME.search(header):
        return UTC, " (from the header)"
    if options.timezone:
        return options.timezone, " (from the config)"
    return UTC, " (assumed: give --timezone for local times)"


def _unit_in(name: str, unit_cell: str) -> TimeUnit | None:
    """Return the one unit that the header names. With a digit, as in "10 ms", it is unknown."""
    texts = [text.casefold() for text in (name, unit_cell) if text]
    found = {
        unit
        for unit, (_, _, spellings) in _UNITS.items()
        for text in texts
        if re.fullmatch(rf"(\D*([\W_]|(time|stamp|elapsed)(?!s$)))?({spellings})\W*", text)
    }
    return found.pop() if len(found) == 1 else None


def _checked_format(pattern: str) -> str:
    moment = datetime(2025, 11, 23, 15, tzinfo=UTC)
    try:
        again = datetime.strptime(moment.strftime(pattern), pattern)
    except (ValueError, re.error):
        again = datetime.min
    # strptime would assume the year 1900 or the morning, and it ignores a zone's name.
    if again.date() != moment.date() or again.hour not in (0, 15) or "%Z" in pattern:
        raise ConfigError(
            f"--time-format {pattern!r} must give a whole date, with %p after %I, and no %Z. "
            "Write it like '%d/%m/%Y %H:%M:%S'."
        )
    return pattern


def _is_unix_time(time: int) -> bool:
    return _UNIX_TIMES[0] * SECOND <= time < _UNIX_TIMES[1] * SECOND


def _known_zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise DataError(
            f"the time zone {name!r} is ambiguous. Write an offset like +01:00, "
            "or remove it and give --timezone."
        )
    return offset
