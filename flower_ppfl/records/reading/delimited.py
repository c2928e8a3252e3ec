"""The rows of a text table, whichever separator it uses."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np

from flower_ppfl.errors import DataError
from flower_ppfl.records.reading.numbers import MISSING
from flower_ppfl.records.reading.table import (
    BLOCK_CELLS,
    MAX_LINE,
    NOT_TEXT,
    Columns,
    CutRowError,
    Progress,
    Row,
    TextFile,
    Unended,
    Wanted,
    arrow_numbers,
    lines_of,
)

# The comma loses a tie, as it is also the decimal mark of files with the other separators.
_SEPARATORS = "\t;|,"
_BLANK = f" \xa0\n{_SEPARATORS}"
_NO_NUMBER = [spelt for word in MISSING for spelt in (word, word.upper())]


class DelimitedFile(TextFile):
    """A CSV or TSV file."""

    typed = False

    def __init__(self, source: Path | str, encoding: str, errors: str = "strict") -> None:
        super().__init__(source, encoding, errors)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        head = list(islice(lines_of(self.texts()), 200))
        if any("\0" in line for line in head[:2]):
            raise DataError(NOT_TEXT)
        self.separator = max(_SEPARATORS, key=lambda separator: _regularity(head, separator))
        # Names and dates hold spaces too, so spaces separate only where nothing else does.
        if not _regularity(head, self.separator) and 2 * _regularity(head, " ") > len(head):
            self.separator = " "
        cell_length = sum(map(len, head)) / (sum(x.count(self.separator) + 1 for x in head) or 1)
        self._block_size = max(1, round(BLOCK_CELLS * cell_length))

    def blocks(
        self, wanted: Wanted, progress: Progress | None
    ) -> Iterator[Columns | Iterable[Row]]:
        if self.separator == " ":
            yield self.rows(progress)
            return
        ends = re.escape(self.separator) + r"\n"
        simply_quoted = re.compile(rf'"(?<![^{ends}]")[^"\n]*"(?![^{ends}])')
        # The start of a line that may be empty, a comment or the header again.
        aside = re.compile(rf'\n[ "]*+(?:[#$/\s,;|]|{re.escape(wanted.names[0])}[ "]*[{ends}])')
        texts, line = self.texts(progress, self._block_size), 1
        for text, following in pairwise(chain(texts, [""])):
            # A cell in quotes may run on into the next text. A last line without its end is held
            # against the rows above it.
            unended = (following or text)[-1] != "\n"
            if unended or ('"' in text and '"' in simply_quoted.sub("", text)):
                yield self.parse(lines_of(chain([text, following], texts)), line)
                return
            plain = line > wanted.first_line and not aside.search(f"\n{text}")
            columns = self._columns(text, line, wanted) if plain else None
            yield self.parse(lines_of([text]), line) if columns is None else columns
            line += text.count("\n")

    def _columns(self, text: str, line: int, wanted: Wanted) -> Columns | None:
        """Have Arrow split the lines, and read plain numbers. What it refuses is left to us."""
        import pyarrow
        import pyarrow.csv

        names, mark = list(map(str, range(len(wanted.names)))), wanted.mark()
        used = sorted({*wanted.signals, *wanted.texts})
        for numeric in ({*wanted.signals} - {*wanted.texts}, set()) if mark else (set(),):
            types = {
                names[c]: pyarrow.float64() if c in numeric else pyarrow.string() for c in used
            }
            try:
                table = pyarrow.csv.read_csv(
                    pyarrow.BufferReader(data := text.encode()),
                    pyarrow.csv.ReadOptions(
                        use_threads=False, block_size=len(data) + 1, column_names=names
                    ),
                    pyarrow.csv.ParseOptions(delimiter=self.separator),
                    pyarrow.csv.ConvertOptions(
                        column_types=types,
                        include_columns=list(types),
                        null_values=_NO_NUMBER,
                        decimal_point=mark or ".",
                    ),
                    pyarrow.system_memory_pool(),
                )
            except (pyarrow.ArrowInvalid, UnicodeError):
                continue
            columns = {c: table[names[c]].chunk(0) for c in used}
            if len(columns[used[0]]) == text.count("\n"):
                return Columns(
                    np.arange(line, line + len(table)),
                    {c: columns[c].to_pylist() for c in used if c not in numeric},
                    {c: arrow_numbers(columns[c]) for c in numeric},
                )
        return None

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
                if cells and (cells[0].strip(_BLANK) or "".join(cells).strip(_BLANK)):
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
