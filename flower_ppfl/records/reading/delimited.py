"""The rows of a text table, whichever separator it uses."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from flower_ppfl.errors import ConfigError, DataError

Row = tuple[int, list[str]]
Progress = Callable[[float], None]

MAX_LINE = 1_000_000
# The comma loses a tie, as it is also the decimal mark of files with the other separators.
_SEPARATORS = "\t;|,"
_NOT_TEXT = "this cannot be read as text. Save it as CSV in UTF-8, or give its --encoding."


class DelimitedFile:
    """A CSV or TSV file that can be read from the top any number of times."""

    def __init__(self, path: Path, encoding: str, errors: str = "strict") -> None:
        if path.exists() and not path.is_file():
            raise DataError("this is not a regular file. Give the path of a saved file.")
        self._path, self._encoding, self._errors = path, encoding, errors
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        with self._open() as file:
            head = list(islice(_lines(file), 200))
        if any("\0" in line for line in head[:2]):
            raise DataError(_NOT_TEXT)
        self.separator = max(_SEPARATORS, key=lambda separator: _regularity(head, separator))

    def rows(self, progress: Progress | None = None) -> Iterator[Row]:
        """Yield each row that is not empty, with the number of the line that it starts on."""
        size = self._path.stat().st_size or 1
        with self._open() as file:
            reader = csv.reader(
                _lines(file), delimiter=self.separator, skipinitialspace=True, strict=True
            )
            line = 1
            try:
                for cells in reader:
                    if cells and (cells[0].strip() or "".join(cells).strip()):
                        yield line, cells
                    line = reader.line_num + 1
                    if progress and not line % 4096:
                        progress(file.buffer.tell() / size)
            except csv.Error as error:
                raise DataError(f"line {line}: {error}. Check the quotes in that row.") from None

    def _open(self) -> TextIO:
        try:
            return self._path.open(encoding=self._encoding, errors=self._errors, newline="")
        except LookupError:
            raise ConfigError(f"{self._encoding!r} is not an encoding. Try cp1252.") from None


def _lines(file: TextIO) -> Iterator[str]:
    try:
        while line := file.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise DataError(f"a line is over {MAX_LINE:,} characters long. Is this a table?")
            yield line
    except UnicodeError:
        raise DataError(_NOT_TEXT) from None


def _regularity(lines: Iterable[str], separator: str) -> int:
    """Count the lines that this separator splits into the most usual number of cells."""
    widths: Counter[int] = Counter()
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            widths[len(cells)] += len(cells) > 1
    except csv.Error:  # Reading the rows reports it, by line.
        pass
    return max(widths.values(), default=0)
