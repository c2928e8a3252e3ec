"""Tables whose cells have types: workbooks, JSON Lines, Parquet files and data frames."""

import json
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import folded, listed, quoted
from flower_ppfl.records.reading.numbers import is_numeric
from flower_ppfl.records.reading.roles import is_time_name
from flower_ppfl.records.reading.table import (
    BLOCK_CELLS,
    CellTable,
    Columns,
    CutRowError,
    Duration,
    Progress,
    Row,
    TextFile,
    Typed,
    Wanted,
    arrow_numbers,
    lines_of,
    require_file,
)
from flower_ppfl.records.readings import MAX_SIGNALS

_SHEET_ROWS = 2**20
_DEEPEST = 10
#: What an MQTT client writes about a message, beside its topic, its time and its payload.
_ENVELOPE = frozenset({"qos", "retain", "retained", "payloadlen", "mid", "dup", "properties"})
_JSON = json.JSONDecoder(parse_float=Typed, parse_int=Typed, parse_constant=Typed)


@runtime_checkable
class DataFrame(Protocol):
    """A table of pandas, Polars, PyArrow or any other library that speaks Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class Workbook(CellTable):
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
    """An object on each line. Its keys are the columns, and an absent one is an empty cell.

    The fields of a ``payload`` are columns under their own names. Those of any other inner object
    have names like ``motor.heat``.
    """

    headed = True

    def __init__(self, source: Path | str, encoding: str, errors: str) -> None:
        super().__init__(source, encoding, errors)
        #: If lines are still to come: the only keys, folded, that they may add.
        self.may_add: Collection[str] | None = None
        self._keys: dict[str, object] = {}
        # Reading the rows reports a bad line, once the rows above it are known to be good.
        with suppress(DataError):
            for _, found in _objects(lines_of(self.texts()), 1):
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
            if self.may_add is not None:
                for key in found.keys() - self._keys.keys():
                    if folded(key) not in self.may_add:
                        raise DataError(
                            f"line {line}: the key {quoted(key)} was not in the first line. "
                            "Write it there too, as null if need be, or name it with --ignore."
                        )
            if any(cells := [_cell(found.get(key)) for key in self._keys]):
                yield line, cells


class ArrowTable(CellTable):
    """A Parquet file or a data frame. Its rows are numbered from 1."""

    headed = True

    def __init__(self, source: Path | DataFrame) -> None:
        self._source = source

    def rows(self, progress: Progress | None = None) -> Iterator[Row]:
        for line, columns in self._batches(progress):
            yield from _arrow_rows(line, columns) if line else [(0, columns)]

    def blocks(
        self, wanted: Wanted, progress: Progress | None
    ) -> Iterator[Columns | Iterable[Row]]:
        import pyarrow

        kinds = pyarrow.types
        for line, columns in islice(self._batches(progress), 1, None):
            numeric = {
                c: column.cast(pyarrow.float64(), safe=False)
                for c, column in enumerate(columns)
                if kinds.is_floating(column.type) or kinds.is_integer(column.type)
            }
            if all(one.null_count or not kinds.is_primitive(one.type) for one in columns):
                yield _arrow_rows(line, columns)  # Some may be empty.
                continue
            numbers = {c: arrow_numbers(numeric[c]) for c in wanted.signals if c in numeric}
            cells = {
                c: _arrow_cells(columns[c], whole_time=[*wanted.time] == [c])
                for c in {*wanted.signals} - numbers.keys() | {*wanted.texts}
            }
            yield Columns(np.arange(line, line + len(columns[0])), dict(cells), numbers)

    def _batches(self, progress: Progress | None) -> Iterator[tuple[int, list[Any]]]:
        """Yield 0 and the names, and then the number and the columns of each batch's first row."""
        with self._open() as (names, count, batches):
            # pandas keeps an index without a name like this. In CSV it is a first, nameless column.
            index = [c for c, name in enumerate(names) if name.startswith("__index_level_")]
            order = index + [c for c in range(len(names)) if c not in index]
            yield 0, ["" if c in index else names[c] for c in order]
            line = 1
            for batch in filter(len, batches(1 + BLOCK_CELLS // (len(names) or 1))):
                yield line, [_to_microseconds(batch.column(c)) for c in order]
                line += len(batch)
                if progress:
                    progress((line - 1) / count)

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


def _to_microseconds(column: Any) -> Any:
    """Python's times have no nanoseconds."""
    import pyarrow

    if pyarrow.types.is_timestamp(column.type):
        return column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
    if pyarrow.types.is_duration(column.type):
        return column.cast(pyarrow.duration("us"), safe=False)
    if pyarrow.types.is_time64(column.type):
        return column.cast(pyarrow.time64("us"), safe=False)
    return column


def _arrow_rows(first: int, columns: list[Any]) -> Iterator[Row]:
    rows = enumerate(zip(*map(_arrow_cells, columns), strict=True), first)
    return ((line, list(cells)) for line, cells in rows if any(cells))


def _arrow_cells(column: Any, *, whole_time: bool = False) -> list[str]:
    if whole_time and getattr(column.type, "tz", "") in (None, "UTC") and not column.null_count:
        counts = np.frombuffer(column.buffers()[1], "datetime64[us]")[column.offset :]
        texts = np.datetime_as_string(counts[: len(column)], timezone=column.type.tz or "naive")
        return list(map(Typed, texts.tolist()))
    with _refusing("a table whose dates lie in the years 1 to 9999"):
        return list(map(_cell, column.to_pylist()))


def _objects(lines: Iterable[str], first: int) -> Iterator[tuple[int, dict[str, object]]]:
    for line, text in enumerate(lines, first):
        if text.isspace():
            continue
        try:
            found = _JSON.decode(text)
        except (ValueError, RecursionError):
            found = None
        if line == 1 and text.lstrip().startswith("["):
            raise DataError(
                "this is a JSON array, and only JSON Lines is read: an object on each line. "
                "Convert it with: jq -c '.[]'"
            )
        if not isinstance(found, dict):
            raise (DataError if text[-1] in "\r\n" else CutRowError)(
                f"line {line}: this is not a JSON object. Write one on each line."
            )
        yield line, _flat(found) if text.count("{") > 1 or "payload" in found else found


def _flat(found: dict[str, Any]) -> dict[str, object]:
    payload = found.get("payload")
    if isinstance(payload, str) and payload.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            payload = _JSON.decode(payload)
    if "payload" in found:
        found = {key: value for key, value in found.items() if key not in _ENVELOPE}
    if isinstance(payload, dict):
        del found["payload"]
        if any(map(is_time_name, payload)):
            found.pop("tst", None)  # When the message came, and not when it was measured.
        found |= payload
    return dict(_fields(found, "", _DEEPEST))


def _fields(found: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    for key, value in found.items():
        if isinstance(value, dict) and depth:
            yield from _fields(value, f"{prefix}{key}.", depth - 1)
        else:
            yield prefix + key, value


def _cell(value: object) -> str:
    if type(value) in (float, int, Decimal):
        return Typed(value)
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, timedelta):
        return Duration(Decimal(value // value.resolution).scaleb(-6))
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
