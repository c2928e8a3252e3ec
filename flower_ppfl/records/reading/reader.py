"""Readings from the rows below a header, in chunks, with every bad row reported by its line."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import dropwhile, islice, repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import checked_name, folded, quoted
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.layout import Layout, is_aside
from flower_ppfl.records.reading.numbers import Missing, decimal_mark, is_numeric, parse_number
from flower_ppfl.records.reading.options import DecimalMark, ReadOptions
from flower_ppfl.records.reading.series import Chunk, MixtureCheck, Series
from flower_ppfl.records.reading.table import CutRowError, Progress, Row, Table, Typed, Unended
from flower_ppfl.records.reading.time_column import TimeColumn
from flower_ppfl.records.readings import SHORT, UNENDED, WHOLE, Readings

MAX_SERIES = 10_000
_CHUNK_CELLS = 32_768
_ROWS_COMPARED = 20
# Unlike in a signal, "none" may be meant: it is a class of faults.
_NO_LABEL = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL")
_T = TypeVar("_T")


class Reader:
    """Turns the rows of a table into chunks of readings."""

    def __init__(
        self, table: Table, layout: Layout, options: ReadOptions, description: Description
    ) -> None:
        self.table, self._layout, self._options = table, layout, options
        self._description = description
        self._chunk_rows = 1 + _CHUNK_CELLS // len(layout.names)
        names = layout.names
        self._signals = layout.asked or [names[c] for c in layout.signals]
        self._missing = Missing(options.missing)
        self._times = TimeColumn(
            " ".join(names[c] for c in layout.time),
            lambda: self._cells(layout.time[:1]),
            unit_cell=layout.time_unit,
            options=options,
        )
        self._mixtures = {
            c: MixtureCheck(names[c], telling=telling) for c, telling in layout.watched.items()
        }
        self._spellings: dict[tuple[str, str], str] = {}
        self._position = 0

    def chunks(self, progress: Progress | None) -> Iterator[Chunk]:
        rows = self.body(self._until_cut(self.table.rows(progress)), self._description)
        recent: list[Row] = []
        while some := list(islice(rows, self._chunk_rows)):
            unended = isinstance(some[-1][1], Unended) and not self._options.finished
            last = some.pop() if unended else None
            if some:
                yield self.read(recent := some)
            if last:
                yield from self._read_unended(last, recent)

    def body(self, rows: Iterable[Row], description: Description | None = None) -> Iterator[Row]:
        """Leave out the header, what stands above it, comments, and tags that are not wanted."""
        names, first_line, tag = self._layout.names, self._layout.first_line, self._layout.tag
        wanted = {"", *map(folded, self._options.signals or ())}
        tag = tag if self._options.signals else None
        for row in dropwhile(lambda row: row[0] < first_line, rows):
            cells = row[1]
            if not (cells[0][:1].isdigit() or self.table.headed) and is_aside(cells, names):
                reason = "of comments or repeated names"
            elif tag is not None and folded(_whole("".join(cells[tag : tag + 1]))) not in wanted:
                reason = "of other tags"
            else:
                yield row
                continue
            if description:
                description.skip(1, reason)

    def read(self, rows: list[Row]) -> Chunk:
        """Read some rows of the `body`."""
        layout, width = self._layout, len(self._layout.names)
        lines = [line for line, _ in rows]
        table = (row[1] if len(row[1]) == width else self._fitted(*row) for row in rows)
        columns = list(zip(*table, strict=True))
        times = labels = series = None
        if layout.device is not None or layout.tag is not None:
            series = self._series(columns, lines)
        if layout.time:
            parts = [columns[c] for c in layout.time]
            cells = parts[0] if len(parts) == 1 else list(map(_joined, zip(*parts, strict=True)))
            stamps = _each(self._times.parse, lines, cells, series or repeat(None))
            times = np.array(stamps, dtype="datetime64[us]")
            self._description.time = self._times.describe()
        values = [self._numbers(columns[c], layout.names[c], lines) for c in layout.signals]
        if layout.label is not None:
            labels = _each_once(self._label, lines, columns[layout.label])
        for c in layout.unused:
            _each_once(lambda cell, c=c: _refuse_number(cell, layout.names[c]), lines, columns[c])
        readings = Readings(
            self._signals, np.column_stack(values), times, labels, first=self._position
        ).replaced(
            lines=np.array(lines, dtype=np.int64),
            zone=self._times.zone_used,
            label_last=layout.label == width - 1,
        )
        chunk = Chunk(readings, series)
        for c, mixture in self._mixtures.items():
            mixture.check(columns[c], chunk, lines)
        self._position += len(rows)
        return chunk

    def _until_cut(self, rows: Iterable[Row]) -> Iterator[Row]:
        try:
            yield from rows
        except CutRowError as error:
            if self._options.finished:
                raise
            self._description.hold_back(str(error))

    def _read_unended(self, row: Row, above: list[Row]) -> Iterator[Chunk]:
        """Read a last line that may be half written, and say how much it is in doubt."""
        layout, (line, cells) = self._layout, row
        c = len(cells) - 1
        others = [other[c].strip() for _, other in above if c < len(other)]
        cell = cells[c].strip()
        if c in layout.signals or c in layout.time:
            digits = (len(other.lstrip("-")) for other in others[-_ROWS_COMPARED:])
            short = len(cell.lstrip("-")) < max(digits, default=1)
        else:
            short = any(other != cell and other.startswith(cell) for other in others)
        # A record can be completed later only if its time and its device are the right ones.
        if short and c in (*layout.time, layout.device, layout.tag):
            self._description.hold_back(f"line {line}: the last cell is shorter than those above.")
            return
        try:
            chunk = self.read([row])
        except DataError as error:
            if not above:
                raise
            self._description.hold_back(str(error))
            return
        used = c in layout.signals or c == layout.label
        chunk.readings.doubt[0] = (SHORT if short else UNENDED) if used else WHOLE
        yield chunk

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        names = self._layout.names
        named = max(c for c, name in enumerate(names, 1) if name or c == 1)
        if (len(cells) < named and not self.table.ragged) or "".join(cells[len(names) :]).strip():
            raise DataError(
                f"line {line}: the row has {len(cells)} cells and the header {named}. "
                "Complete or remove the row, and quote any cell that holds the separator."
            )
        return (cells + [""] * len(names))[: len(names)]

    def _cells(self, columns: Sequence[int]) -> Iterator[str]:
        """Yield these columns' text from the whole table, for what one cell leaves open."""
        with suppress(CutRowError):
            for _, cells in self.body(self.table.rows()):
                own = (cells[c] for c in columns if c < len(cells))
                yield from (cell for cell in own if not isinstance(cell, Typed))

    @cached_property
    def _mark(self) -> DecimalMark:
        cells = self._cells(self._layout.signals)
        return self._options.decimal or decimal_mark(cells, self.table.separator)

    def _numbers(self, cells: Sequence[str], name: str, lines: list[int]) -> NDArray[np.float64]:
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
        values = np.array(numbers if len(numbers) == len(cells) else _each(parse, lines, cells))
        values[np.isin(values, self._missing.numbers)] = np.nan
        return values

    def _label(self, cell: str) -> str | None:
        text = _whole(cell)
        if text in _NO_LABEL or self._missing.is_word(text):
            return None
        return checked_name(text, "label")

    def _series(self, columns: list[tuple[str, ...]], lines: list[int]) -> list[Series]:
        def names(column: int | None, kind: str) -> list[str]:
            def spelt(cell: str) -> str:
                name = checked_name(_whole(cell), f"{kind} name")
                if len(self._spellings) > MAX_SERIES:
                    raise DataError(
                        f"there are over {MAX_SERIES:,} devices and tags. "
                        "Check --device-column and --tag-column."
                    )
                return self._spellings.setdefault((kind, folded(name)), name)

            return (
                [""] * len(lines) if column is None else _each_once(spelt, lines, columns[column])
            )

        layout = self._layout
        return list(zip(names(layout.device, "device"), names(layout.tag, "tag"), strict=True))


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


def _whole(cell: str) -> str:
    """A data frame writes 1 as 1.0 once any cell of the column is empty."""
    return re.sub(r"^(\d+)[.,]0$", r"\1", cell.strip())


def _refuse_number(cell: str, name: str) -> None:
    if is_numeric(cell):
        raise DataError(
            f"{quoted(cell)} stands in the column {quoted(name)}, which had no numbers until here. "
            "Name the column with --signals and any words in it with --missing, or with --ignore."
        )
