"""Readings from a CSV file, in chunks, with every bad row reported by its line."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile, islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import checked_name, folded, quoted
from flower_ppfl.records.reading.delimited import DelimitedFile, Progress, Row
from flower_ppfl.records.reading.layout import Layout, is_aside
from flower_ppfl.records.reading.numbers import decimal_mark, is_numeric, parse_number
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.reading.time_column import TimeColumn
from flower_ppfl.records.readings import Readings

_CHUNK_CELLS = 32_768
# Unlike in a signal, "none" may be meant: it is a class of faults.
_NO_LABEL = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL")
_T = TypeVar("_T")


class CsvReader:
    """Turns the rows below a header into `Readings`."""

    def __init__(self, file: DelimitedFile, layout: Layout, options: ReadOptions) -> None:
        self._file, self._layout, self._options = file, layout, options
        self._signals = options.signals or [layout.names[c] for c in layout.signals]
        self._mark = options.decimal or decimal_mark(
            (cells[c] for _, cells in self._rows() for c in layout.signals), file.separator
        )
        self._times = TimeColumn(
            " ".join(layout.names[c] for c in layout.time),
            lambda: (cells[layout.time[0]] for _, cells in self._rows()),
            zone=options.timezone,
            date_order=options.date_order,
            start=options.start_time,
        )
        self._series = ""

    def chunks(self, progress: Progress | None) -> Iterator[Readings]:
        rows, position = self._rows(progress), 0
        while chunk := list(islice(rows, 1 + _CHUNK_CELLS // len(self._layout.names))):
            yield self._readings(chunk, position)
            position += len(chunk)

    def _rows(self, progress: Progress | None = None) -> Iterator[Row]:
        names, first_line = self._layout.names, self._layout.first_line
        width = len(names)
        named = max(c for c, name in enumerate(names, 1) if name or c == 1)
        for line, cells in dropwhile(lambda row: row[0] < first_line, self._file.rows(progress)):
            if not cells[0][:1].isdigit() and is_aside(cells, names):
                continue
            if len(cells) < named or (len(cells) > width and "".join(cells[width:]).strip()):
                raise DataError(
                    f"line {line}: the row has {len(cells)} cells and the header {named}. "
                    "Complete or remove the row, and quote any cell that holds the separator."
                )
            yield line, cells if len(cells) >= width else cells + [""] * (width - len(cells))

    def _readings(self, chunk: list[Row], position: int) -> Readings:
        layout = self._layout
        lines = [line for line, _ in chunk]
        columns = list(zip(*(cells for _, cells in chunk), strict=False))
        times = labels = None
        if layout.time:
            cells = map(" ".join, zip(*(columns[c] for c in layout.time), strict=True))
            times = np.array(_each(self._times.parse, list(cells), lines), dtype="datetime64[us]")
        values = [self._numbers(columns[c], layout.names[c], lines) for c in layout.signals]
        if layout.label is not None:
            labels = _labels(columns[layout.label], lines)
        for c in layout.unused:
            _each(_refuse_late_signal, columns[c], lines)
        if layout.series is not None:
            _each(self._refuse_second_series, columns[layout.series], lines)
        readings = Readings(self._signals, np.column_stack(values), times, labels, first=position)
        return readings.replaced(lines=np.array(lines, dtype=np.int64))

    def _numbers(self, cells: Sequence[str], name: str, lines: list[int]) -> NDArray[np.float64]:
        text = "\0".join(cells)
        # float() alone is ten times faster than the full rules, and agrees on plain numbers.
        if "_" not in text and (self._mark == "." or "." not in text):
            plain = cells if self._mark == "." else text.replace(",", ".").split("\0")
            try:
                numbers = np.array(list(map(float, plain)))
                if len(numbers) == len(cells):
                    return numbers
            except ValueError:
                pass

        def parse(cell: str) -> float:
            try:
                return parse_number(cell, self._mark)
            except ValueError:
                raise DataError(
                    f"{quoted(cell)} in column {quoted(name)} is not a number with the decimal "
                    f"mark {self._mark!r}. Correct it, or choose the columns with --signals."
                ) from None

        return np.array(_each(parse, cells, lines))

    def _refuse_second_series(self, cell: str) -> None:
        self._series = self._series or folded(cell)
        if folded(cell) not in (self._series, ""):
            raise DataError(
                f"a second device or signal, {quoted(cell)}, appears. "
                "Write a file for each device, with a column for each signal."
            )


def _each(parse: Callable[[str], _T], cells: Sequence[str], lines: list[int]) -> list[_T]:
    parsed: list[_T] = []
    try:
        for cell in cells:
            parsed.append(parse(cell))
    except DataError as error:
        raise DataError(f"line {lines[len(parsed)]}: {error}") from None
    return parsed


def _labels(cells: Sequence[str], lines: list[int]) -> list[str | None]:
    names: dict[str, str | None] = {}

    def parse(cell: str) -> str | None:
        if cell not in names:
            # A data frame writes the class 1 as 1.0 once any label is missing.
            text = re.sub(r"^(\d+)[.,]0$", r"\1", cell.strip())
            names[cell] = None if text in _NO_LABEL else checked_name(text, "label")
        return names[cell]

    return _each(parse, cells, lines)


def _refuse_late_signal(cell: str) -> None:
    if cell and is_numeric(cell):
        raise DataError(
            f"{quoted(cell)} stands in a column that was empty until here. "
            "Choose the columns with --signals."
        )
