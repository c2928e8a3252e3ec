"""Times as people and loggers write them."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal

from dateutil import parser as any_format

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import quoted
from flower_ppfl.records.reading.options import DateOrder
from flower_ppfl.records.times import EARLIEST, LATEST, SECOND, microseconds

_COUNT = re.compile(r"[-+]?\d{1,20}([.,]\d{0,20})?([eE][-+]?\d{1,2})?")
_COMPACT = re.compile(r"(19|20)\d{6}(\d{4}|\d{6})?")
_DATE = re.compile(r"(\d{1,4})([./-])(\d{1,2})\2(\d{1,4})(?!\d)[ T,_]*(.*)")
# Parsers would take 08.30 for a fraction of a second, and 08-30 for an offset.
_ODD_CLOCK = re.compile(r"^(\d{1,2})([-._])(\d\d)(?:\2(\d\d))?")
_MONTH = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
# Unix times of 1990 to 2100, in seconds. In any other unit they fall outside this range.
_UNIX_TIMES = (631_152_000, 4_102_444_800)
_UNITS: dict[str, int | Decimal] = {
    "ns": Decimal("0.001"),
    "us": 1,
    "μs": 1,
    "ms": 1000,
    "s": SECOND,
    "min": 60 * SECOND,
    "h": 3600 * SECOND,
}
_UNIT_IN_NAME = re.compile(rf"[\W_]({'|'.join(_UNITS)})\W*$")
_OFFSET_IN_NAME = re.compile(r"(?:GMT|UTC) ?([-+])([01]?\d)(?::?([0-5]\d))?", re.IGNORECASE)
_ZONE_IN_NAME = re.compile(r"[(\[](?!GMT)[A-Z]{2,3}T[)\]]|(?i:local)")


class TimeColumn:
    """Reads one column of times, in order. It guesses nothing that the column leaves open.

    ``cells`` gives the whole column again, for when one date alone is ambiguous.
    """

    def __init__(
        self,
        name: str,
        cells: Callable[[], Iterable[str]],
        *,
        zone: tzinfo | None = None,
        date_order: DateOrder | None = None,
        start: int | None = None,
    ) -> None:
        self._name, self._cells, self._zone = name, cells, zone or _zone_in(name)
        self._date_order, self._start = date_order, start
        self._parse: Callable[[str], int] = self._parse_first
        self._unit: int | Decimal = SECOND
        self._elapsed = False
        self._previous = EARLIEST

    def parse(self, cell: str) -> int:
        try:
            time = self._parse(cell.strip())
        except DataError:
            raise
        except (ValueError, OverflowError):
            time = LATEST
        if not EARLIEST <= time < LATEST:
            raise DataError(
                f"{quoted(cell)} is not a date and time. "
                "Write it like 2025-01-31 08:00:00, check --date-order, or remove the row."
            )
        return time

    def _parse_first(self, cell: str) -> int:
        if _COMPACT.fullmatch(cell) or not _COUNT.fullmatch(cell):
            self._parse = self._parse_text
        else:
            self._choose_unit(cell)
            self._parse = self._parse_count
        return self._parse(cell)

    def _choose_unit(self, cell: str) -> None:
        for name in ("s", "ms", "us", "ns"):
            self._unit = _UNITS[name]
            if _is_unix_time(self._count(cell)):
                return
        if self._start is None:
            raise DataError(
                f"the time {quoted(cell)} could be elapsed time or a spreadsheet's day number. "
                "Give --start with the moment that 0 stands for, or format the column as dates."
            )
        unit = _UNIT_IN_NAME.search(self._name.casefold())
        self._unit = _UNITS[unit[1] if unit else "s"]
        self._elapsed = True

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
        if moment.tzinfo is not None or self._zone is UTC:
            return microseconds(moment)
        return self._local(moment)

    def _local(self, moment: datetime) -> int:
        """Tell the two passes through the hour when clocks go back by the order of the rows."""
        if self._zone is None:
            raise DataError(f"the column {quoted(self._name)} has local times. Give --timezone.")
        first, second = (microseconds(moment.replace(tzinfo=self._zone, fold=f)) for f in (0, 1))
        if first > second:
            raise DataError(f"{moment} does not exist in {self._zone}. Check --timezone.")
        self._previous = second if first <= self._previous else first
        return self._previous

    def _respelled(self, cell: str) -> datetime:
        if date := _DATE.fullmatch(cell):
            parts = dict(zip(self._order_of(date), date.group(1, 3, 4), strict=True))
            year = f"20{parts['y']}" if len(parts["y"]) == 2 else parts["y"]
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
            date = _DATE.fullmatch(cell.strip())
            if date and len(date[1]) < 4 and int(date[3]) > 12:
                return "mdy"
            if date and len(date[4]) == 4 and int(date[1]) > 12:
                return "dmy"
        return None


def _zone_in(name: str) -> tzinfo | None:
    """Return the zone that a column's name gives, or None if it only says that it is not UTC."""
    if found := _OFFSET_IN_NAME.search(name):
        offset = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
        return timezone(offset if found[1] == "+" else -offset)
    return None if _ZONE_IN_NAME.search(name) else UTC


def _is_unix_time(time: int) -> bool:
    return _UNIX_TIMES[0] * SECOND <= time < _UNIX_TIMES[1] * SECOND


def _known_zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise DataError(
            f"the time zone {name!r} is ambiguous. Write an offset like +01:00, "
            "or remove it and give --timezone."
        )
    return offset
