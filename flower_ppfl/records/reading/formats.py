"""Tables whose cells have types: workbooks, JSON Lines, Parquet files and data frames."""

import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import date, datetime, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import folded, listed
from flower_ppfl.records.reading.numbers import is_numeric
from flower_ppfl.records.reading.table import (
    CutRowError,
    Progress,
    Row,
    Table,
    TextFile,
    Typed,
    require_file,
)
from flower_ppfl.records.readings import MAX_SIGNALS

_SHEET_ROWS = 2**20
_BATCH_CELLS = 32_768
_JSON = json.JSONDecoder(parse_float=Typed, parse_int=Typed, parse_constant=Typed)


@runtime_checkable
class DataFrame(Protocol):
    """A table of pandas, Polars, PyArrow or any other library that speaks Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class Workbook(Table):
    """One sheet of an xlsx file. A formula gives the value that was saved with it."""

    ragged = True

    def __init__(self, path: Path, sheet: str | None) -> None:
        require_file(path)
        self._path, self._sheet = path, sheet

    def rows(self, progress: Progress | None = None) -> Iterator[Row]:
        import openpyxl

        with self._path.open("rb") as file, _refusing("a whole xlsx workbook without a password"):
            with warnings.catch_warnings(action="ignore"):  # About styles, which are not read.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                sheet = self._chosen(book.worksheets)
                count = sheet.max_row
                sheet.reset_dimensions()  # Some programs state too few rows.
                for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
                    if line > _SHEET_ROWS:
                        raise DataError(f"a sheet has at most {_SHEET_ROWS:,} rows. Save it again.")
                    if "".join(cells := list(map(_cell, values))).strip():
                        yield line, cells
                    if progress and count and not line % 4096:
                        progress(min(1, line / count))

    def _chosen(self, sheets: list[Any]) -> Any:
        found = [
            sheet
            for sheet in sheets
            if (
                folded(sheet.title) == folded(self._sheet)
                if self._sheet
                else len(sheets) == 1
                or any(is_numeric(_cell(x)) for r in islice(sheet.values, _SHEET_ROWS) for x in r)
            )
        ]
        if len(found) != 1:
            titles = listed([sheet.title for sheet in sheets])
            raise DataError(f"the workbook has the sheets {titles}. Choose one with --sheet.")
        return found[0]


class JsonLines(TextFile):
    """An object on each line. Its keys are the columns, and an absent one is an empty cell."""

    headed = True

    def __init__(self, path: Path, encoding: str, errors: str) -> None:
        super().__init__(path, encoding, errors)
        self._keys: dict[str, object] = {}
        # Reading the rows reports a bad line, once the rows above it are known to be good.
        with suppress(DataError):
            for _, found in _objects(self.lines(), 1):
                self._keys |= found
                if len(self._keys) > 2 * MAX_SIGNALS:
                    break
        if len(self._keys) > 2 * MAX_SIGNALS:
            raise DataError(f"there are over {2 * MAX_SIGNALS:,} keys. Is this a table?")

    def rows(self, progress: Progress | None = None) -> Iterator[Row]:
        if self._keys:
            yield 0, list(self._keys)
        yield from super().rows(progress)

    def parse(self, lines: Iterable[str], first: int) -> Iterator[Row]:
        for line, found in _objects(lines, first):
            if any(cells := [_cell(found.get(key)) for key in self._keys]):
                yield line, cells


class ArrowTable(Table):
    """A Parquet file or a data frame. Its rows are numbered from 1."""

    headed = True

    def __init__(self, source: Path | DataFrame) -> None:
        self._source = source

    def rows(self, progress: Progress | None = None) -> Iterator[Row]:
        import pyarrow

        with self._open() as (names, count, batches):
            # pandas keeps an index without a name like this. In CSV it is a first, nameless column.
            index = [c for c, name in enumerate(names) if name.startswith("__index_level_")]
            order = index + [c for c in range(len(names)) if c not in index]
            yield 0, ["" if c in index else names[c] for c in order]
            line = 0
            for batch in batches(1 + _BATCH_CELLS // (len(names) or 1)):
                columns = []
                for column in map(batch.column, order):
                    if pyarrow.types.is_timestamp(column.type):
                        column = column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
                    columns.append(map(_cell, column.to_pylist()))
                for cells in zip(*columns, strict=True):
                    line += 1
                    if any(cells):
                        yield line, list(cells)
                if progress:
                    progress(line / count)

    @contextmanager
    def _open(self) -> Iterator[tuple[list[str], int, Any]]:
        import pyarrow.parquet

        if isinstance(self._source, Path):
            require_file(self._source)
            with self._source.open("rb") as raw, _refusing("a whole Parquet file"):
                file = pyarrow.parquet.ParquetFile(raw, buffer_size=2**16, pre_buffer=False)
                yield file.schema_arrow.names, file.metadata.num_rows, file.iter_batches
        else:
            with _refusing("a data frame with distinct names and one type in each column"):
                table = pyarrow.table(self._source)
                yield table.column_names, len(table), table.to_batches


def _objects(lines: Iterable[str], first: int) -> Iterator[tuple[int, dict[str, object]]]:
    for line, text in enumerate(lines, first):
        if text.isspace():
            continue
        try:
            found = _JSON.decode(text)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise (DataError if text[-1] in "\r\n" else CutRowError)(
                f"line {line}: this is not a JSON object. Write one on each line."
            )
        yield line, found


def _cell(value: object) -> str:
    if type(value) in (float, int, Decimal):
        return Typed(value)
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time():
        value = value.date()  # A workbook has no plain dates, and the next column may be the clock.
    return Typed(value.isoformat()) if isinstance(value, date | time) else str(value)


@contextmanager
def _refusing(expected: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception:  # The libraries raise a dozen unrelated types for damaged data.
        raise DataError(f"this is not {expected}. Save it again, or as CSV.") from None
