"""Follow a file that a logger is still writing, or a stream."""

import codecs
import io
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records.names import folded
from flower_ppfl.records.reading.delimited import DelimitedFile
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.files import (
    READ_WHOLE,
    FilePath,
    chunks,
    described,
    naming,
    open_reader,
    require_rows,
)
from flower_ppfl.records.reading.formats import JsonLines
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.reading.series import Arranger
from flower_ppfl.records.reading.table import (
    MAX_LINE,
    NOT_TEXT,
    TOO_LONG,
    NoRowsError,
    TextFile,
    lines_of,
    unknown_encoding,
)
from flower_ppfl.records.readings import Readings

_BLOCK = 2**18
_TAIL = 256
_MOST_LINES_ABOVE = 300


class GrowingFile:
    """Gives each complete row of a file once.

    A text file is read on from where it was left, and from the top if it has been replaced.
    Any other is read again when it changes, and gives the rows after those that it gave.
    """

    def __init__(self, path: FilePath, options: ReadOptions) -> None:
        #: Assign it when the file is renamed.
        self.path = Path(path)
        #: How often the rows have begun at the top.
        self.starts = 0
        self._options = options
        self._text: _GrowingText | None = None
        self._version: tuple[int, int] | None = None
        self._newest: dict[tuple[str, str | None], int] = {}

    def read(self) -> Iterator[Readings]:
        """Yield the new rows. After a `DataError`, the next call goes on below the bad row."""
        whole = self.path.name.casefold().endswith(READ_WHOLE)
        with naming(self.path):
            try:
                yield from self._read_whole() if whole else self._read_on()
            except (FileNotFoundError, NoRowsError):
                return

    def _read_on(self) -> Iterator[Readings]:
        if self._text is not None and self._text.replaced(self.path):
            self._text.lines.arranger.close()
            self._text = None
        if self._text is None:
            self._text, self._newest = _GrowingText(self.path, self._options), {}
            self.starts += 1
        for readings in self._text.read():
            # What was given cannot be taken back, so of two rows with one time the first stays.
            yield from self._later(readings) if self._options.duplicates else [readings]

    def _read_whole(self) -> Iterator[Readings]:
        status = self.path.stat()
        if status.st_size and self._version != (version := (status.st_mtime_ns, status.st_size)):
            self._version, self.starts = version, 1
            for readings in chunks(self.path, self._options):
                yield from self._later(readings[readings.doubt == 0])

    def _later(self, readings: Readings) -> Iterator[Readings]:
        keys = readings.positions if readings.times is None else readings.times.view(np.int64)
        new = keys > self._newest.get((readings.machine, readings.device), -(2**63))
        if new.any():
            self._newest[readings.machine, readings.device] = int(keys.max())
            yield readings[new]


def read_stream(
    stream: io.BufferedIOBase, options: ReadOptions, description: Description
) -> Iterator[Readings]:
    """Yield the rows of CSV or JSON Lines as they come. A line that begins with { is JSON."""
    if options.duplicates or (options.tag_column and not options.signals):
        raise ConfigError(
            "A stream cannot be sorted or read ahead. Leave out --duplicates, and name its tags "
            "with --signals or in the factory config. Or save it as a file."
        )
    newest: dict[tuple[str, str | None], int] = {}
    for readings in _read_stream(stream, options, description):
        if options.tag_column:
            owner, times = (readings.machine, readings.device), readings.keys()[1]
            if times[0] <= newest.get(owner, -(2**63)):
                raise DataError(
                    f"{readings.place(0)}: the other tags of this time have been read already. "
                    "Sort the stream by time, or save it as a file."
                )
            newest[owner] = int(times[-1])
        description.add(readings)
        yield readings
    require_rows(description)


def _read_stream(
    stream: io.BufferedIOBase, options: ReadOptions, description: Description
) -> Iterator[Readings]:
    texts, head = _texts(stream, options.encoding or "utf-8-sig"), ""
    problem: DataError = NoRowsError("the stream is empty.")
    for text in texts:
        head += text
        table = (JsonLines if head.lstrip()[:1] in "{[" else DelimitedFile)(head, "", "")
        try:
            lines = _Lines(table, options, description, growing=False)
            break
        except NoRowsError as error:
            problem = error
            if head.count("\n") > _MOST_LINES_ABOVE:
                raise
    else:
        raise problem
    if isinstance(table, JsonLines):
        table.may_add = {*map(folded, options.ignore or ())}
    with closing(lines.arranger):
        for number, text in enumerate(chain([head], texts)):
            # A decimal mark or an order of dates may be settled only by the newest lines.
            table.source = head + text if number else head
            lines.add(text)
            yield from lines.read()
            yield from lines.finish(growing=True)
        yield from lines.finish(growing=False)


def _texts(stream: io.BufferedIOBase, encoding: str) -> Iterator[str]:
    """Yield the whole lines that have come, without waiting for more; and at last any rest."""
    decoder = _LineDecoder(encoding)
    while data := stream.read1(_BLOCK):
        if text := decoder.decode(data):
            yield text
    if rest := decoder.decode(b"") + decoder.unended:
        yield rest


class _LineDecoder:
    """Turns bytes that come in any pieces into text of whole lines."""

    def __init__(self, encoding: str) -> None:
        try:
            decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
        except LookupError:
            raise unknown_encoding(encoding) from None
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self.unended = ""

    def decode(self, data: bytes) -> str:
        """No ``data`` is the end."""
        try:
            text = self.unended + self._decoder.decode(data, final=not data)
        except UnicodeError:
            raise DataError(NOT_TEXT) from None
        lines, end, self.unended = text.rpartition("\n")
        if len(self.unended) >= MAX_LINE:
            self.unended = ""
            raise DataError(TOO_LONG)
        return lines + end


class _Lines:
    """Reads a table's lines as they are added. After a bad row it can go on below that row."""

    def __init__(
        self,
        source: Path | TextFile,
        options: ReadOptions,
        description: Description,
        *,
        growing: bool,
    ) -> None:
        self._reader, self._options = open_reader(source, options, description, growing=growing)
        assert isinstance(self._reader.table, TextFile)
        self.table, self._line = self._reader.table, 1
        self.arranger = Arranger(self._options, description)
        #: Runs of lines that are not read yet, each with the number of its first line.
        self._pending: deque[tuple[int, list[str]]] = deque()

    def add(self, text: str) -> None:
        self._pending.append((self._line, lines := list(lines_of([text]))))
        self._line += len(lines)

    def read(self) -> Iterator[Readings]:
        while self._pending:
            first, lines = self._pending.popleft()
            try:
                found = self._reader.read_at_once(self.table.parse(lines, first))
            except DataError:
                if len(lines) == 1:
                    raise
                half = len(lines) // 2
                self._pending.extendleft([(first + half, lines[half:]), (first, lines[:half])])
                continue
            for chunk in found:
                yield from (described(rows, self._options) for rows in self.arranger.add(chunk))

    def finish(self, *, growing: bool) -> Iterator[Readings]:
        return (described(rows, self._options) for rows in self.arranger.finish(growing=growing))


class _GrowingText:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.lines = _Lines(path, options, Description(), growing=True)
        self._decoder = _LineDecoder(self.lines.table.encoding)
        self._path, self._offset, self._tail = path, 0, b""

    def replaced(self, path: Path) -> bool:
        """Tell whether the file, which is now at ``path``, has lost what was read last."""
        self._path = self.lines.table.source = path
        with path.open("rb") as file:
            file.seek(self._offset - len(self._tail))
            return file.read(len(self._tail)) != self._tail

    def read(self) -> Iterator[Readings]:
        yield from self.lines.read()
        while data := self._fetch():
            self.lines.add(self._decoder.decode(data))
            yield from self.lines.read()
        yield from self.lines.finish(growing=True)

    def _fetch(self) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read(_BLOCK)
        self._offset, self._tail = self._offset + len(data), (self._tail + data)[-_TAIL:]
        return data
