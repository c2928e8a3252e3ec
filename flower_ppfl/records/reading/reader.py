"""Readings from the rows below a header, in chunks, with every bad row reported by its line."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import dropwhile, islice, repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import checked_name, folded, quoted
from flower_ppfl.records.reading.description import TOO_FEW_CELLS, Description
from flower_ppfl.records.reading.numbers import (
    Missing,
    decimal_mark,
    is_numeric,
    parse_number,
    whole,
)
from flower_ppfl.records.reading.options import DecimalMark, ReadOptions
from flower_ppfl.records.reading.roles import ColumnRoles, is_aside
from flower_ppfl.records.reading.series import Chunk, MixtureCheck, Series
from flower_ppfl.records.reading.table import (
    BLOCK_CELLS,
    CellTable,
    Columns,
    CutRowError,
    Progress,
    Row,
    Typed,
    Unended,
    Wanted,
)
from flower_ppfl.records.reading.time_column import TimeColumn
from flower_ppfl.records.readings import SHORT, UNENDED, WHOLE, Readings
from flower_ppfl.records.times import DAY, SECOND

MAX_SERIES = 10_000
_ROWS_COMPARED = 20
# So few times are read faster one by one.
_FEW_ROWS = 50
# Unlike in a signal, "none" may be meant: it is a class of faults.
_NO_LABEL = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL")
_T = TypeVar("_T")


class Reader:
    """Turns the rows of a table into chunks of readings."""

    def __init__(
        self, table: CellTable, roles: ColumnRoles, options: ReadOptions, description: Description
    ) -> None:
        self.table, self._roles, self._options = table, roles, options
        self._description = description
        self._chunk_rows = 1 + BLOCK_CELLS // len(roles.names)
        names = roles.names
        self._signals = roles.asked or [names[c] for c in roles.signals]
        self._missing = Missing(options.missing)
        self._times = TimeColumn(
            " ".join(names[c] for c in roles.time),
            lambda: self._cells(roles.time[:1]),
            unit_cell=roles.time_unit,
            elapsed=roles.elapsed,
            options=options,
        )
        self._mixtures = {
            c: MixtureCheck(names[c], telling=telling) for c, telling in roles.watched.items()
        }
        self._spellings: dict[tuple[str, str], str] = {}
        self._position = 0
        self._recent: list[Row] = []

    def chunks(self, progress: Progress | None) -> Iterator[Chunk]:
        """Read the whole table."""
        roles = self._roles
        texts = (
            *(*roles.time, roles.milliseconds, roles.label, roles.machine, roles.device, roles.tag),
            *(*roles.unused, *roles.watched, *(flags.column for flags in roles.flags)),
        )
        wanted = Wanted(
            roles.names,
            roles.first_line,
            roles.signals,
            {c for c in texts if c is not None},
            roles.time,
            lambda: self._options.decimal or vars(self).get("_mark"),
        )
        for block in self.table.blocks(wanted, progress):
            yield from self._read(block) if isinstance(block, Columns) else self._read_rows(block)

    def read_at_once(self, rows: Iterable[Row]) -> list[Chunk]:
        """Read a few rows, all or none. The last may be half written."""
        return list(self._read_some(list(self._body(self._until_cut(rows), self._description))))

    def _read_rows(self, rows: Iterable[Row]) -> Iterator[Chunk]:
        rows = self._body(self._until_cut(rows), self._description)
        while some := list(islice(rows, self._chunk_rows)):
            yield from self._read_some(some)

    def _read_some(self, rows: list[Row]) -> Iterator[Chunk]:
        unended = rows and isinstance(rows[-1][1], Unended) and not self._options.finished
        last = rows.pop() if unended else None
        if rows:
            yield from self._read(self._columns(rows, bool(self._options.drop_missing)))
            self._recent = rows
        if last:
            yield from self._read_unended(last, self._recent)

    def _body(self, rows: Iterable[Row], description: Description | None = None) -> Iterator[Row]:
        """Leave out the header, what stands above it, and comments."""
        names, first_line = self._roles.names, self._roles.first_line
        for row in dropwhile(lambda row: row[0] < first_line, rows):
            if row[1][0][:1].isdigit() or self.table.headed or not is_aside(row[1], names):
                yield row
            elif description:
                description.skip(1, "of comments or repeated names")

    def _columns(self, rows: list[Row], drop_short: bool = False) -> Columns:
        names, lines, table = self._roles.names, [], []
        named = max(c for c, name in enumerate(names, 1) if name or c == 1)
        for line, cells in rows:
            if len(cells) != len(names):
                short = len(cells) < named and not self.table.ragged
                if (short and not drop_short) or "".join(cells[len(names) :]).strip():
                    remedy = (
                        "give --drop-missing" if short else "quote a cell that holds the separator"
                    )
                    raise DataError(
                        f"line {line}: the row has {len(cells)} cells and the header {named}. "
                        f"Correct or remove the row, or {remedy}."
                    )
                # Nothing says which cells were lost, so none of the others can be trusted.
                if short and self._roles.time:
                    self._description.skip(1, TOO_FEW_CELLS)
                    continue
                cells = ([] if short else cells)[: len(names)]
                cells += [""] * (len(names) - len(cells))
            lines.append(line)
            table.append(cells)
        return Columns(np.array(lines, np.int64), dict(enumerate(zip(*table, strict=True))), {})

    def _read(self, columns: Columns) -> Iterator[Chunk]:
        """Yield the one chunk that these rows make, unless none of them is wanted."""
        roles, options = self._roles, self._options
        if roles.tag is not None and options.signals:
            tags = {"", *map(folded, options.signals)}
            columns = self._only(columns, roles.tag, lambda x: folded(x) in tags, "of other tags")
        if roles.machine is not None and options.machine:
            own = "", checked_name(options.machine, "machine name").casefold()
            columns = self._only(
                columns, roles.machine, lambda x: x.casefold() in own, "of other machines"
            )
        if not (lines := columns.lines.tolist()):
            return
        cells, labels = columns.cells, None
        series = self._series(cells, lines)
        times = self._read_times(cells, lines, series) if roles.time else None
        bad: dict[int, NDArray[np.bool_]] = {}
        for flags in roles.flags:
            flagged = ~np.array(_each_once(flags.is_good, lines, cells[flags.column]))
            bad |= {c: flagged | bad.get(c, False) for c in flags.signals if flagged.any()}
        values = [self._numbers(columns, c, bad.get(c)) for c in roles.signals]
        if roles.label is not None:
            labels = _each_once(self._label, lines, cells[roles.label])
        for c in roles.unused:
            _each_once(lambda cell, c=c: _refuse_number(cell, roles.names[c]), lines, cells[c])
        readings = Readings(
            self._signals, np.column_stack(values), times, labels, first=self._position
        ).replaced(
            lines=columns.lines,
            zone=self._times.zone_used,
            offsets=self._times.offsets,
            misread=self._misread(),
            label_last=roles.label == len(roles.names) - 1,
        )
        chunk = Chunk(readings, series)
        for c, mixture in self._mixtures.items():
            mixture.check(cells[c], chunk, lines)
        self._position += len(lines)
        self._description.flagged += sum(int(flagged.sum()) for flagged in bad.values())
        yield chunk

    def _misread(self) -> tuple[int, int] | None:
        """Release 0.2 put all two-digit years after 2000, and left out a column of milliseconds."""
        if self._times.last_century:
            return 36_523 * DAY, 36_526 * DAY
        return None if self._roles.milliseconds is None else (-SECOND + 1, 0)

    def _only(self, columns: Columns, c: int, wanted: Callable[[str], bool], why: str) -> Columns:
        cells = columns.cells.get(c, ())
        chosen = {cell: wanted(" ".join(whole(cell).split())) for cell in set(cells)}
        if all(chosen.values()):
            return columns
        rows = np.flatnonzero(list(map(chosen.__getitem__, cells)))
        self._description.skip(len(cells) - len(rows), why)
        return columns[rows]

    def _read_times(
        self, cells: dict[int, Sequence[str]], lines: list[int], series: list[Series] | None
    ) -> NDArray[np.datetime64]:
        parts = [cells[c] for c in self._roles.time]
        if len(parts) > 1:
            join = _joined if self.table.typed else " ".join
            parts = [list(map(join, zip(*parts, strict=True)))]
        times = self._times.parse_all(parts[0], series) if len(lines) > _FEW_ROWS else None
        if times is None:
            times = np.array(_each(self._times.parse, lines, parts[0], series or repeat(None)))
        self._description.time = self._times.describe()
        if (c := self._roles.milliseconds) is not None:
            times += np.array(_each_once(self._milliseconds, lines, cells[c])) * 1000
            self._description.time += f", and the milliseconds of {quoted(self._roles.names[c])}"
        return times.astype("datetime64[us]")

    def _milliseconds(self, cell: str) -> int:
        if not (text := whole(cell)).isdecimal() or len(text) > 3:
            raise DataError(
                f"{quoted(cell)} is not the time's milliseconds, from 0 to 999. Correct it, or "
                "name that column with --signals or --ignore."
            )
        return int(text)

    def _until_cut(self, rows: Iterable[Row]) -> Iterator[Row]:
        try:
            yield from rows
        except CutRowError as error:
            if self._options.finished:
                raise
            self._description.hold_back(str(error))

    def _read_unended(self, row: Row, above: list[Row]) -> Iterator[Chunk]:
        """Read a last line that may be half written, and say how much it is in doubt."""
        roles, (line, cells) = self._roles, row
        c = len(cells) - 1
        others = [other[c].strip() for _, other in above if c < len(other)]
        cell = cells[c].strip()
        if c in (*roles.signals, *roles.time, roles.milliseconds):
            digits = (len(other.lstrip("-")) for other in others[-_ROWS_COMPARED:])
            short = len(cell.lstrip("-")) < max(digits, default=1)
        else:
            short = any(other != cell and other.startswith(cell) for other in others)
        # A record can be completed later only if its time and its owner are the right ones.
        owner = *roles.time, roles.milliseconds, roles.machine, roles.device, roles.tag
        if short and c in (*owner, *(flags.column for flags in roles.flags)):
            self._description.hold_back(f"line {line}: the last cell is shorter than those above.")
            return
        try:
            chunks = list(self._read(self._columns([row])))
        except DataError as error:
            if not above:
                raise
            self._description.hold_back(str(error))
            return
        used = c in roles.signals or c == roles.label
        for chunk in chunks:
            chunk.readings.doubt[0] = (SHORT if short else UNENDED) if used else WHOLE
            yield chunk

    def _cells(self, columns: Sequence[int]) -> Iterator[str]:
        """Yield these columns' text from the whole table, for what one cell leaves open."""
        with suppress(CutRowError):
            for _, cells in self._body(self.table.rows()):
                own = (cells[c] for c in columns if c < len(cells))
                yield from (cell for cell in own if not isinstance(cell, Typed))

    @cached_property
    def _mark(self) -> DecimalMark:
        cells = self._cells(self._roles.signals)
        return self._options.decimal or decimal_mark(cells, self.table.separator)

    def _numbers(
        self, columns: Columns, c: int, bad: NDArray[np.bool_] | None
    ) -> NDArray[np.float64]:
        """Read a signal's column. A ``bad`` reading is missing, whatever its cell holds."""
        if (values := columns.numbers.get(c)) is None:
            cells = columns.cells[c]
            if bad is not None:
                cells = ["nan" if flag else x for x, flag in zip(cells, bad.tolist(), strict=True)]
            values = self._parsed(cells, self._roles.names[c], columns.lines)
        missing = np.isin(values, self._missing.numbers)
        return np.where(missing if bad is None else missing | bad, np.nan, values)

    def _parsed(self, cells: Sequence[str], name: str, lines: Any) -> NDArray[np.float64]:
        text = "\0".join([x for x in cells if type(x) is str] if self.table.typed else cells)
        mark = self._mark if "." in text or "," in text else "."

        def parse(cell: str) -> float:
            if self._missing.is_word(cell):
                return math.nan
            try:
                return float(cell) if isinstance(cell, Typed) else parse_number(cell, mark)
            except ValueError:
                raise DataError(
                    f"{quoted(cell)} in column {quoted(name)} is not a number with the decimal "
                    f"mark {mark!r}. Correct it, name it with --missing if it stands for no "
                    "reading, or choose the columns with --signals."
                ) from None

        numbers: list[float] = []
        # float() alone is ten times faster than the full rules, and agrees on plain numbers.
        if "_" not in text and (mark == "." or "." not in text):
            with suppress(ValueError):
                plain = cells if mark == "." else text.replace(",", ".").split("\0")
                numbers = list(map(float, plain))
        if len(numbers) == len(cells):
            return np.array(numbers)
        return np.array((_each if self.table.typed else _each_once)(parse, lines.tolist(), cells))

    def _label(self, cell: str) -> str | None:
        text = whole(cell)
        if text in _NO_LABEL or self._missing.is_word(text):
            return None
        return checked_name(text, "label")

    def _series(self, cells: dict[int, Sequence[str]], lines: list[int]) -> list[Series] | None:
        def names(column: int | None, kind: str, key: Callable[[str], str]) -> list[str]:
            def spelt(cell: str) -> str:
                name = checked_name(whole(cell), f"{kind} name")
                if len(self._spellings) > MAX_SERIES:
                    raise DataError(
                        f"there are over {MAX_SERIES:,} machines, devices and tags. "
                        "Check --machine-column, --device-column and --tag-column."
                    )
                return self._spellings.setdefault((kind, key(name)), name)

            return [""] * len(lines) if column is None else _each_once(spelt, lines, cells[column])

        roles = self._roles
        if (roles.machine, roles.device, roles.tag) == (None, None, None):
            return None
        # The machines 1-12 and 11-2 are two, so only the letter case is ignored.
        machines = names(roles.machine, "machine", str.casefold)
        devices, tags = names(roles.device, "device", folded), names(roles.tag, "tag", folded)
        return list(zip(machines, devices, tags, strict=True))


def _each(parse: Callable[..., _T], lines: list[int], *columns: Iterable[Any]) -> list[_T]:
    parsed: list[_T] = []
    try:
        for value in map(parse, *columns):
            parsed.append(value)
    except DataError as error:
        raise DataError(f"line {lines[len(parsed)]}: {error}") from None
    return parsed


def _each_once(parse: Callable[..., _T], lines: list[int], cells: Sequence[str]) -> list[_T]:
    """Do the work of `_each` for a column with few distinct cells."""
    first_lines = dict(zip(cells[::-1], lines[::-1], strict=True))
    distinct = list(dict.fromkeys(cells))
    found = _each(parse, [first_lines[cell] for cell in distinct], distinct)
    return list(map(dict(zip(distinct, found, strict=True)).__getitem__, cells))


def _joined(parts: Sequence[str]) -> str:
    return (Typed if all(isinstance(part, Typed) for part in parts) else str)(" ".join(parts))


def _refuse_number(cell: str, name: str) -> None:
    if is_numeric(cell):
        raise DataError(
            f"{quoted(cell)} stands in the column {quoted(name)}, which had no numbers until here. "
            "Name the column with --signals and any words in it with --missing, or with --ignore."
        )
