"""The rows of a text table, whichever separator it uses."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from flower_ppfl.errors import DataError
from flower_ppfl.records.reading.table import (
    MAX_LINE,
    NOT_TEXT,
    CutRowError,
    Row,
    TextFile,
    Unended,
)

# The comma loses a tie, as it is also the decimal mark of files with the other separators.
_SEPARATORS = "\t;|,"


class DelimitedFile(TextFile):
    """A CSV or TSV file."""

    typed = False

    def __init__(self, path: Path, encoding: str, errors: str = "strict") -> None:
        super().__init__(path, encoding, errors)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        head = list(islice(self.lines(), 200))
        if any("\0" in line for line in head[:2]):
            raise DataError(NOT_TEXT)
        self.separator = max(_SEPARATORS, key=lambda separator: _regularity(head, separator))
        # Names and dates hold spaces too, so spaces separate only where nothing else does.
        if not _regularity(head, self.separator) and 2 * _regularity(head, " ") > len(head):
            self.separator = " "

    def parse(self, lines: Iterable[str], first: int) -> Iterator[Row]:
        last = ""
        reader = csv.reader(
            (last := text for text in lines),
            delimiter=self.separator,
            skipinitialspace=True,
            strict=True,
        )
        line = first
        try:
            for cells in reader:
                if cells and (cells[0].strip() or "".join(cells).strip()):
                    yield line, cells if last[-1] in '\r\n"' else Unended(cells)
                line = first + reader.line_num
        except csv.Error as error:
            cut = last[-1] not in "\r\n" and line == first + reader.line_num - 1
            raise (CutRowError if cut else DataError)(
                f"line {line}: {error}. Check the quotes in that row."
            ) from None


def _regularity(lines: Iterable[str], separator: str) -> int:
    """Count the lines that this separator splits into the most usual number of cells."""
    widths: Counter[int] = Counter()
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            widths[len(cells)] += len(cells) > 1
    except csv.Error:  # Reading the rows reports it, by line.
        pass
    return max(widths.values(), default=0)
