"""What every format gives the reader: numbered rows of cells or, far faster, whole columns."""

import gzip
import io
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records.reading.options import DecimalMark

Row = tuple[int, list[str]]
Progress = Callable[[float], None]

MAX_LINE = 1_000_000
#: About how many cells are in memory at a time.
BLOCK_CELLS = 2**16
NOT_TEXT = "this cannot be read as text. Save it as CSV in UTF-8, or give its --encoding."
TOO_LONG = f"a line is over {MAX_LINE:,} characters long. Is this a table?"
_FIRST_CHARACTERS = 2**14


class Typed(str):
    """A number or a date that its format stored as one, so that no option for text applies."""

    __slots__ = ()


class Duration(Typed):
    """The seconds of a cell that its format stored as a length of time."""

    __slots__ = ()


class Unended(list[str]):
    """The cells of a last line that has no line end, and so may be half written."""


class CutRowError(DataError):
    """The last line has no line end, and cannot be split into cells."""


class NoRowsError(DataError):
    """There are no readings, or none yet."""


@dataclass(frozen=True)
class Columns:
    """Some rows of readings, by column number."""

    lines: NDArray[np.int64]
    cells: dict[int, Sequence[str]]
    #: The columns that the format has read as numbers itself, with NaN for none.
    numbers: dict[int, NDArray[np.float64]]

    def __getitem__(self, rows: NDArray[Any]) -> "Columns":
        picked = rows.tolist()
        return Columns(
            self.lines[rows],
            {c: [cells[row] for row in picked] for c, cells in self.cells.items()},
            {c: numbers[rows] for c, numbers in self.numbers.items()},
        )


@dataclass(frozen=True)
class Wanted:
    """What the reader needs of a table's columns."""

    names: Sequence[str]
    first_line: int
    signals: Collection[int]
    #: The other columns that it looks at, and those of them that make up the time.
    texts: Collection[int]
    time: Collection[int]
    #: Gives the decimal mark, once it is known.
    mark: Callable[[], DecimalMark | None]


class CellTable(ABC):
    """Rows that can be read from the top any number of times."""

    separator = ","
    #: The first row holds the names, and every other row holds readings.
    headed = False
    #: A row may end at its last filled cell.
    ragged = False
    #: Cells may be `Typed`.
    typed = True

    @abstractmethod
    def rows(self, progress: Progress | None = None) -> Iterator[Row]:
        """Yield each row that is not empty, with the number of the line that it starts on."""

    def blocks(
        self, wanted: Wanted, progress: Progress | None
    ) -> Iterator[Columns | Iterable[Row]]:
        """Yield the whole table: as columns where it holds only readings, and elsewhere as rows."""
        yield self.rows(progress)


class TextFile(CellTable):
    """A table in lines of text: in memory, or in a file, compressed if its name ends in ``.gz``."""

    def __init__(self, source: Path | str, encoding: str, errors: str = "strict") -> None:
        if isinstance(source, Path):
            require_file(source)
        self.source, self.encoding, self.errors = source, encoding, errors

    def rows(self, progress: Progress | None = None) -> Iterator[Row]:
        return self.parse(lines_of(self.texts(progress)), 1)

    @abstractmethod
    def parse(self, lines: Iterable[str], first: int) -> Iterator[Row]:
        """Yield the rows in some of the file's lines, which begin at line ``first``."""

    def texts(self, progress: Progress | None = None, size: int = 2**16) -> Iterator[str]:
        """Yield the text in runs of whole lines, of about ``size`` characters after the first."""
        if isinstance(self.source, str):
            yield self.source
            return
        total = self.source.stat().st_size or 1
        with self.source.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if self.source.suffix.casefold() == ".gz" else raw
            try:
                file = io.TextIOWrapper(data, self.encoding, self.errors)
            except LookupError:
                raise unknown_encoding(self.encoding) from None
            try:
                text = file.read(_FIRST_CHARACTERS)
                while text:
                    text += "" if text[-1] == "\n" else file.readline(MAX_LINE)
                    if len(text) - text.rfind("\n", 0, -1) > MAX_LINE:
                        raise DataError(TOO_LONG)
                    yield text
                    if progress:
                        progress(min(1, raw.tell() / total))
                    if text[-1] != "\n":
                        return  # What a logger adds meanwhile is the rest of this line.
                    text = file.read(min(size, MAX_LINE))
            except UnicodeError:
                raise DataError(NOT_TEXT) from None
            except (gzip.BadGzipFile, EOFError, zlib.error):
                raise DataError("this is not a whole gzip file. Copy it again.") from None


def lines_of(texts: Iterable[str]) -> Iterator[str]:
    return chain.from_iterable(map(io.StringIO, texts))


def arrow_numbers(column: Any) -> NDArray[np.float64]:
    """Return an Arrow array of doubles. Its own ``to_numpy`` would load pandas, which is slow."""
    present, data = column.buffers()
    rows = slice(column.offset, column.offset + len(column))
    values = np.frombuffer(data, np.float64, rows.stop)[rows].copy()
    if column.null_count:
        values[np.unpackbits(np.frombuffer(present, np.uint8), bitorder="little")[rows] == 0] = (
            np.nan
        )
    return values


def unknown_encoding(name: str) -> ConfigError:
    return ConfigError(f"{name!r} is not an encoding. Try cp1252.")


def require_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise DataError("this is not a regular file. Give the path of a saved file.")
