"""What every format gives the reader: numbered rows of cells."""

import gzip
import io
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from flower_ppfl.errors import ConfigError, DataError

Row = tuple[int, list[str]]
Progress = Callable[[float], None]

MAX_LINE = 1_000_000
NOT_TEXT = "this cannot be read as text. Save it as CSV in UTF-8, or give its --encoding."
TOO_LONG = f"a line is over {MAX_LINE:,} characters long. Is this a table?"


class Typed(str):
    """A number or a date that its format stored as one, so that no option for text applies."""

    __slots__ = ()


class Unended(list[str]):
    """The cells of a last line that has no line end, and so may be half written."""


class CutRowError(DataError):
    """The last line has no line end, and cannot be split into cells."""


class NoRowsError(DataError):
    """There are no readings, or none yet."""


class Table(ABC):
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


class TextFile(Table):
    """A table in lines of text, which are compressed if the name ends in ``.gz``."""

    def __init__(self, path: Path, encoding: str, errors: str = "strict") -> None:
        require_file(path)
        self.path, self.encoding, self.errors = path, encoding, errors

    def rows(self, progress: Progress | None = None) -> Iterator[Row]:
        return self.parse(self.lines(progress), 1)

    @abstractmethod
    def parse(self, lines: Iterable[str], first: int) -> Iterator[Row]:
        """Yield the rows in some of the file's lines, which begin at line ``first``."""

    def lines(self, progress: Progress | None = None) -> Iterator[str]:
        size = self.path.stat().st_size or 1
        with self.path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if self.path.suffix.casefold() == ".gz" else raw
            try:
                text = io.TextIOWrapper(data, self.encoding, self.errors, newline="")
            except LookupError:
                raise ConfigError(f"{self.encoding!r} is not an encoding. Try cp1252.") from None
            count = 0
            try:
                while line := text.readline(MAX_LINE):
                    if len(line) == MAX_LINE:
                        raise DataError(TOO_LONG)
                    yield line
                    if line[-1] not in "\r\n":
                        return  # What a logger adds meanwhile is the rest of this line.
                    count += 1
                    if progress and not count % 4096:
                        progress(min(1, raw.tell() / size))
            except UnicodeError:
                raise DataError(NOT_TEXT) from None
            except (gzip.BadGzipFile, EOFError, zlib.error):
                raise DataError("this is not a whole gzip file. Copy it again.") from None


def require_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise DataError("this is not a regular file. Give the path of a saved file.")
